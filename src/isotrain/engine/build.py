"""The one pipeline from a task to a model that is ready on its ranks.

Training, `verify`'s reference and the memory forecast all run `Builder.build`. The forecast does so on meta tensors.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from isotrain.caching import content_key
from isotrain.config.sections import TaskConfig
from isotrain.engine import placement
from isotrain.engine.blocks import BlockRunner
from isotrain.engine.offload import Offload, OffloadRules
from isotrain.engine.plan import Plan
from isotrain.errors import UserError
from isotrain.kernels.fusing import fuse_layers
from isotrain.memory.allocator import trim_heap
from isotrain.memory.spill import MappedFiles
from isotrain.parallel.gpus import local_device
from isotrain.parallel.groups import RankGroup
from isotrain.parallel.layout import Layout, SplitAxis
from isotrain.parallel.mesh import device_mesh, process_group
from isotrain.parallel.sequence import SequenceGroup
from isotrain.parallel.sharding import Sharding, ShardingRules
from isotrain.parallel.shards import WHOLE, Split, can_shard_again, padded_shard_elements, split_slices
from isotrain.parallel.world import World
from isotrain.randomness.keys import derive, seeded
from isotrain.task import Task, exported_names
from isotrain.weights import fresh
from isotrain.weights.experts import is_fused_experts
from isotrain.weights.patterns import matching
from isotrain.weights.quantized import fuse_adapter, quantizable, quantize_weight, stored_names
from isotrain.weights.submodel import submodel_of_modules, submodel_of_parameters, submodels
from isotrain.weights.units import Unit, split_into_units, unit_parameters

GroupT = TypeVar("GroupT", bound=RankGroup)


class Builder(ABC):
    """The stages, in their fixed order. Compilation comes later, in `Engine.start_training`, after the probe."""

    model: nn.Module
    blocks: dict[str, nn.Module]
    units: list[Unit]

    def __init__(self, task: Task, config: TaskConfig, rules: ShardingRules) -> None:
        self.task, self.config, self.rules = task, config, rules
        #: By name, for each parameter that is in an FSDP unit with split weights.
        self.splits: dict[str, Split] = {}
        self._split_rows: dict[tuple[SplitAxis, int], str] = {}
        #: The names that quantised weights had, and those of their codes and scales.
        self.quantized_names: set[str] = set()

    def build(self) -> None:
        with seeded(derive(self.config.seed, "build")):
            self.model = self.construct()
        self.freeze()
        self.record_pretrained_names()
        split_parameters = self.parallelize()
        self.blocks = self.task.blocks(self.model)
        self.units = split_into_units(self.model, self.blocks)
        self._exported = set(exported_names(self.task, self.model)) if self.config.model.quantize else set()
        self.prepare()
        # A unit at a time, so that no rank ever holds the whole model.
        for unit in self.units:
            self.record_splits(unit, split_parameters)
            to_quantize = self.choose_quantized(unit)
            self.initialize(unit)
            self.quantize(unit, to_quantize)
            self.place_and_shard(unit)
        self.fuse_layers()
        self.checkpoint_activations()

    @abstractmethod
    def construct(self) -> nn.Module:
        """The task's module. Pretrained weights are views of their files, and fresh ones are empty."""

    def freeze(self) -> None:
        for parameter in matching(self.model, self.config.model.freeze, "model.freeze"):
            parameter.requires_grad_(False)
        for submodel in submodels(self.model).values():
            if submodel.inference_only:
                submodel.requires_grad_(False)

    def record_pretrained_names(self) -> None:
        owners = submodel_of_parameters(self.model)
        self._pretrained = set()
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            is_pretrained = owners[parameter].pretrained if parameter in owners else self.config.model.pretrained
            if is_pretrained:
                self._pretrained.add(name)

    def is_saved(self, name: str, parameter: nn.Parameter) -> bool:
        """Whether checkpoints hold it. A frozen pretrained parameter is read from its own files again."""
        return parameter.requires_grad or (name not in self._pretrained and name not in self.quantized_names)

    def parallelize(self) -> dict[nn.Parameter, Split]:
        """Returns the parameters that are to be split."""
        layout, split_parameters = self.rules.layout, dict[nn.Parameter, Split]()
        if layout.sequence > 1:
            self.task.split_sequences(self.model, self.group(SequenceGroup, layout.sample_axes, "sequence"))
        for axis in layout.split_axes:
            group = self.group(RankGroup, layout.weight_axes(axis), axis)
            split_parameters |= self.task.split_weights(self.model, axis, group)
        return split_parameters

    @abstractmethod
    def group(self, kind: type[GroupT], grid: dict[str, int], axis: str) -> GroupT:
        """The ranks that differ from this one only along this axis of the grid."""

    def fsdp_units(self, unit: Unit) -> list[Unit]:
        """Experts are sharded over other ranks than the rest of their block, so FSDP takes them first, apart."""
        name, module = list(unit.items())[-1]
        experts = {name: each for name, each in unit.items() if is_fused_experts(each)}
        if not self.rules.layout.split_axes or not experts:
            return [unit]
        parts = split_into_units(module, experts, name)
        return [{name: each for name, each in part.items() if name in unit} for part in parts]

    def record_splits(self, unit: Unit, split_parameters: dict[nn.Parameter, Split]) -> None:
        for part in self.fsdp_units(unit) if split_parameters else []:
            names = unit_parameters(part)
            splits = {name: split_parameters.pop(p) for p, name in names.items() if p in split_parameters}
            if splits:
                [axis] = {split.axis for split in splits.values()}
                self.splits |= dict.fromkeys(names.values(), Split(axis)) | splits
                for parameter, name in names.items():
                    if axis is not None and self.splits[name].dim == 0:
                        self._split_rows.setdefault((axis, len(parameter)), name)
        self.check_shards(self.rules.layout)

    def check_shards(self, layout: Layout) -> None:
        """Or else checkpoints and exports would put some rows in the wrong place."""
        for (axis, rows), name in self._split_rows.items():
            grid = layout.weight_axes(axis)
            if not can_shard_again(rows, grid[axis], grid["shard"]):
                raise UserError(
                    f"parallel.{axis}: {grid[axis]} doesn't divide the {rows} rows of {name}, and PyTorch can't "
                    f"shard those uneven parts among {grid['shard']} ranks. Choose a degree that divides them, "
                    "another number of processes, or parallel.zero=0"
                )

    def choose_quantized(self, unit: Unit) -> list[tuple[str, str]]:
        """An export needs its weights as floats, so those stay."""
        if self.config.model.quantize is None or unit is self.units[-1]:
            return []
        chosen = [(path, name) for path, name in quantizable(unit) if f"{path}.{name}" not in self._exported]
        self.quantized_names |= {f"{path}.{name}" for path, name in chosen}
        return chosen

    def quantize(self, unit: Unit, chosen: list[tuple[str, str]]) -> None:
        """A rank's codes are those of its own part, so nothing splits them again."""
        for path, name in chosen:
            module, split = unit[path], self.splits.get(f"{path}.{name}", WHOLE)
            self.quantize_weight(module, name, split_slices(module.get_parameter(name).shape, self.rules.layout, split))
            if name == "weight" and path.endswith(".base_layer"):
                fuse_adapter(unit[path.removesuffix(".base_layer")])
            for stored in stored_names(f"{path}.{name}"):
                self.quantized_names.add(stored)
                self.splits[stored] = Split(split.axis)

    @abstractmethod
    def quantize_weight(self, module: nn.Module, name: str, part: Sequence[slice]) -> None: ...

    def prepare(self) -> None:  # noqa: B027
        """Set up what the stages for each unit share."""

    def initialize(self, unit: Unit) -> None:  # noqa: B027
        """Give fresh weights their values."""

    @abstractmethod
    def place_and_shard(self, unit: Unit) -> None:
        """Give the weights the type that they are stored in, and keep this rank's part of them."""

    def fuse_layers(self) -> None:
        for submodel in submodels(self.model).values():
            if submodel.has_fast_path:
                fuse_layers(submodel, is_on=partial(getattr, submodel, "fast"))

    def checkpoint_activations(self) -> None:  # noqa: B027
        """Make blocks recompute their activations in the backward pass."""


