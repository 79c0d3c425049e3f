"""Work on whole matrices that lie in shards. Each matrix goes to one rank, which sends every rank its part back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from isotrain.parallel.layout import Layout
from isotrain.parallel.shards import WHOLE, Split, holds_first_copy, local_slices

# Small matrices of one shape are stacked up to this size, so that a GPU gets a few large kernels.
_STACK_ELEMENTS = 2**21


def matrices_at_once(shape: Sequence[int]) -> int:
    """How many matrices of a parameter of this shape one rank works on at a time."""
    return max(1, _STACK_ELEMENTS // (shape[-2] * shape[-1]))


class _Part(NamedTuple):
    """What one rank holds of a matrix."""

    slices: tuple[slice, ...]
    shape: tuple[int, ...]
    #: False if another rank with the same part sends it.
    is_sent: bool


@lru_cache(256)
def _parts(shape: torch.Size, layout: Layout, split: Split) -> list[_Part]:
    parts = []
    for rank in range(layout.processes):
        its_layout = replace(layout, rank=rank)
        slices = local_slices(shape, its_layout, split)
        sizes = tuple(len(range(size)[own]) for size, own in zip(shape, slices, strict=True))
        parts.append(_Part(slices, sizes, holds_first_copy(its_layout, split)))
    return parts


@dataclass(frozen=True)
class MatrixSharing:
    layout: Layout = Layout()  # noqa: RUF009 (it is frozen)
    split: Split = WHOLE
    #: Where the work is done, if the shards may be elsewhere.
    device: torch.device | None = None

    def round_size(self, shape: torch.Size) -> int:
        """How many matrices `map` should get at a time, so that every rank has work, and none too much."""
        return self.layout.processes * matrices_at_once(shape)

    def map(self, function: Callable[[Tensor], Tensor], shards: Tensor, shape: torch.Size) -> Tensor:
        """`shards` is a stack of this rank's parts of matrices of this `shape`, and so is the result.

        `function` gets a stack of whole ones, and keeps its shape. All ranks call this together.
        """
        home, shards = shards.device, shards.to(self.device)
        if self.layout.processes == 1:
            return function(shards).to(home)
        parts, rank, ranks = _parts(shape, self.layout, self.split), self.layout.rank, self.layout.processes
        counts = [len(range(owner, len(shards), ranks)) for owner in range(ranks)]
        of_own_shards = [count * shards.shape[1:].numel() for count in counts]
        of_own_matrices = [counts[rank] * math.prod(part.shape) for part in parts]

        sent = of_own_shards if parts[rank].is_sent else [0] * ranks
        received = [size if part.is_sent else 0 for size, part in zip(of_own_matrices, parts, strict=True)]
        arrived = _all_to_all(shards.flatten()[: sum(sent)], sent, received)
        whole = shards.new_empty(counts[rank], *shape)
        for part, values in zip(parts, arrived.split(received), strict=True):
            if part.is_sent:
                whole[:, *part.slices] = values.view(counts[rank], *part.shape)
        del arrived
        if counts[rank]:
            whole = function(whole)
        return self._scatter(whole, parts, of_own_matrices, of_own_shards).view_as(shards).to(home)

    def _scatter(self, whole: Tensor, parts: list[_Part], sent: list[int], received: list[int]) -> Tensor:
        """Each replica of the model needs all of the results. They take turns, or the buffer would hold a copy for
        each. In a turn, every replica sends to another one."""
        size = sum(part.is_sent for part in parts)
        replicas = [range(start, start + size) for start in range(0, len(parts), size)]
        results, own = whole.new_empty(sum(received)), self.layout.rank // size
        by_replica = results.split([sum(received[rank] for rank in replica) for replica in replicas])
        for turn in range(len(replicas)):
            targets, source = replicas[(own + turn) % len(replicas)], (own - turn) % len(replicas)
            outgoing = torch.cat([whole[:, *parts[rank].slices].flatten() for rank in targets])
            _all_to_all(outgoing, _only(sent, targets), _only(received, replicas[source]), by_replica[source])
        return results


def _only(sizes: list[int], ranks: range) -> list[int]:
    return [size if rank in ranks else 0 for rank, size in enumerate(sizes)]


def _all_to_all(values: Tensor, sent: list[int], received: list[int], into: Tensor | None = None) -> Tensor:
    """Over all ranks. Nothing is summed: the gradients are whole sums already."""
    arrived = values.new_empty(sum(received)) if into is None else into
    with record_function("communication"):
        dist.all_to_all_single(arrived, values, received, sent)
    return arrived
