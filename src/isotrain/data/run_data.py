"""All the data of a run, and the order in which its steps take it."""

from dataclasses import dataclass
from typing import Any

from isotrain.caching import content_key
from isotrain.data.examples import Examples
from isotrain.data.order import Order


@dataclass(frozen=True)
class RunData:
    training: Examples
    validation: Examples | None
    order: Order
    steps: int

    @property
    def splits(self) -> dict[str, Examples]:
        if self.validation is None:
            return {"train": self.training}
        return {"train": self.training, "validation": self.validation}

    def progress(self, done: int) -> tuple[int, int, float]:
        return done, self.steps, done / self.order.steps_per_epoch

    def identity(self) -> dict[str, Any]:
        """What a resumed run has to find again."""
        found = {split: {"examples": len(each), "digest": _digest(each)} for split, each in self.splits.items()}
        return {"train": None, "validation": None} | found

    def skipped(self) -> list[dict[str, str]]:
        return [{"split": split, "problem": text} for split, each in self.splits.items() for text in each.rows.skipped]


def _digest(examples: Examples) -> str:
    return content_key(examples.digest, examples.mixture) if examples.mixture else examples.digest
