"""Sequence parallelism (Ulysses). A rank holds a shard of the positions, except in attention, where it holds all
positions of some heads. Nothing needs to divide, and nothing is padded: the shards and head counts may differ."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from isotrain.parallel.groups import RankGroup

# (query, key, value, the number of the first query head) -> output. Tensors are [positions, ..., heads, dim].
Attend = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class SequenceGroup(RankGroup):
    def sum_for_all(self, tensor: Tensor) -> Tensor:
        """Over the group, with a gradient. Every rank must compute the same loss from the result, and the run must
        divide that loss by the group's size, as it does for a task that `returns_whole_sums`."""
        return _SumForAll.apply(tensor, self)

    def attention(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, positions: int) -> Tensor:
        """Attention over all `positions`, from and to this rank's shard of them: [shard, ..., heads, dim].

        `attend` gets query heads that fall evenly on its key heads. It may be called several times, or never.
        """
        shard_lengths = [len(share) for share in self.shares(positions)]
        heads, per_key = self.shares(query.shape[-2]), query.shape[-2] // key.shape[-2]
        # A key head goes to every rank that has one of its query heads; autograd sums their gradients.
        key_heads = [range(h.start // per_key, (h.stop - 1) // per_key + 1) if h else range(0) for h in heads]
        outgoing = [
            [x[..., share.start : share.stop, :] for x, share in ((query, own), (key, keys), (value, keys))]
            for own, keys in zip(heads, key_heads, strict=True)
        ]
        shapes = [x.shape[1:] for x in outgoing[self.rank]]
        widths = [shape.numel() for shape in shapes]
        packed = [torch.cat([x.flatten(1) for x in three], dim=1) for three in outgoing]
        incoming = self._exchange(packed, [length * sum(widths) for length in shard_lengths])
        columns = incoming.view(positions, sum(widths)).split(widths, dim=1)
        query, key, value = (x.view(positions, *shape) for x, shape in zip(columns, shapes, strict=True))

        own, keys = heads[self.rank], key_heads[self.rank]
        if not own:
            output = value  # empty, but it keeps this rank in the backward pass's exchanges
        elif len(own) == len(keys) * per_key:
            output = attend(query, key, value, own.start)
        else:  # one key head at a time, since repeating them would cost memory
            ends = [own.start, *(head * per_key for head in keys[1:]), own.stop]
            queries = query.split([stop - start for start, stop in pairwise(ends)], dim=-2)
            output = torch.cat(list(map(attend, queries, key.split(1, -2), value.split(1, -2), ends)), dim=-2)

        length, between, dim = shard_lengths[self.rank], output.shape[1:-2], output.shape[-1]
        parts = [torch.Size((length, *between, len(share), dim)) for share in heads]
        sizes = [part.numel() for part in parts]
        returned = self._exchange(output.to(value.dtype).split(shard_lengths), sizes).split(sizes)
        return torch.cat([x.view(part) for x, part in zip(returned, parts, strict=True)], dim=-2)


class _SumForAll(torch.autograd.Function):
    """The gradient of a sum is the sum of all ranks' gradients. Those are equal here, so none has to be sent."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: SequenceGroup) -> Tensor:
        ctx.size = group.size
        with record_function("communication"):
            return group.sum(tensor.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.size, None
