"""The stages of sharding, on FSDP2. With one process, all of this does nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from isotrain.errors import UserError
from isotrain.parallel import gloo
from isotrain.parallel.mesh import Mesh


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor.detach()


def whole(tensor: Tensor) -> Tensor:
    """Gathered over the shard group; every rank must call it."""
    with torch.no_grad():
        if not isinstance(tensor, DTensor):
            return tensor.detach()
        on_device: Any = tensor.detach().to(tensor.device_mesh.device_type)  # it may be offloaded
        return on_device.full_tensor()


def _layer_norm_with_fp32_weights(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    weight, bias = (None if each is None else each.float() for each in (norm.weight, norm.bias))
    return nn.functional.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


def _start_gradients_at_zero(names: list[str], unit: nn.Module, _: Any, output: Any) -> None:
    """A forward hook that runs before FSDP's, while the unit still holds its gathered weights."""
    gathered = [unit.get_parameter(name) for name in names]

    def start(_: Tensor) -> None:
        for parameter in gathered:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    if outputs := [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]:
        torch.autograd.graph.register_multi_grad_hook(outputs, start, mode="any")


class Sharding:
    def __init__(self, mesh: Mesh, stage: int, compute: torch.dtype) -> None:
        self.mesh, self.stage = mesh, stage
        # Gathering blocks in 16 bits halves the traffic. Stage 0 gathers nothing.
        self.gathers_in = compute if mesh.shards > 1 else torch.float32
        self._units: list[FSDPModule] = []
        self._offloaded: set[FSDPModule] = set()

    def apply(self, unit: nn.Module, root: bool, offloaded: bool = False, pinned: bool = False) -> None:
        """Shard a block, or last the root with what is left. An offloaded one's shards stay on the host."""
        if self.mesh.devices is None:
            return
        for name, parameter in unit.named_parameters():
            if parameter.ndim == 0:
                raise UserError(f"the parameter {name} has no dimension to shard; give it the shape [1]")
        # The root's weights stay fp32, and with its embeddings so does the residual stream, as in one process.
        halved = self.gathers_in != torch.float32 and not root
        on_cpu = self.mesh.devices.device_type == "cpu"
        if halved and on_cpu:
            for norm in unit.modules():  # only CUDA's autocast lets these mix an fp32 input with 16-bit weights
                if type(norm) is nn.LayerNorm:  # in 16 bits, a CPU also sums its weights' gradients in them
                    norm.forward = partial(_layer_norm_with_fp32_weights, norm)  # type: ignore[method-assign]
                elif isinstance(norm, nn.LayerNorm | nn.GroupNorm) and norm.weight is not None:
                    norm.register_forward_pre_hook(lambda norm, inputs: inputs[0].to(norm.weight.dtype))
        policy = MixedPrecisionPolicy(
            param_dtype=self.gathers_in if halved else None,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,  # it would round timesteps and rotary tables
        )
        # The root's weights are the first that the backward pass needs.
        reshard = (offloaded or (self.stage == 3 and self.mesh.shards > 1)) and not root
        place = CPUOffloadPolicy(pin_memory=pinned) if offloaded else OffloadPolicy()
        sharded = fully_shard(
            unit, mesh=self.mesh.devices, reshard_after_forward=reshard, mp_policy=policy, offload_policy=place
        )
        if offloaded:
            self._offloaded.add(sharded)
        # Summed over all ranks, never averaged: each loss is already divided by the weight of the whole step.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        if on_cpu:
            sharded.set_custom_all_gather(gloo.AllGather())  # type: ignore[arg-type]  # the base classes are private
            sharded.set_custom_reduce_scatter(gloo.ReduceScatter())  # type: ignore[arg-type]
        self._reduce_unused_weights_too(unit)
        if root and hasattr(unit, "generate"):
            register_fsdp_forward_method(unit, "generate")
        self._units.append(sharded)

    def _reduce_unused_weights_too(self, unit: nn.Module) -> None:
        """Only some ranks' samples may use a weight, and all ranks have to reduce the same ones."""
        if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):  # from torch 2.13
            cast(FSDPModule, unit).set_reduce_scatter_unused_params(True, recurse=False)
        elif self.mesh.world.size > 1:
            taken = {parameter for other in self._units for parameter in other.parameters()}  # type: ignore[attr-defined]
            names = [name for name, p in unit.named_parameters() if p.requires_grad and p not in taken]
            unit.register_forward_hook(partial(_start_gradients_at_zero, names), prepend=True)

    def before_micro_batch(self, last: bool) -> None:
        """Only stage 3 gathers again within a step. Only stage 0 may hold whole gradients, and so reduces once.
        An offloaded unit keeps nothing from one micro-batch to the next, which is how it starts out."""
        for unit in (each for each in self._units if each not in self._offloaded):
            unit.set_reshard_after_backward(last or (self.stage == 3 and self.mesh.shards > 1), recurse=False)
            unit.set_requires_gradient_sync(last or self.mesh.shards > 1, recurse=False)
            if self.mesh.shards > 1:
                unit.set_requires_all_reduce(last, recurse=False)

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
