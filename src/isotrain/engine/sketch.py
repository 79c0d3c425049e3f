"""A task's model and data as sizes: no weight is allocated, and no pass is computed."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from isotrain.config import Config
from isotrain.data.cache import cache_folder, content_key
from isotrain.data.examples import Draw, Examples
from isotrain.data.feed import Cutter
from isotrain.data.order import Order
from isotrain.engine.engine import set_training
from isotrain.engine.hardware import DTYPES
from isotrain.engine.patterns import matching
from isotrain.engine.weights import stored_type, unit_parameters, units
from isotrain.errors import UserError, brief
from isotrain.memory.forecast import Demand, Unit
from isotrain.memory.remembered import code_identity, remembered
from isotrain.memory.trace import Footprint, Tracer, guess
from isotrain.parallel.sequence import SequenceGroup
from isotrain.randomness.dropout import KeyedDropout
from isotrain.randomness.keys import seeded
from isotrain.randomness.masks import sample_rows
from isotrain.task import Task
from isotrain.terminal import log

# A run of up to this many samples is planned step by step. A longer one will meet its worst case.
_SAMPLES_PLANNED = 2048


class _ImaginedGroup(SequenceGroup):
    """The last rank, which has the targets at a sample's end."""

    def __init__(self, size: int) -> None:
        self.rank, self.size = size - 1, size

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    def _exchange(self, outgoing: Sequence[Tensor], incoming_sizes: list[int]) -> Tensor:
        return torch.cat([x.flatten() for x in outgoing]).sum(0).to(outgoing[0].dtype).repeat(sum(incoming_sizes))


