"""The build pipeline on meta tensors, and the sizes of the model that it gives. No weight is allocated."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from isotrain.config.sections import TaskConfig
from isotrain.engine.build import Builder, GroupT
from isotrain.engine.placement import stored_dtype
from isotrain.engine.update import state_names
from isotrain.parallel.sequence import SequenceGroup
from isotrain.parallel.sharding import ShardingRules
from isotrain.parallel.shards import WHOLE, padded_shard_elements, split_shape
from isotrain.task import Task, update_rule_of
from isotrain.weights.quantized import parameter_count, quantize_weight
from isotrain.weights.units import Unit, unit_parameters


class UnitBytes(NamedTuple):
    """Of a block, or of all that is outside the blocks."""

    #: A rank's shards.
    weights: int
    gradients: int
    optimizer: int
    #: The weights among them that a checkpoint holds.
    saved_weights: int
    #: Unsharded: the weights as they are gathered, their gradients in fp32, and the largest tensor in fp32.
    gathered: int
    whole_gradients: int
    largest: int


class Skeleton(Builder):
    def __init__(self, task: Task, config: TaskConfig, rules: ShardingRules) -> None:
        # A copy, since a user's task may keep what it has built, and the forecast takes that apart.
        super().__init__(copy.copy(task), config, rules)
        # For each unit. They are kept here, since tracing puts others into the model.
        self._parameters: list[dict[nn.Parameter, str]] = []
        with quiet():
            self.build()
        #: Of the whole model.
        self.parameter_count = parameter_count(self.model)
        self.trained_count = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)

    def construct(self) -> nn.Module:
        return self.task.skeleton()

    def group(self, kind: type[GroupT], grid: dict[str, int], axis: str) -> GroupT:
        # The last rank of a sequence group has a sample's last targets. In other groups the first has the most.
        return cast(GroupT, _LoneGroup(grid[axis], rank=grid[axis] - 1 if axis == "sequence" else 0))

    def quantize_weight(self, module: nn.Module, name: str, part: Sequence[slice]) -> None:
        quantize_weight(module, name, part, torch.device("meta"))

    def place_and_shard(self, unit: Unit) -> None:
        """The tensors stay whole. `unit_bytes` works out their shards, for any layout."""
        self._parameters.append(unit_parameters(unit))
        for parameter in self._parameters[-1]:
            parameter.data = parameter.data.to(stored_dtype(parameter, self.rules.compute_dtype))

    def unit_bytes(self, rules: ShardingRules) -> list[UnitBytes]:
        """The blocks, and last the root."""
        *blocks, root = self._parameters
        return [*(self._unit_bytes(each, rules, False) for each in blocks), self._unit_bytes(root, rules, is_root=True)]

    def _unit_bytes(self, parameters: dict[nn.Parameter, str], rules: ShardingRules, is_root: bool) -> UnitBytes:
        weights = gradients = optimizer = saved = gathered = whole_gradients = largest = 0
        for parameter, name in parameters.items():
            split = self.splits.get(name, WHOLE)
            shard = padded_shard_elements(parameter.shape, rules.layout, split)
            own = split_shape(parameter.shape, rules.layout, split).numel()
            weights += shard * parameter.itemsize
            gathered += own * gathered_dtype(parameter, rules, is_root).itemsize
            largest = max(largest, 4 * parameter.numel())
            if self.is_saved(name, parameter):
                saved += shard * parameter.itemsize
            if parameter.requires_grad:
                rule = update_rule_of(self.task, self.config, name, parameter)
                gradients += 4 * shard
                optimizer += 4 * shard * len(state_names(rule, self.config))
                whole_gradients += 4 * own
        return UnitBytes(weights, gradients, optimizer, saved, gathered, whole_gradients, largest)


def gathered_dtype(parameter: Tensor, rules: ShardingRules, is_root: bool) -> torch.dtype:
    """The type in which a forward pass finds the parameter."""
    dtype = rules.gather_dtype(is_root)
    return dtype if dtype is not None and parameter.is_floating_point() else parameter.dtype


class _LoneGroup(SequenceGroup):
    """Gives results of the right sizes without other ranks. All experts get equally many tokens."""

    def __init__(self, size: int, rank: int) -> None:
        self.rank, self.size = rank, size

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return _Resized.apply(rows, sum(received))

    def exchange_counts(self, counts: Tensor, total: int) -> tuple[Tensor, list[int], list[int]]:
        sizes = list(map(len, self.shares(total)))
        return counts, sizes, sizes


class _Resized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, count: int) -> Tensor:
        ctx.count = len(rows)
        return rows.new_zeros(count, *rows.shape[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.count, *grad.shape[1:]), None


@contextmanager
def quiet() -> Iterator[None]:
    """The real model will give the same messages again."""
    before = logging.root.manager.disable
    logging.disable(max(logging.ERROR, before))
    try:
        yield
    finally:
        logging.disable(before)
