"""Puts a unit's weights on the device in the types that they are stored in, reading only this rank's part."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from isotrain.parallel.layout import Layout
from isotrain.parallel.sharding import Sharding
from isotrain.parallel.shards import WHOLE, Split, holds_first_copy, local_slices, split_shape
from isotrain.parallel.world import World
from isotrain.randomness.keys import derive, random_words
from isotrain.weights.deferred import read_pieces, set_values
from isotrain.weights.units import Unit, unit_parameters

# Elements that are checksummed at a time.
_CPU_PIECE, _GPU_PIECE = 2**18, 2**22


def stored_dtype(parameter: Tensor, compute_dtype: torch.dtype) -> torch.dtype:
    """Trained weights become fp32 masters. Frozen matrices take the compute type; frozen vectors are too small to
    matter, and normalisation layers want them in fp32."""
    if not parameter.is_floating_point():
        return parameter.dtype
    return torch.float32 if parameter.requires_grad or parameter.ndim < 2 else compute_dtype


def place(
    unit: Unit,
    device: torch.device,
    sharding: Sharding,
    splits: Mapping[str, Split],
    allocate: Callable[[torch.Size, torch.dtype], Tensor] | None,
    after_copy: Callable[[Tensor], None],
    made_on_device: Collection[str],
) -> None:
    """The other ranks' shards stay unwritten, since sharding drops them next. `after_copy` gets each source.

    Weights that were `made_on_device`, as quantised ones are, need no copy unless they are offloaded.
    """
    layout = sharding.rules.layout
    for parameter, name in unit_parameters(unit).items():
        if name in made_on_device and allocate is None:
            continue
        source, split = parameter.data, splits.get(name, WHOLE)
        shape, dtype = split_shape(source.shape, layout, split), stored_dtype(parameter, sharding.rules.compute_dtype)
        target = allocate(shape, dtype) if allocate else torch.empty(shape, dtype=dtype, device=device)
        shard = torch.atleast_1d(target[local_slices(shape, layout, split._replace(dim=None))])
        for rows, piece in _own_pieces(source, layout, split):
            shard[rows].copy_(piece)
        if split.axis is None or split.dim is None:
            set_values(parameter, target)
        else:
            mesh, whole = sharding.meshes[split.axis][split.axis], torch.empty(source.shape, device="meta")
            part = DTensor.from_local(target, mesh, [Shard(split.dim)], shape=whole.shape, stride=whole.stride())
            owner, _, attribute = name.rpartition(".")
            setattr(unit[owner], attribute, nn.Parameter(part, parameter.requires_grad))
        after_copy(source)
    for module in unit.values():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device, copy=True))  # a view would keep the whole file mapped


def _own_pieces(source: Tensor, layout: Layout, split: Split) -> Iterator[tuple[slice, Tensor]]:
    whole = source[None] if source.ndim == 0 else source
    return read_pieces(whole, local_slices(whole.shape, layout, split))


def shard_checksum(name: str, parameter: Tensor, layout: Layout, split: Split, device: torch.device) -> int:
    """This rank's term of a weighted sum of the parameter's bits, modulo 2**64. The sum is the same on any layout."""
    pieces = (piece for _, piece in _own_pieces(parameter.data, layout, split))
    return checksum_of_shard(name, pieces, parameter.shape, layout, split, device)


def checksum_of_shard(
    name: str, pieces: Iterable[Tensor], shape: torch.Size, layout: Layout, split: Split, device: torch.device
) -> int:
    """The same, from the rows that this rank holds of a parameter of this `shape`."""
    sizes = (shape[0] if shape else 1), shape[1:].numel()
    rows, columns = local_slices(sizes, layout, split)
    if not holds_first_copy(layout, split) or rows.start >= rows.stop:
        return 0
    row_factors, column_factors = (random_words(derive(name, axis), size) for axis, size in enumerate(sizes))
    row_factors |= 1
    column_factors |= 1  # in place: for experts, these take four times an expert's memory
    column_factors = column_factors[columns]
    sums_of = partial(_row_sums_on_gpu, device=device) if device.type == "cuda" else _row_sums
    row_sums = [sums_of(piece.reshape(-1, len(column_factors)), column_factors) for piece in pieces]
    return int(np.concatenate(row_sums) @ row_factors[rows])


def total_checksums(own: Mapping[str, int], world: World) -> dict[str, int]:
    """From each rank's terms. It has no timeout, so this is also where quick ranks wait for the slowest to load."""
    by_rank = world.gather(own)
    return {name: sum(each[name] for each in by_rank) % 2**64 for name in own}


def _row_sums(matrix: Tensor, column_factors: NDArray[Any]) -> NDArray[np.uint64]:
    """A row of a layer's experts is a whole matrix, so the columns go in pieces too."""
    sums = []
    for rows in matrix.split(max(1, _CPU_PIECE // matrix.shape[1])):
        total = np.zeros(len(rows), np.uint64)
        for start in range(0, matrix.shape[1], _CPU_PIECE):
            columns = slice(start, start + _CPU_PIECE)
            total += rows[:, columns].float().numpy().view(np.uint32).astype(np.uint64) @ column_factors[columns]
        sums.append(total)
    return np.concatenate(sums)


def _row_sums_on_gpu(matrix: Tensor, column_factors: NDArray[Any], device: torch.device) -> NDArray[np.uint64]:
    """The same sums, since signed integers wrap around alike. One core would take half a minute for an 8B model."""
    factors = torch.from_numpy(column_factors.view(np.int64)).to(device)
    sums = []
    for piece in matrix.split(max(1, _GPU_PIECE // matrix.shape[1])):
        bits = piece.to(device).float().view(torch.int32).long() & 0xFFFFFFFF
        sums.append((bits * factors).sum(1))
    return torch.cat(sums).cpu().numpy().view(np.uint64)
