"""What the data asks of memory: a run's heaviest micro-batches, each traced through the skeleton."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from isotrain import cpu
from isotrain.caching import content_key
from isotrain.data.examples import Draw, Examples
from isotrain.data.feed import VALIDATION_CHUNK, BatchSplitter, balance
from isotrain.data.run_data import RunData
from isotrain.engine.modes import autocast, set_training
from isotrain.errors import UserError, brief
from isotrain.parallel.shards import WHOLE, split_shape
from isotrain.planner.skeleton import Skeleton, gathered_dtype, quiet
from isotrain.planner.trace import Footprint, Tracer, guess_footprint
from isotrain.planner.trace_cache import cached_trace, code_identity
from isotrain.randomness.dropout import KeyedDropout
from isotrain.randomness.keys import seeded
from isotrain.randomness.masks import sample_keys
from isotrain.task import Task, evaluates_whole_set
from isotrain.terminal import log
from isotrain.tracing import tracing_for

# A run of up to this many samples has its real micro-batches listed. A longer one is planned for the worst possible.
_SAMPLES_LISTED = 2048

#: (examples, a micro-batch's draws, whether it has a backward pass) -> what it holds
Measure = Callable[[Examples, Sequence[Draw], bool], Footprint]
#: The size and the index of each example that may share a micro-batch with the others, the longest first.
Bucket = list[tuple[int, int]]


class Workload(NamedTuple):
    """The data, split into micro-batches of some size."""

    training: list[Footprint]
    validation: list[Footprint]
    batch_bytes: int
    #: In a typical step, on the busiest rank.
    micro_batches: int
    tokens: int
    #: Beside the model, while a step's replies are generated.
    generation_bytes: int = 0

    def is_like(self, other: "Workload") -> bool:
        """Whether it takes the same memory. Footprints of the same micro-batch are the same object."""
        footprints = [list(map(id, [*each.training, *each.validation])) for each in (self, other)]
        return footprints[0] == footprints[1] and self.generation_bytes == other.generation_bytes


class Shares(NamedTuple):
    """Of a typical step, on the busiest rank."""

    micro_batches: int
    tokens: int
    #: The tokens of its largest micro-batch, or of the run's longest sample.
    largest: int


class WorkloadMeter:
    def __init__(
        self, skeleton: Skeleton, data: RunData, device: torch.device, planned_for: str, compiled: bool, cached: bool
    ) -> None:
        """Passes are traced as they would run on `device`: a GPU has other kernels, and other rules for autocast.
        A CPU stands in for a GPU that the run is `planned_for`, and that isn't here.

        With `cached`, traces are kept on disk, which is only safe if all of the task's code is isotrain's.
        """
        self._skeleton, self._data, self._device = skeleton, data, device
        self._planned_for, self._compiled, self._cached = planned_for, compiled, cached
        self._task, self._model, self._rules = skeleton.task, skeleton.model, skeleton.rules
        #: For a task that makes each step's examples: one step's, at their largest.
        self._made = self._task.largest_step_examples(data.training)
        self._known_buckets: dict[int, list[Bucket]] = {}
        self._without_groups: dict[int, Examples] = {}
        self._traces: dict[object, Footprint] = {}
        # On a CPU, a sample just up to this length holds more than a longer one.
        self._longest_with_kept_weights = cpu.LONGEST_WITH_KEPT_WEIGHTS if planned_for == "cpu" else 0
        if self._made is None and type(self._task).step_examples is not Task.step_examples:
            log.warning(
                f"The forecast can't know what {self._task.describe()} will make: it has no largest_step_examples."
            )
        # On a GPU, offloaded weights go through FSDP too, which makes its gradients anew in each pass.
        may_use_fsdp = planned_for == "cuda" and skeleton.config.memory.offload != "none"
        self._keeps_gradients = self._rules.layout.processes == 1 and not may_use_fsdp
        self._identity = self._model_identity()

    def _model_identity(self) -> str:
        modules = list(self._model.modules())
        architectures = {id(each.config): each.config for each in modules if hasattr(each, "config")}
        sizes = self._skeleton.unit_bytes(self._rules)
        described = [self._skeleton.config.model, self._model, *architectures.values(), sizes, self._rules]
        device_name = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else self._planned_for
        return content_key(
            code_identity(map(type, modules)),
            device_name,
            self._compiled,
            self._keeps_gradients,
            list(map(repr, described)),
        )

    def traced(self, micro_batch_tokens: int) -> Workload:
        """Or guessed, if the model can't be traced on any of its paths."""
        while True:
            try:
                return self._workload(micro_batch_tokens, self._trace, counts_batch=True)
            except UserError:
                raise
            except Exception as error:  # whatever the module does with a value that it doesn't have
                log.debug(f"The forecast can't trace the model: {type(error).__name__}: {brief(error)}", exc_info=True)
                if not self._task.fall_back(self._model):
                    return self.guessed(micro_batch_tokens)

    def guessed(self, micro_batch_tokens: int) -> Workload:
        return self._workload(micro_batch_tokens, self._guess, counts_batch=False)

    def _workload(self, micro_batch_tokens: int, measure: Measure, counts_batch: bool) -> Workload:
        training, layout = self._made or self._data.training, self._rules.layout
        max_samples = self._task.samples_per_pass(self._model)
        splitter = BatchSplitter(micro_batch_tokens * layout.sequence, max_samples, 0, layout.data)
        whole = self._whole(training)
        heavy = self._heaviest_in_training(whole, splitter)
        batch = whole.sketch(heavy[0]) if counts_batch else []
        batch_bytes = sum(x.nbytes for x in tree_leaves(batch) if isinstance(x, Tensor))
        training_footprints = [measure(whole, draws, True) for draws in heavy]
        # Groups put more samples into a micro-batch. Those without count too: a step may have none.
        if whole is not training:
            grouped = _micro_batches(training, splitter, self._listed_steps())
            training_footprints += [measure(training, draws, True) for draws in self._heaviest(grouped, training)]
        # Without a backward pass, only a much larger micro-batch can set the peak.
        large = 1.25 * max(sum(map(training.size, draws)) for draws in heavy)
        validation_footprints = [
            measure(examples, draws, False)
            for validation in ([] if evaluates_whole_set(self._task) else self._data.validation_sets.values())
            for examples, draws in self._heaviest_in_validation(validation, splitter)
            if sum(map(examples.size, draws)) > large
        ]
        typical = self.shares(micro_batch_tokens, layout.data, layout.sequence)
        return Workload(
            training=training_footprints,
            validation=validation_footprints,
            batch_bytes=2 * batch_bytes,  # the next one is being loaded
            micro_batches=typical.micro_batches,
            tokens=typical.tokens,
            generation_bytes=self._generation_bytes(micro_batch_tokens),
        )

    def shares(self, micro_batch_tokens: int, data_ranks: int, sequence: int) -> Shares:
        sizes, longest = self._sizes
        splitter = BatchSplitter(micro_batch_tokens * sequence, self._task.samples_per_pass(self._model))
        busiest = [sizes[position] for position in balance(sizes, data_ranks)[0]]
        micro_batches = [sum(busiest[position] for position in group) for group in splitter.cut(busiest)]
        return Shares(len(micro_batches), sum(busiest) // sequence, math.ceil(max(*micro_batches, longest) / sequence))

    @cached_property
    def _sizes(self) -> tuple[list[int], int]:
        """Of the first step's samples, and of the longest among those that are listed."""
        examples = self._made or self._data.training
        sizes = [list(map(examples.size, draws)) for draws in self._listed_steps()]
        return sizes[0], max(map(max, sizes))

    def _generation_bytes(self, micro_batch_tokens: int) -> int:
        dtype, ranks = self._rules.compute_dtype, self._rules.layout.processes // self._rules.layout.tensor
        own = self._task.generation_bytes(self._model, micro_batch_tokens, ranks, dtype)
        if own and dtype != torch.float32 and ranks == 1 and self._skeleton.config.memory.cap is None:
            # Autocast then keeps its copies of the trained weights from one token to the next.
            own += sum(unit.gradients for unit in self._skeleton.unit_bytes(self._rules)) // 2
        return own

    def _buckets(self, examples: Examples, batch_size: int) -> list[Bucket]:
        if id(examples) not in self._known_buckets:
            buckets: dict[object, Bucket] = {}
            for index in examples.representatives(batch_size):
                draw = Draw(index, 0)
                buckets.setdefault(examples.bucket(draw), []).append((examples.size(draw), index))
            self._known_buckets[id(examples)] = [sorted(members, reverse=True) for members in buckets.values()]
        return self._known_buckets[id(examples)]

    def _whole(self, examples: Examples) -> Examples:
        """Always the same object, by which its traces are found again."""
        whole = examples.without_micro_batch_groups()
        return whole if whole is examples else self._without_groups.setdefault(id(examples), whole)

    def _heaviest_in_training(self, examples: Examples, splitter: BatchSplitter) -> list[list[Draw]]:
        """Of made-up examples, each bucket is a worst case of its own."""
        batch_size = self._data.order.batch_size
        if self._made is None and self._data.steps * batch_size > _SAMPLES_LISTED:
            return self._heaviest(self._worst_cases(examples, splitter, batch_size), examples)
        by_bucket: dict[object, list[list[Draw]]] = {}
        for draws in _micro_batches(examples, splitter, self._listed_steps()):
            by_bucket.setdefault(None if self._made is None else examples.bucket(draws[0]), []).append(draws)
        return [draws for own in by_bucket.values() for draws in self._heaviest(own, examples)]

    def _heaviest_in_validation(
        self, examples: Examples, splitter: BatchSplitter
    ) -> Iterator[tuple[Examples, list[Draw]]]:
        whole, at_once = self._whole(examples), min(len(examples), VALIDATION_CHUNK)
        yield from ((whole, draws) for draws in self._heaviest(self._worst_cases(whole, splitter, at_once), whole))
        if whole is not examples:
            grouped = _micro_batches(examples, splitter, [[Draw(index, 0) for index in range(at_once)]])
            yield from ((examples, draws) for draws in self._heaviest(grouped, examples))

    def _listed_steps(self) -> Iterator[list[Draw]]:
        if self._made is not None:
            return iter([[Draw(index, 0) for index in range(len(self._made))]])
        steps = min(self._data.steps, math.ceil(_SAMPLES_LISTED / self._data.order.batch_size))
        return map(self._data.order.draws, range(1, steps + 1))

    def _worst_cases(self, examples: Examples, splitter: BatchSplitter, batch_size: int) -> Iterator[list[Draw]]:
        for members in self._buckets(examples, batch_size):
            yield from _worst_of_bucket(members, splitter, batch_size)
            if shorter := [member for member in members if member[0] <= self._longest_with_kept_weights]:
                yield from _worst_of_bucket(shorter, splitter, batch_size)

    def _heaviest(self, micro_batches: Iterable[list[Draw]], examples: Examples) -> list[list[Draw]]:
        """The one with the most tokens; and those with the most attention scores or targets, if they have far more."""

        def tokens(draws: list[Draw]) -> float:
            return sum(group.size for group in examples.micro_batch_groups(draws, math.inf, math.inf))

        def scores(draws: list[Draw]) -> float:
            return sum(examples.size(draw) ** 2 for draw in draws)

        def kept_scores(draws: list[Draw]) -> float:
            return scores([draw for draw in draws if examples.size(draw) <= self._longest_with_kept_weights])

        def padded_scores(draws: list[Draw]) -> float:
            return tokens(draws) * max(map(examples.size, draws))

        def targets(draws: list[Draw]) -> float:
            return sum(map(examples.weight, draws))

        candidates = list(micro_batches)
        found = [max(candidates, key=tokens)]
        for measure, margin in [(scores, 1.5), (kept_scores, 1.25), (padded_scores, 1.5), (targets, 4)]:
            best = max(candidates, key=measure)
            if measure(best) > margin * max(map(measure, found)):
                found.append(best)
        return found

    def _trace(self, examples: Examples, draws: Sequence[Draw], backward: bool) -> Footprint:
        samples = tuple((examples.size(draw), examples.weight(draw), examples.bucket(draw)) for draw in draws)
        shape = backward, self._task.samples_per_pass(self._model), samples
        if (id(examples), shape) not in self._traces:
            batch = examples.sketch(draws)
            run = partial(self._run_tracer, batch, draws, backward)
            if self._cached:
                inputs = [list(x.shape) for x in tree_leaves(batch) if isinstance(x, Tensor)]
                key = content_key(self._identity, repr(shape), inputs)
                run = partial(cached_trace, key, run)
            self._traces[id(examples), shape] = run()
        return self._traces[id(examples), shape]

    @cached_property
    def _tracer(self) -> Tracer:
        blocks = self._skeleton.blocks
        prefixes = tuple(f"{name}." for name in blocks)

        def form_of(name: str, parameter: Tensor) -> tuple[torch.Size, torch.dtype]:
            shape = split_shape(parameter.shape, self._rules.layout, self._skeleton.splits.get(name, WHOLE))
            return shape, gathered_dtype(parameter.dtype, self._rules, is_root=not name.startswith(prefixes))

        return Tracer(self._model, blocks, form_of, self._device, self._compiled, self._keeps_gradients)

    def _run_tracer(self, batch: Any, draws: Sequence[Draw], backward: bool) -> Footprint:
        tracer = self._tracer
        row_keys = sample_keys([draw.key for draw in draws])
        batch, row_keys = tree_map_only(Tensor, lambda x: x.to(self._device), (batch, row_keys))
        dropout = KeyedDropout(row_keys, axis=0, one_sample=len(draws) == 1)
        set_training(self._model, True)

        def forward() -> Tensor:
            with autocast(self._device.type, self._rules.compute_dtype), dropout.within(""):  # noqa: SIM117
                with torch.set_grad_enabled(backward):
                    return self._model(batch)["loss"]

        with seeded(0), quiet(), tracing_for(self._planned_for):
            return tracer.trace(forward)

    def _guess(self, examples: Examples, draws: Sequence[Draw], backward: bool) -> Footprint:
        tokens = sum(map(examples.size, draws)) // self._rules.layout.sequence if backward else 0
        return guess_footprint(self._model, self._skeleton.blocks, tokens, self._rules.compute_dtype.itemsize)


def _micro_batches(examples: Examples, splitter: BatchSplitter, steps: Iterable[list[Draw]]) -> Iterator[list[Draw]]:
    """Those of all ranks."""
    for draws in steps:
        for share in splitter.shares(examples, draws):
            yield from ([draws[position] for position in group] for group in share)


def _worst_of_bucket(members: Bucket, splitter: BatchSplitter, batch_size: int) -> Iterator[list[Draw]]:
    """The longest sample alone, and a full micro-batch of the longest samples that fit."""
    for_other_ranks = min(splitter.data_ranks, batch_size) - 1
    max_samples = min(batch_size - for_other_ranks, splitter.max_samples or batch_size)
    longest_size, longest_index = members[0]
    yield [Draw(longest_index, 0)]
    # Ranks get about equal shares, which differ by less than a sample.
    step_tokens = sum(size for size, _ in members[:batch_size])
    room = min(splitter.max_tokens, step_tokens // splitter.data_ranks + longest_size)
    chosen: list[Draw] = []
    for size, index in members:
        if len(chosen) == max_samples or room < members[-1][0]:
            break
        if size <= room:
            room -= size
            chosen.append(Draw(index, 0))
    if chosen:
        yield chosen
