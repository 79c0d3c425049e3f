"""What a report opens with: each run in a few words, its scores before and after, and the ranking of several."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import PurePath
from typing import Any, NamedTuple

from isotrain.config.fields import Tree, value_at


class Overview(NamedTuple):
    facts: dict[str, str]
    #: Each metric's name, and its value before training and for the best model. Either may be None.
    scores: list[tuple[str, float | None, float | None]]


class Ranking(NamedTuple):
    metric: str
    greater_is_better: bool
    #: The runs' numbers with their values, the best first.
    places: list[tuple[int, float | None]]


def overview(config: Tree, summary: Mapping[str, Any]) -> Overview:
    model = value_at(config, "model.name") or value_at(config, "model.type") or "the task's own"
    examples = summary["data"]["train"]["examples"]
    facts = {
        "Model": _short(model) + ("" if value_at(config, "model.lora") is None else ", with LoRA"),
        "Task": _short(config.get("task")),
        "Data": f"{_short(value_at(config, 'data.train') or 'made by the task')} ({examples:,} examples)",
        "Date": summary.get("started", ""),
        "Training time": str(timedelta(seconds=round(summary["seconds"]))),
    }
    before, after = summary.get("before", {}), _best(summary)
    names = [name for name in after | before if not name.endswith("_samples")]
    return Overview(facts, [(name, before.get(name), after.get(name)) for name in names])


def rank(summaries: Sequence[Mapping[str, Any]]) -> Ranking:
    """By the metric that chose the best model of the first run that has one; or else by the last training loss."""
    chosen = next((each.get("best_by", {}) for each in summaries if _best(each)), None)
    if chosen is None:
        metric, is_high, values = "last training loss", False, [each.get("loss") for each in summaries]
    else:
        metric, is_high = chosen.get("name", "val_loss"), chosen.get("greater_is_better", False)
        values = [_best(each).get(metric) for each in summaries]

    def badness(place: tuple[int, float | None]) -> float:
        _, value = place
        return math.inf if value is None else -value if is_high else value

    return Ranking(metric, is_high, sorted(enumerate(values), key=badness))


def _best(summary: Mapping[str, Any]) -> dict[str, float | None]:
    return {} if summary["best_step"] is None else summary["best"]


def _short(value: Any) -> str:
    """A source or a model, with only the last name of a path. The table of settings has the rest."""
    if isinstance(value, list):
        return ", ".join(map(_short, value[:5])) + (f" and {len(value) - 5} more" if len(value) > 5 else "")
    if isinstance(value, dict):
        named = value.get("source") or value.get("hub") or value.get("tokens")
        return _short(named) if named else ", ".join(f"{key}: {each}" for key, each in value.items())
    return PurePath(value).name if str(value).startswith("/") else str(value)
