"""What the search for a plan is given, and what it returns."""

import math
from dataclasses import dataclass
from typing import Literal

from isotrain.engine.plan import ALL, MemoryChoice, Plan
from isotrain.planner.cards import Card
from isotrain.planner.forecast import Breakdown

#: This share of a limit is left for the forecast's error.
MARGIN = 0.03


@dataclass(frozen=True)
class Machine:
    device_type: Literal["cpu", "cuda"]
    processes: int
    per_host: int
    #: For each process: on its device, and on the host beside a GPU. Unknown for hardware that isn't here.
    free_bytes: float = math.inf
    free_host_bytes: float = math.inf
    #: Given if the plan is for a named GPU, whatever this machine has.
    card: Card | None = None


@dataclass(frozen=True)
class Estimate:
    """What one choice costs."""

    choice: MemoryChoice
    breakdown: Breakdown
    step_seconds: float
    offloaded_bytes: int

    @property
    def peak_bytes(self) -> int:
        return sum(self.breakdown)

    @property
    def smallest_cap(self) -> int:
        return math.ceil(self.peak_bytes / (1 - MARGIN))

    def __str__(self) -> str:
        tokens, recompute, tier, parts = self.choice
        offload = f"{self.offloaded_bytes / 2**30:.2f} GiB offloaded to {tier}" if parts else "no offload"
        blocks = "all" if recompute == ALL else recompute
        return f"micro-batches of up to {tokens:,} tokens, gradient checkpointing on {blocks} blocks, {offload}"


@dataclass(frozen=True)
class Forecast:
    """A plan, and what it is expected to cost. If nothing fits, the plan is the smallest."""

    plan: Plan
    estimate: Estimate
    limit_bytes: float
    fits: bool
    #: False if the activations are only guessed.
    traced: bool
    #: `Task.samples_per_pass`, on the path that the forecast has assumed.
    samples_per_pass: int | None
