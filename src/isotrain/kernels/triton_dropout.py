"""Keyed dropout in one pass over the tensor, with the hash of `randomness/masks.py`. No mask is stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048


@triton.jit
def _mix_high_bits(x: tl.tensor) -> tl.tensor:
    x *= 0x85EBCA6B - 2**32
    x ^= (x >> 15) & 0x1FFFF
    return x * (0xC2B2AE35 - 2**32)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = _mix_high_bits(x ^ ((x >> 16) & 0xFFFF))
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def is_kept(mixed_row_keys: tl.tensor, column_keys: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return _mix_high_bits(mixed_row_keys ^ column_keys) >= threshold


@triton.jit(do_not_specialize=["height", "threshold"])
def _dropout(
    source: tl.tensor,
    target: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < height) & (columns < width)
    own_rows = mix(tl.load(row_keys + rows, rows < height))
    kept = is_kept(own_rows, tl.load(column_keys + columns, columns < width), threshold)
    x = tl.load(source + rows * width + columns, inside).to(tl.float32)
    tl.store(target + rows * width + columns, tl.where(kept, x * scale, 0.0), inside)


def dropout(x: Tensor, row_keys: Tensor, column_keys: Tensor, threshold: int, scale: float) -> Tensor:
    height, width = x.shape
    columns = 256 if width > 64 else 64
    rows = _TILE // columns
    output = torch.empty_like(x)
    grid = triton.cdiv(height, rows), triton.cdiv(width, columns)
    _dropout[grid](x, output, row_keys, column_keys, height, width, threshold, scale, rows, columns)
    return output
