"""Cross-entropy and its gradient in place: two reads and a write of the 16-bit logits, and no fp32 copy of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _mapped(raw: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    logits = raw.to(tl.float32) * scale
    if CAPPED:
        logits = tanh(logits / cap) * cap
    return logits


@triton.jit
def _cross_entropy(
    matrix: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    width: tl.tensor,
    vocabulary: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    row = matrix + number * width
    label = tl.load(labels + number)
    own_logit = _mapped(tl.load(row + label), scale, cap, CAPPED)

    largest = own_logit
    total = 0.0
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        logits = _mapped(tl.load(row + columns, columns < width, 0.0), scale, cap, CAPPED)
        logits = tl.where(columns < vocabulary, logits, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(logits - new_largest))
        largest = new_largest
    log_sum_exp = largest + tl.log(total)
    tl.store(losses + number, log_sum_exp - own_logit)

    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        logits = _mapped(tl.load(row + columns, columns < width, 0.0), scale, cap, CAPPED)
        grad = tl.exp(logits - log_sum_exp) - (columns == label).to(tl.float32)
        if CAPPED:
            grad *= 1 - (logits / cap) * (logits / cap)
        tl.store(row + columns, tl.where(columns < vocabulary, grad, 0.0), columns < width)


def cross_entropy_(logits: Tensor, labels: Tensor, vocabulary: int, scale: float, cap: float | None) -> Tensor:
    assert logits.is_contiguous()
    height, width = logits.shape
    losses = logits.new_empty(height, dtype=torch.float32)
    settings = width, vocabulary, scale, cap or 1.0, cap is not None, _BLOCK
    _cross_entropy[(height,)](logits, labels, losses, *settings, num_warps=16)
    return losses
