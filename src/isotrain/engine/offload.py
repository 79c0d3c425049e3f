"""Where each part of the training state lives: on the device, in host memory, or in a mapped file."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.profiler import record_function

from isotrain.config import Memory
from isotrain.data.cache import cache_folder
from isotrain.engine.transfers import GradientCollector, WeightPrefetcher
from isotrain.memory.allocator import HeapGuard
from isotrain.memory.spill import Region, Spill, arena_in_memory, pinned_arena, release_all
from isotrain.parallel.sharding import local

Part = Literal["weights", "gradients", "optimizer"]


def offload_folder(settings: Memory) -> Path:
    return cache_folder() if settings.folder is None else Path(settings.folder).expanduser()


class Offload:
    """Units are numbered as `blocks` are, and the root follows. Parts move in order: the optimizer state of each unit,
    and then the weights and gradients of each."""

    def __init__(self, settings: Memory, device: torch.device, blocks: Sequence[str], heap_limit: int | None) -> None:
        self.tier, self.guard = settings.offload, HeapGuard(heap_limit)
        self._numbers, self.root = {name: number for number, name in enumerate(blocks)}, len(blocks)
        named: dict[int | str, int] = {"auto": 2 * (self.root + 1), "optimizer": self.root + 1}
        asked = named.get(settings.offload_parts) or int(settings.offload_parts)
        self.parts = asked if self.tier in ("cpu", "disk") else 0
        #: FSDP brings weights to the device, and their gradients back. A CPU computes on a mapped file where it is.
        self.through_fsdp = self.moves(0, "weights") and (self.tier == "cpu" or device.type != "cpu")
        self.pinned = self.tier == "cpu" and device.type == "cuda"
        self._spill = Spill(offload_folder(settings), "memory.folder") if self.parts and self.tier == "disk" else None
        self._regions: dict[tuple[int, Part], Region] = {}
        overlaps = self.pinned and self.through_fsdp
        self._collector = GradientCollector() if overlaps else None
        self._prefetcher = WeightPrefetcher() if overlaps else None

    @property
    def watches_passes(self) -> bool:
        return self.guard.limit is not None or self.moves(0, "weights")

    def unit_of(self, name: str) -> int:
        """Of a module or a parameter."""
        while name and name not in self._numbers:
            name = name.rpartition(".")[0]
        return self._numbers.get(name, self.root)

    def moves(self, unit: int, part: Part) -> bool:
        return unit + (0 if part == "optimizer" else self.root + 1) < self.parts

    def _allocator(self, unit: int, part: Part, sizes: Iterable[int]) -> Callable[[Sequence[int], torch.dtype], Tensor]:
        if self.pinned and part != "gradients":  # only the host touches the sums of gradients
            return pinned_arena(sizes).take
        if self._spill is None or not self.moves(unit, part):
            return arena_in_memory(sizes).take
        self._regions[unit, part] = self._spill.region(sizes)
        return self._regions[unit, part].take

    def zeros_like(self, unit: int, part: Part, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Sharded as the parameters are."""
        if not self.moves(unit, part) and not all(parameter.is_cpu for parameter in parameters):
            return [torch.zeros_like(parameter) for parameter in parameters]
        allocate, zeros = self._allocator(unit, part, (local(p).nbytes for p in parameters)), []
        for parameter in parameters:
            zeros.append(tensor := torch.empty_like(parameter, device="cpu"))
            with torch.no_grad():
                shard: Any = tensor.to_local() if isinstance(tensor, DTensor) else tensor
                shard.set_(allocate(shard.shape, shard.dtype))
        return zeros

    @contextmanager
    def storing(self, unit: int, parameters: Iterable[Tensor], shards: int) -> Iterator[Callable[..., Tensor] | None]:
        """While a unit's weights are placed and sharded. Yields what makes their tensors, unless FSDP will."""
        if (self._spill is None and not self.pinned) or not self.moves(unit, "weights"):
            yield None
            return
        rows = [(len(torch.atleast_1d(p)), p.numel()) for p in parameters if p.numel()]
        allocate = self._allocator(unit, "weights", (4 * math.ceil(n / (shards or 1)) * size // n for n, size in rows))
        with _ShardsFrom(allocate):
            yield None if shards else allocate
        self._each([unit], ["weights"], Region.release)

    def overlap_transfers(self, unit: int, module: nn.Module, parameters: Iterable[nn.Parameter], shards: int) -> None:
        """Once the unit has been sharded."""
        if self._collector is None or self._prefetcher is None or not self.moves(unit, "weights"):
            return
        assert isinstance(module, FSDPModule)
        self._collector.add(module, parameters)
        if shards == 1 and unit != self.root:
            self._prefetcher.add(unit, module)

    def collecting_gradients(self) -> AbstractContextManager[None]:
        """Around one backward pass."""
        return nullcontext() if self._collector is None else self._collector.collecting()

    def visit(self, unit: int, backward: bool) -> None:
        """A pass has reached this unit: what it has left goes back, and what it will reach next is read."""
        self.guard.check()
        if self._prefetcher is not None:
            self._prefetcher.visit(unit, backward)
        if not self._regions or not self.moves(0, "weights"):
            return
        self._each(set(range(self.root + 1)) - {unit}, ("weights", "gradients"), Region.release)
        self._each([(unit + (-1 if backward else 1)) % (self.root + 1)], ("weights", "gradients"), Region.read_ahead)

    def after_pass(self) -> None:
        self.guard.check()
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
        for key in [(unit, part) for unit in units for part in parts]:
            if key in self._regions:
                with record_function("offload"):
                    action(self._regions[key])


class _ShardsFrom(TorchFunctionMode):
    """FSDP makes each padded shard with `new_zeros`. One that is put in its place later, it copies into memory."""

    def __init__(self, allocate: Callable[[Sequence[int], torch.dtype], Tensor]) -> None:
        super().__init__()
        self._allocate = allocate

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.new_zeros and not kwargs and not args[0].is_meta:
            return self._allocate(args[1], args[0].dtype)
        return func(*args, **(kwargs or {}))
