"""The layers that our diffusion transformers share. Each can initialise itself alone, by `reset_parameters`."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.kernels.fused import tanh_gelu

# CUDA's attention kernels launch a block for each head, along an axis of this length.
_MOST_HEADS = 65535
# They also pad each sequence to 128 in fp32 buffers. Over a clip's few frames, plain products are smaller and faster.
_SHORT = 32


class Group(Protocol):
    """Ranks that each hold a shard of a sample's positions, on the first axis of the tensors below."""

    def own(self, count: int) -> slice: ...

    def gather(self, shard: Tensor, positions: int) -> Tensor: ...

    def attention(
        self,
        attend: Callable[[Tensor, Tensor, Tensor, int], Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        positions: int,
    ) -> Tensor: ...


class Linear(nn.Linear):
    """Its weight starts Xavier-uniform, or normal with the given `deviation`, which may be 0."""

    def __init__(self, inputs: int, outputs: int, deviation: float | None = None, bias: bool = True) -> None:
        self.deviation = deviation
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        if self.deviation is None:
            nn.init.xavier_uniform_(self.weight)
        else:
            nn.init.normal_(self.weight, std=self.deviation)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Mlp(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, last: float | None = None) -> None:
        super().__init__()
        self.fc1, self.fc2 = Linear(inputs, hidden), Linear(hidden, outputs, last)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(tanh_gelu(self.fc1(x)))


class ScalarEmbedder(nn.Module):
    """For timesteps and frame rates. The angles are in fp32: bf16 can't tell 998 from 999."""

    def __init__(self, width: int, first: float | None = None, last: float | None = None) -> None:
        super().__init__()
        self.mlp = nn.Sequential(Linear(256, width, first), nn.SiLU(), Linear(width, width, last))

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        # On the CPU for every device: timesteps magnify a last bit that another `exp` would round differently.
        frequencies = torch.exp(-math.log(10000) * torch.arange(128, dtype=torch.float32) / 128)
        angles = values.float()[..., None] * frequencies.to(values.device, non_blocking=True)
        return self.mlp(torch.cat([angles.cos(), angles.sin()], -1).to(dtype)).to(dtype)


def sinusoids(coordinates: Tensor, width: int) -> Tensor:
    """[n] to [n, width]: the sines, then the cosines."""
    steps = torch.arange(width // 2, dtype=torch.float32, device=coordinates.device)
    angles = coordinates.float()[:, None] * 10000 ** (-steps / (width // 2))
    return torch.cat([angles.sin(), angles.cos()], -1)


def grid_positions(rows: Tensor, columns: Tensor, width: int) -> Tensor:
    """[rows · columns, width], row by row. The column takes the first half of the channels."""
    across, down = torch.broadcast_tensors(sinusoids(columns, width // 2), sinusoids(rows, width // 2)[:, None])
    return torch.cat([across, down], -1).flatten(0, 1)


def modulate(z: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(z, z.shape[-1:], eps=1e-6), 1 + scale)


def survivors(like: Tensor, p: float) -> Tensor:
    """For each sample of `like`, 0 with probability `p` and 1/(1 - p) otherwise. It is drawn by `F.dropout`, which the
    trainer keys by sample, so that it is the same on any layout."""
    return F.dropout(like.new_ones(len(like), *[1] * (like.ndim - 1)), p)


def attend(query: Tensor, key: Tensor, value: Tensor, real_keys: Tensor | None = None) -> Tensor:
    """Tensors are [batch, length, heads, dim]; `real_keys` is [batch, key length]."""
    if not query.numel():  # a rank without positions still has to reach every weight, and every exchange
        return query + (key.sum() + value.sum())
    if query.is_cuda and real_keys is None and query.shape[1] <= _SHORT and key.shape[1] <= _SHORT:
        scores = torch.einsum("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).to(value.dtype), value)
    if query.shape[2] > _MOST_HEADS:
        parts = zip(*(x.split(_MOST_HEADS, 2) for x in (query, key, value)), strict=True)
        return torch.cat([attend(q, k, v, real_keys) for q, k, v in parts], 2)
    mask = None if real_keys is None else real_keys[:, None, None]
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)


@torch.compiler.disable
def attend_across(
    group: Group, positions: int, query: Tensor, key: Tensor, value: Tensor, real_keys: Tensor | None = None
) -> Tensor:
    """`attend`, where the length of all three is this rank's shard of `positions`."""

    def some_heads(query: Tensor, key: Tensor, value: Tensor, first_head: int) -> Tensor:
        return attend(query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1), real_keys).transpose(0, 1)

    query, key, value = (x.transpose(0, 1) for x in (query, key, value))
    return group.attention(some_heads, query, key, value, positions).transpose(0, 1)
