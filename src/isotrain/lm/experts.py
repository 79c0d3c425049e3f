"""The experts of a mixture, given to transformers through its interface for them.

Ours compute in the run's precision, apply an adapter without building the adapted weights, and may be quantised or lie
on other ranks. On the plain path, the stock implementation runs wherever it can.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from isotrain.kernels.fused import autocast_dtype
from isotrain.kernels.grouped_matmul import grouped_matmul
from isotrain.parallel.groups import RankGroup
from isotrain.parallel.shards import Split, own_part
from isotrain.weights.experts import RUNNER, expert_matrices, is_fused_experts
from isotrain.weights.quantized import formats, quantized_matmul

_IMPLEMENTATION = "isotrain"


class Experts:
    """Runs one layer's experts."""

    def __init__(self, module: Any, adapters: dict[str, Any], stock_implementation: str) -> None:
        """`adapters` are PEFT's wrappers around the module, by the weight that each adapts."""
        self.module, self._adapters, self._stock_implementation = module, adapters, stock_implementation
        self.count: int = len(module.down_proj)
        self.is_fast = False
        #: The ranks that hold the layer's other experts.
        self.group: RankGroup | None = None
        #: The ranks that have the same tokens as this one. Each sends a share of them to the experts.
        self.tensor_group: RankGroup | None = None
        #: [tokens, choices]: the experts that the last call's tokens went to.
        self.chosen: Tensor | None = None
        self._own = slice(0, self.count)
        setattr(module, RUNNER, self)
        for adapter in adapters.values():
            adapter.forward = partial(self._call_adapter, adapter)

    def split(self, group: RankGroup) -> dict[nn.Parameter, Split]:
        self.group, self._own = group, group.own(self.count)
        return {parameter: Split("experts", 0) for parameter in self.module.parameters(recurse=False)}

    @property
    def _is_stock(self) -> bool:
        if self.module.config._experts_implementation != _IMPLEMENTATION:  # a task has chosen another one since
            return True
        return not self.is_fast and self.group is None and not formats(self.module)

    def _call_adapter(self, adapter: Any, *args: Any, **kwargs: Any) -> Tensor:
        return (
            type(adapter).forward(adapter, *args, **kwargs) if self._is_stock else adapter.base_layer(*args, **kwargs)
        )

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """From [tokens, width], with each token's experts and their weights as [tokens, choices]."""
        self.chosen = chosen
        if self._is_stock:
            return self._run_stock(hidden, chosen, weights)
        if self.tensor_group is None:
            return self._mix(hidden, chosen, weights)
        own = self.tensor_group.own(len(hidden))
        return self.tensor_group.gather(self._mix(hidden[own], chosen[own], weights[own]), len(hidden))

    def _run_stock(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Its grouped matmul ignores autocast, so it gets weights that are cast already."""
        module, dtype, matrices = self.module, autocast_dtype(hidden), expert_matrices(self.module)
        stock = ALL_EXPERTS_FUNCTIONS.get(self._stock_implementation)
        row_bytes = [size * dtype.itemsize for name in matrices for size in getattr(module, name).shape[1:]]
        if stock is None or any(size % 16 for size in row_bytes):  # that matmul needs rows of whole 16 bytes
            return type(module).forward.__wrapped__(module, hidden, chosen, weights)
        names = [*matrices, *(f"{name}_bias" for name in matrices if module.has_bias)]
        cast = _WithWeights(module, {name: getattr(module, name).to(dtype) for name in names})
        return stock(cast, hidden.to(dtype), chosen, weights).to(hidden.dtype)

    def _mix(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        numbers, order = chosen.flatten().sort(stable=True)
        rows = hidden.index_select(0, order // chosen.shape[1]).to(autocast_dtype(hidden))
        counts = count_choices(numbers, self.count)
        outputs = self._apply(rows, numbers, counts) if self.group is None else self._apply_on_owners(rows, counts)
        outputs = _unsorted(outputs, order).view(*chosen.shape, outputs.shape[1])
        return (outputs * weights[..., None]).sum(1).to(hidden.dtype)

    @torch.compiler.disable
    def _apply_on_owners(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Sends each row to the rank that has its expert, and brings the result back. No row is dropped."""
        group = self.group
        assert group is not None
        arrived, sent, received = group.exchange_counts(counts.view(group.size, -1), len(rows))
        rows = group.all_to_all(rows, sent, received)
        # They come by rank, and are needed by expert.
        numbers = torch.arange(arrived.shape[1], device=rows.device).repeat(group.size)
        numbers, order = numbers.repeat_interleave(arrived.flatten(), output_size=len(rows)).sort(stable=True)
        outputs = self._apply(rows.index_select(0, order), numbers, arrived.sum(0))
        return group.all_to_all(_unsorted(outputs, order), received, sent)

    def _apply(self, rows: Tensor, numbers: Tensor, counts: Tensor) -> Tensor:
        """`rows` are sorted by the `numbers` of their experts, which count this rank's experts from 0."""
        module, ends = self.module, counts.cumsum(0, dtype=torch.int32)
        first, second = expert_matrices(module)
        inner = self._project(first, rows, numbers, ends)
        inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
        outputs = self._project(second, inner.to(rows.dtype), numbers, ends)
        if getattr(module, "has_post_expert_norm", False):
            return module._apply_post_expert_norm(outputs, numbers + self._own.start)
        return outputs

    def _project(self, name: str, rows: Tensor, numbers: Tensor, ends: Tensor) -> Tensor:
        module, dtype = self.module, rows.dtype
        if name in formats(module):
            outputs = quantized_matmul(module, name, rows, not module.is_transposed, ends)
        else:
            matrices = own_part(getattr(module, name)).to(dtype)
            outputs = grouped_matmul(rows, matrices if module.is_transposed else matrices.mT, ends)
        adapter = self._adapters.get(name)
        if adapter is not None and not adapter.disable_adapters and not adapter.merged:
            for key in adapter.active_adapters:
                # In PEFT's A the expert changes slowest, and in its B fastest.
                down = adapter.lora_A[key].weight.unflatten(0, (self.count, -1))[self._own].mT
                up = adapter.lora_B[key].weight.unflatten(1, (-1, self.count))[..., self._own].permute(2, 1, 0)
                narrow = grouped_matmul(rows, down.to(dtype), ends) * adapter.scaling[key]
                outputs = outputs + grouped_matmul(narrow, up.to(dtype).contiguous(), ends)
        if module.has_bias:
            outputs = outputs + own_part(getattr(module, f"{name}_bias")).index_select(0, numbers).to(dtype)
        return outputs


def count_choices(chosen: Tensor, experts: int) -> Tensor:
    """As `bincount`, which would wait for a GPU."""
    numbers = chosen.flatten().long()
    return numbers.new_zeros(experts).scatter_add(0, numbers, torch.ones_like(numbers))


def _unsorted(rows: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy_(0, order, rows)


class _WithWeights:
    """A module as its `forward` sees it, but with other weights."""

    def __init__(self, module: nn.Module, weights: dict[str, Tensor]) -> None:
        self._module, self._weights = module, weights

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._module, name)


def take_experts(network: Any) -> list[Experts]:
    """One for each layer that has the interface."""
    modules = [module for module in network.modules() if is_fused_experts(module)]
    if not modules or hasattr(modules[0], RUNNER):
        return [getattr(module, RUNNER) for module in modules]
    stock = modules[0].config._experts_implementation
    network.set_experts_implementation(_IMPLEMENTATION)
    adapters: dict[nn.Module, dict[str, Any]] = {module: {} for module in modules}
    for wrapper in network.modules():
        if hasattr(wrapper, "parameter_name") and wrapper.get_base_layer() in adapters:
            adapters[wrapper.get_base_layer()][wrapper.parameter_name] = wrapper
    taken = [module for module in modules if module.config._experts_implementation == _IMPLEMENTATION]
    return [Experts(module, adapters[module], stock) for module in taken]


def _forward(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return getattr(module, RUNNER)(hidden_states, top_k_index, top_k_weights)


ExpertsInterface.register(_IMPLEMENTATION, _forward)
