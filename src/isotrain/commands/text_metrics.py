"""The metrics of generated text that come with isotrain. Each is from 0 to 1, or for BLEU and chrF from 0 to 100."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from isotrain.terminal import log

_ROUGES = ["rouge1", "rouge2", "rougeL"]


class Builtin(NamedTuple):
    #: From the outputs and their references.
    compute: Callable[[Sequence[str], Sequence[str]], dict[str, float]]
    package: str | None = None


def _exact_match(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    return {"exact_match": fmean(a.strip() == b.strip() for a, b in zip(outputs, references, strict=True))}


def _rouge(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    letters = [letter for text in references for letter in text if letter.isalpha()]
    if sum(map(str.isascii, letters)) < len(letters) / 2:
        log.warning(
            "eval.metrics: rouge reads only the letters a to z, and the references mostly use other letters; try chrf."
        )
    scorer = RougeScorer(_ROUGES, tokenizer=DefaultTokenizer(use_stemmer=False))
    scores = [scorer.score(reference, output) for output, reference in zip(outputs, references, strict=True)]
    return {name: fmean(each[name].fmeasure for each in scores) for name in _ROUGES}


def _bleu(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    from sacrebleu import corpus_bleu

    return {"bleu": corpus_bleu(outputs, [references]).score}


def _chrf(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    from sacrebleu import corpus_chrf

    return {"chrf": corpus_chrf(outputs, [references]).score}


BUILTIN_METRICS = {
    "exact_match": Builtin(_exact_match),
    "rouge": Builtin(_rouge, "rouge_score"),
    "bleu": Builtin(_bleu, "sacrebleu"),
    "chrf": Builtin(_chrf, "sacrebleu"),
}
