"""Gives a freshly built model its starting weights, in the right types and on the device, a block at a time."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from isotrain.errors import UserError
from isotrain.keys import derive, seeded


def units(model: nn.Module, blocks: Mapping[str, nn.Module]) -> Iterator[dict[str, nn.Module]]:
    """The modules of each block, and last all the others. In each, children come before their parents."""
    seen: set[nn.Module] = set()

    def walk(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if module not in seen:
            seen.add(module)
            for child_name, child in module.named_children():
                yield from walk(f"{name}.{child_name}" if name else child_name, child)
            yield name, module

    for name, block in [*blocks.items(), ("", model)]:
        if modules := dict(walk(name, block)):
            yield modules


def make_fresh(modules: Mapping[str, nn.Module], initialize: Callable[[nn.Module], None], seed: int) -> None:
    """Give values to the parameters on the meta device. Each module's draws follow from the seed and its name."""
    fresh: dict[nn.Parameter, str] = {}
    for module_name, module in modules.items():
        for name, parameter in module.named_parameters(module_name, recurse=False):
            if parameter.is_meta:
                empty = torch.full_like(parameter, torch.nan, device="cpu")
                # In place, so that tied parameters stay one.
                torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
                fresh[parameter] = name
    for name, module in modules.items():
        if fresh and any(parameter in fresh for parameter in module.parameters()):
            with seeded(derive(seed, "weights", name)), torch.no_grad():
                initialize(module)
    for parameter, name in fresh.items():
        if parameter.isnan().any():
            raise UserError(f"model: nothing initialises the parameter {name}, so it can't start from fresh weights")


def place(modules: Mapping[str, nn.Module], device: torch.device, compute: torch.dtype) -> None:
    """Trained weights become fp32 masters. Frozen matrices take the compute type; frozen vectors are too small to
    matter, and normalisation layers want them in fp32."""
    for module in modules.values():
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                dtype = torch.float32 if parameter.requires_grad or parameter.ndim < 2 else compute
                # Always a copy: a loaded tensor may be a view of its file.
                parameter.data = parameter.data.to(device, dtype, copy=True)
            else:
                parameter.data = parameter.data.to(device)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
