"""Units: the parts of a model that are initialised, sharded and offloaded together."""

from collections.abc import Iterator, Mapping

from torch import nn

#: Modules by name, children before their parents. The last one contains the others.
Unit = Mapping[str, nn.Module]


def repeated_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost `ModuleList`s, with their names."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield prefix + name, child
        else:
            yield from repeated_layers(child, f"{prefix}{name}.")


def split_into_units(model: nn.Module, blocks: Mapping[str, nn.Module], root_name: str = "") -> list[Unit]:
    """One unit for each block, and last the root, with all other modules."""
    seen: set[nn.Module] = set()

    def walk(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if module not in seen:
            seen.add(module)
            for child_name, child in module.named_children():
                yield from walk(f"{name}.{child_name}" if name else child_name, child)
            yield name, module

    units = [dict(walk(name, block)) for name, block in [*blocks.items(), (root_name, model)]]
    return [unit for unit in units if unit]


def unit_parameters(unit: Unit) -> dict[nn.Parameter, str]:
    """Each parameter, with its first name."""
    found: dict[nn.Parameter, str] = {}
    for module_name, module in unit.items():
        for name, parameter in module.named_parameters(module_name, recurse=False):
            found.setdefault(parameter, name)
    return found
