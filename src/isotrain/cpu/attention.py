"""Causal attention on a CPU, by batched matmuls. For one sample of moderate length, torch's fused kernel is slower."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.cpu.onednn import onednn_is_faster

# Up to the first length the attention weights are kept for the backward pass, which adds at most two fifths to a
# block's activations. Beyond it they are computed again.
LONGEST_WITH_KEPT_WEIGHTS, _LONGEST = 1024, 2048


@cache
def shortest_attention() -> int:
    """The length from which `causal_attention` is used. A shorter sample is quicker through PyTorch's own kernel."""
    return 192 if onednn_is_faster() else 160


@cache
def _tiling() -> tuple[int, int]:
    """The queries in a block, and what lengths are padded to a multiple of. oneDNN makes a kernel for each shape."""
    return (128, 32) if onednn_is_faster() else (96, 1)


def is_faster_attention(query: Tensor) -> bool:
    return query.is_cpu and query.dtype == torch.float32 and shortest_attention() <= len(query) <= _LONGEST


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Tensors are [tokens, heads, dim]. Several heads of `query` may share one of `key` and `value`.

    If there are fewer queries than keys, they are those of the last tokens.
    """
    return _Causal.apply(query, key, value, query.shape[-1] ** -0.5 if scale is None else scale)


def _by_head(x: Tensor, heads: int, tokens: int) -> Tensor:
    """[heads, padded tokens, the heads that share each, dim]. `x` holds the last of all `tokens`."""
    multiple = _tiling()[1]
    before, after = (tokens - len(x)) % multiple, -tokens % multiple
    by_head = x.unflatten(1, (heads, -1)).transpose(0, 1)
    return F.pad(by_head, (0, 0, 0, 0, before, after)).contiguous() if before or after else by_head.contiguous()


def _by_token(x: Tensor, count: int, tokens: int) -> Tensor:
    """The way back, for a tensor that had `count` rows."""
    before = (tokens - count) % _tiling()[1]
    return x[:, before : before + count].transpose(0, 1).flatten(1, 2)


def _blocks(query: Tensor, key: Tensor) -> Iterator[tuple[slice, int]]:
    """For each block of queries, its range and how many keys it sees."""
    queries, earlier = query.shape[1], key.shape[1] - query.shape[1]
    for start in range(0, queries, _tiling()[0]):
        stop = min(start + _tiling()[0], queries)
        yield slice(start, stop), earlier + stop


def _weights(query: Tensor, key: Tensor) -> Iterator[Tensor]:
    """For each block, [heads, its queries of all heads that share one, keys]."""
    heads, _, sharing, _ = query.shape
    future = query.new_full((_tiling()[0],) * 2, -torch.inf).triu_(1)[:, None]
    for own, keys in _blocks(query, key):
        count = own.stop - own.start
        scores = _rows(query, own) @ _rows(key, slice(keys)).mT
        scores.view(heads, count, sharing, keys)[..., -count:].add_(future[:count, :, :count])
        yield torch.softmax(scores, -1, out=scores)


def _rows(x: Tensor, tokens: slice) -> Tensor:
    rows = x[:, tokens].flatten(1, 2)
    return rows.contiguous() if _tiling()[1] > 1 else rows  # oneDNN takes no strided batches


class _Causal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (tokens, heads, _), queries = key.shape, len(query)
        query, key, value = (_by_head(x, heads, tokens) for x in (query * scale, key, value))
        pieces, kept = [], []
        for (_, keys), weights in zip(_blocks(query, key), _weights(query, key), strict=True):
            pieces.append(weights @ _rows(value, slice(keys)))
            if tokens <= LONGEST_WITH_KEPT_WEIGHTS and any(ctx.needs_input_grad):
                kept.append(weights)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.scale, ctx.tokens = scale, tokens
        return _by_token(torch.cat(pieces, 1).unflatten(1, query.shape[1:3]), queries, tokens)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        queries, tokens = len(grad), ctx.tokens
        grad = _by_head(grad, len(key), tokens)
        query_grad, key_grad, value_grad = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        for (own, keys), weights in zip(_blocks(query, key), kept or _weights(query, key), strict=True):
            own_grad = _rows(grad, own)
            value_grad[:, :keys, 0] += weights.mT @ own_grad
            weights_grad = own_grad @ _rows(value, slice(keys)).mT
            scores_grad = torch.ops.aten._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
            key_grad[:, :keys, 0] += scores_grad.mT @ _rows(query, own)
            torch.mul(scores_grad @ _rows(key, slice(keys)), ctx.scale, out=query_grad[:, own].flatten(1, 2))
        key_grad, value_grad = (_by_token(x, tokens, tokens) for x in (key_grad, value_grad))
        return _by_token(query_grad, queries, tokens), key_grad, value_grad, None
