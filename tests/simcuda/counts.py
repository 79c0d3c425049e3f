"""What the code under test asks of the device."""

import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.simcuda.native import library

_ASYNCHRONOUS = {"H2D async", "D2H async", "H2D pageable"}
_open = []


class Event(NamedTuple):
    """A copy between host and device, or a wait for the device."""

    kind: str
    bytes: int
    #: The innermost line of Python that caused it.
    place: str


@dataclass
class Counts:
    launches: int = 0
    #: The most that was held at once, beyond what was held before.
    peak_bytes: int = 0
    peak_pinned_bytes: int = 0
    events: list[Event] = field(default_factory=list)
    #: The distinct shapes of `scaled_dot_product_attention` for which cuDNN would build a plan.
    cudnn_plans: Counter = field(default_factory=Counter)

    @property
    def waits(self):
        return [event for event in self.events if event.kind not in _ASYNCHRONOUS]

    def of_kind(self, *kinds):
        return [event for event in self.events if event.kind in kinds]


def record_event(kind, size=0):
    for counts in _open:
        places = (
            f"{frame.f_code.co_filename}:{line}"
            for frame, line in traceback.walk_stack(None)
            if "simcuda" not in frame.f_code.co_filename and frame.f_code.co_name != "__torch_function__"
        )
        counts.events.append(Event(kind, size, next(places, "autograd")))


def record_cudnn_plan(shapes):
    for counts in _open:
        counts.cudnn_plans[shapes] += 1


@contextmanager
def counting():
    """Yields the `Counts`, which are complete once the block has ended."""
    counts = Counts()
    library.sim_reset_peaks()
    launches, allocated, pinned = library.sim_launches(), library.sim_allocated_bytes(), library.sim_pinned_bytes()
    _open.append(counts)
    try:
        yield counts
    finally:
        _open.pop()
        counts.launches = library.sim_launches() - launches
        counts.peak_bytes = library.sim_peak_bytes() - allocated
        counts.peak_pinned_bytes = library.sim_peak_pinned_bytes() - pinned
