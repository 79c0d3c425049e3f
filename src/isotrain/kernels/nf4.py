"""NF4, in bitsandbytes' format: each value is one of 16 levels, times the largest magnitude in its block of 64.

Two codes share a byte, the first in its high bits. The blocks run over the flattened matrix.
"""

import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.kernels import trust
from isotrain.kernels.grouped_matmul import grouped_matmul, has_grouped_kernel, row_ranges

BLOCK = 64
#: Quantiles of a normal distribution, from the QLoRA paper.
LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
# Values that are converted at a time: what fits a CPU's cache, and what keeps a GPU busy.
_PIECE = {"cpu": 2**18, "cuda": 2**24}


class Quantized(NamedTuple):
    """One matrix. Its last block is filled up with zeros."""

    codes: Tensor  # uint8 [blocks * block / 2]
    scales: Tensor  # fp32 [blocks]
    block: int = BLOCK


@cache
def _level_pairs(device: torch.device) -> Tensor:
    """For each byte, its two levels as one int64, so that one lookup finds both."""
    levels = torch.tensor(LEVELS, dtype=torch.float32)
    return torch.cartesian_prod(levels, levels).view(torch.int64)[:, 0].to(device)


def _pack(codes: Tensor) -> Tensor:
    return (codes[0::2] * 16 + codes[1::2]).to(torch.uint8)


def _count_below(values: Tensor, boundaries: Tensor) -> Tensor:
    """For each value, how many of the boundaries are lower."""
    if values.is_cuda:
        return torch.bucketize(values, boundaries, out_int32=True)
    counts, is_above = torch.zeros_like(values), torch.empty_like(values)
    for boundary in boundaries:  # on a CPU, this is four times as fast as a search
        counts += torch.gt(values, boundary, out=is_above)
    return counts


