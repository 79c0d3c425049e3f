"""The last block's MLP feeds only the output layer, so it needs to run only on the places before a target."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.randomness.dropout import KeyedDropout


class LastMlp:
    """Stands in for that module's `forward`. The probe covers it."""

    def __init__(self, mlp: nn.Module) -> None:
        #: The places to compute, or None for all. They stay until the next pass, since this one may be recomputed.
        self.places: Tensor | None = None
        self._whole = mlp.forward
        mlp.forward = self

    def __call__(self, x: Tensor) -> Tensor:
        return self._whole(x) if self.places is None else self._only_at(self.places, x)

    @torch.compiler.disable
    def _only_at(self, places: Tensor, x: Tensor) -> Tensor:
        dropout = KeyedDropout.current()
        with dropout.keyed_by(dropout.rows[places], axis=-2) if dropout else nullcontext():
            some = self._whole(x.index_select(-2, places))
        return some.new_zeros(*x.shape[:-1], some.shape[-1]).index_copy_(-2, places, some)


def take_last_mlp(network: Any) -> LastMlp | None:
    """If the model has an ordinary one. Experts would leave a router's statistics short."""
    layers = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    stacks = [each for each in network.get_decoder().children() if isinstance(each, nn.ModuleList)]
    if len(stacks) != 1 or not len(set(stacks[0])) == len(stacks[0]) == layers:
        return None
    mlp = getattr(stacks[0][-1], "mlp", None)
    if not isinstance(mlp, nn.Module) or hasattr(mlp, "experts") or len(inspect.signature(mlp.forward).parameters) != 1:
        return None
    return LastMlp(mlp)
