"""Which part of a tensor a rank holds."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from isotrain.parallel.layout import Layout, SplitAxis


class Split(NamedTuple):
    """How a parameter is split before FSDP shards it."""

    #: That of the FSDP unit which the parameter is in.
    axis: SplitAxis | None = None
    #: None if each rank along the axis has all of it, as with a norm's weight.
    dim: int | None = None


WHOLE = Split()

# torch warns on every rank that a tensor on two axes is gathered in two steps. That is as it has to be.
logging.getLogger("torch.distributed.tensor._redistribute").addFilter(
    lambda record: "sequential" not in record.getMessage()
)


def chunk(indices: range, count: int, number: int) -> range:
    """One of `count` parts, as torch cuts them: all are as long as the first, until nothing is left."""
    length = math.ceil(len(indices) / count)
    return indices[number * length : (number + 1) * length]


def _ranges(shape: Sequence[int], layout: Layout, split: Split, sharded: bool) -> list[range]:
    grid = layout.weight_axes(split.axis)
    position, kept = layout.coordinates(grid), [range(size) for size in shape]
    if split.axis is not None and split.dim is not None:
        kept[split.dim] = chunk(kept[split.dim], grid[split.axis], position[split.axis])
    if sharded and kept:
        kept[0] = chunk(kept[0], grid["shard"], position["shard"])
    return kept


def split_slices(shape: Sequence[int], layout: Layout, split: Split) -> tuple[slice, ...]:
    """The part of a tensor that this rank computes with."""
    return tuple(slice(each.start, each.stop) for each in _ranges(shape, layout, split, sharded=False))


def split_shape(shape: Sequence[int], layout: Layout, split: Split) -> torch.Size:
    return torch.Size(map(len, _ranges(shape, layout, split, sharded=False)))


def local_slices(shape: Sequence[int], layout: Layout, split: Split = WHOLE) -> tuple[slice, ...]:
    """The part of a tensor that this rank will hold once it is sharded."""
    return tuple(slice(each.start, each.stop) for each in _ranges(shape, layout, split, sharded=True))


def can_shard_again(rows: int, parts: int, shards: int) -> bool:
    """Whether a DTensor can describe rows that are split into `parts`, each of which FSDP then shards.

    It takes the shards of one number to be as long as torch would cut their sum. With uneven parts they may not be.
    """
    for shard in range(shards) if rows % parts else []:
        lengths = [len(chunk(chunk(range(rows), parts, part), shards, shard)) for part in range(parts)]
        if lengths != [len(chunk(range(sum(lengths)), parts, part)) for part in range(parts)]:
            return False
    return True


def padded_shard_elements(shape: Sequence[int], layout: Layout, split: Split = WHOLE) -> int:
    """The size of the largest shard of this rank's part, to which FSDP pads the others."""
    sizes = list(split_shape(shape, layout, split))
    if sizes:
        sizes[0] = math.ceil(sizes[0] / layout.weight_axes(split.axis)["shard"])
    return math.prod(sizes)


def holds_first_copy(layout: Layout, split: Split) -> bool:
    """True on just enough ranks that their shards make up the tensor once."""
    position = layout.coordinates(layout.weight_axes(split.axis))
    repeats_along_split = split.axis is not None and split.dim is None and position[split.axis] > 0
    return position["replicate"] == 0 and not repeats_along_split


def replica_count(tensor: Tensor, processes: int) -> int:
    """How many ranks hold each of the tensor's elements."""
    if not isinstance(tensor, DTensor):
        return processes
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return processes // math.prod(size for size, placement in sizes if not placement.is_replicate())


def own_part(parameter: Tensor) -> Tensor:
    """In a pass: this rank's part of a split parameter, with its gradient."""
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor.detach()


def copy_own_shard(target: Tensor, whole: Tensor) -> None:
    """Every rank has the `whole` values of the target."""
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    local_tensor(target).copy_(local_tensor(whole))


def full_tensor(tensor: Tensor) -> Tensor:
    """Gathered from the ranks that share it; every rank must call this."""
    with torch.no_grad():
        if not isinstance(tensor, DTensor):
            return tensor.detach()
        on_device: Any = tensor.detach().to(tensor.device_mesh.device_type)  # it may be offloaded
        return on_device.full_tensor()
