"""All the data of a run, and the order in which its steps take it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from isotrain.caching import content_key
from isotrain.config.sections import Train
from isotrain.data.examples import Examples
from isotrain.data.order import Order


def validation_key(name: str) -> str:
    return f"validation.{name}" if name else "validation"


@dataclass(frozen=True)
class RunData:
    training: Examples
    #: By name. The name of a set that has none is empty.
    validation_sets: Mapping[str, Examples]
    order: Order
    steps: int

    @property
    def validation(self) -> Examples | None:
        """The first set."""
        return next(iter(self.validation_sets.values()), None)

    @property
    def splits(self) -> dict[str, Examples]:
        """By their keys under `data`."""
        return {"train": self.training} | {validation_key(name): each for name, each in self.validation_sets.items()}

    def progress(self, done: int) -> tuple[int, int, float]:
        return done, self.steps, done / self.order.steps_per_epoch

    def identity(self, as_first_release: Collection[str] = ()) -> dict[str, Any]:
        """What a resumed run has to find again. The splits that are hashed `as_first_release` are read whole."""
        found: dict[str, Any] = {"train": None, "validation": None}
        for split, examples in self.splits.items():
            digest = examples.first_release_digest() if split in as_first_release else examples.digest
            if examples.mixture:
                digest = content_key(digest, examples.mixture)
            found[split] = {"examples": len(examples), "digest": digest}
        return found

    def with_order(self, is_listed: bool | None) -> "RunData":
        old = self.order
        order = Order(old.count, old.batch_size, old.seed, old.shuffle, old.mixture, old.steps_per_batch, is_listed)
        return replace(self, order=order)

    def skipped(self) -> list[dict[str, str]]:
        return [{"split": split, "problem": text} for split, each in self.splits.items() for text in each.rows.skipped]

    def unused_sources(self) -> list[dict[str, Any]]:
        """For the summary of a mix, before its first step."""
        unused = {"samples": 0, "tokens": 0, "epochs": 0.0}
        return [{"examples": size, "weight": weight} | unused for size, weight in self.training.mixture]

    def count_sources(self, step: int, sources: list[dict[str, Any]]) -> None:
        """Add what this step draws to each source's totals."""
        ranges, draws = _source_ranges(self.training), self.order.draws(step)
        for indices, totals in zip(ranges, sources, strict=True):
            own = [draw for draw in draws if draw.index in indices]
            totals["samples"] += len(own)
            totals["tokens"] += int(sum(map(self.training.size, own)))
            totals["epochs"] = totals["samples"] / len(indices)


def count_steps(settings: Train, training: Examples, order: Order) -> int:
    if settings.tokens is None:
        return settings.steps or (settings.epochs or 1) * order.steps_per_epoch
    weights = [weight for _, weight in training.mixture] or [1]
    sizes = map(training.mean_size, _source_ranges(training))
    mean_size = math.fsum(size * weight for size, weight in zip(sizes, weights, strict=True)) / math.fsum(weights)
    # Rounded first, or the weights' last bit could add a step.
    return order.steps_for(max(1, math.ceil(round(settings.tokens / mean_size, 3))))


def _source_ranges(examples: Examples) -> list[range]:
    sizes = [size for size, _ in examples.mixture] or [len(examples)]
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
