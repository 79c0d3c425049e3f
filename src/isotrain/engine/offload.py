"""Where each part of the training state lives: on the device, in host memory, or in a mapped file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.profiler import record_function

from isotrain.caching import cache_folder
from isotrain.config.sections import Memory
from isotrain.engine.plan import MemoryChoice, Tier
from isotrain.engine.transfers import GradientCollector, WeightPrefetcher
from isotrain.memory.allocator import HeapTrimmer
from isotrain.memory.spill import Region, Spill, arena_in_memory, pinned_arena, release_all
from isotrain.parallel.shards import local_tensor

Part = Literal["weights", "gradients", "optimizer"]
Allocate = Callable[[Sequence[int], torch.dtype], Tensor]


def offload_folder(settings: Memory) -> Path:
    return cache_folder() if settings.folder is None else Path(settings.folder).expanduser()


@dataclass(frozen=True)
class OffloadRules:
    """What `memory.offload_parts` means. `Offload` follows these rules, and the memory forecast asks them.

    Units are numbered as the blocks are, and the root comes last. Parts are offloaded in this order: the optimizer
    state of each unit, and then the weights and gradients of each unit.
    """

    tier: Tier
    parts: int
    units: int
    device_type: str

    @classmethod
    def of(cls, choice: MemoryChoice, units: int, device_type: str) -> "OffloadRules":
        parts = units if choice.offload_parts == "optimizer" else min(choice.offload_parts, 2 * units)
        return cls(choice.offload, parts, units, device_type)

    def offloads(self, unit: int, part: Part) -> bool:
        position = unit if part == "optimizer" else self.units + unit
        return position < self.parts

    @property
    def offloads_weights(self) -> bool:
        return self.offloads(0, "weights")

    @property
    def through_fsdp(self) -> bool:
        """FSDP brings weights to the device, and their gradients back. A CPU computes on a mapped file where it is."""
        return self.offloads_weights and (self.tier == "cpu" or self.device_type != "cpu")

    @property
    def pinned(self) -> bool:
        return self.tier == "cpu" and self.device_type == "cuda"

    @property
    def frees_device(self) -> bool:
        """Where the device is the host, offloading to the host frees nothing."""
        return not (self.tier == "cpu" and self.device_type == "cpu")


class Offload:
    def __init__(self, rules: OffloadRules, settings: Memory, blocks: Sequence[str], heap_limit: int | None) -> None:
        self.rules, self.trimmer = rules, HeapTrimmer(heap_limit)
        self._numbers = {name: number for number, name in enumerate(blocks)}
        self._root = len(blocks)
        on_disk = rules.tier == "disk" and rules.parts > 0
        self._spill = Spill(offload_folder(settings), "memory.folder") if on_disk else None
        self._regions: dict[tuple[int, Part], Region] = {}
        overlaps = rules.pinned and rules.through_fsdp
        self._collector = GradientCollector() if overlaps else None
        self._prefetcher = WeightPrefetcher() if overlaps else None

    @property
    def watches_passes(self) -> bool:
        return self.trimmer.limit is not None or self.rules.offloads_weights

    def unit_of(self, name: str) -> int:
        """The number of the unit that holds this module or parameter."""
        while name and name not in self._numbers:
            name = name.rpartition(".")[0]
        return self._numbers.get(name, self._root)

    def _allocator(self, unit: int, part: Part, sizes: Iterable[int]) -> Allocate:
        if self.rules.pinned and part != "gradients":  # only the host touches the sums of gradients
            return pinned_arena(sizes).take
        if self._spill is None or not self.rules.offloads(unit, part):
            return arena_in_memory(sizes).take
        self._regions[unit, part] = self._spill.region(sizes)
        return self._regions[unit, part].take

    def zeros_like(self, unit: int, part: Part, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Sharded as the parameters are."""
        if not self.rules.offloads(unit, part) and not all(parameter.is_cpu for parameter in parameters):
            return [torch.zeros_like(parameter) for parameter in parameters]
        allocate = self._allocator(unit, part, (local_tensor(parameter).nbytes for parameter in parameters))
        zeros = [torch.empty_like(parameter, device="cpu") for parameter in parameters]
        with torch.no_grad():
            for tensor in zeros:
                shard: Any = tensor.to_local() if isinstance(tensor, DTensor) else tensor
                shard.set_(allocate(shard.shape, shard.dtype))
        return zeros

    @contextmanager
    def storing_weights(self, unit: int, sizes: Iterable[int], uses_fsdp: bool) -> Iterator[Allocate | None]:
        """While a unit's weights are placed and sharded, into these sizes in bytes.

        Yields what allocates them, unless FSDP will.
        """
        has_own_memory = self._spill is not None or self.rules.pinned
        if not has_own_memory or not self.rules.offloads(unit, "weights"):
            yield None
            return
        allocate = self._allocator(unit, "weights", sizes)
        with _AllocateShardsWith(allocate):
            yield None if uses_fsdp else allocate
        self._each([unit], ["weights"], Region.release)

    def overlap_transfers(
        self, unit: int, module: nn.Module, parameters: Iterable[nn.Parameter], prefetches: bool
    ) -> None:
        """Call this once FSDP has been applied to the module, which is the unit or a part of it."""
        if self._collector is None or self._prefetcher is None or not self.rules.offloads(unit, "weights"):
            return
        assert isinstance(module, FSDPModule)
        self._collector.add(module, parameters)
        if prefetches and unit != self._root:
            self._prefetcher.add(unit, module)

    def collecting_gradients(self) -> AbstractContextManager[None]:
        """Around one backward pass."""
        return nullcontext() if self._collector is None else self._collector.collecting()

    def enter_unit(self, unit: int, backward: bool) -> None:
        """A pass has reached this unit. The pages of the others are released, and the next one is read ahead."""
        self.trimmer.check()
        if self._prefetcher is not None:
            self._prefetcher.visit(unit, backward)
        if not self._regions or not self.rules.offloads_weights:
            return
        others = set(range(self.rules.units)) - {unit}
        following = (unit - 1 if backward else unit + 1) % self.rules.units
        self._each(others, ("weights", "gradients"), Region.release)
        self._each([following], ("weights", "gradients") if backward else ("weights",), Region.read_ahead)

    def before_backward(self) -> None:
        """The output layer is about to add to its gradient, and doesn't need its weights for that."""
        self._each([self._root], ["weights"], Region.release)

    def after_pass(self) -> None:
        self.trimmer.check()
        if self._prefetcher is not None:
            self._prefetcher.end_pass()
        if self._regions:
            with record_function("offload"):
                release_all()

    def read_ahead(self, unit: int, parts: Sequence[Part]) -> None:
        self._each([unit], parts, Region.read_ahead)

    def release(self, unit: int) -> None:
        self._each([unit], ("weights", "gradients", "optimizer"), Region.release)

    def _each(self, units: Iterable[int], parts: Sequence[Part], action: Callable[[Region], None]) -> None:
        for unit in units:
            for part in parts:
                if (unit, part) in self._regions:
                    with record_function("offload"):
                        action(self._regions[unit, part])


class _AllocateShardsWith(TorchFunctionMode):
    """FSDP makes each padded shard with `new_zeros`. It would copy a shard that we replaced later back into memory."""

    def __init__(self, allocate: Allocate) -> None:
        super().__init__()
        self._allocate = allocate

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.new_zeros and not kwargs and not args[0].is_meta:
            return self._allocate(args[1], args[0].dtype)
        return func(*args, **(kwargs or {}))
