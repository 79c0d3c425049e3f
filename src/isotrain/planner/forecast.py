"""The arithmetic of one process's peak memory, and of a step's time, for each choice of how to run.

What is sharded, gathered and offloaded is not decided here. That is asked of the engine's own rules.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from isotrain.engine.offload import OffloadRules, Part
from isotrain.engine.plan import MemoryChoice, Tier
from isotrain.engine.transfers import BLOCKS_IN_FLIGHT
from isotrain.parallel.sharding import REDUCES_UNUSED_PARAMETERS, ShardingRules
from isotrain.planner.skeleton import UnitBytes
from isotrain.planner.workload import Workload

MIB = 2**20

# The share that the allocator holds beyond what is in use: of the heap on a CPU, and of everything on a GPU.
_SLACK = {"cpu": 0.12, "cuda": 0.08}
# Pages of offloaded state that are resident at once: a chunk of an update, or what a save has read and not released.
_RESIDENT_OFFLOAD_BYTES = 96 * MIB


class _Speeds(NamedTuple):
    """Typical figures for a device. They only rank the choices."""

    flops: float
    #: The fixed cost of a micro-batch, in tokens.
    overhead_tokens: int
    offload_bytes_per_second: dict[Tier, float]


_SPEEDS = {
    "cpu": _Speeds(1e11, 60, {"none": math.inf, "cpu": math.inf, "disk": 2e9}),
    "cuda": _Speeds(3e14, 600, {"none": math.inf, "cpu": 2e10, "disk": 1.5e9}),
}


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
class MemoryModel:
    device_type: Literal["cpu", "cuda"]
    sharding: ShardingRules
    #: The blocks, and last the root.
    units: Sequence[UnitBytes]
    #: What the process holds without any model.
    base_bytes: int
    #: For frozen encoders: before the model is built, while samples are made, and all the time.
    preparing_bytes: int
    sampling_bytes: int
    kept_bytes: int
    #: What `Task.build` allocates, before any of it is sharded.
    built_bytes: int
    flops_per_token: float
    compiled_on_gpu: bool

    def _offload(self, choice: MemoryChoice) -> OffloadRules:
        return OffloadRules.of(choice, len(self.units), self.device_type)

    def _offloaded(self, offload: OffloadRules, part: Part, units: slice = slice(None)) -> list[int]:
        """For each of these units whose `part` is offloaded, the size of that part."""
        numbers = range(len(self.units))[units]
        return [getattr(self.units[number], part) for number in numbers if offload.offloads(number, part)]

    def offloaded_bytes(self, choice: MemoryChoice) -> int:
        offload = self._offload(choice)
        return sum(sum(self._offloaded(offload, part)) for part in ("weights", "gradients", "optimizer"))

    def host_bytes(self, choice: MemoryChoice) -> int:
        """What offloading from a GPU to the host takes there."""
        offload = self._offload(choice)
        if not offload.pinned:
            return 0
        # Gradients arrive in buffers of torch's pinned allocator, which rounds each up to a power of two and keeps it.
        largest_block = max(self._offloaded(offload, "gradients", slice(-1)), default=0)
        root = sum(self._offloaded(offload, "gradients", slice(-1, None)))
        return self.offloaded_bytes(choice) + 2 * (BLOCKS_IN_FLIGHT * largest_block + root)

    def _resident(self, offload: OffloadRules, part: Part) -> int:
        total = sum(getattr(unit, part) for unit in self.units)
        return total - sum(self._offloaded(offload, part)) if offload.frees_device else total

    def breakdown(self, choice: MemoryChoice, workload: Workload, saving_bytes: int = 0) -> Breakdown:
        offload, on_cpu = self._offload(choice), self.device_type == "cpu"
        weights, gradients, optimizer = (
            self._resident(offload, part) for part in ("weights", "gradients", "optimizer")
        )
        state = weights + gradients + optimizer
        small_activations, large_activations = self._peak_activations(choice, workload)
        small_transfers, large_transfers = self._transfers(offload)
        from_allocator = small_activations + small_transfers
        if not on_cpu:
            from_allocator += large_activations + state
        in_passes = Breakdown(
            weights=weights,
            gradients=gradients,
            optimizer=optimizer,
            activations=int(small_activations + large_activations) + workload.batch_bytes,
            transfers=small_transfers + large_transfers,
            saving=saving_bytes,
            overhead=self.base_bytes + self.kept_bytes + int(_SLACK[self.device_type] * from_allocator),
        )
        outside_passes = self.base_bytes + self._peak_outside_passes(offload, weights, state + saving_bytes)
        return in_passes._replace(transfers=in_passes.transfers + max(0, outside_passes - sum(in_passes)))

    def _peak_activations(self, choice: MemoryChoice, workload: Workload) -> tuple[float, float]:
        """In small tensors, and in large ones."""
        peaks = [peak for each in workload.training for peak in each.phase_peaks(choice.recompute)]
        if self.sharding.shards_state:  # at the very end, the root's gradient is reduced into a buffer of its own
            peaks += [each.after_blocks_backward + [0, self.units[-1].gradients] for each in workload.training]  # noqa: RUF005
        peaks += [peak for each in workload.validation for peak in each.phase_peaks(0)]
        small, large = max(peaks, key=sum)
        return (small, large) if small + large >= workload.generation_bytes else (workload.generation_bytes, 0)

    def _peak_outside_passes(self, offload: OffloadRules, weights: int, state: int) -> int:
        """The most of three: frozen encoders, loading, and what happens between steps."""
        # A unit is whole before it is sharded.
        loading = weights + max(unit.gathered + unit.largest for unit in self.units)
        if self.device_type == "cpu":
            loading += self.built_bytes
        # A checkpoint or an export passes one tensor at a time through two buffers.
        between_steps = state + max(2 * max(unit.largest for unit in self.units), self.sampling_bytes)
        if offload.parts:
            between_steps += _RESIDENT_OFFLOAD_BYTES
        return max(self.preparing_bytes, self.kept_bytes + max(loading, between_steps))

    def transient_bytes(self, choice: MemoryChoice, workload: Workload) -> int:
        """The part of the peak that is in large tensors, which come and go whatever the heap holds."""
        activations = max(large for each in workload.training for _, large in each.phase_peaks(choice.recompute))
        _, transfers = self._transfers(self._offload(choice))
        return int(activations + transfers)

    def _transfers(self, offload: OffloadRules) -> tuple[int, int]:
        """In small tensors, and in large ones."""
        *blocks, root = self.units
        small = large = 0
        if offload.offloads_weights and not offload.through_fsdp:  # a CPU computes on the mapped file
            # The root's weights and gradients are read at different times, and neither for long.
            in_use = [each.weights + each.gradients for n, each in enumerate(blocks) if offload.offloads(n, "weights")]
            large += max([0, *in_use, *self._offloaded(offload, "weights", slice(-1, None))])
        if self.sharding.layout.processes == 1 and not offload.through_fsdp:
            return small, large

        frees = [self.sharding.frees_gathered_block(offload.offloads(n, "weights")) for n in range(len(blocks))]
        for block, is_freed in zip(blocks, frees, strict=True):
            if not is_freed:
                small += block.gathered if self.sharding.shards_state else block.gathered + block.whole_gradients
        # Blocks are gathered through a buffer, two at a time if they are freed. A gradient is copied to be reduced.
        small += (3 if any(frees) else 1) * max((block.gathered for block in blocks), default=0)
        small += 2 * max((block.whole_gradients for block in blocks), default=0)
        large += root.gathered
        if not self.sharding.shards_state or not REDUCES_UNUSED_PARAMETERS:
            large += root.whole_gradients
        return small, large

    def step_seconds(self, choice: MemoryChoice, workload: Workload) -> float:
        speeds, offload = _SPEEDS[self.device_type], self._offload(choice)
        # A recomputed block runs its forward pass twice, and isn't compiled.
        recomputed_share = choice.recompute / max(1, len(self.units) - 1)
        slowdown = 1 + recomputed_share * (1 if self.compiled_on_gpu else 1 / 3)
        tokens = workload.tokens + workload.micro_batches * speeds.overhead_tokens
        # An update reads and writes all. A micro-batch reads the weights, and adds to the gradients.
        per_micro_batch = sum(self._offloaded(offload, "weights")) + 2 * sum(self._offloaded(offload, "gradients"))
        traffic = 2 * self.offloaded_bytes(choice) + workload.micro_batches * per_micro_batch
        computing = self.flops_per_token * tokens * slowdown / speeds.flops
        return computing + traffic / speeds.offload_bytes_per_second[choice.offload]
