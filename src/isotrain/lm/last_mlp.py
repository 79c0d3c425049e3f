"""The last block's MLP feeds only the output layer, so it needs to run only on the positions before a target."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.randomness.dropout import KeyedDropout


class LastMlp:
    """Stands in for that module's `forward`. The probe covers it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        #: The positions to compute, or None for all.
        self.positions: Tensor | None = None
        #: If more than this share of the positions is needed, gathering them costs more than it saves.
        self.max_share = 0.8
        self._stock_forward = module.forward
        module.forward = self

    def limit_to(self, positions: Tensor | None, of: int) -> None:
        is_worth_it = positions is not None and 0 < len(positions) < self.max_share * of
        self.positions = positions if is_worth_it else None

    def restore_in_backward(self, output: Tensor) -> None:
        """The block may be recomputed after the model has been called again, with other positions."""
        positions = self.positions

        def restore(_: Tensor) -> None:
            self.positions = positions

        if output.requires_grad:
            output.register_hook(restore)

    def __call__(self, x: Tensor) -> Tensor:
        return self._stock_forward(x) if self.positions is None else self._only_at(self.positions, x)

    @torch.compiler.disable
    def _only_at(self, positions: Tensor, x: Tensor) -> Tensor:
        dropout = KeyedDropout.current()
        with dropout.keyed_by(dropout.row_keys[positions], axis=-2) if dropout else nullcontext():
            computed = self._stock_forward(x.index_select(-2, positions))
        return computed.new_zeros(*x.shape[:-1], computed.shape[-1]).index_copy_(-2, positions, computed)


def take_last_mlp(network: Any) -> LastMlp | None:
    """If the model has an ordinary one. Experts would leave a router's statistics short."""
    layers = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    stacks = [each for each in network.get_decoder().children() if isinstance(each, nn.ModuleList)]
    if len(stacks) != 1:
        return None
    [blocks] = stacks
    shares_blocks = len(set(blocks)) < len(blocks)
    if shares_blocks or len(blocks) != layers:
        return None
    mlp = getattr(blocks[-1], "mlp", None)
    if not isinstance(mlp, nn.Module) or hasattr(mlp, "experts"):
        return None
    takes_one_input = len(inspect.signature(mlp.forward).parameters) == 1
    return LastMlp(mlp) if takes_one_input else None
