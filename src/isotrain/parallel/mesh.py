"""The process groups of a layout's axes, and the `DeviceMesh`es that DTensors live on."""

import math
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from isotrain.parallel.layout import Layout, SplitAxis


def device_mesh(layout: Layout, device: torch.device, timeout: float, split: SplitAxis | None = None) -> DeviceMesh:
    """It has the layout's weight axes. One of size 1 is left out, except for `shard`, which FSDP needs."""
    if layout.processes == 1:
        return _mesh_of_one(device)
    grid = layout.weight_axes(split)
    axes = {name: size for name, size in grid.items() if size > 1 or name == "shard"}
    groups = [process_group(grid, name, timeout) for name in axes]
    ranks = torch.arange(layout.processes, dtype=torch.int).view(*axes.values())
    # `init_device_mesh` can't give its groups a timeout through a public argument.
    return DeviceMesh.from_group(groups, device.type, mesh=ranks, mesh_dim_names=tuple(axes))


def process_group(grid: dict[str, int], axis: str, timeout: float) -> Any:
    """With all ranks laid out in the grid, the group of those that differ from this one only along the axis."""
    sizes, position = list(grid.values()), list(grid).index(axis)
    return _group_of(dist.group.WORLD, grid[axis], math.prod(sizes[position + 1 :]), timeout)


def _mesh_of_one(device: torch.device) -> DeviceMesh:
    """FSDP also moves offloaded weights between the host and a GPU, and needs a group for that, if only of one."""
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return DeviceMesh.from_group(dist.new_group([0]), device.type, mesh_dim_names=("shard",))


@cache
def _group_of(default_group: object, size: int, stride: int, timeout: float) -> Any:
    """Axes with the same ranks share a group: each of NCCL's communicators holds buffers on the GPU."""
    if size == dist.get_world_size() and dist.get_backend() != "gloo":
        return default_group
    members = torch.arange(dist.get_world_size()).view(-1, size, stride).mT.reshape(-1, size).tolist()
    return dist.new_subgroups_by_enumeration(members, timeout=timedelta(seconds=timeout))[0]
