"""The models inside a task's module, such as a policy and its frozen reference. Each has its own origin."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from isotrain.weights.fresh import reset_parameters

T = TypeVar("T")


class Submodel(nn.Module):
    """What is outside every submodel has the origin that `model.pretrained` says, and `Task.initialize` fills it."""

    #: Whether its weights come from files. Its frozen weights are then never saved in a checkpoint, only checksummed.
    pretrained = True
    #: A reference or a teacher: it is frozen, gets no gradient, and is not exported.
    inference_only = False
    #: What building it allocates, beside empty parameters and views of mapped files.
    built_bytes = 0
    #: Whether it has a fast path, and is on it. There, its common layers have fused forward and backward passes.
    has_fast_path = False
    fast = False

    def initialize(self, module: nn.Module) -> None:
        """Fill the empty parameters of one of its modules."""
        reset_parameters(module)


def submodels(model: nn.Module) -> dict[str, Submodel]:
    """By name, outer ones first. The root's name is empty."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Submodel)}


def submodel_of_modules(model: nn.Module) -> dict[nn.Module, Submodel]:
    """For each module that is inside a submodel, the innermost one."""
    return {module: submodel for submodel in submodels(model).values() for module in submodel.modules()}


def submodel_of_parameters(model: nn.Module) -> dict[nn.Parameter, Submodel]:
    return {parameter: submodel for submodel in submodels(model).values() for parameter in submodel.parameters()}


def inference_only_names(model: nn.Module) -> set[str]:
    """The entries of the state dict that belong to references and teachers."""
    prefixes = tuple(f"{name}." for name, submodel in submodels(model).items() if submodel.inference_only)
    return {name for name in model.state_dict() if name.startswith(prefixes)}


def call_in_root(model: nn.Module, function: Callable[..., T], *args: Any) -> T:
    """Call `function`, which may use any part of `model`, in the place of the model's `forward`.

    FSDP gathers the weights outside the blocks only when the root is called, so a part can't be called directly.
    """
    attributes = vars(model)
    own_forward = attributes.get("forward")
    attributes["forward"] = function
    try:
        return model(*args)
    finally:
        del attributes["forward"]
        if own_forward is not None:
            attributes["forward"] = own_forward
