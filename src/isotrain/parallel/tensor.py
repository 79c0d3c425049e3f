"""Tensor parallelism. Each rank has some of a linear layer's outputs (colwise), or some of its inputs (rowwise).

A colwise layer that feeds a rowwise one needs one all-reduce after the pair, and one in the backward pass. All else,
such as a norm or the other half of a LoRA, is whole on each rank and gets a share of its gradient; see `groups`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.parallel.groups import RankGroup
from isotrain.parallel.shards import Split, chunk, own_part
from isotrain.randomness.dropout import KeyedDropout
from isotrain.weights.quantized import QuantizedLinear

#: The dimension of the weight that is split.
COLWISE, ROWWISE = 0, 1


def base_of(layer: Any) -> Any:
    """The layer that an adapter wraps, or the layer itself."""
    return getattr(layer, "base_layer", layer)


class SplitLinear:
    """Stands in for the `forward` of a linear layer, or of PEFT's LoRA layer around one."""

    def __init__(self, layer: Any, dim: int, group: RankGroup) -> None:
        self._dim, self._group = dim, group
        #: Whether the model works on this rank's features between a colwise layer and a rowwise one. If not, the layer
        #: takes and gives all features, so that the model can't tell it from a whole one.
        self.keeps_features_split = False
        base = base_of(layer)
        self._shares = [chunk(range(base.weight.shape[dim]), group.size, rank) for rank in range(group.size)]
        self._own = self._shares[group.rank]

        first, second = (list(getattr(layer, name, {}).values()) for name in ("lora_A", "lora_B"))
        #: The parameters that the engine is to split.
        self.splits: dict[nn.Parameter, Split] = {}
        for linear in [base, *(second if dim == COLWISE else first)]:
            self.splits[linear.weight] = Split("tensor", dim)
            if dim == COLWISE and linear.bias is not None:
                self.splits[linear.bias] = Split("tensor", 0)
        # The ranks' outputs of a rowwise layer are summed, so only one of them adds a bias.
        omits_bias = dim == ROWWISE and group.rank > 0
        for linear in [base, *first, *second]:
            linear.forward = partial(_linear, linear, omits_bias)
        for dropout in getattr(layer, "lora_dropout", {}).values() if dim == ROWWISE else []:
            if isinstance(dropout, nn.Dropout):
                vars(dropout)["forward"] = partial(_dropout_from_column, dropout.forward, self._own.start)
        self._stock_forward = layer.forward
        layer.forward = self

    def __call__(self, x: Tensor) -> Tensor:
        if self._dim == ROWWISE:
            own = x if self.keeps_features_split else x[..., self._own.start : self._own.stop]
            return self._group.all_reduce(self._stock_forward(own))
        output = self._stock_forward(x)
        if self.keeps_features_split:
            return output
        gathered = self._group.all_gather(output.movedim(-1, 0), [len(share) for share in self._shares])
        return gathered.movedim(0, -1).contiguous()


def _linear(layer: Any, omits_bias: bool, x: Tensor) -> Tensor:
    bias = None if layer.bias is None else own_part(layer.bias)
    if bias is not None and omits_bias:
        bias = bias * 0  # it still gets a gradient, so all ranks reduce the same ones
    return layer.linear(x, bias) if isinstance(layer, QuantizedLinear) else F.linear(x, own_part(layer.weight), bias)


@torch.compiler.disable
def _dropout_from_column(stock_forward: Callable[[Tensor], Tensor], first: int, x: Tensor) -> Tensor:
    keyed = KeyedDropout.current()
    with keyed.from_column(first) if keyed else nullcontext():
        return stock_forward(x)
