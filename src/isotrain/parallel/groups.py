"""Ranks that work on one pass together, and the collectives between them.

The backward pass of each collective is its adjoint. So where several ranks hold the same activation or weight, each
gets a share of its gradient, and the sum of gradients over all ranks, which every step takes anyway, is the true one.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function


class RankGroup:
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def shares(self, count: int) -> list[range]:
        """Each rank's shard of `count` positions or heads. Their lengths differ by one at most."""
        bounds = [(count * rank + self.size - 1) // self.size for rank in range(self.size + 1)]
        return [range(start, stop) for start, stop in pairwise(bounds)]

    def own(self, count: int) -> slice:
        share = self.shares(count)[self.rank]
        return slice(share.start, share.stop)

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the group, in place and without a gradient."""
        dist.all_reduce(tensor, group=self.group)
        return tensor

    @torch.compiler.disable
    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the group, with a gradient."""
        return _AllReduce.apply(tensor, self)

    def gather(self, shard: Tensor, positions: int) -> Tensor:
        """All `positions` on every rank, from [shard, ...]. The gradient is summed over the group, so a loss that
        every rank computes from the whole is to be divided by the group's size."""
        return self.all_gather(shard, list(map(len, self.shares(positions))))

    @torch.compiler.disable
    def all_gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """The rows of all ranks in turn, with a gradient. Each rank has its number in `counts`."""
        sizes = [count * rows.shape[1:].numel() for count in counts]
        return self._exchange([rows] * self.size, sizes).view(sum(counts), *rows.shape[1:])

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Each rank gets its number in `sent` of these rows. It has a gradient."""
        return _AllToAll.apply(rows, sent, received, self.group)

    def exchange_counts(self, counts: Tensor, total: int) -> tuple[Tensor, list[int], list[int]]:
        """Row r of `counts`, which add up to `total`, goes to rank r. Returns the rows that have come, and the sums of
        those that were sent and received."""
        ones = [1] * self.size
        arrived = self.all_to_all(counts, ones, ones)
        sent, received = torch.stack([counts.sum(1), arrived.sum(1)]).tolist()
        return arrived, sent, received

    def _exchange(self, outgoing: Sequence[Tensor], incoming_sizes: list[int]) -> Tensor:
        flat = torch.cat([x.reshape(x.numel()) for x in outgoing])
        return self.all_to_all(flat, [x.numel() for x in outgoing], incoming_sizes)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: RankGroup) -> Tensor:
        ctx.group = group
        with record_function("communication"):
            return group.sum(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad, ctx.group), None


class _AllToAll(torch.autograd.Function):
    """It only moves rows, so its gradient is the same exchange backwards."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.backwards = received, sent, group
        output = rows.new_empty(sum(received), *rows.shape[1:])
        with record_function("communication"):
            dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.backwards), None, None, None
