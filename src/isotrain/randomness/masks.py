"""Dropout masks as a hash of each element's coordinates.

Such a mask needs no generator state, is the same on CPU and CUDA, and any slice of it can be made alone.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from isotrain.kernels import operators, trust
from isotrain.randomness.keys import derive

#: The keys of this many indices are kept. Those of a longer dimension are computed each time.
MOST_INDICES = 2**17
#: How many dropout calls in a block, and how many dimensions in each, compiled code has salts for.
MOST_SITES, MOST_DEPTHS = 32, 4
_CPU = torch.device("cpu")


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _mix_high_bits(x: Tensor) -> Tensor:
    """In place. Enough for a comparison with a threshold, which reads the high bits."""
    x *= _int32(0x85EBCA6B)
    x ^= (x >> 15).bitwise_and_(0x1FFFF)  # the shift of an int32 drags its sign along
    x *= _int32(0xC2B2AE35)
    return x


def _mix(x: Tensor) -> Tensor:
    x = _mix_high_bits(x ^ ((x >> 16) & 0xFFFF))
    return x ^ ((x >> 16) & 0xFFFF)


def _mixed_indices(count: int) -> Tensor:
    return _mix(torch.arange(count, dtype=torch.int32))


def _index_keys(count: int, salt: int, device: torch.device) -> Tensor:
    return _mix(_mixed_indices(count) ^ _int32(salt)).to(device, non_blocking=True)


_cached_index_keys = lru_cache(maxsize=4096)(_index_keys)


def _salt(site: int, depth: int) -> int:
    return _int32(derive(site, depth) if depth else site)


def site_key(block: str, call: int) -> int:
    """A call site is a block's name and the count of dropout calls so far in that block."""
    return derive(block, call)


class Salts(NamedTuple):
    """Call sites as tensors. To compiled code they are inputs, so all blocks share one graph."""

    values: Tensor  # [sites, depths] for a block, or [depths] for one site
    mixed_indices: Tensor


Site = int | Salts


@lru_cache
def _mixed_indices_on(device: torch.device) -> Tensor:
    return _mixed_indices(MOST_INDICES).to(device)


def block_salts(block: str, device: torch.device) -> Salts:
    sites = [site_key(block, call) for call in range(1, MOST_SITES + 1)]
    values = torch.tensor([[_salt(site, depth) for depth in range(MOST_DEPTHS)] for site in sites], dtype=torch.int32)
    return Salts(values.to(device), _mixed_indices_on(device))


def index_keys(site: Site, depth: int, count: int, device: torch.device) -> Tensor:
    """A key for each index along one dimension. Depth 0 is the heads, and depth 1 the dimension after the rows."""
    if isinstance(site, Salts):
        return _mix(site.mixed_indices[:count] ^ site.values[depth])
    if count > MOST_INDICES:
        return _index_keys(count, _salt(site, depth), device)
    rounded = 1 << max(count - 1, 0).bit_length()  # lengths vary from batch to batch
    return _cached_index_keys(rounded, _salt(site, depth), device)[:count]


def sample_keys(keys: Sequence[int]) -> Tensor:
    """One row key for each sample of a batch."""
    return torch.tensor([_int32(key) for key in keys], dtype=torch.int32)


def token_keys(key: int, length: int) -> Tensor:
    """One row key for each position of a sample."""
    return _mix(_index_keys(length, key, _CPU) ^ _int32(key >> 32))


def uniform_by_keys(low: Tensor, high: Tensor, position: Tensor, count: int) -> Tensor:
    """[rows, count] in float64, strictly between 0 and 1, from the int32 halves of each row's key and a position."""
    rows = _mix(_mix(low ^ _mix(position.int())) ^ high)
    words = _mix(rows[:, None] ^ index_keys(0, 1, count, low.device))
    return (words.double() + (2**31 + 0.5)) / 2**32


def head_row_keys(site: Site, rows: Tensor, heads: int, first_head: int = 0) -> Tensor:
    """[heads, rows]."""
    return index_keys(site, 0, first_head + heads, rows.device)[first_head:, None] ^ rows


def threshold(p: float) -> int:
    """An element is kept if its hash is at least this."""
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def keep_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def drop(
    x: Tensor, p: float, site: Site, rows: Tensor, axis: int = -2, first_head: int = 0, first_column: int = 0
) -> Tensor:
    """Dropout on `x`, whose dimension `axis` runs over `rows`.

    The dimensions before `axis` count as one, the heads, numbered from `first_head`. So [T, W] and [1, T, W] get the
    same mask, and so do [H, T, T] and [1, H, T, T]. The last dimension is numbered from `first_column`.
    """
    axis %= x.ndim
    keys = head_row_keys(site, rows, math.prod(x.shape[:axis]), first_head)
    for depth in range(1, x.ndim - axis):
        is_last = axis + depth == x.ndim - 1
        first = first_column if is_last else 0
        column_keys = index_keys(site, depth, first + x.shape[axis + depth], x.device)[first:]
        if is_last and _has_kernel(x):
            matrix = x.reshape(-1, x.shape[-1])
            return operators.dropout(matrix, keys.flatten(), column_keys, threshold(p), keep_scale(p)).view(x.shape)
        keys = _mix(keys)[..., None] ^ column_keys
    return _masked(x, keys.view(x.shape), p)


def drop_by_keys(x: Tensor, p: float, row_keys: Tensor, column_keys: Tensor) -> Tensor:
    """For a matrix whose columns aren't in order. The keys broadcast to its shape."""
    return _masked(x, _mix(row_keys) ^ column_keys, p)


def _masked(x: Tensor, keys: Tensor, p: float) -> Tensor:
    kept = _mix_high_bits(keys) >= threshold(p)
    if x.is_cuda:
        return torch.ops.aten.native_dropout_backward(x, kept, keep_scale(p))  # x * kept * scale, in one kernel
    return (x * kept).mul_(keep_scale(p))  # on a CPU, masked_fill takes several times as long


def _has_kernel(x: Tensor) -> bool:
    if not x.is_cuda or torch.compiler.is_compiling():  # the compiler fuses the plain operations into their neighbours
        return False
    fits = x.numel() > 0 and x.shape[-1] <= MOST_INDICES and x.dtype != torch.float64
    return fits and trust.has_ampere_features() and trust.passes("dropout", _check_kernel)


def _check_kernel() -> None:
    x, site, p = trust.sample_values(37, 304), derive("check"), 0.3
    row_keys, column_keys = token_keys(site, len(x)).cuda(), index_keys(site, 1, x.shape[1], x.device)
    actual = operators.dropout(x, row_keys, column_keys, threshold(p), keep_scale(p))
    trust.require_close(actual, drop_by_keys(x, p, row_keys[:, None], column_keys), 1e-6)
