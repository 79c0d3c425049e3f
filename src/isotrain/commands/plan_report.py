"""What `plan` prints."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from isotrain.errors import UserError

_UNFIT = "doesn't fit"


@dataclass(frozen=True)
class PlanReport:
    facts: dict[str, Any]
    #: Why the run can't start, if it can't.
    refusal: UserError | None

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        facts = self.facts
        yield f"{facts['parameters']:,} parameters, {facts['trainable_parameters']:,} trainable; {facts['layout']}"
        if "gpu" in facts and facts["fits"]:
            yield from self._advice()
        yield f"\n{'The choice' if facts['fits'] else 'The smallest choice'}: {facts['description']}"
        yield from (_size_row(name, size) for name, size in facts["breakdown"].items())
        yield _size_row("the peak of each process", facts["peak_bytes"]) + (
            "" if facts["traced"] else " (a rough guess)"
        )
        if facts["limit_bytes"] is not None:
            yield _size_row("its limit", facts["limit_bytes"])
        if facts["host_bytes"]:
            yield _size_row("on the host, for each", facts["host_bytes"])
        yield "\nOn disk, for all processes:"
        yield from (_size_row(name, size) for name, size in facts["disk"].items())
        yield f"\nAlternatives, with their estimated step times:\n  {'peak, GiB':>9}  {'step time':>11}"
        for each in facts["alternatives"]:
            time = f"{each['relative_step_time']:.0%}" if each["fits"] else _UNFIT
            yield f"  {each['peak_bytes'] / 2**30:>9,.2f}  {time:>11}  {each['description']}"
        if facts.get("layouts"):
            yield from self._other_layouts()

    def _advice(self) -> Iterator[str]:
        facts, estimates = self.facts, self.facts["estimates"]
        if facts["config"]:
            yield f"\nThe best of {facts['layouts_searched']:,} layouts. Put this into the config:"
            yield yaml.safe_dump(facts["config"], sort_keys=False).rstrip()
        yield f"\nEstimated from the {facts['gpu']}'s data sheet, not measured, and without evaluation and saving:"
        yield f"  {'tokens/s':<28}{estimates['tokens_per_second']:>10,.0f}"
        steps = f"duration, {estimates['steps']:,} steps"
        yield f"  {steps:<28}{_duration(estimates['seconds'])}"
        yield f"  {'GPU-hours':<28}{estimates['gpu_hours']:>10,.1f}"

    def _other_layouts(self) -> Iterator[str]:
        yield f"\nOther layouts, estimated more roughly:\n  {'peak, GiB':>9}  {'tokens/s':>11}"
        for each in self.facts["layouts"]:
            speed = f"{each['tokens_per_second']:,.0f}" if each["fits"] else _UNFIT
            yield f"  {each['peak_bytes'] / 2**30:>9,.2f}  {speed:>11}  {_as_overrides(each['parallel'])}"


def _size_row(name: str, size: float) -> str:
    return f"  {name:<28}{size / 2**30:>10,.2f} GiB"


def _duration(seconds: float) -> str:
    units = {"days": 86400, "hours": 3600, "minutes": 60}
    name = next((name for name, length in units.items() if seconds >= 2 * length), "seconds")
    return f"{seconds / units.get(name, 1):>10,.1f} {name}"


def _as_overrides(settings: Mapping[str, Any]) -> str:
    return " ".join(f"parallel.{key}={str(value).lower()}" for key, value in settings.items())
