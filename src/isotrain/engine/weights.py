"""Gives a freshly built model its starting weights, in the right types and on the device, a block at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.randomness.keys import derive, random_words, seeded

Unit = Mapping[str, nn.Module]

_CHECKSUM_PIECE, _GPU_CHECKSUM_PIECE = 2**18, 2**22


def units(model: nn.Module, blocks: Mapping[str, nn.Module]) -> Iterator[Unit]:
    """The modules of each block, and last all the others. In each, children come before their parents."""
    seen: set[nn.Module] = set()

    def walk(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if module not in seen:
            seen.add(module)
            for child_name, child in module.named_children():
                yield from walk(f"{name}.{child_name}" if name else child_name, child)
            yield name, module

    for name, block in [*blocks.items(), ("", model)]:
        if unit := dict(walk(name, block)):
            yield unit


def unit_parameters(unit: Unit) -> dict[nn.Parameter, str]:
    found: dict[nn.Parameter, str] = {}
    for module_name, module in unit.items():
        for name, parameter in module.named_parameters(module_name, recurse=False):
            found.setdefault(parameter, name)
    return found


def make_fresh(unit: Unit, initialize: Callable[[nn.Module], None], seed: int) -> None:
    """Give values to the parameters on the meta device. Each module's draws follow from the seed and its name."""
    fresh = {parameter: name for parameter, name in unit_parameters(unit).items() if parameter.is_meta}
    for parameter in fresh:
        empty = torch.full_like(parameter, torch.nan, device="cpu")
        torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))  # tied ones stay one
    for name, module in unit.items():
        if fresh and any(parameter in fresh for parameter in module.parameters()):
            with seeded(derive(seed, "weights", name)), torch.no_grad():
                initialize(module)
    for parameter, name in fresh.items():
        if parameter.numel() and parameter.detach().max().isnan():
            raise UserError(f"model: nothing initialises the parameter {name}, so it can't start from fresh weights")


def randomise_zeros(unit: Unit, seed: int) -> None:
    """For comparisons: a zero weight hides any error in what comes before it."""
    for parameter, name in unit_parameters(unit).items():
        if parameter.is_floating_point() and not parameter.any():
            with seeded(derive(seed, "zeros", name)):
                parameter.data = 0.02 * torch.randn(parameter.shape)


def own_rows(tensor: Tensor, shard: int, shards: int) -> slice:
    """The rows that FSDP will leave on this rank."""
    rows = math.ceil(len(tensor) / shards)
    return slice(min(shard * rows, len(tensor)), min((shard + 1) * rows, len(tensor)))


def frozen_checksums(unit: Unit, shard: int, shards: int, device: torch.device) -> dict[str, int]:
    """For each frozen parameter, this shard's term of a sum modulo 2**64 that doesn't depend on the sharding."""
    frozen = {name: p for p, name in unit_parameters(unit).items() if not p.requires_grad and p.numel()}

    def checksum(name: str) -> int:
        matrix = frozen[name].data.reshape(len(torch.atleast_1d(frozen[name])), -1)
        rows = own_rows(matrix, shard, shards)
        by_row, by_column = (random_words(derive(name, axis), size) | 1 for axis, size in enumerate(matrix.shape))
        if device.type == "cuda":
            return int(_row_sums_on_gpu(matrix[rows], by_column, device) @ by_row[rows])
        pieces = matrix[rows].split(max(1, _CHECKSUM_PIECE // matrix.shape[1]))
        row_sums = [piece.float().numpy().view(np.uint32).astype(np.uint64) @ by_column for piece in pieces]
        return int(np.concatenate(row_sums) @ by_row[rows])

    return {name: checksum(name) for name in frozen}


def _row_sums_on_gpu(matrix: Tensor, by_column: NDArray[Any], device: torch.device) -> NDArray[np.uint64]:
    """The same sums, since signed integers wrap around alike. One core would take half a minute for an 8B model."""
    factors = torch.from_numpy(by_column.view(np.int64)).to(device)
    sums = []
    for piece in matrix.split(max(1, _GPU_CHECKSUM_PIECE // matrix.shape[1])):
        bits = piece.to(device).float().view(torch.int32).long() & 0xFFFFFFFF
        sums.append((bits * factors).sum(1))
    return torch.cat(sums).cpu().numpy().view(np.uint64)


def stored_type(parameter: Tensor, compute: torch.dtype) -> torch.dtype:
    """Trained weights become fp32 masters. Frozen matrices take the compute type; frozen vectors are too small to
    matter, and normalisation layers want them in fp32."""
    if not parameter.is_floating_point():
        return parameter.dtype
    return torch.float32 if parameter.requires_grad or parameter.ndim < 2 else compute


def place(
    unit: Unit,
    device: torch.device,
    compute: torch.dtype,
    part: tuple[int, int],
    allocate: Callable[[torch.Size, torch.dtype], Tensor] | None,
    copied: Callable[[Tensor], None],
) -> None:
    """Only the rows of this rank's `part` (shard, shards) are read. `copied` gets each source afterwards."""
    for parameter in unit_parameters(unit):
        source, dtype = parameter.data, stored_type(parameter, compute)
        target = allocate(source.shape, dtype) if allocate else torch.empty(source.shape, dtype=dtype, device=device)
        rows = own_rows(source, *part) if source.ndim else ...
        target[rows].copy_(source[rows])
        parameter.data = target
        copied(source)
    for module in unit.values():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device, copy=True))  # a view would keep the whole file mapped
