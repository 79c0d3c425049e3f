"""The arithmetic of one process's peak memory, and of a step's time, under each choice of how to run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torch.distributed.fsdp import FSDPModule

from isotrain.memory.trace import Footprint, Load

MIB = 2**20
# Before torch 2.13, `Sharding` makes the root's gradients at the start of the backward pass.
_ZEROES_GRADIENTS_EARLY = not hasattr(FSDPModule, "set_reduce_scatter_unused_params")
Tier = Literal["none", "cpu", "disk"]

# The share that the allocator holds beyond what is in use: of the heap on a CPU, and of everything on a GPU.
_SLACK = {"cpu": 0.12, "cuda": 0.08}
# Pages of offloaded state that are in use at once: pieces of an update, or what a sweep has not reached yet.
_WINDOW_BYTES = 96 * MIB
#: How many blocks' offloaded gradients are on their way from a GPU at once.
BLOCKS_IN_FLIGHT = 3


class Rates(NamedTuple):
    """Typical ones. They only rank the choices."""

    flops: float
    #: What a micro-batch costs beside its tokens.
    idle_tokens: int
    bytes_moved: dict[Tier, float]


_RATES = {
    "cpu": Rates(1e11, 60, {"none": math.inf, "cpu": math.inf, "disk": 2e9}),
    "cuda": Rates(3e14, 600, {"none": math.inf, "cpu": 2e10, "disk": 1.5e9}),
}


class Unit(NamedTuple):
    """A block, or all that is outside the blocks. In bytes."""

    #: This rank's shards.
    weights: int
    gradients: int
    optimizer: int
    #: Whole: the weights as they are gathered, their gradients in fp32, and the largest tensor in fp32.
    gathered: int
    whole_gradients: int
    largest: int


class Choice(NamedTuple):
    micro_batch_tokens: int
    recompute: int
    offload: Tier
    #: The optimizer state of each unit in turn, and after those the weights and gradients of each.
    offload_parts: int


class Demand(NamedTuple):
    """What the data asks, when it is cut into micro-batches of some size."""

    training: list[Footprint]
    validation: list[Footprint]
    batch_bytes: int
    #: In a step, on this rank.
    micro_batches: int
    tokens: int


class Breakdown(NamedTuple):
    """In bytes, at the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    #: Gathered or offloaded weights that are in use, and the buffers that they pass through.
    transfers: int
    #: The copy that a checkpoint is written from while training goes on.
    saving: int
    #: Code, libraries, the data's index, and the allocator's slack.
    overhead: int


