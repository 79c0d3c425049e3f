"""The arithmetic of one process's peak memory, and of a step's time, for each choice of how to run.

What is sharded, gathered and offloaded is not decided here. That is asked of the engine's own rules.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple

from isotrain.engine.offload import OffloadRules, Part
from isotrain.engine.plan import MemoryChoice
from isotrain.engine.transfers import BLOCKS_IN_FLIGHT
from isotrain.parallel.sharding import REDUCES_UNUSED_PARAMETERS, ShardingRules
from isotrain.planner.skeleton import UnitBytes
from isotrain.planner.timing import StepTimer, Traffic
from isotrain.planner.workload import Workload

MIB = 2**20

# The share that the allocator holds beyond what is in use: of the heap on a CPU, and of everything on a GPU.
_SLACK = {"cpu": 0.12, "cuda": 0.08}
# Pages of offloaded state that are resident at once: a chunk of an update, or what a save has read and not released.
_RESIDENT_OFFLOAD_BYTES = 96 * MIB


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


class _State(NamedTuple):
    """The sizes that depend only on what is offloaded."""

    #: On the device.
    weights: int
    gradients: int
    optimizer: int
    quantized: int
    small_transfers: int
    large_transfers: int
    #: The peak between steps, and that of all else outside the passes.
    between_steps: int
    before_steps: int
    offloaded: int
    #: What a micro-batch moves of that: it reads the weights, and adds to the gradients.
    moved_per_micro_batch: int
    on_host: int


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
    timer: StepTimer

    def _offload(self, choice: MemoryChoice) -> OffloadRules:
        return OffloadRules.of(choice, len(self.units), self.device_type)

    def _offloaded(self, offload: OffloadRules, part: Part, units: slice = slice(None)) -> list[int]:
        """For each of these units whose `part` is offloaded, the size of that part."""
        numbers = range(len(self.units))[units] if offload.parts else []
        return [getattr(self.units[number], part) for number in numbers if offload.offloads(number, part)]

    @cached_property
    def _states(self) -> Callable[[OffloadRules], _State]:
        return cache(self._state)  # a search asks thousands of times

    def _state(self, offload: OffloadRules) -> _State:
        parts: list[Part] = ["weights", "gradients", "optimizer"]
        weights, gradients, optimizer = (self._resident(offload, part) for part in parts)
        moved = {part: sum(self._offloaded(offload, part)) for part in parts}
        return _State(
            weights,
            gradients,
            optimizer,
            self._quantized_bytes(offload),
            *self._transfers(offload),
            between_steps=self._peak_between_steps(offload, weights + gradients + optimizer),
            before_steps=self._peak_before_steps(offload, weights),
            offloaded=sum(moved.values()),
            moved_per_micro_batch=moved["weights"] + 2 * moved["gradients"],
            on_host=sum(moved.values()) + self._arriving_gradients(offload) if offload.pinned else 0,
        )

    def offloaded_bytes(self, choice: MemoryChoice) -> int:
        return self._states(self._offload(choice)).offloaded

    def host_bytes(self, choice: MemoryChoice) -> int:
        """What offloading from a GPU to the host takes there."""
        return self._states(self._offload(choice)).on_host

    def _arriving_gradients(self, offload: OffloadRules) -> int:
        """They arrive in buffers of torch's pinned allocator, which rounds each up to a power of two and keeps it."""
        largest_block = max(self._offloaded(offload, "gradients", slice(-1)), default=0)
        root = sum(self._offloaded(offload, "gradients", slice(-1, None)))
        return 2 * (BLOCKS_IN_FLIGHT * largest_block + root)

    def _resident(self, offload: OffloadRules, part: Part) -> int:
        total = sum(getattr(unit, part) for unit in self.units)
        return total - sum(self._offloaded(offload, part)) if offload.frees_device else total

    def _quantized_bytes(self, offload: OffloadRules) -> int:
        """The weights of quantised blocks on the device. They are made once, at their final size, and leave no gaps."""
        numbered = enumerate(self.units)
        return sum(
            unit.weights for n, unit in numbered if unit.dequantized_matrix and not offload.offloads(n, "weights")
        )

    def breakdown(self, choice: MemoryChoice, workload: Workload, saving_bytes: int = 0) -> Breakdown:
        state = self._states(self._offload(choice))
        small_activations, large_activations = self._peak_activations(choice, workload)
        from_allocator = small_activations + state.small_transfers
        if self.device_type != "cpu":
            from_allocator += large_activations + state.weights - state.quantized + state.gradients + state.optimizer
        in_passes = Breakdown(
            weights=state.weights,
            gradients=state.gradients,
            optimizer=state.optimizer,
            activations=int(small_activations + large_activations) + workload.batch_bytes,
            transfers=state.small_transfers + state.large_transfers,
            saving=saving_bytes,
            overhead=self.base_bytes + self.kept_bytes + int(_SLACK[self.device_type] * from_allocator),
        )
        outside_passes = self.base_bytes + max(state.before_steps, state.between_steps + saving_bytes)
        return in_passes._replace(transfers=in_passes.transfers + max(0, outside_passes - sum(in_passes)))

    def _peak_activations(self, choice: MemoryChoice, workload: Workload) -> tuple[float, float]:
        """In small tensors, and in large ones."""
        peaks = [peak for each in workload.training for peak in each.phase_peaks(choice.recompute)]
        if self.sharding.shards_state:  # at the very end, the root's gradient is reduced into a buffer of its own
            peaks += [each.after_blocks_backward + [0, self.units[-1].gradients] for each in workload.training]  # noqa: RUF005
        peaks += [peak for each in workload.validation for peak in each.phase_peaks(0)]
        small, large = max(peaks, key=sum)
        return (small, large) if small + large >= workload.generation_bytes else (workload.generation_bytes, 0)

    def _peak_before_steps(self, offload: OffloadRules, weights: int) -> int:
        """That of the frozen encoders, or of loading."""
        # A unit is whole before it is sharded.
        loading = weights
        if self.device_type == "cpu" or self.sharding.layout.processes > 1 or offload.through_fsdp:
            loading += max(unit.gathered + unit.largest for unit in self.units)
        if self.device_type == "cpu":
            loading += self.built_bytes
        return max(self.preparing_bytes, self.kept_bytes + loading)

    def _peak_between_steps(self, offload: OffloadRules, state: int) -> int:
        """An export passes one tensor at a time through two buffers. On a CPU, so does a checkpoint."""
        largest = max(unit.largest_exported for unit in self.units)
        if self.device_type == "cpu":
            largest = max(largest, *(unit.largest for unit in self.units))
        between_steps = state + max(2 * largest, self.sampling_bytes, *(unit.update_scratch for unit in self.units))
        if offload.parts:
            between_steps += _RESIDENT_OFFLOAD_BYTES
        return self.kept_bytes + between_steps

    def transient_bytes(self, choice: MemoryChoice, workload: Workload) -> int:
        """The part of the peak that is in large tensors, which come and go whatever the heap holds."""
        activations = max(large for each in workload.training for _, large in each.phase_peaks(choice.recompute))
        _, transfers = self._transfers(self._offload(choice))
        return int(activations + transfers)

    def _transfers(self, offload: OffloadRules) -> tuple[int, int]:
        """In small tensors, and in large ones."""
        *blocks, root = self.units
        small, large = 0, 0
        for unit in blocks:
            large = max(large, unit.dequantized_matrix if self.device_type == "cpu" else unit.dequantized_stack)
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

    @cached_property
    def _traffic(self) -> Traffic:
        return Traffic.of(self.units)

    def step_seconds(self, choice: MemoryChoice, workload: Workload) -> float:
        state = self._states(self._offload(choice))
        traffic = (
            2 * state.offloaded + workload.micro_batches * state.moved_per_micro_batch
        )  # an update moves all twice
        offloading = traffic / self.timer.speeds.offload_bytes_per_second[choice.offload]
        return self.timer.pass_seconds(self.sharding, self._traffic, choice.recompute, workload) + offloading
