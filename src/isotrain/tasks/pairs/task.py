"""The base of the tasks that train on pairs: their data, its preview, and scored pairs as samples."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import RenderableType
from rich.text import Text
from torch import Tensor
from typing_extensions import TypeVar

from isotrain.config.sections import Split
from isotrain.data.examples import Draw
from isotrain.data.feed import to_device
from isotrain.data.inputs import InputFormat, Question
from isotrain.data.reading import Reading
from isotrain.data.rows import Row
from isotrain.lm import LanguageTask
from isotrain.lm.preview import length_bars, marked
from isotrain.lm.token_cache import detect_schemas
from isotrain.task import ModelT, Sample
from isotrain.tasks.pairs import schemas
from isotrain.tasks.pairs.config import PairConfig
from isotrain.tasks.pairs.examples import CachedPairs, PairBatch, PairExamples
from isotrain.tasks.pairs.tokenizing import Pair
from isotrain.weights.submodel import call_in_root

PairConfigT = TypeVar("PairConfigT", bound=PairConfig)

_SIDES = ("chosen", "rejected")
_USUAL_SAMPLES = 3


class PairTask(LanguageTask[PairConfigT, ModelT]):
    shares_prompts = True
    #: Whether it reads single replies that are marked as good or bad, and whether it reads a pair's margin.
    takes_labels = reads_margin = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if self.config.eval.samples is None:
            self.config = self.config.replace(eval=self.config.eval.replace(samples=_USUAL_SAMPLES))
        self._target_share = 1.0

    def input_format(self) -> InputFormat:
        of_text = super().input_format()

        def parse(row: Row, folder: Path) -> Question:
            return of_text.parse(schemas.chosen_side(row), folder)

        return of_text._replace(parse=parse, fields=[*of_text.fields, *schemas.FIELDS])

    def with_defaults(self, config: PairConfigT) -> PairConfigT:
        return config.with_dropout_defaults()

    def examples(self, split: Split) -> PairExamples | None:
        if self.config.data.source(split) is None:
            return None
        reading = Reading(self.config.data, self.config.seed, split, schemas.FIELDS, schemas.SCHEMA_NEEDS)
        sources = detect_schemas(reading, partial(schemas.detect, takes_labels=self.takes_labels))
        self._prepare_for_kinds([schema.kind for each in sources for schema in each.values()], split)
        examples = CachedPairs(reading, sources, self.row_tokenizer, self.reads_margin)
        self._note_longest(split, int(examples.lengths.max()))
        if split == "train":
            self._target_share = float(examples.reply_lengths.sum() / examples.sizes.sum())
        return examples

    def flops(self, model: ModelT, sizes: Sequence[int], weight: float) -> float:
        """An estimate: a pair counts as one sample, with the data's average share of targets."""
        return super().flops(model, sizes, self._target_share * sum(sizes))

    def preview(self, examples: Any, split: Split, count: int) -> Iterator[RenderableType]:
        for index in range(min(count, len(examples))):
            pair = examples.pair(index)
            margin = f", margin {pair.margin:g}" if pair.margin else ""
            yield Text(f"\nExample {index + 1}: {examples.sizes[index]} tokens to compute{margin}", style="bold")
            yield Text("Prompt:", style="bold")
            yield marked(pair.sides[0], self.tokenizer, stop=_prompt_length(pair))
            for name in _SIDES:
                if (side := getattr(pair, name)) is not None:
                    yield Text(f"{name.title()}, {side.targets.sum()} targets in ⟦ ⟧:", style="bold")
                    yield marked(side, self.tokenizer, start=_prompt_length(pair))
        lengths = examples.lengths.max(1)
        totals = f"{examples.sizes.sum():,} tokens to compute, {examples.reply_lengths.sum():,} targets"
        yield Text(
            f"\n{len(examples):,} examples: {totals}. Their longer side, median {np.median(lengths):g}:", style="bold"
        )
        yield from length_bars(lengths)

    @abstractmethod
    def rewards(self, model: ModelT, batch: PairBatch) -> Tensor:
        """[pairs, 2]: what the model thinks of each reply. It is called in the place of the module's `forward`."""

    def samples(self, model: ModelT, examples: Any) -> Sequence[Sample]:
        shown = []
        for index in range(min(self.config.eval.samples or 0, len(examples))):
            pair, batch = examples.pair(index), to_device(examples.batch([Draw(index, key=0)]), self.device)
            [rewards] = call_in_root(model, partial(self.rewards, model), batch).tolist()
            start = _prompt_length(pair)
            sample = {"prompt": self.shown_prompt(pair.sides[0].ids[:start].tolist())}
            for name, reward in zip(_SIDES, rewards, strict=True):
                if (side := getattr(pair, name)) is not None:
                    sample |= {name: self.spec.decode(side.ids[start:].tolist()), f"{name} score": f"{reward:.4f}"}
            shown.append(sample)
        return shown


def _prompt_length(pair: Pair) -> int:
    """The tokens that come before any target, and that both sides have."""
    length = min(int(side.targets.argmax()) for side in pair.sides)
    differences = np.flatnonzero(pair.sides[0].ids[:length] != pair.sides[-1].ids[:length])
    return int(differences[0]) if len(differences) else length
