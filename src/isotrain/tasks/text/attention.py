"""Attention for samples that lie end to end in one row, given to transformers through its attention interface.

The model asks for a mask and passes it down to each layer. We hand it a `Packing` instead of a matrix, so the layers
know the samples' bounds and their own window, also when they are recomputed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface

from isotrain.parallel.sequence import SequenceGroup
from isotrain.randomness.dropout import KeyedDropout, drop, spelled_out_attention
from isotrain.tasks.text import causal

PACKED = "isotrain_packed"

# Models pass these on from their own arguments; none changes what attention computes. The window is in the mask.
_HARMLESS = {
    "cache_position",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}


class Unsupported(Exception):
    """The model asks for something that the fast path doesn't compute."""


@dataclass(frozen=True)
class Packing:
    lengths: list[int]
    bounds: Tensor  # [samples + 1], int32: where each sample starts, and the last one ends
    rows: Tensor  # [tokens], the keys of dropout
    group: SequenceGroup | None = None  # if each of its ranks holds only a stretch of the tokens
    window: int | None = None


_packing: ContextVar[Packing] = ContextVar("packing")


@contextmanager
def packed(packing: Packing) -> Iterator[None]:
    token = _packing.set(packing)
    try:
        yield
    finally:
        _packing.reset(token)


def _visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    distance = queries[:, None] - keys
    return (distance >= 0) if window is None else (distance >= 0) & (distance < window)


def _describe_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> Packing:
    """The window is checked far beyond any probe's length, against the model's own rule."""
    reach = 2 * (local_size or 8) + 3
    queries, keys, zero = torch.tensor([0, reach // 2, reach - 2]), torch.arange(reach), torch.tensor(0)
    if use_vmap or not torch.equal(
        mask_function(zero, zero, queries[:, None], keys), _visible(queries, keys, local_size)
    ):
        raise Unsupported("its attention mask is neither causal nor a sliding window")
    return replace(_packing.get(), window=local_size)


@torch.compiler.disable
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
    if not isinstance(attention_mask, Packing) or is_causal is False:
        raise Unsupported("it builds its own attention mask")
    if unknown := sorted(name for name, given in other.items() if given is not None and name not in _HARMLESS):
        raise Unsupported(f"its attention takes {', '.join(unknown)}")
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    packing, keyed = attention_mask, KeyedDropout.current()
    assert keyed is not None or not dropout, "training passes run under keyed dropout"
    site = keyed.next_site() if keyed and dropout else 0

    def attend(query: Tensor, key: Tensor, value: Tensor, first_head: int) -> Tensor:
        if not dropout and softcap is None and _has_varlen_kernel(query, value):
            return _in_one_kernel(query, key, value, packing, scaling)
        dropper = partial(drop, p=dropout, site=site, first_head=first_head) if dropout else None
        return _sample_by_sample(query, key, value, packing, scaling, softcap, dropper)

    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if packing.group is None:
        return attend(query, key, value, 0)[None], None
    return packing.group.attention(attend, query, key, value, sum(packing.lengths))[None], None


def _has_varlen_kernel(query: Tensor, value: Tensor) -> bool:
    dim = query.shape[-1]
    fits = query.is_cuda and query.dtype != torch.float32 and dim == value.shape[-1] and dim % 8 == 0 and dim <= 256
    return fits and torch.cuda.get_device_capability(query.device)[0] >= 8


def _repeat_heads(query: Tensor, x: Tensor) -> Tensor:
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], dim=1)


def _in_one_kernel(query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float | None) -> Tensor:
    """Tensors are [tokens, heads, dim], here and below."""
    longest = max(packing.lengths)
    windowed = packing.window is not None and packing.window < longest
    window = ((packing.window or 0) - 1 if windowed else -1, 0)
    options: dict[str, Any] = {"scale": scale, "window_size": window, "enable_gqa": key.shape[1] != query.shape[1]}
    query, key, value = (x.contiguous() for x in (query, key, value))
    output = varlen_attn(query, key, value, packing.bounds, packing.bounds, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output


def _sample_by_sample(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    scale: float | None,
    softcap: float | None,
    dropper: Callable[..., Tensor] | None,
) -> Tensor:
    if query.is_cuda:  # there, grouped heads in fp32 or under a mask would get the kernel with quadratic memory
        key, value = _repeat_heads(query, key), _repeat_heads(query, value)
    outputs = []
    for q, k, v, rows in zip(*(x.split(packing.lengths) for x in (query, key, value, packing.rows)), strict=True):
        spelled_out, mask = dropper is not None or softcap is not None, None
        if spelled_out or (packing.window is not None and packing.window < len(q)):
            positions = torch.arange(len(q), device=q.device)
            mask = _visible(positions, positions, packing.window)
        elif causal.pays_for(q):
            outputs.append(causal.causal_attention(q, k, v, scale))
            continue
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        if spelled_out:
            output = spelled_out_attention(
                q, k, v, mask, scale, softcap, partial(dropper, rows=rows) if dropper else None
            )
        else:
            grouped = k.shape[1] != q.shape[1]
            output = F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
            )
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _describe_mask)