@dataclass(frozen=True)
class Forecaster:
    device: Literal["cpu", "cuda"]
    #: The blocks, and last the root.
    units: Sequence[Unit]
    #: None in a lone process; 0 if nothing is sharded.
    stage: int | None
    base_bytes: int
    #: For frozen encoders: before the model is built, while samples are made, and all the time.
    preparing_bytes: int
    sampling_bytes: int
    kept_bytes: int
    #: What the task allocates of its model, whole, before any of it is put in its place.
    built_bytes: int
    flops_per_token: float
    compiled_on_gpu: bool = False

    def _split(self, choice: Choice) -> tuple[Sequence[Unit], Sequence[Unit], Sequence[Unit]]:
        """The units whose optimizer state is moved; those whose weights are moved; and those whose weights stay."""
        moved = max(0, choice.offload_parts - len(self.units))
        return self.units[: choice.offload_parts], self.units[:moved], self.units[moved:]

    def offloaded_bytes(self, choice: Choice) -> int:
        states, moved, _ = self._split(choice)
        return sum(unit.optimizer for unit in states) + sum(unit.weights + unit.gradients for unit in moved)

    def host_bytes(self, choice: Choice) -> int:
        """What offloading from a GPU to the host takes there."""
        if (self.device, choice.offload) != ("cuda", "cpu"):
            return 0
        # Gradients arrive in buffers of torch's pinned allocator, which rounds each up to a power of two and keeps it.
        moved = self._split(choice)[1]
        blocks, root = moved[: len(self.units) - 1], moved[len(self.units) - 1 :]
        in_flight = BLOCKS_IN_FLIGHT * max((unit.gradients for unit in blocks), default=0)
        return self.offloaded_bytes(choice) + 2 * (in_flight + sum(unit.gradients for unit in root))

    def breakdown(self, choice: Choice, demand: Demand, saving: int = 0) -> Breakdown:
        _, moved, staying = self._split(choice)
        # Where the device is the host, offloading to the host moves nothing.
        idle = choice.offload == "cpu" == self.device
        kept, states = (self.units, self.units) if idle else (staying, self.units[choice.offload_parts :])
        state = sum(u.weights for u in kept), sum(u.gradients for u in kept), sum(u.optimizer for u in states)
        # Only at the end of the backward pass is the root's gradient reduced, into a buffer of its own.
        reducing = np.array([0, self.units[-1].gradients * bool(self.stage)])
        phases = [phase for each in demand.training for phase in each.phases(choice.recompute)]
        phases += [each.bottom + reducing for each in demand.training]
        heap, large = max(phases + [phase for each in demand.validation for phase in each.phases(0)], key=sum)
        transfers, on_host = self._transfers(choice, moved, staying), self.device == "cpu"
        slack = _SLACK[self.device] * (heap + transfers[0] + (0 if on_host else large + sum(state)))
        passes = int(heap + large) + demand.batch_bytes, int(sum(transfers))
        found = Breakdown(*state, *passes, saving * on_host, self.base_bytes + self.kept_bytes + int(slack))
        excess = self.base_bytes + self._outside_passes(choice, state, saving * on_host) - sum(found)
        return found._replace(transfers=found.transfers + max(0, excess))

    def _outside_passes(self, choice: Choice, state: Sequence[int], saving: int) -> int:
        """A unit is made whole before it is put in its place; a checkpoint or an export passes one tensor at a time
        through two buffers; and the encoders run before all that."""
        whole = max(unit.gathered + unit.largest for unit in self.units) + self.built_bytes * (self.device == "cpu")
        buffers = max(2 * max(unit.largest for unit in self.units), self.sampling_bytes)
        between_steps = sum(state) + saving + buffers + _WINDOW_BYTES * bool(choice.offload_parts)
        return max(self.preparing_bytes, self.kept_bytes + max(state[0] + whole, between_steps))

    def headroom(self, choice: Choice, demand: Demand) -> int:
        """The part of the peak that comes and goes, whatever the heap holds."""
        large = max(phase[1] for each in demand.training for phase in each.phases(choice.recompute))
        return int(large + self._transfers(choice, *self._split(choice)[1:])[1])

    def _transfers(self, choice: Choice, moved: Sequence[Unit], staying: Sequence[Unit]) -> Load:
        *blocks, root = self.units
        total = np.zeros(2)
        through_fsdp = self.stage is not None or (moved and (self.device == "cuda" or choice.offload == "cpu"))
        if moved and self.device == "cpu" and choice.offload == "disk":
            # The root's weights and gradients are read at different times, and FSDP reads neither for long.
            in_use = [unit.weights + unit.gradients for unit in moved[: len(blocks)]]
            total[1] += max(*in_use, root.weights * (not staying), 0)
        if not through_fsdp:
            return total
        lasting = [] if self.stage == 3 else staying[:-1]
        total[0] += sum(unit.gathered + unit.whole_gradients * (not self.stage) for unit in lasting)
        # Two blocks are gathered at a time, through a buffer; a gradient is copied into one to be reduced.
        block = max((unit.gathered for unit in blocks), default=0) * (3 if len(lasting) < len(blocks) else 1)
        total[0] += block + 2 * max((unit.whole_gradients for unit in blocks), default=0)
        total[1] += root.gathered
        if self.stage in (None, 0) or _ZEROES_GRADIENTS_EARLY:
            total[1] += root.whole_gradients
        return total

    def seconds(self, choice: Choice, demand: Demand) -> float:
        """Of a step."""
        rates, (states, moved, _) = _RATES[self.device], self._split(choice)
        # A recomputed block runs its forward pass twice, and isn't compiled.
        again = choice.recompute / max(1, len(self.units) - 1) * (1 if self.compiled_on_gpu else 1 / 3)
        compute = self.flops_per_token * (demand.tokens + demand.micro_batches * rates.idle_tokens) * (1 + again)
        # An update reads and writes all. A micro-batch reads the weights, and adds to the gradients.
        traffic = 2 * self.offloaded_bytes(choice) + demand.micro_batches * sum(
            u.weights + 2 * u.gradients for u in moved
        )
        return compute / rates.flops + (traffic / rates.bytes_moved[choice.offload] if states else 0)
