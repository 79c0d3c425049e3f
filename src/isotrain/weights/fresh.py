"""Fresh weights. A module's values follow from the seed and its name, so they don't depend on the layout."""

from collections.abc import Callable

import torch
from torch import nn

from isotrain.errors import UserError
from isotrain.randomness.keys import derive, seeded
from isotrain.weights.deferred import DeferredTensor
from isotrain.weights.units import Unit, unit_parameters


def reset_parameters(module: nn.Module) -> None:
    """PyTorch's own initialisation, if the module has one."""
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()  # type: ignore[operator]


def initialize_empty(unit: Unit, initialize: Callable[[nn.Module], None], seed: int) -> None:
    """Give values to the unit's parameters that are on the meta device."""
    empty = {parameter: name for parameter, name in unit_parameters(unit).items() if parameter.is_meta}
    if not empty:
        return
    for parameter in empty:
        not_a_number = torch.full_like(parameter, torch.nan, device="cpu")
        torch.utils.swap_tensors(parameter, nn.Parameter(not_a_number, parameter.requires_grad))  # tied ones stay one
    for name, module in unit.items():
        if any(parameter in empty for parameter in module.parameters()):
            with seeded(derive(seed, "weights", name)), torch.no_grad():
                initialize(module)
    for parameter, name in empty.items():
        if parameter.numel() and parameter.detach().max().isnan():
            raise UserError(f"model: nothing initialises the parameter {name}, so it can't start from fresh weights")


def randomise_zeros(unit: Unit, seed: int) -> None:
    """For comparisons: a zero weight hides any error in what comes before it."""
    for parameter, name in unit_parameters(unit).items():
        if parameter.is_floating_point() and not isinstance(parameter, DeferredTensor) and not parameter.any():
            with seeded(derive(seed, "zeros", name)):
                parameter.data = 0.02 * torch.randn(parameter.shape)