def quantize(matrix: Tensor, device: torch.device) -> Quantized:
    """The same bits on any device. Only a piece of the matrix is ever held in fp32."""
    levels = torch.tensor(LEVELS, dtype=torch.float32)
    boundaries = ((levels[:-1] + levels[1:]) / 2).to(device)
    values, block_count = matrix.reshape(-1), math.ceil(matrix.numel() / BLOCK)
    codes = torch.empty(block_count * BLOCK // 2, dtype=torch.uint8, device=device)
    scales = torch.empty(block_count, dtype=torch.float32, device=device)
    size = _PIECE[device.type]
    pieces = zip(values.split(size), codes.split(size // 2), scales.split(size // BLOCK), strict=True)
    for piece, own_codes, own_scales in pieces:
        blocks = F.pad(piece.to(device).float(), (0, -len(piece) % BLOCK)).view(-1, BLOCK)
        own_scales.copy_(blocks.abs().amax(1))
        divisors = own_scales.clamp(min=1e-38)[:, None]
        scaled = blocks * divisors.reciprocal()
        if len(piece) % BLOCK:  # bitsandbytes divides a short block, which rounds differently
            scaled[-1] = blocks[-1] / divisors[-1]
        own_codes.copy_(_pack(_count_below(scaled.view(-1), boundaries)))
    return Quantized(codes, scales)


def _blocks_of_part(shape: Sequence[int], rows: slice, columns: slice) -> tuple[int, int]:
    """The size and the count of a part's blocks. A cut through the whole's blocks leaves smaller ones."""
    height, width = shape
    own_rows, own_columns = range(height)[rows], range(width)[columns]
    if len(own_columns) == width:
        block = math.gcd(BLOCK, own_rows.start * width)
    else:
        block = math.gcd(BLOCK, width, own_columns.start, own_columns.stop)
    count = math.ceil(len(own_rows) * len(own_columns) / block)
    return block, count + (count * block) % 2  # codes fill whole bytes


def empty_submatrix(shape: Sequence[int], rows: slice, columns: slice) -> Quantized:
    """On the meta device, with the sizes that `submatrix` gives."""
    block, count = _blocks_of_part(shape, rows, columns)
    codes = torch.empty(count * block // 2, dtype=torch.uint8, device="meta")
    return Quantized(codes, torch.empty(count, dtype=torch.float32, device="meta"), block)


def submatrix(whole: Quantized, shape: Sequence[int], rows: slice, columns: slice) -> Quantized:
    """Exactly the values that this part has in the whole."""
    (height, width), (block, count) = shape, _blocks_of_part(shape, rows, columns)
    unpacked = torch.stack([whole.codes // 16, whole.codes % 16], dim=1).view(-1)
    codes = unpacked[: height * width].view(height, width)[rows, columns].reshape(-1)
    own_rows, own_columns = range(height)[rows], range(width)[columns]
    starts = torch.arange(0, len(codes), block, device=codes.device)
    in_whole = (own_rows.start + starts // len(own_columns)) * width + own_columns.start + starts % len(own_columns)
    scales = F.pad(whole.scales[in_whole // BLOCK], (0, count - len(starts)))
    return Quantized(_pack(F.pad(codes, (0, count * block - len(codes)))), scales, block)


def dequantize(codes: Tensor, scales: Tensor, block: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """One matrix of this shape; or a stack of them, if the codes and the scales have a row for each."""
    stack, codes, scales = codes.shape[:-1], codes.reshape(-1), scales.reshape(-1)
    decode = _decode_by_bitsandbytes if _has_kernel(codes, block, dtype) else _decode
    values = decode(codes, scales, block, dtype).view(*stack, -1)
    return values[..., : math.prod(shape)].reshape(*stack, *shape)


def _decode(codes: Tensor, scales: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    values = torch.empty(len(scales), block, dtype=dtype, device=codes.device)
    size, pairs = _PIECE[codes.device.type], _level_pairs(codes.device)
    pieces = zip(codes.split(size // 2), scales.split(size // block), values.split(size // block), strict=True)
    for own_codes, own_scales, own_values in pieces:
        if dtype == torch.float32 and codes.is_cpu and block > 1:  # in place, and on all threads
            torch.gather(
                pairs.expand(len(own_scales), -1),
                1,
                own_codes.long().view(-1, block // 2),
                out=own_values.view(torch.int64),
            )
            own_values.mul_(own_scales[:, None])
        else:
            levels = pairs.index_select(0, own_codes.int()).view(torch.float32).view(-1, block)
            torch.mul(levels, own_scales[:, None], out=own_values)
    return values


def _decode_by_bitsandbytes(codes: Tensor, scales: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    from bitsandbytes import functional

    state = functional.QuantState(scales, (len(scales), block), blocksize=block, quant_type="nf4", dtype=dtype)
    return functional.dequantize_4bit(codes[:, None], state)


@cache
def _has_bitsandbytes() -> bool:
    return find_spec("bitsandbytes") is not None


def _has_kernel(codes: Tensor, block: int, dtype: torch.dtype) -> bool:
    suits = codes.is_cuda and block == BLOCK and codes.numel() < 2**30  # it counts values in an int32
    return suits and _has_bitsandbytes() and trust.passes("NF4 (from bitsandbytes)", _check_kernel, dtype)


def _check_kernel(dtype: torch.dtype) -> None:
    matrix = trust.sample_values(37, BLOCK)
    quantized = quantize(matrix, matrix.device)
    trust.require_close(_decode_by_bitsandbytes(*quantized, dtype), _decode(*quantized, dtype).float(), 0.0)


@torch.library.custom_op("isotrain::nf4_mm", mutates_args=())
def matmul(
    rows: Tensor, codes: Tensor, scales: Tensor, ends: Tensor | None, block: int, shape: list[int], transposed: bool
) -> Tensor:
    """`rows @ matrix`, or with the matrix `transposed`. With `ends`, a stack of matrices, as in `grouped_matmul`.

    `scales` are fp32, viewed as bytes. As one operator, it keeps no dequantised matrix, even when it is compiled.
    """
    scales = scales.view(torch.float32)

    def matrices(which: Any) -> Tensor:
        found = dequantize(codes[which], scales[which], block, shape, rows.dtype)
        return found.mT if transposed else found

    with torch.autocast(rows.device.type, enabled=False):
        if ends is not None and has_grouped_kernel(rows, shape):
            return grouped_matmul(rows, matrices(...), ends)
        # Before the matrix, which would otherwise leave a hole in the heap below each output.
        output = rows.new_empty(len(rows), shape[0 if transposed else 1])
        if ends is None:
            return torch.mm(rows, matrices(...), out=output)
        for number, own in row_ranges(ends):
            torch.mm(rows[own], matrices(number), out=output[own])
        return output


@matmul.register_fake
def _(rows: Tensor, codes: Tensor, scales: Tensor, ends: Any, block: int, shape: list[int], transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], shape[0 if transposed else 1])


def _keep_codes(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, codes, scales, ends, ctx.block, ctx.shape, ctx.transposed = inputs
    ctx.save_for_backward(codes, scales, ends)


def _rows_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return matmul(grad.contiguous(), *ctx.saved_tensors, ctx.block, ctx.shape, not ctx.transposed), *[None] * 6


matmul.register_autograd(_rows_gradient, setup_context=_keep_codes)
