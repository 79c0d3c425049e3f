"""The output layer and its loss, a chunk of targets at a time, so that the logits never exist all at once."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}
# A CPU is half as fast on a product as wide as a vocabulary.
_WORDS_PER_PRODUCT = {"cpu": 2048, "cuda": 2**30}


@dataclass(frozen=True)
class LogitMap:
    """What a model does to the result of its output layer: a factor, then a soft cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


def score(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each target, its loss and whether it was the most likely token."""
    return F.cross_entropy(logits.float(), labels, reduction="none"), logits.argmax(-1) == labels


def _chunk_rows(hidden: Tensor, vocabulary: int) -> int:
    return max(1, _LOGITS_PER_CHUNK[hidden.device.type] // vocabulary)


def chunked_score(
    head: nn.Module, logit_map: LogitMap, hidden: Tensor, labels: Tensor, vocabulary: int
) -> tuple[Tensor, Tensor]:
    """`score` for any output layer. A backward pass computes each chunk's logits again."""

    def one_chunk(hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return score(logit_map(head(hidden).float()), labels)

    rows = _chunk_rows(hidden, vocabulary)
    chunks = [
        checkpoint(one_chunk, *chunk, use_reentrant=False) if torch.is_grad_enabled() else one_chunk(*chunk)
        for chunk in zip(hidden.split(rows), labels.split(rows), strict=True)
    ]
    return torch.cat([losses for losses, _ in chunks]), torch.cat([hits for _, hits in chunks])


def summed_loss(head: nn.Module, logit_map: LogitMap, hidden: Tensor, labels: Tensor, vocabulary: int) -> Tensor:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    # In fp16 the gradient needs the loss scale, which only the backward pass knows.
    if type(head) is not nn.Linear or dtype == torch.float16:
        return chunked_score(head, logit_map, hidden, labels, vocabulary)[0].sum()
    return _LinearLoss.apply(hidden, head.weight, head.bias, labels, logit_map, dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """Before the `first`, `total` holds nothing."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    else:
        (total.copy_ if first else total.add_)(left @ right)


class _LinearLoss(torch.autograd.Function):
    """The gradients are made while each chunk's logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        logit_map: LogitMap,
        dtype: torch.dtype,
    ) -> Tensor:
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        losses, hidden_grads, bias_grads = [], [], []
        weight_grad = torch.empty_like(weight, dtype=torch.float32) if needs_weight else None
        rows, words = _chunk_rows(hidden, len(weight)), _WORDS_PER_PRODUCT[hidden.device.type]
        products = hidden.new_empty(min(rows, len(hidden)), len(weight))
        for number, (states, targets) in enumerate(zip(hidden.split(rows), labels[:, None].split(rows), strict=True)):
            logits = products[: len(states)]
            for piece, columns in zip(weight.split(words), logits.split(words, 1), strict=True):
                torch.mm(states, piece.T, out=columns)
            logits = logit_map((logits if bias is None else logits.add_(bias)).float())
            slope = None if logit_map.cap is None else 1 - (logits / logit_map.cap).square_()
            losses.append(-torch.log_softmax(logits, -1, out=logits).gather(1, targets).sum())
            grad = logits.exp_().scatter_add_(1, targets, torch.full_like(targets, -1, dtype=logits.dtype))
            if slope is not None:
                grad *= slope
            if needs_bias:
                bias_grads.append(grad.sum(0))
            grad = grad.to(dtype)
            if needs_hidden:
                hidden_grads.append(grad @ weight)
            if weight_grad is not None:
                for total, columns in zip(weight_grad.split(words), grad.split(words, 1), strict=True):
                    _add_product(total, columns.T, states, first=not number)
        ctx.scale = logit_map.scale
        ctx.grads = (
            torch.cat(hidden_grads).float() if needs_hidden else None,
            weight_grad,
            torch.stack(bias_grads).sum(0) if needs_bias else None,
        )
        return torch.stack(losses).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, not kept: autograd then adopts the weight's gradient instead of copying it.
        grads, ctx.grads = ctx.grads, None
        return *(None if grad is None else grad.mul_(loss_grad * ctx.scale) for grad in grads), None, None, None
