"""ZeRO's stages, on FSDP2."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.profiler import record_function
from torch.utils._pytree import tree_leaves

from isotrain import cpu
from isotrain.errors import UserError
from isotrain.parallel.integer_parameters import allow_integer_parameters
from isotrain.parallel.layout import Layout, SplitAxis

#: From torch 2.13. Before that, a unit's gradients are made at the start of its backward pass.
REDUCES_UNUSED_PARAMETERS = hasattr(FSDPModule, "set_reduce_scatter_unused_params")


@dataclass(frozen=True)
class ShardingRules:
    """What a stage means. `Sharding` follows these rules, and the memory forecast asks them."""

    layout: Layout
    compute_dtype: torch.dtype

    @property
    def shards_state(self) -> bool:
        """If not, each rank accumulates whole gradients, and reduces them once in a step."""
        return self.layout.shards > 1

    def gather_dtype(self, is_root: bool) -> torch.dtype | None:
        """The type that a unit's weights are gathered in, or None for the one that they are stored in.

        16 bits halve the traffic. The root keeps fp32, and with its embeddings so does the residual stream.
        """
        if self.shards_state and not is_root and self.compute_dtype != torch.float32:
            return self.compute_dtype
        return None

    def frees_gathered_block(self, offloaded: bool) -> bool:
        """Whether a block's gathered weights go after each use, and not at the end of the step."""
        return offloaded or (self.layout.stage == 3 and self.shards_state)


class Sharding:
    """Without meshes, all of this does nothing."""

    def __init__(self, rules: ShardingRules, meshes: Mapping[SplitAxis | None, DeviceMesh]) -> None:
        """There is a mesh for each axis along which weights are split, and under None for the others."""
        self.rules, self.meshes = rules, meshes
        self._units: list[Any] = []
        self._offloaded: set[nn.Module] = set()

    def apply(self, unit: nn.Module, axis: SplitAxis | None, is_root: bool, offloaded: bool, pinned: bool) -> None:
        """Shard a block, or last the root with what is left. An offloaded one's shards stay on the host."""
        if not self.meshes:
            return
        mesh = self.meshes[axis]
        if axis is not None:
            mesh = mesh[tuple(name for name in mesh.mesh_dim_names or () if name != axis)]
        for name, parameter in unit.named_parameters():
            if parameter.ndim == 0:
                raise UserError(f"the parameter {name} has no dimension to shard; give it the shape [1]")
            if not parameter.is_floating_point():
                allow_integer_parameters()
        gather_dtype = self.rules.gather_dtype(is_root)
        sharded = fully_shard(
            unit,
            mesh=mesh,
            # The root's weights are the first that the backward pass needs.
            reshard_after_forward=not is_root and self.rules.frees_gathered_block(offloaded),
            # Casting the inputs would round timesteps and rotary tables.
            mp_policy=MixedPrecisionPolicy(gather_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin_memory=pinned) if offloaded else OffloadPolicy(),
        )
        if offloaded:
            self._offloaded.add(unit)
        # Summed over all ranks, never averaged: each loss is already divided by the weight of the whole step.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        if mesh.device_type == "cpu":
            cpu.tune_sharded_unit(sharded, gathers_in_16_bits=gather_dtype is not None)
        self._reduce_unused_parameters(sharded)
        if is_root and hasattr(unit, "generate"):
            register_fsdp_forward_method(unit, "generate")
        self._units.append(sharded)

    def _reduce_unused_parameters(self, unit: Any) -> None:
        """Only some ranks' samples may use a parameter, and all ranks have to reduce the same ones."""
        if REDUCES_UNUSED_PARAMETERS:
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        elif self.rules.layout.processes > 1:
            taken = {parameter for other in self._units for parameter in other.parameters()}
            names = [name for name, p in unit.named_parameters() if p.requires_grad and p not in taken]
            unit.register_forward_hook(partial(_start_gradients_at_zero, names), prepend=True)

    def before_micro_batch(self, last: bool) -> None:
        frees, shards_state = self.rules.frees_gathered_block(offloaded=False), self.rules.shards_state
        for unit in self._units:
            if unit in self._offloaded:  # FSDP's defaults keep nothing from one micro-batch to the next
                continue
            unit.set_reshard_after_backward(last or frees, recurse=False)
            unit.set_requires_gradient_sync(last or shards_state, recurse=False)
            if shards_state:
                unit.set_requires_all_reduce(last, recurse=False)

    def sum_along(self, axis: SplitAxis, shards: Sequence[Tensor], device: torch.device) -> None:
        """In place, over the ranks that differ only along this axis. The shards may be offloaded."""
        if not any(shard.numel() for shard in shards):  # and so on all of those ranks
            return
        flat = torch.cat([shard.flatten() for shard in shards]).to(device)
        with record_function("communication"):
            dist.all_reduce(flat, group=self.meshes[axis].get_group(axis))
        for shard, summed in zip(shards, flat.split([shard.numel() for shard in shards]), strict=True):
            shard.copy_(summed.view_as(shard))

    @contextmanager
    def keeping_weights(self, part: nn.Module, fit: bool) -> Iterator[bool]:
        """Gathers the blocks of `part` once, and yields True; or yields False if each pass has to gather them.

        `fit` says whether there is room for the blocks that stage 3 would free. Call it inside the root.
        """
        frees = self.rules.frees_gathered_block(offloaded=False)
        if self._offloaded or (frees and not fit):
            yield False
            return
        inside = set(part.modules())
        blocks = [unit for unit in self._units[:-1] if unit in inside]
        for block in blocks:
            block.set_reshard_after_forward(False, recurse=False)
            block.unshard()
        try:
            yield True
        finally:
            for block in blocks if frees else []:
                block.set_reshard_after_forward(True, recurse=False)
                block.reshard()

    @contextmanager
    def forward_only(self) -> Iterator[None]:
        """Without a backward pass, gathered weights would stay in the place of the shards."""
        try:
            yield
        except Exception:
            if self._units and hasattr(self._units[-1], "reset_iter_state"):
                self._units[-1].reset_iter_state()
            raise
        finally:
            for unit in self._units:
                unit.reshard()


def _start_gradients_at_zero(names: list[str], unit: nn.Module, _: Any, output: Any) -> None:
    """A forward hook that runs before FSDP's, while the unit still holds its gathered weights."""
    gathered = [unit.get_parameter(name) for name in names]

    def start(_: Tensor) -> None:
        for parameter in gathered:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    if outputs := [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]:
        torch.autograd.graph.register_multi_grad_hook(outputs, start, mode="any")
