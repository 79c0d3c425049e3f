"""Word and character error rates, as counts that add up over any split of a set."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import jiwer

_APOSTROPHES = "'\u2019"


def normalise(text: str) -> str:
    """NFKC and lower case, without apostrophes, and with any other punctuation and run of spaces as one space."""
    letters = (each for each in unicodedata.normalize("NFKC", text).lower() if each not in _APOSTROPHES)
    return " ".join("".join(" " if unicodedata.category(each)[0] == "P" else each for each in letters).split())


def error_counts(reference: str, hypothesis: str) -> dict[str, int]:
    reference, hypothesis, counts = normalise(reference), normalise(hypothesis), {}
    processes: dict[str, Any] = {"word": jiwer.process_words, "character": jiwer.process_characters}
    for unit, process in processes.items():
        edits = process(reference, hypothesis)
        counts[f"{unit}s"] = edits.hits + edits.substitutions + edits.deletions
        counts[f"{unit}_errors"] = edits.substitutions + edits.deletions + edits.insertions
    return counts


def marked_errors(reference: str, hypothesis: str) -> str:
    """The words that are scored, with `[-missed-]` and `{+extra+}` ones. Those have no brackets of their own."""
    edits, parts = jiwer.process_words(normalise(reference), normalise(hypothesis)), []
    for chunk in edits.alignments[0]:
        wanted = " ".join(edits.references[0][chunk.ref_start_idx : chunk.ref_end_idx])
        written = " ".join(edits.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx])
        parts += [wanted] if chunk.type == "equal" else [wanted and f"[-{wanted}-]", written and f"{{+{written}+}}"]
    return " ".join(filter(None, parts))


def error_rates(sums: Mapping[str, float]) -> dict[str, float]:
    return {
        "val_wer": sums["word_errors"] / max(sums["words"], 1),
        "val_cer": sums["character_errors"] / max(sums["characters"], 1),
    }
