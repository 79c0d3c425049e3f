"""Attention of one new token for each reply, over its prompt's cached keys and then its own.

A program takes one key head of one reply, with all the query heads that share it. Lengths are read on the device, so
a CUDA graph of one token serves for the next.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from isotrain.kernels.triton_cross_entropy import tanh

_NO_WINDOW = 2**30
_HIDDEN = tl.constexpr(-1e30)


@triton.jit
def _accumulate(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    largest: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
    CAPPED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes the keys from `first` to `end` into a running softmax."""
    channels = tl.arange(0, PADDED_DIM)[None, :]
    for start in range(first, end, TILE):
        columns = start + tl.arange(0, TILE)
        offsets, exists = columns[:, None] * DIM + channels, (columns[:, None] < end) & (channels < DIM)
        k, v = tl.load(keys + offsets, exists, 0.0), tl.load(values + offsets, exists, 0.0)
        scores = tl.dot(q, tl.trans(k)) * scale
        if CAPPED:
            scores = tanh(scores / softcap) * softcap
        scores = tl.where(columns[None, :] < end, scores, _HIDDEN)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = total * shrink + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * shrink[:, None])
        largest = new_largest
    return largest, total, weighted


@triton.jit(do_not_specialize=["longest_prompt", "longest_reply", "window"])
def _decode(
    query: tl.tensor,
    prompt_keys: tl.tensor,
    prompt_values: tl.tensor,
    reply_keys: tl.tensor,
    reply_values: tl.tensor,
    owners: tl.tensor,
    prompt_lengths: tl.tensor,
    position: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    longest_prompt: tl.tensor,
    longest_reply: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
    CAPPED: tl.constexpr,
    HAS_SINKS: tl.constexpr,
) -> None:
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    owner = tl.load(owners + row)
    prompt_length, reply_length = tl.load(prompt_lengths + owner).to(tl.int32), tl.load(position).to(tl.int32) + 1
    members, channels = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)[None, :]
    own = ((row * KEY_HEADS + key_head) * GROUP + members[:, None]) * DIM + channels
    exists = (members[:, None] < GROUP) & (channels < DIM)
    q = tl.load(query + own, exists, 0.0)

    largest = tl.full([PADDED_GROUP], _HIDDEN, tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    weighted = tl.zeros([PADDED_GROUP, PADDED_DIM], tl.float32)
    if HAS_SINKS:
        largest = tl.load(sinks + key_head * GROUP + members, members < GROUP, 0.0).to(tl.float32)
        total += 1
    base = (owner * KEY_HEADS + key_head) * longest_prompt * DIM
    first = tl.maximum(prompt_length + reply_length - window, 0)
    largest, total, weighted = _accumulate(
        q, prompt_keys + base, prompt_values + base, first, prompt_length, largest, total, weighted,
        scale, softcap, DIM, PADDED_DIM, TILE, CAPPED,
    )  # fmt: skip
    base = (row * KEY_HEADS + key_head) * longest_reply * DIM
    first = tl.maximum(reply_length - window, 0)
    largest, total, weighted = _accumulate(
        q, reply_keys + base, reply_values + base, first, reply_length, largest, total, weighted,
        scale, softcap, DIM, PADDED_DIM, TILE, CAPPED,
    )  # fmt: skip
    tl.store(output + own, weighted / total[:, None], exists)


def decode(
    query: Tensor,
    cached: tuple[Tensor, Tensor, Tensor, Tensor],
    where: tuple[Tensor, Tensor, Tensor],
    sinks: Tensor | None,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    rows, heads, dim = query.shape
    (_, key_heads, longest_prompt, _), longest_reply = cached[0].shape, cached[2].shape[2]
    output = torch.empty_like(query)
    _decode[rows, key_heads](
        query,
        *cached,
        *where,
        sinks,
        output,
        longest_prompt,
        longest_reply,
        window or _NO_WINDOW,
        scale,
        softcap or 1.0,
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        PADDED_GROUP=max(16, triton.next_power_of_2(heads // key_heads)),
        DIM=dim,
        PADDED_DIM=max(16, triton.next_power_of_2(dim)),
        TILE=64 if dim <= 128 else 32,
        CAPPED=softcap is not None,
        HAS_SINKS=sinks is not None,
        num_stages=2,
    )
    return output
