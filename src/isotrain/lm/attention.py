"""Attention for samples that lie end to end in one row, given to transformers through its attention interface.

The model asks for a mask and passes it down to each layer. We hand it a `Packing` instead of a matrix, so the layers
know the samples' bounds and their own window, also when they are recomputed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from isotrain.lm.attention_kernels import Kernel, fused_kernel, per_sample_attention, unfused_kernel
from isotrain.lm.packing import AttentionOptions, Packing, visible
from isotrain.lm.tensor_plan import HEAD_SHARD

PACKED = "isotrain_packed"
#: Under this name, a hybrid model passes the `Packing` on to all its layers.
PACKING_ARGUMENT = "isotrain_packing"

# Models pass these on from their own arguments; none changes what attention computes. The window is in the mask.
_HARMLESS = {
    PACKING_ARGUMENT,
    "logits_to_keep",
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


_packing: ContextVar[Packing] = ContextVar("packing")


@contextmanager
def packed(packing: Packing) -> Iterator[None]:
    token = _packing.set(packing)
    try:
        yield
    finally:
        _packing.reset(token)


def _describe_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> Packing:
    """The window is checked far beyond any probe's length, against the model's own rule."""
    reach = 2 * (local_size or 8) + 3
    queries, keys, zero = torch.tensor([0, reach // 2, reach - 2]), torch.arange(reach), torch.tensor(0)
    if use_vmap or not torch.equal(
        mask_function(zero, zero, queries[:, None], keys), visible(queries, keys, local_size)
    ):
        raise Unsupported("its attention mask is neither causal nor a sliding window")
    return replace(_packing.get(), window=local_size)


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
    s_aux: Tensor | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
    if not isinstance(attention_mask, Packing) or is_causal is False:
        raise Unsupported("it builds its own attention mask")
    if unknown := sorted(name for name, given in other.items() if given is not None and name not in _HARMLESS):
        raise Unsupported(f"its attention takes {', '.join(unknown)}")
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    packing = attention_mask
    scale, first_head = query.shape[-1] ** -0.5 if scaling is None else scaling, 0
    if hasattr(module, HEAD_SHARD):
        first_head = getattr(module, HEAD_SHARD) * query.shape[1]
        s_aux = None if s_aux is None else s_aux[first_head : first_head + query.shape[1]]
    options = AttentionOptions(scale, softcap, dropout, first_head=first_head, sinks=s_aux)
    if packing.kv is not None and (output := packing.kv.visit(query, key, value, packing.window, options)) is not None:
        return output[None], None
    kernel = fused_kernel(query, key, value, packing, options) if packing.group is None else None
    if kernel is None:
        return _attend_uncompiled(query, key, value, packing, options)[None], None
    return _run(kernel, query, key, value, packing, _with_dropout_site(options, packing))[None], None


def _run(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Tensor:
    """Kernels see whole samples, so each of them serves samples that share their beginning, too."""
    key, value = (packing.whole_samples(x) for x in (key, value))
    if kernel is per_sample_attention:  # it needs no copies of the queries
        return kernel(query, key, value, packing, options)
    return packing.without_copies(kernel(packing.whole_samples(query), key, value, packing, options))


def _with_dropout_site(options: AttentionOptions, packing: Packing) -> AttentionOptions:
    if not options.dropout:
        return options
    assert packing.dropout is not None, "training passes run under keyed dropout"
    site = packing.dropout.next_site(packing.longest)
    return AttentionOptions(options.scale, options.softcap, options.dropout, site, options.first_head, options.sinks)


@torch.compiler.disable
def _attend_uncompiled(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Tensor:
    """These ways read the samples' lengths, so they would be compiled anew for every batch."""
    options = _with_dropout_site(options, packing)

    def attend(query: Tensor, key: Tensor, value: Tensor, first_head: int) -> Tensor:
        kernel = fused_kernel(query, key, value, packing, options) or unfused_kernel(query, packing)
        sinks = None if options.sinks is None else options.sinks[first_head : first_head + query.shape[1]]
        own_options = options._replace(first_head=options.first_head + first_head, sinks=sinks)
        return _run(kernel, query, key, value, packing, own_options)

    if packing.group is None:
        return attend(query, key, value, 0)
    return packing.group.attention(attend, query, key, value, packing.computed_tokens)


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _describe_mask)
