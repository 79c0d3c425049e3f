"""`--profile`: traces a few steps, and says where their time went."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.profiler import profile, record_function

from isotrain.files import atomic_write
from isotrain.run.record import Record
from isotrain.terminal import log, working

#: The names of the spans that the code marks with `record_function`.
PHASES = ("data", "forward", "backward", "communication", "optimizer", "offload", "other")
_WARM_UP, _TRACED = 2, 2
_STEP = "step "


class Profiler:
    """The first steps allocate and compile, so it leaves them out if the run has more."""

    def __init__(self, record: Record, steps: int, enabled: bool) -> None:
        last = min(steps, record.step + _WARM_UP + _TRACED)
        first = min(last, record.step + _WARM_UP + 1)
        self._record, self._steps = record, range(first, last + 1) if enabled and record.folder.writes else range(0)

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        if step == self._steps[0]:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
            self._trace = profile()
            self._trace.start()
        with record_function(f"{_STEP}{step}"):
            yield
        if step == self._steps[-1]:
            with working("Reading the trace"):
                self._trace.stop()
                self._report()

    def _report(self) -> None:
        folder, on_gpu = self._record.folder, self._record.summary["device"] == "cuda"
        with folder.optional(folder.trace):
            with atomic_write(folder.trace, folder.path / ".partial.json.gz") as partial:
                self._trace.export_chrome_trace(str(partial))
            log.info(f"The trace is in {folder.trace}; Perfetto opens it.")
        totals = _seconds_by_phase(self._trace.events() or [], on_gpu)
        seconds = self._record.summary["profile"] = {name: total / len(self._steps) for name, total in totals.items()}
        rows = [f"  {name:<14}{value:9.3f} s {value / sum(seconds.values()):5.0%}" for name, value in seconds.items()]
        what = "the GPU's kernels, which may overlap" if on_gpu else "the time"
        log.info("\n".join([f"Where {what} of a step went, on the first rank:", *rows]))


def _seconds_by_phase(events: Iterable[Any], on_gpu: bool) -> dict[str, float]:
    totals = dict.fromkeys(PHASES, 0.0)
    for event in events:
        if event.device_type.name == "CPU" and (phase := _phase_of(event)) is not None:
            on_device = on_gpu and phase not in ("data", "offload")
            totals[phase] += (event.self_device_time_total if on_device else event.self_cpu_time_total) / 1e6
    return totals


def _phase_of(event: Any) -> str | None:
    """By the innermost span around it. None for the work of background threads."""
    in_autograd = False
    while event is not None:
        if event.name in PHASES:
            return event.name
        if event.name.startswith(("FSDP::all_gather", "FSDP::post_backward_reduce")):
            return "communication"
        if event.name.startswith(_STEP):
            return "other"
        in_autograd |= event.name.startswith("autograd::engine")  # on a GPU, that has a thread of its own
        event = event.cpu_parent
    return "backward" if in_autograd else None
