"""The groups that the ranks form. Neighbouring ranks, which share a host, shard together and split samples together.

Weights are sharded and gradients summed over all ranks alike, so the two groupings are independent.
"""

from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from isotrain.config import Parallel
from isotrain.parallel.layout import shard_count
from isotrain.parallel.sequence import SequenceGroup
from isotrain.parallel.world import World


class Mesh:
    def __init__(self, world: World, settings: Parallel, device: torch.device) -> None:
        self.world = world
        self.shards = shard_count(settings, world.size, world.local_size) if world.size > 1 else 1
        self.replicas = world.size // self.shards
        self.replica, self.shard = divmod(world.rank, self.shards)
        splits = settings.sequence if world.size > 1 else 1
        # A sequence group is one reader of data.
        self.reader, self.readers = world.rank // splits, world.size // splits
        self.sequence = SequenceGroup(self._rows(splits, False, settings)) if splits > 1 else None
        self.devices: DeviceMesh | None = None
        if world.size > 1 and self.replicas == 1:
            self.devices = DeviceMesh.from_group(
                self._rows(self.shards, False, settings), device.type, mesh_dim_names=("shard",)
            )
        elif world.size > 1:
            self.devices = DeviceMesh.from_group(
                [self._rows(self.shards, True, settings), self._rows(self.shards, False, settings)],
                device.type,
                mesh=torch.arange(world.size, dtype=torch.int).view(self.replicas, self.shards),
                mesh_dim_names=("replicate", "shard"),
            )

    def include_lone_process(self, device: torch.device) -> None:
        """FSDP also moves weights between the host and a GPU, and needs a group for that, if only of one."""
        if self.devices is None:
            if not dist.is_initialized():
                backend = "nccl" if device.type == "cuda" else "gloo"
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            self.devices = DeviceMesh.from_group(dist.new_group([0]), device.type, mesh_dim_names=("shard",))

    def _rows(self, width: int, transposed: bool, settings: Parallel) -> Any:
        return _own_group(dist.group.WORLD, width, transposed, settings.timeout)


@cache
def _own_group(default_group: object, width: int, transposed: bool, timeout: float) -> Any:
    """With the ranks laid out in rows of `width`, the group of this rank's row, or of its column."""
    has_all_ranks = width == (1 if transposed else dist.get_world_size())
    if has_all_ranks and dist.get_backend() != "gloo":
        return default_group  # each of NCCL's communicators holds buffers on the GPU
    grid = torch.arange(dist.get_world_size()).view(-1, width)
    ranks = (grid.T if transposed else grid).tolist()
    return dist.new_subgroups_by_enumeration(ranks, timeout=timedelta(seconds=timeout))[0]