class DeviceBuilder(Builder):
    """Builds the model that computes."""

    def __init__(self, task: Task, config: TaskConfig, plan: Plan, world: World, randomise_zeros: bool) -> None:
        self.layout = Layout.of(config.parallel, world.size, world.local_size, world.rank)
        super().__init__(task, config, ShardingRules(self.layout, plan.dtype))
        self._plan, self._world, self._randomises_zeros = plan, world, randomise_zeros
        self.device = local_device(config.runtime) if plan.device_type == "cuda" else torch.device("cpu")
        self._checksums: dict[str, int] = {}

    def construct(self) -> nn.Module:
        return self.task.build()

    def group(self, kind: type[GroupT], grid: dict[str, int], axis: str) -> GroupT:
        return kind(process_group(grid, axis, self.config.parallel.timeout))

    def prepare(self) -> None:
        rules = OffloadRules.of(self._plan.memory, len(self.blocks) + 1, self.device.type)
        self.offload = Offload(rules, self.config.memory, list(self.blocks), self._plan.heap_limit)
        uses_fsdp = self.layout.processes > 1 or rules.through_fsdp
        axes = [None, *self.layout.split_axes] if uses_fsdp else []
        meshes = {axis: device_mesh(self.layout, self.device, self.config.parallel.timeout, axis) for axis in axes}
        self.sharding = Sharding(self.rules, meshes)
        self._files, self._submodel_of = MappedFiles(), submodel_of_modules(self.model)

    def initialize(self, unit: Unit) -> None:
        fresh.initialize_empty(unit, self._initialize_module, self.config.seed)
        if self._randomises_zeros:
            fresh.randomise_zeros(unit, self.config.seed)
        for parameter, name in unit_parameters(unit).items():
            if not self.is_saved(name, parameter) and parameter.numel():
                split = self.splits.get(name, WHOLE)
                self._checksums[name] = placement.shard_checksum(name, parameter, self.layout, split, self.device)
                if name in self.quantized_names:  # or the pages of a whole block would be in memory at once
                    self._files.forget(parameter)

    def quantize_weight(self, module: nn.Module, name: str, part: Sequence[slice]) -> None:
        source = module.get_parameter(name)
        quantize_weight(module, name, part, self.device)
        self._files.forget(source)
        if source.ndim > 2:  # experts pass through many buffers, whose gaps would add up from block to block
            trim_heap()

    def _initialize_module(self, module: nn.Module) -> None:
        self._submodel_of.get(module, self.task).initialize(module)

    def place_and_shard(self, unit: Unit) -> None:
        offload, sharding, parts = self.offload, self.sharding, self.fsdp_units(unit)
        number = offload.unit_of(list(unit)[-1])
        sizes = [self._shard_bytes(name, parameter) for parameter, name in unit_parameters(unit).items()]
        with offload.storing_weights(number, sizes, bool(sharding.meshes)) as allocate:
            for part in parts:
                module, axis = list(part.values())[-1], self._axis_of(part)
                placement.place(
                    part, self.device, sharding, self.splits, allocate, self._files.forget, self.quantized_names
                )
                sharding.apply(
                    module, axis, module is self.model, offload.rules.offloads(number, "weights"), offload.rules.pinned
                )
                prefetches = part is parts[-1] and not self.rules.shards_state
                offload.overlap_transfers(number, module, unit_parameters(part), prefetches)
        offload.trimmer.check()

    def _shard_bytes(self, name: str, parameter: nn.Parameter) -> int:
        elements = padded_shard_elements(parameter.shape, self.layout, self.splits.get(name, WHOLE))
        return elements * placement.stored_dtype(parameter, self.rules.compute_dtype).itemsize

    def _axis_of(self, part: Unit) -> SplitAxis | None:
        return next((self.splits[name].axis for name in unit_parameters(part).values() if name in self.splits), None)

    def checkpoint_activations(self) -> None:
        self.runners = [
            BlockRunner(name, block, self.offload, recompute=number < self._plan.memory.recompute)
            for number, (name, block) in enumerate(self.blocks.items())
        ]
        trim_heap()

    def frozen_identity(self) -> str:
        """A hash of the frozen pretrained weights, which checkpoints hold in their place. Every rank must call this."""
        checksums = placement.total_checksums(self._checksums, self._world)
        return content_key(checksums, sorted(self.quantized_names)) if self.quantized_names else content_key(checksums)
