"""The build pipeline on meta tensors, and the sizes of the model that it gives. No weight is allocated."""

import copy
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from isotrain.config.sections import TaskConfig
from isotrain.engine.build import Builder, GroupT
from isotrain.engine.exporting import exported_bytes, scratch_bytes
from isotrain.engine.placement import stored_dtype
from isotrain.engine.update import state_names
from isotrain.parallel.sequence import SequenceGroup
from isotrain.parallel.sharding import ShardingRules
from isotrain.parallel.shards import WHOLE, Split, padded_shard_elements, split_shape
from isotrain.task import Task, exported_names, update_rules
from isotrain.weights.quantized import parameter_count, quantize_weight
from isotrain.weights.units import Unit, unit_parameters

# The tokens of an expert group's busiest rank, against an even share. Routers are never even.
_BUSIEST_LOAD = 2


class UnitBytes(NamedTuple):
    """Of a block, or of all that is outside the blocks."""

    #: A rank's shards.
    weights: int
    gradients: int
    optimizer: int
    #: The weights among them that a checkpoint holds.
    saved_weights: int
    #: Unsharded, but split: the weights as they are gathered, what of that other ranks send, and gradients in fp32.
    gathered: int
    received: int
    whole_gradients: int
    #: In fp32: a rank's part of the largest tensor, and the most that an export gathers at once.
    largest: int
    largest_exported: int
    #: The largest quantised weight as a matmul takes it: one matrix, and all of a rank's experts.
    dequantized_matrix: int
    dequantized_stack: int
    #: The most that an update rule allocates for one of its parameters.
    update_scratch: int


class _Weight(NamedTuple):
    """All that a parameter's sizes follow from, so that those of blocks which are alike are worked out once."""

    shape: torch.Size
    dtype: torch.dtype
    split: Split
    is_trained: bool
    is_saved: bool
    is_exported: bool
    state_count: int
    update_scratch: int
    #: Whether it has the codes of a quantised weight: a row for each expert, or else flat.
    is_codes: bool


class Skeleton(Builder):
    def __init__(self, task: Task, config: TaskConfig, rules: ShardingRules) -> None:
        # A copy, since a user's task may keep what it has built, and the forecast takes that apart.
        super().__init__(copy.copy(task), config, rules)
        with quiet():
            self.build()
        # Noted now, since tracing puts other parameters into the model.
        self.exported_names = set(exported_names(self.task, self.model))
        self._rules = update_rules(self.task, config, self.model)
        self._weights = [tuple(self._describe(*each) for each in unit_parameters(unit).items()) for unit in self.units]
        self.exported_bytes = exported_bytes(self.task, self.model) if self.exported_names else 0
        self.scratch_bytes = scratch_bytes(self.task, self.model, rules.layout.processes) if self.exported_names else 0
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
        for parameter in unit_parameters(unit):
            parameter.data = parameter.data.to(stored_dtype(parameter, self.rules.compute_dtype))

    def _describe(self, parameter: nn.Parameter, name: str) -> _Weight:
        shape, split, kind = parameter.shape, self.splits.get(name, WHOLE), None
        if name in self.quantized_names:
            # They are this layout's part. As rows of a whole, they have a size on any layout.
            original, _, kind = name.rpartition("_")
            if split.axis is not None and self.splits.get(original, WHOLE).dim is not None:
                degree = self.rules.layout.weight_axes(split.axis)[split.axis]
                shape, split = torch.Size([degree * shape[0], *shape[1:]]), split._replace(dim=0)
        rule = self._rules.get(name)
        is_saved = self.is_saved(name, parameter)
        return _Weight(
            shape,
            parameter.dtype,
            split,
            parameter.requires_grad,
            is_saved,
            name in self.exported_names,
            0 if rule is None else len(state_names(rule, self.config)),
            0 if rule is None else rule.scratch_bytes(shape),
            kind == "codes",
        )

    def unit_bytes(self, rules: ShardingRules) -> list[UnitBytes]:
        """The blocks, and last the root. `rules` may have another layout, which splits along no other axes."""
        *blocks, root = self._weights
        sizes = {block: _unit_bytes(block, rules, is_root=False) for block in set(blocks)}
        return [*(sizes[block] for block in blocks), _unit_bytes(root, rules, is_root=True)]


def _unit_bytes(unit: Sequence[_Weight], rules: ShardingRules, is_root: bool) -> UnitBytes:
    sums, largest = Counter[str](), Counter[str]()
    for weight in unit:
        shard = padded_shard_elements(weight.shape, rules.layout, weight.split)
        own = split_shape(weight.shape, rules.layout, weight.split).numel()
        gathered_size = gathered_dtype(weight.dtype, rules, is_root).itemsize
        sums.update(weights=shard * weight.dtype.itemsize, gathered=own * gathered_size)
        sums.update(received=(own - shard) * gathered_size)
        if weight.is_saved:
            sums.update(saved_weights=shard * weight.dtype.itemsize)
        if weight.is_trained:
            sums.update(gradients=4 * shard, optimizer=4 * shard * weight.state_count, whole_gradients=4 * own)
        largest |= Counter(largest=4 * own, update_scratch=weight.update_scratch)
        if weight.is_exported:
            largest |= Counter(largest_exported=4 * (own if weight.split.axis == "experts" else weight.shape.numel()))
        if weight.is_codes:
            stack = 2 * own * rules.compute_dtype.itemsize  # two values in a byte
            one = stack if len(weight.shape) == 1 else 2 * weight.shape[1] * rules.compute_dtype.itemsize
            largest |= Counter(dequantized_matrix=one, dequantized_stack=stack)
    return UnitBytes(*((sums + largest)[name] for name in UnitBytes._fields))


def gathered_dtype(stored: torch.dtype, rules: ShardingRules, is_root: bool) -> torch.dtype:
    """The type in which a forward pass finds a parameter."""
    dtype = rules.gather_dtype(is_root)
    return dtype if dtype is not None and stored.is_floating_point else stored


class _LoneGroup(SequenceGroup):
    """Gives results of the right sizes without other ranks. It stands for the rank with the busiest experts."""

    def __init__(self, size: int, rank: int) -> None:
        self.rank, self.size = rank, size

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return _Resized.apply(rows, sum(received))

    def exchange_counts(self, counts: Tensor, total: int) -> tuple[Tensor, list[int], list[int]]:
        sizes = list(map(len, self.shares(total)))
        return counts, sizes, [_BUSIEST_LOAD * size for size in sizes]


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
