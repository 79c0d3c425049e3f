"""The ways to compute attention over packed samples, and the choice among them. Tensors are [tokens, heads, dim]."""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from isotrain import cpu
from isotrain.kernels import operators, trust
from isotrain.kernels.explicit_attention import explicit_attention
from isotrain.lm.packing import AttentionOptions, Packing, visible
from isotrain.lm.padded_attention import padded_attention
from isotrain.randomness import masks
from isotrain.tracing import stands_in_for_gpu

Kernel = Callable[[Tensor, Tensor, Tensor, Packing, AttentionOptions], Tensor]

# A longer sample fills a GPU by itself, and would make the mask of a padded batch take gigabytes.
_LONGEST_PADDED = 2048
# torch 2.11 has no such argument. The kernel behind it takes grouped heads all the same.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def per_sample_attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Tensor:
    """Where samples share their beginning, `query` and the result have only the tokens that are computed."""
    own_lengths = [length - copied for length, copied in zip(packing.lengths, packing.copied, strict=True)]
    by_sample = (x.split(packing.lengths) for x in (key, value, packing.dropout_keys))
    ahead = [None] * len(own_lengths) if packing.sees_ahead is None else packing.sees_ahead.split(own_lengths)
    samples = zip(query.split(own_lengths), *by_sample, ahead, strict=True)
    return torch.cat([_attend_to_sample(q, k, v, rows, n, packing.window, options) for q, k, v, rows, n in samples])


def _attend_to_sample(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Tensor,
    sees_ahead: Tensor | None,
    window: int | None,
    options: AttentionOptions,
) -> Tensor:
    """The queries are those of the last tokens."""
    count, copied = len(q), len(k) - len(q)
    is_causal = options.is_plain and sees_ahead is None and (window is None or window >= len(k))
    if is_causal and cpu.is_faster_attention(k):
        return cpu.causal_attention(q, k, v, options.scale)
    if is_causal and copied and (q.is_cuda or 3 * copied < len(k)):  # a mask would cost more than these queries
        q = F.pad(q, (0, 0, 0, 0, copied, 0))
    first, mask = len(k) - len(q), None
    if first or not is_causal:
        positions = torch.arange(len(k), device=q.device)
        mask = visible(positions[first:], positions, window)
        if sees_ahead is not None:
            distances = positions - positions[first:, None]
            mask = mask | ((distances > 0) & (distances <= sees_ahead[:, None]))

    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    if options.is_plain:
        if q.is_cuda:  # without FlashAttention, grouped heads would get the kernel with quadratic memory
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        grouped = k.shape[1] != q.shape[1]
        output = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=options.scale, enable_gqa=grouped
        )
    else:
        drop = partial(
            masks.drop, p=options.dropout, site=options.site, rows=rows[first:], first_head=options.first_head
        )
        dropout = drop if options.dropout else None
        output = explicit_attention(q, k, v, mask, options.scale, options.softcap, dropout, options.sinks)
    output = output.squeeze(0).transpose(0, 1)
    return output if len(output) == count else output[copied:]


def flash_attention(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
    window = (-1 if packing.window is None else packing.window - 1, 0)
    query, key, value = (x.contiguous() for x in (query, key, value))
    sizes = packing.bounds, packing.bounds, packing.longest, packing.longest
    output = varlen_attn(query, key, value, *sizes, scale=options.scale, window_size=window, **_GROUPED_HEADS)
    assert isinstance(output, Tensor)
    return output


def triton_attention(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
    row_keys = column_keys = None
    if options.dropout:
        row_keys = masks.head_row_keys(options.site, packing.dropout_keys, query.shape[1], options.first_head)
        column_keys = masks.index_keys(options.site, 1, packing.longest, query.device)
    query, key, value = (x.contiguous() for x in (query, key, value))
    settings = packing.longest, packing.window, options.scale, options.softcap
    dropout = masks.threshold(options.dropout), masks.keep_scale(options.dropout)
    output, _ = operators.attention(query, key, value, packing.bounds, row_keys, column_keys, *settings, *dropout)
    return output


#: The fastest first.
_FUSED: dict[str, Kernel] = {"variable-length attention": flash_attention, "attention in Triton": triton_attention}


class _Signature(NamedTuple):
    """All that decides which code a kernel runs."""

    dtype: torch.dtype
    heads: int
    key_heads: int
    dim: int
    windowed: bool
    capped: bool
    drops: bool


def fused_kernel(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Kernel | None:
    """The fastest one that computes this and works here. They can be compiled as part of a block."""
    if query.dtype == torch.float32 or query.shape[-1] != value.shape[-1] or options.sinks is not None:
        return None
    if packing.sees_ahead is not None:
        return None
    if not query.is_cuda:
        return triton_attention if stands_in_for_gpu(query.device) else None
    # `index` turns the compiler's symbolic sizes into numbers.
    heads, key_heads, dim = (operator.index(size) for size in (query.shape[1], key.shape[1], query.shape[2]))
    features = packing.window is not None, options.softcap is not None, bool(options.dropout)
    name = _choose(query.dtype, heads, key_heads, dim, *features)
    return _FUSED[name] if name else None


def unfused_kernel(query: Tensor, packing: Packing) -> Kernel:
    suits_padding = query.is_cuda and packing.longest <= _LONGEST_PADDED and packing.sees_ahead is None
    return padded_attention if suits_padding else per_sample_attention


@torch.compiler.assume_constant_result
def _choose(*fields: Any) -> str:
    signature = _Signature(*fields)
    if not trust.has_ampere_features() or signature.dim > 256:
        return ""
    suits_flash = signature.dim % 8 == 0 and not signature.capped and not signature.drops
    for name, kernel in _FUSED.items():
        if (suits_flash or kernel is not flash_attention) and trust.passes(name, _check, kernel, signature):
            return name
    return ""


def _check(kernel: Kernel, signature: _Signature) -> None:
    """The output and all three gradients, against one sample at a time in fp32. The samples span several tiles."""
    lengths = [150, 3, 70]
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).cuda()
    packing = Packing(
        lengths, bounds, masks.token_keys(0, sum(lengths)).cuda(), window=50 if signature.windowed else None
    )
    options = AttentionOptions(signature.dim**-0.5, 2.0 if signature.capped else None, 0.3 if signature.drops else 0.0)
    head_counts = signature.heads, signature.key_heads, signature.key_heads, signature.heads
    *inputs, output_grad = (
        trust.sample_values(sum(lengths), heads, signature.dim, seed=seed).to(signature.dtype)
        for seed, heads in enumerate(head_counts)
    )

    def results(attend: Kernel, dtype: torch.dtype) -> list[Tensor]:
        query, key, value = (x.to(dtype, copy=True).requires_grad_() for x in inputs)
        output = attend(query, key, value, packing, options)
        return [output.detach(), *torch.autograd.grad(output, (query, key, value), output_grad.to(dtype))]

    for actual, expected in zip(
        results(kernel, signature.dtype), results(per_sample_attention, torch.float32), strict=True
    ):
        trust.require_close(actual, expected, 4 * torch.finfo(signature.dtype).eps)
