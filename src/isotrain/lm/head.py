"""The output layer and its loss, a chunk of targets at a time, so that the logits never exist all at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from isotrain.kernels import operators, trust
from isotrain.kernels.accumulation import add_matmul, may_accumulate
from isotrain.kernels.fused import autocast_dtype
from isotrain.tracing import is_tracing, planned_device_type, stands_in_for_gpu

_LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}
# A CPU is half as fast on a matmul as wide as a vocabulary, and loses small terms in a sum that long.
_VOCABULARY_PER_MATMUL = {"cpu": 2048, "cuda": 2**30}
# The fused kernel needs no fp32 copy of the logits, so its chunks can be larger.
_LOGITS_PER_FUSED_CHUNK = 2**29
# A GPU's fast matmuls want sizes that are multiples of this. GPT-2's vocabulary is odd.
_ALIGNMENT = 128


@dataclass(frozen=True)
class LogitMap:
    """What a model does to the result of its output layer: a factor, then a soft cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def divided_by(self, temperature: float) -> "LogitMap":
        return LogitMap(self.scale / temperature, None if self.cap is None else self.cap / temperature)


def score(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each target, its loss and whether it was the most likely token."""
    return F.cross_entropy(logits.float(), labels, reduction="none"), logits.argmax(-1) == labels


def chunk_rows(device: torch.device, vocabulary: int) -> int:
    return max(1, _LOGITS_PER_CHUNK[planned_device_type(device)] // vocabulary)


def chunked_score(
    head: nn.Module, logit_map: LogitMap, hidden: Tensor, labels: Tensor, vocabulary: int
) -> tuple[Tensor, Tensor]:
    """`score` for any output layer. A backward pass computes each chunk's logits again."""

    def one_chunk(hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return score(logit_map(head(hidden).float()), labels)

    rows = chunk_rows(hidden.device, vocabulary)
    chunks = [
        checkpoint(one_chunk, *chunk, use_reentrant=False) if torch.is_grad_enabled() else one_chunk(*chunk)
        for chunk in zip(hidden.split(rows), labels.split(rows), strict=True)
    ]
    return torch.cat([losses for losses, _ in chunks]), torch.cat([correct for _, correct in chunks])


def linear_dtype(head: nn.Module, hidden: Tensor) -> torch.dtype | None:
    """The type that the layer computes in, if its gradients can be made in the forward pass."""
    dtype = autocast_dtype(hidden)
    # In fp16 the gradient needs the loss scale, which only the backward pass knows.
    return dtype if type(head) is nn.Linear and dtype != torch.float16 else None


def summed_loss(head: Any, logit_map: LogitMap, hidden: Tensor, labels: Tensor, vocabulary: int) -> Tensor:
    dtype = linear_dtype(head, hidden)
    if dtype is None:
        return chunked_score(head, logit_map, hidden, labels, vocabulary)[0].sum()
    loss = _CrossEntropy(hidden.device, dtype, labels, logit_map, len(head.weight), summed=True)
    return SummedLinearLoss.apply(hidden, head.weight, head.bias, loss, dtype)


def target_losses(head: Any, logit_map: LogitMap, hidden: Tensor, labels: Tensor, vocabulary: int) -> Tensor:
    """[targets]. They are the same, bit for bit, with gradients and without."""
    dtype = linear_dtype(head, hidden)
    if dtype is None:
        return chunked_score(head, logit_map, hidden, labels, vocabulary)[0]
    loss = _CrossEntropy(hidden.device, dtype, labels, logit_map, len(head.weight), summed=False)
    if not torch.is_grad_enabled():
        return torch.cat(_through_chunks(hidden.to(dtype), head.weight, head.bias, loss, [False] * 3)[0])
    return _LinearLosses.apply(hidden, head.weight, head.bias, loss, dtype)


def _matmul_in_pieces(left: Tensor, right: Tensor, piece_size: int) -> Tensor:
    pieces = zip(left.split(piece_size, 1), right.split(piece_size), strict=True)
    results = (columns @ rows for columns, rows in pieces)
    return reduce(Tensor.add_, results, next(results).float())


def _losses_and_gradient(raw_logits: Tensor, labels: Tensor, logit_map: LogitMap) -> tuple[Tensor, Tensor]:
    """Each target's loss, and the gradient by `raw_logits` without the map's scale. It may overwrite `raw_logits`."""
    logits, targets = logit_map(raw_logits.float()), labels[:, None]
    slope = None if logit_map.cap is None else 1 - (logits / logit_map.cap).square_()
    # On a CPU, torch's softmax loses the small terms of a sum as long as a vocabulary. `sum` keeps them.
    chosen = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, targets)
    totals = logits.exp_().sum(-1, keepdim=True)
    losses = (totals.log() - chosen)[:, 0]
    grad = logits.div_(totals).scatter_add_(1, targets, torch.full_like(targets, -1, dtype=logits.dtype))
    return losses, grad if slope is None else grad.mul_(slope)


def _has_fused_loss(device: torch.device, dtype: torch.dtype, logit_map: LogitMap) -> bool:
    if stands_in_for_gpu(device):
        return dtype == torch.bfloat16
    suits = device.type == "cuda" and dtype == torch.bfloat16 and trust.has_ampere_features()
    return suits and trust.passes("cross-entropy", _check_fused_loss, logit_map)


def _check_fused_loss(logit_map: LogitMap) -> None:
    vocabulary, raw_logits = 9001, 4 * trust.sample_values(5, 71 * _ALIGNMENT).bfloat16()
    labels = torch.tensor([0, 17, 8191, 8192, vocabulary - 1]).cuda()
    expected, grad = _losses_and_gradient(raw_logits[:, :vocabulary], labels, logit_map)
    losses = operators.cross_entropy_(raw_logits, labels, vocabulary, logit_map.scale, logit_map.cap)
    trust.require_close(losses, expected, 1e-5)
    trust.require_close(raw_logits, F.pad(grad, (0, raw_logits.shape[1] - vocabulary)), torch.finfo(torch.bfloat16).eps)


class ChunkLoss(Protocol):
    """A loss that is computed from a chunk of logits at a time."""

    #: The most targets in a chunk.
    rows: int
    #: Whether the logits are to be padded to a width that suits a GPU.
    is_aligned: bool
    #: A factor that its gradients still lack.
    scale: float

    def __call__(self, raw_logits: Tensor, targets: slice) -> tuple[Tensor, Tensor]:
        """Its value for these targets, and the gradient by `raw_logits`, which it may overwrite."""


class _CrossEntropy:
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        labels: Tensor,
        logit_map: LogitMap,
        vocabulary: int,
        summed: bool,
    ) -> None:
        self._labels, self._logit_map, self._vocabulary, self._summed = labels, logit_map, vocabulary, summed
        self.is_aligned, self.scale = _has_fused_loss(device, dtype, logit_map), logit_map.scale
        self.rows = chunk_rows(device, vocabulary)
        if self.is_aligned:
            self.rows = max(1, _LOGITS_PER_FUSED_CHUNK // vocabulary // _ALIGNMENT) * _ALIGNMENT

    def __call__(self, raw_logits: Tensor, targets: slice) -> tuple[Tensor, Tensor]:
        labels, logit_map, grad = self._labels[targets], self._logit_map, raw_logits
        if self.is_aligned:
            losses = operators.cross_entropy_(raw_logits, labels, self._vocabulary, logit_map.scale, logit_map.cap)
        else:
            losses, grad = _losses_and_gradient(raw_logits, labels, logit_map)
        return losses.sum() if self._summed else losses, grad


def _through_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    loss: ChunkLoss,
    needs_gradient: Sequence[bool],
    factors: Tensor | None = None,
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The loss of each chunk, and the gradients of the first three arguments without `loss.scale`.

    It computes in the type of `hidden`. `factors` weigh each target in the gradients of the weight and the bias.
    """
    dtype, vocabulary, piece_size = (
        hidden.dtype,
        len(weight),
        _VOCABULARY_PER_MATMUL[planned_device_type(hidden.device)],
    )
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if loss.is_aligned and vocabulary % _ALIGNMENT:
        weight = F.pad(weight, (0, 0, 0, -vocabulary % _ALIGNMENT))
    needs_hidden, needs_weight, needs_bias = needs_gradient
    losses, hidden_grads, bias_grads = list[Tensor](), list[Tensor](), list[Tensor]()
    weight_grad = torch.empty_like(weight, dtype=torch.float32) if needs_weight else None
    buffer = hidden.new_empty(min(loss.rows, len(hidden)), len(weight))
    for number, states in enumerate(hidden.split(loss.rows)):
        targets, raw_logits = slice(number * loss.rows, (number + 1) * loss.rows), buffer[: len(states)]
        if number > 1 and len(states) == loss.rows and is_tracing():  # it would take what the last one took
            for results in filter(None, (losses, hidden_grads, bias_grads)):
                results.append(torch.empty_like(results[-1]))
            continue
        for piece, columns in zip(weight.split(piece_size), raw_logits.split(piece_size, 1), strict=True):
            torch.mm(states, piece.T, out=columns)
        if bias is not None:
            raw_logits[:, :vocabulary].add_(bias)
        value, grad = loss(raw_logits, targets)
        losses.append(value)
        if needs_bias:
            weighted = grad[:, :vocabulary] if factors is None else grad[:, :vocabulary] * factors[targets, None]
            bias_grads.append(weighted.sum(0, dtype=torch.float32))
        grad = grad.to(dtype)
        if needs_hidden:
            hidden_grads.append(_matmul_in_pieces(grad, weight, piece_size))
        if weight_grad is not None:
            states = states if factors is None else (states * factors[targets, None]).to(dtype)
            for total, columns in zip(weight_grad.split(piece_size), grad.split(piece_size, 1), strict=True):
                add_matmul(total, columns.T, states, first=number == 0)
    if weight_grad is not None and len(weight_grad) > vocabulary:
        weight_grad = weight_grad[:vocabulary]
    hidden_grad = torch.cat(hidden_grads) if needs_hidden else None
    return losses, [hidden_grad, weight_grad, torch.stack(bias_grads).sum(0) if needs_bias else None]


class SummedLinearLoss(torch.autograd.Function):
    """The gradients are made while each chunk's logits are at hand, so nothing is computed twice.

    If the loss returns several sums, only the first has a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: ChunkLoss, dtype: torch.dtype
    ) -> Tensor:
        losses, ctx.grads = _through_chunks(hidden.to(dtype), weight, bias, loss, ctx.needs_input_grad[:3])
        ctx.scale, ctx.weight = loss.scale, weight
        return torch.stack(losses).sum(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over, not kept: the weight's gradient can then be adopted instead of copied.
        (hidden_grad, weight_grad, bias_grad), ctx.grads = ctx.grads, None
        factor = loss_grad.flatten()[0] * ctx.scale
        hidden_grad, bias_grad = (None if grad is None else grad.mul_(factor) for grad in (hidden_grad, bias_grad))
        if weight_grad is not None:
            weight_grad = _accumulate(ctx.weight, weight_grad, factor)
        return hidden_grad, weight_grad, bias_grad, None, None


def _accumulate(weight: Tensor, grad: Tensor, factor: Tensor) -> Tensor | None:
    """Returns what is left for autograd. That would hold a tied weight's gradient through the whole backward pass."""
    if not may_accumulate(weight):
        return grad.mul_(factor)
    weight.grad = grad.mul_(factor) if weight.grad is None else weight.grad.addcmul_(grad, factor)
    return None


class _LinearLosses(torch.autograd.Function):
    """For each target. Only a layer that is trained has to compute its logits again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: ChunkLoss, dtype: torch.dtype
    ) -> Tensor:
        hidden, needs = hidden.to(dtype), (ctx.needs_input_grad[0], False, False)
        losses, (hidden_grad, _, _) = _through_chunks(hidden, weight, bias, loss, needs)
        ctx.loss = loss
        ctx.save_for_backward(hidden_grad, *((hidden, weight, bias) if any(ctx.needs_input_grad[1:3]) else ()))
        return torch.cat(losses)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, losses_grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden_grad, *inputs), factors = ctx.saved_tensors, losses_grad * ctx.loss.scale
        weight_grad = bias_grad = None
        if inputs:
            (hidden, weight, bias), needs = inputs, (False, *ctx.needs_input_grad[1:3])
            _, (_, weight_grad, bias_grad) = _through_chunks(hidden, weight, bias, ctx.loss, needs, factors)
        return None if hidden_grad is None else hidden_grad * factors[:, None], weight_grad, bias_grad, None, None