class Sketch:
    def __init__(
        self, task: Task, config: Config, processes: int, shards: int, order: Order, steps: int, device: torch.device
    ) -> None:
        """Passes are traced as they would run on `device`: a GPU has other kernels, and other rules for autocast."""
        self._device = device
        #: Whether the blocks count as compiled. Set it before the first trace.
        self.compiled = False
        self.task, self._config, self._order, self._steps = copy.copy(task), config, order, steps
        self._dtype, self._shards = DTYPES[config.train.precision], shards
        self._splits = config.parallel.sequence if processes > 1 else 1
        self._readers = processes // self._splits
        self._traces: dict[object, Footprint] = {}
        with seeded(0), _quiet():
            self.model = self.task.skeleton()
        for parameter in matching(self.model, config.model.freeze, "model.freeze"):
            parameter.requires_grad_(False)
        self.blocks = self.task.blocks(self.model)
        self.parameters = list(self.model.parameters())
        state = self.model.state_dict(keep_vars=True)
        self.exported_bytes = sum(4 * x.numel() for x in {state[name] for name in self.task.exported_names(self.model)})
        self._members = [(list(unit_parameters(unit)), "" in unit) for unit in units(self.model, self.blocks)]
        self.units = self.units_over(shards)
        architectures = {id(each.config): each.config for each in self.model.modules() if hasattr(each, "config")}
        described = [config.model, self.model, *architectures.values(), self.units, self._dtype, self._splits]
        device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        code = code_identity(map(type, self.model.modules()))
        self._identity = content_key(code, device_name, list(map(repr, described)))
        if self._splits > 1:
            self.task.split_sequences(self.model, _ImaginedGroup(self._splits))

    def _computed_in(self, parameter: Tensor, root: bool) -> torch.dtype:
        halved = self._shards > 1 and not root and parameter.is_floating_point()
        return self._dtype if halved else stored_type(parameter, self._dtype)

    def units_over(self, shards: int) -> list[Unit]:
        return [self._unit(parameters, root, shards) for parameters, root in self._members]

    def _unit(self, parameters: Sequence[Tensor], root: bool, shards: int) -> Unit:
        def shard(parameter: Tensor) -> int:
            rows = len(torch.atleast_1d(parameter)) or 1
            return math.ceil(rows / shards) * (parameter.numel() // rows)

        trained = [parameter for parameter in parameters if parameter.requires_grad]
        gradients = 4 * sum(map(shard, trained))
        return Unit(
            weights=sum(shard(p) * stored_type(p, self._dtype).itemsize for p in parameters),
            gradients=gradients,
            optimizer=gradients * (2 if self._config.train.ema is None else 3),
            gathered=sum(p.numel() * self._computed_in(p, root).itemsize for p in parameters),
            whole_gradients=4 * sum(p.numel() for p in trained),
            largest=4 * max((p.numel() for p in parameters), default=0),
        )

    @cached_property
    def _tracer(self) -> Tracer:
        prefixes = tuple(f"{name}." for name in self.blocks)

        def dtype_of(name: str, parameter: Tensor) -> torch.dtype:
            return self._computed_in(parameter, root=not name.startswith(prefixes))

        return Tracer(self.model, self.blocks, dtype_of, self._device, self.compiled)

    def demand(self, tokens: int, training: Examples, validation: Examples | None, traced: bool = True) -> Demand:
        while traced:
            try:
                return self._demand(tokens, training, validation, self._trace)
            except UserError:
                raise
            except Exception as error:  # whatever the module does with a value that it doesn't have
                log.debug(f"The forecast can't trace the model: {type(error).__name__}: {brief(error)}", exc_info=True)
                traced = self.task.fall_back(self.model)
        return self._demand(tokens, training, validation, self._guess)

    def _demand(self, tokens: int, training: Examples, validation: Examples | None, measure: Any) -> Demand:
        cutter = Cutter(tokens * self._splits, self.task.max_samples, 0, self._readers)
        heavy = _heaviest(self._micro_batches(cutter, training), training)
        evaluated = _heaviest(_worst_cases(validation, cutter, len(validation)), validation) if validation else []
        longest = max(sum(map(training.size, draws)) for draws in heavy)
        evaluated = [draws for draws in evaluated if validation and sum(map(validation.size, draws)) > 1.25 * longest]
        batch = training.sketch(heavy[0]) if measure == self._trace else []
        batch_bytes = sum(x.nbytes for x in tree_leaves(batch) if isinstance(x, Tensor))
        typical = cutter.plan(training, self._order.planned(1))
        return Demand(
            [measure(training, draws, True) for draws in heavy],
            [measure(validation, draws, False) for draws in evaluated],
            2 * batch_bytes,  # one is being loaded
            len(typical.micro_batches),
            sum(typical.sizes) // (self._readers * self._splits),
        )

    def _micro_batches(self, cutter: Cutter, examples: Examples) -> Iterator[list[Draw]]:
        if self._steps * self._order.batch_size > _SAMPLES_PLANNED:
            yield from _worst_cases(examples, cutter, self._order.batch_size)
            return
        for step in range(1, self._steps + 1):
            draws = self._order.planned(step)
            yield from ([draws[i] for i in group] for share in cutter.shares(examples, draws) for group in share)

    def _trace(self, examples: Examples, draws: Sequence[Draw], learning: bool) -> Footprint:
        shape = (
            id(examples),
            learning,
            self.task.max_samples,
            *((examples.size(x), examples.weight(x), examples.bucket(x)) for x in draws),
        )
        if shape not in self._traces:
            batch = examples.sketch(draws)
            run = partial(self._run, batch, draws, learning)
            if type(self.task).__module__.startswith("isotrain."):  # a user's own code may have changed since
                inputs = [list(x.shape) for x in tree_leaves(batch) if isinstance(x, Tensor)]
                key = content_key(self._identity, self.compiled, repr(shape[1:]), inputs)
                run = partial(remembered, cache_folder() / "footprints" / f"{key}.json", run)
            self._traces[shape] = run()
        return self._traces[shape]

    def _run(self, batch: Any, draws: Sequence[Draw], learning: bool) -> Footprint:
        tracer = self._tracer
        rows = sample_rows([draw.key for draw in draws])
        batch, rows = tree_map_only(Tensor, lambda x: x.to(self._device), (batch, rows))
        dropout = KeyedDropout(rows, axis=0, one_sample=len(draws) == 1)
        set_training(self.model, True)  # also for validation, which may otherwise decode

        def forward() -> Tensor:
            mixed = self._dtype != torch.float32
            autocast = torch.autocast(self._device.type, self._dtype, cache_enabled=False) if mixed else nullcontext()
            with autocast, dropout.within(""), torch.set_grad_enabled(learning):
                return self.model(batch)["loss"]

        with seeded(0), _quiet():
            return tracer.trace(forward)

    def _guess(self, examples: Examples, draws: Sequence[Draw], learning: bool) -> Footprint:
        tokens = sum(map(examples.size, draws)) // self._splits
        return guess(self.model, self.blocks, tokens if learning else 0, self._dtype.itemsize)


@contextmanager
def _quiet() -> Iterator[None]:
    """The real model will say it all again."""
    logging.disable(max(logging.ERROR, before := logging.root.manager.disable))
    try:
        yield
    finally:
        logging.disable(before)


def _worst_cases(examples: Examples, cutter: Cutter, batch_size: int) -> Iterator[list[Draw]]:
    """For each bucket, the longest sample; and a micro-batch filled to the brim, of the longest samples that fit."""
    most = min(batch_size - min(cutter.readers, batch_size) + 1, cutter.max_samples or batch_size)
    buckets: dict[object, list[tuple[int, int]]] = {}
    for index in range(len(examples)):
        draw = Draw(index, 0)
        buckets.setdefault(examples.bucket(draw), []).append((examples.size(draw), index))
    for members in buckets.values():
        members.sort(reverse=True)
        yield [Draw(members[0][1], 0)]
        # Ranks get about equal shares, which differ by less than a sample.
        step_tokens = sum(size for size, _ in members[:batch_size])
        room, chosen = min(cutter.max_tokens, step_tokens // cutter.readers + members[0][0]), list[Draw]()
        for size, index in members:
            if size <= room and len(chosen) < most:
                room -= size
                chosen.append(Draw(index, 0))
        if chosen:
            yield chosen


def _heaviest(micro_batches: Iterator[list[Draw]], examples: Examples) -> list[list[Draw]]:
    """The one with the most tokens; and, if they are far more, the most pairs of tokens, or the most targets."""

    def tokens(draws: list[Draw]) -> float:
        return sum(map(examples.size, draws))

    def pairs(draws: list[Draw]) -> float:
        return sum(examples.size(draw) ** 2 for draw in draws)

    def padded_pairs(draws: list[Draw]) -> float:
        return tokens(draws) * max(map(examples.size, draws))

    def targets(draws: list[Draw]) -> float:
        return sum(map(examples.weight, draws))

    candidates = list(micro_batches)
    found = [max(candidates, key=tokens)]
    for measure, margin in [(pairs, 1.5), (padded_pairs, 1.5), (targets, 4)]:
        best = max(candidates, key=measure)
        if measure(best) > margin * max(map(measure, found)):
            found.append(best)
    return found
