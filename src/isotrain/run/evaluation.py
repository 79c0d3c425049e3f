"""What one evaluation finds, over all validation sets."""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple, Protocol

from isotrain.task import Sample


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    samples: list[Sample]


class Evaluate(Protocol):
    def __call__(self) -> Evaluation:
        """Of the model as it is now. Every rank calls this."""


def joined_metrics(by_set: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """A named set's `val_loss` becomes `val_NAME_loss`. `val_loss` is then the plain mean of the sets."""
    if "" in by_set or not by_set:
        return dict(by_set.get("", {}))
    first, *others = by_set.values()
    joined = {
        name: fmean(each[name] for each in by_set.values()) for name in first if all(name in each for each in others)
    }
    joined["val_samples"] = sum(each["val_samples"] for each in by_set.values())
    for set_name, metrics in by_set.items():
        joined |= {f"val_{set_name}_{name.removeprefix('val_')}": value for name, value in metrics.items()}
    return joined
