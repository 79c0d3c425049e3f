"""The kernels as torch operators, so that autograd, torch.compile and the memory forecast can see through them.

Triton is imported on first use: CPU builds of torch come without it.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("isotrain::dropout", mutates_args=())
def dropout(x: Tensor, row_keys: Tensor, column_keys: Tensor, threshold: int, scale: float) -> Tensor:
    """Keyed dropout on a matrix. An element is kept, times `scale`, if its hash is at least `threshold`."""
    from isotrain.kernels import triton_dropout

    return triton_dropout.dropout(x.contiguous(), row_keys.contiguous(), column_keys.contiguous(), threshold, scale)


@dropout.register_fake
def _(x: Tensor, *settings: Any) -> Tensor:
    return x.new_empty(x.shape)


def _keep_mask_keys(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, row_keys, column_keys, ctx.threshold, ctx.scale = inputs
    ctx.save_for_backward(row_keys, column_keys)


def _drop_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return dropout(grad, *ctx.saved_tensors, ctx.threshold, ctx.scale), None, None, None, None


dropout.register_autograd(_drop_gradient, setup_context=_keep_mask_keys)


@torch.library.custom_op("isotrain::cross_entropy_", mutates_args=["logits"])
def cross_entropy_(logits: Tensor, labels: Tensor, vocabulary: int, scale: float, cap: float | None) -> Tensor:
    """Each row's loss. `logits` becomes its gradient, divided by `scale`. Columns beyond `vocabulary` are padding."""
    from isotrain.kernels import triton_cross_entropy

    return triton_cross_entropy.cross_entropy_(logits, labels.contiguous(), vocabulary, scale, cap)


@cross_entropy_.register_fake
def _(logits: Tensor, *settings: Any) -> Tensor:
    return logits.new_empty(len(logits), dtype=torch.float32)


@torch.library.custom_op("isotrain::add_matmul_", mutates_args=["total"])
def add_matmul_(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """Adds a product of 16-bit matrices straight into an fp32 `total`, which holds nothing before the `first`."""
    torch.addmm(total, left, right, out_dtype=torch.float32, beta=0 if first else 1, out=total)


@torch.library.custom_op("isotrain::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    row_keys: Tensor | None,
    column_keys: Tensor | None,
    longest: int,
    window: int | None,
    scale: float,
    softcap: float | None,
    threshold: int,
    keep_scale: float,
) -> tuple[Tensor, Tensor]:
    """Causal attention over packed samples, with a soft cap and keyed dropout: its output, and each row's log-sum-exp.

    Tensors are [tokens, heads, dim]. `row_keys` is [heads, tokens], and `column_keys` has one for each position.
    """
    from isotrain.kernels.triton_attention import Settings, forward

    settings = Settings(bounds, row_keys, column_keys, longest, window, scale, softcap, threshold, keep_scale)
    return forward(query.contiguous(), key.contiguous(), value.contiguous(), settings)


@attention.register_fake
def _(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@torch.library.custom_op("isotrain::attention_backward", mutates_args=())
def _attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    output_grad: Tensor,
    log_sum_exp: Tensor,
    bounds: Tensor,
    row_keys: Tensor | None,
    column_keys: Tensor | None,
    longest: int,
    window: int | None,
    scale: float,
    softcap: float | None,
    threshold: int,
    keep_scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from isotrain.kernels.triton_attention import Settings, backward

    settings = Settings(bounds, row_keys, column_keys, longest, window, scale, softcap, threshold, keep_scale)
    query, key, value, output, output_grad = (x.contiguous() for x in (query, key, value, output, output_grad))
    return backward(query, key, value, output, output_grad, log_sum_exp, settings)


@_attention_backward.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _keep_attention_inputs(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.settings = inputs[6:]


def _attention_gradients(ctx: Any, output_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    output, log_sum_exp, query, key, value, *indices = ctx.saved_tensors
    grads = _attention_backward(query, key, value, output, output_grad, log_sum_exp, *indices, *ctx.settings)
    return *grads, *[None] * (len(indices) + len(ctx.settings))


attention.register_autograd(_attention_gradients, setup_context=_keep_attention_inputs)


@torch.library.custom_op("isotrain::decoding_attention", mutates_args=())
def decoding_attention(
    query: Tensor,
    prompt_keys: Tensor,
    prompt_values: Tensor,
    reply_keys: Tensor,
    reply_values: Tensor,
    owners: Tensor,
    prompt_lengths: Tensor,
    position: Tensor,
    sinks: Tensor | None,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """For each row's newest token, over the keys of the prompt that `owners` names and its own up to `position`."""
    from isotrain.kernels.triton_decoding import decode

    cached, where = (prompt_keys, prompt_values, reply_keys, reply_values), (owners, prompt_lengths, position)
    return decode(query.contiguous(), cached, where, sinks, window, scale, softcap)
