"""Causal attention over packed samples by FlashAttention's method, with what torch's kernel lacks: keyed dropout and a
soft cap. A program takes one tile of one head of one sample. Nothing is summed atomically, so results repeat exactly.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from isotrain.kernels.triton_cross_entropy import tanh
from isotrain.kernels.triton_dropout import is_kept, mix

_NO_WINDOW = 2**30
# The score of a hidden key. It is finite, so that a tile that a window hides entirely gives no NaN.
_HIDDEN = tl.constexpr(-1e30)
_VARYING = ["tokens", "window", "threshold"]


class Settings(NamedTuple):
    bounds: Tensor
    row_keys: Tensor | None
    column_keys: Tensor | None
    longest: int
    window: int | None
    scale: float
    softcap: float | None
    threshold: int
    keep_scale: float


@triton.jit
def _tile(
    base: tl.tensor,
    start: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of some positions of one head in a [tokens, HEADS, DIM] tensor, and which of them exist."""
    channels = tl.arange(0, PADDED_DIM)[None, :]
    first = base + (start.to(tl.int64) * HEADS + head) * DIM
    return first + positions[:, None] * (HEADS * DIM) + channels, (positions[:, None] < length) & (channels < DIM)


@triton.jit
def _load(
    base: tl.tensor,
    start: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    addresses, exists = _tile(base, start, positions, length, head, HEADS, DIM, PADDED_DIM)
    return tl.load(addresses, exists, 0.0)


@triton.jit
def _scores(
    products: tl.tensor,
    distance: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The masked scores, and their derivative by the products of queries and keys."""
    scores = products * scale
    slope = scale
    if CAPPED:
        squashed = tanh(scores / softcap)
        scores = squashed * softcap
        slope = scale * (1 - squashed * squashed)
    return tl.where((distance >= 0) & (distance < window), scores, _HIDDEN), slope


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    log_sum_exp: tl.tensor,
    bounds: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
    CAPPED: tl.constexpr,
    DROPS: tl.constexpr,
) -> None:
    first_row, head = tl.program_id(0) * TILE, tl.program_id(1)
    start = tl.load(bounds + tl.program_id(2))
    length = tl.load(bounds + tl.program_id(2) + 1) - start
    if first_row >= length:
        return
    rows, key_head = first_row + tl.arange(0, TILE), head // (HEADS // KEY_HEADS)
    by_row = head * tokens + start + rows
    q = _load(query, start, rows, length, head, HEADS, DIM, PADDED_DIM)
    if DROPS:
        own_keys = mix(tl.load(row_keys + by_row, rows < length, 0))

    largest = tl.full([TILE], _HIDDEN, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    weighted = tl.zeros([TILE, PADDED_DIM], tl.float32)
    for first_column in range(tl.maximum(first_row - window + 1, 0) // TILE * TILE, first_row + 1, TILE):
        columns = first_column + tl.arange(0, TILE)
        k = _load(key, start, columns, length, key_head, KEY_HEADS, DIM, PADDED_DIM)
        v = _load(value, start, columns, length, key_head, KEY_HEADS, DIM, PADDED_DIM)
        scores, _ = _scores(tl.dot(q, tl.trans(k)), rows[:, None] - columns[None, :], window, scale, softcap, CAPPED)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = total * shrink + tl.sum(weights, 1)
        if DROPS:
            other_keys = tl.load(column_keys + columns, columns < length, 0)
            weights = tl.where(is_kept(own_keys[:, None], other_keys[None, :], threshold), weights, 0.0)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * shrink[:, None])
        largest = new_largest

    addresses, exists = _tile(output, start, rows, length, head, HEADS, DIM, PADDED_DIM)
    tl.store(addresses, weighted * (keep_scale / total)[:, None], exists)
    tl.store(log_sum_exp + by_row, largest + tl.log(total), rows < length)


@triton.jit(do_not_specialize=_VARYING)
def _query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    output_grad: tl.tensor,
    log_sum_exp: tl.tensor,
    deltas: tl.tensor,
    query_grad: tl.tensor,
    bounds: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
    CAPPED: tl.constexpr,
    DROPS: tl.constexpr,
) -> None:
    """Also writes `deltas`: each row's output times its gradient, the term that softmax's gradient subtracts."""
    first_row, head = tl.program_id(0) * TILE, tl.program_id(1)
    start = tl.load(bounds + tl.program_id(2))
    length = tl.load(bounds + tl.program_id(2) + 1) - start
    if first_row >= length:
        return
    rows, key_head = first_row + tl.arange(0, TILE), head // (HEADS // KEY_HEADS)
    by_row = head * tokens + start + rows
    q = _load(query, start, rows, length, head, HEADS, DIM, PADDED_DIM)
    out = _load(output, start, rows, length, head, HEADS, DIM, PADDED_DIM)
    out_grad = _load(output_grad, start, rows, length, head, HEADS, DIM, PADDED_DIM)
    delta = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), 1)
    tl.store(deltas + by_row, delta, rows < length)
    normaliser = tl.load(log_sum_exp + by_row, rows < length, float("inf"))
    if DROPS:
        own_keys = mix(tl.load(row_keys + by_row, rows < length, 0))

    q_grad = tl.zeros([TILE, PADDED_DIM], tl.float32)
    for first_column in range(tl.maximum(first_row - window + 1, 0) // TILE * TILE, first_row + 1, TILE):
        columns = first_column + tl.arange(0, TILE)
        k = _load(key, start, columns, length, key_head, KEY_HEADS, DIM, PADDED_DIM)
        v = _load(value, start, columns, length, key_head, KEY_HEADS, DIM, PADDED_DIM)
        distance = rows[:, None] - columns[None, :]
        scores, slope = _scores(tl.dot(q, tl.trans(k)), distance, window, scale, softcap, CAPPED)
        weights_grad = tl.dot(out_grad, tl.trans(v))
        if DROPS:
            other_keys = tl.load(column_keys + columns, columns < length, 0)
            kept = is_kept(own_keys[:, None], other_keys[None, :], threshold)
            weights_grad = tl.where(kept, weights_grad * keep_scale, 0.0)
        products_grad = tl.exp(scores - normaliser[:, None]) * (weights_grad - delta[:, None]) * slope
        q_grad = tl.dot(products_grad.to(k.dtype), k, q_grad)

    addresses, exists = _tile(query_grad, start, rows, length, head, HEADS, DIM, PADDED_DIM)
    tl.store(addresses, q_grad, exists)


@triton.jit(do_not_specialize=_VARYING)
def _key_and_value_gradients(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output_grad: tl.tensor,
    log_sum_exp: tl.tensor,
    deltas: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    bounds: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
    CAPPED: tl.constexpr,
    DROPS: tl.constexpr,
) -> None:
    """Its tiles of scores are transposed: [keys, queries]."""
    first_column, key_head = tl.program_id(0) * TILE, tl.program_id(1)
    start = tl.load(bounds + tl.program_id(2))
    length = tl.load(bounds + tl.program_id(2) + 1) - start
    if first_column >= length:
        return
    columns = first_column + tl.arange(0, TILE)
    k = _load(key, start, columns, length, key_head, KEY_HEADS, DIM, PADDED_DIM)
    v = _load(value, start, columns, length, key_head, KEY_HEADS, DIM, PADDED_DIM)
    if DROPS:
        own_keys = tl.load(column_keys + columns, columns < length, 0)

    k_grad = tl.zeros([TILE, PADDED_DIM], tl.float32)
    v_grad = tl.zeros([TILE, PADDED_DIM], tl.float32)
    for member in range(HEADS // KEY_HEADS):
        head = key_head * (HEADS // KEY_HEADS) + member
        for first_row in range(first_column, tl.minimum(length, first_column + TILE + window - 1), TILE):
            rows = first_row + tl.arange(0, TILE)
            by_row = head * tokens + start + rows
            q = _load(query, start, rows, length, head, HEADS, DIM, PADDED_DIM)
            out_grad = _load(output_grad, start, rows, length, head, HEADS, DIM, PADDED_DIM)
            distance = rows[None, :] - columns[:, None]
            scores, slope = _scores(tl.dot(k, tl.trans(q)), distance, window, scale, softcap, CAPPED)
            weights = tl.exp(scores - tl.load(log_sum_exp + by_row, rows < length, float("inf"))[None, :])
            weights_grad = tl.dot(v, tl.trans(out_grad))
            used = weights
            if DROPS:
                other_keys = mix(tl.load(row_keys + by_row, rows < length, 0))
                factor = tl.where(is_kept(other_keys[None, :], own_keys[:, None], threshold), keep_scale, 0.0)
                used = weights * factor
                weights_grad *= factor
            v_grad = tl.dot(used.to(q.dtype), out_grad, v_grad)
            products_grad = weights * (weights_grad - tl.load(deltas + by_row, rows < length, 0.0)[None, :]) * slope
            k_grad = tl.dot(products_grad.to(q.dtype), q, k_grad)

    addresses, exists = _tile(key_grad, start, columns, length, key_head, KEY_HEADS, DIM, PADDED_DIM)
    tl.store(addresses, k_grad, exists)
    addresses, exists = _tile(value_grad, start, columns, length, key_head, KEY_HEADS, DIM, PADDED_DIM)
    tl.store(addresses, v_grad, exists)


def _launch(kernel: Any, heads: int, settings: Settings, query: Tensor, key: Tensor, *tensors: Tensor) -> None:
    tokens, query_heads, dim = query.shape
    tile = 64 if dim <= 128 else 32  # what fits the shared memory of consumer cards
    kernel[triton.cdiv(settings.longest, tile), heads, len(settings.bounds) - 1](
        query,
        key,
        *tensors,
        bounds=settings.bounds,
        row_keys=settings.row_keys,
        column_keys=settings.column_keys,
        tokens=tokens,
        window=settings.window or _NO_WINDOW,
        scale=settings.scale,
        softcap=settings.softcap or 1.0,
        threshold=settings.threshold,
        keep_scale=settings.keep_scale,
        HEADS=query_heads,
        KEY_HEADS=key.shape[1],
        DIM=dim,
        PADDED_DIM=max(16, triton.next_power_of_2(dim)),
        TILE=tile,
        CAPPED=settings.softcap is not None,
        DROPS=settings.row_keys is not None,
        num_stages=2,
    )


def forward(query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    output, log_sum_exp = torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)
    _launch(_forward, heads, settings, query, key, value, output, log_sum_exp)
    return output, log_sum_exp


def backward(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, grad: Tensor, log_sum_exp: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    query_grad, key_grad, value_grad, deltas = map(torch.empty_like, (query, key, value, log_sum_exp))
    _launch(_query_gradient, query.shape[1], settings, query, key, value, output, grad, log_sum_exp, deltas, query_grad)
    tensors = query, key, value, grad, log_sum_exp, deltas, key_grad, value_grad
    _launch(_key_and_value_gradients, key.shape[1], settings, *tensors)
    return query_grad, key_grad, value_grad
