"""Wan over a sequence group, through hooks and an attention processor: each rank has a shard of the tokens."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.parallel.sequence import SequenceGroup

_ON_TOKENS = re.compile(r"proj_out|blocks\.\d+\.(?!attn2\.to_[kv])")


def split(network: Any, group: SequenceGroup) -> None:
    tokens = [0]

    def cut_angles(_: Any, __: Any, angles: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
        tokens[0] = angles[0].shape[1]
        # The count travels with them, so a block that is recomputed knows it too.
        return *(each[:, group.own(tokens[0])] for each in angles), tokens[0]

    def cut_states(_: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return arguments[0][:, group.own(tokens[0])], *arguments[1:]

    def gather(_: Any, __: Any, shard: Tensor) -> Tensor:
        return group.gather(shard.transpose(0, 1), tokens[0]).transpose(0, 1)

    def widen(_: Any, arguments: tuple[Tensor]) -> Tensor:
        own = group.own(tokens[0])
        return F.pad(arguments[0], (0, 0, own.start, tokens[0] - own.stop))

    for name, module in network.named_modules():
        # LoRA's dropout is keyed by positions in the whole sample, so a shard is padded to that length around it.
        # The layers that read the caption get all of it anyway.
        if isinstance(module, torch.nn.Dropout) and module.p and _ON_TOKENS.match(name):
            module.register_forward_pre_hook(widen)
            module.register_forward_hook(lambda _, __, whole: whole[:, group.own(tokens[0])])
    network.rope.register_forward_hook(cut_angles)
    network.blocks[0].register_forward_pre_hook(cut_states)
    network.proj_out.register_forward_hook(gather)
    for block in network.blocks:
        block.attn1.set_processor(_SplitAttention(group))


class _SplitAttention:
    def __init__(self, group: SequenceGroup) -> None:
        self._group = group

    def __call__(self, attention: Any, states: Tensor, _: None, __: None, rotary: tuple[Tensor, Tensor, int]) -> Tensor:
        cos, sin, tokens = rotary
        query, key, value = (
            attention.norm_q(attention.to_q(states)),
            attention.norm_k(attention.to_k(states)),
            attention.to_v(states),
        )
        query, key, value = (
            x.unflatten(2, (attention.heads, x.shape[2] // attention.heads)) for x in (query, key, value)
        )
        query, key = (_rotated(x, cos[..., 0::2], sin[..., 1::2]).to(value.dtype) for x in (query, key))
        return attention.to_out[1](attention.to_out[0](self._across_ranks(query, key, value, tokens).flatten(2)))

    @torch.compiler.disable
    def _across_ranks(self, query: Tensor, key: Tensor, value: Tensor, tokens: int) -> Tensor:
        def attend(query: Tensor, key: Tensor, value: Tensor, _: int) -> Tensor:
            query, key, value = (x.movedim(0, 2) for x in (query, key, value))
            return F.scaled_dot_product_attention(query, key, value).movedim(2, 0)

        query, key, value = (x.transpose(0, 1) for x in (query, key, value))
        return self._group.attention(attend, query, key, value, tokens).transpose(0, 1)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
