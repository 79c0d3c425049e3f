"""A task's module, ready on its ranks, and the passes that run through it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.profiler import record_function
from torch.utils._pytree import tree_map_only

from isotrain import cpu
from isotrain.caching import content_key
from isotrain.config.sections import TaskConfig, bytes_of
from isotrain.data.examples import Draw, Examples
from isotrain.data.feed import VALIDATION_CHUNK, BatchLoader, BatchSplitter, Work
from isotrain.data.order import Order, validation_draws
from isotrain.engine import hardware, placement
from isotrain.engine.build import DeviceBuilder
from isotrain.engine.compiling import Compiler
from isotrain.engine.modes import autocast, set_training
from isotrain.engine.plan import Plan
from isotrain.engine.rehearsal import Rehearsal
from isotrain.engine.sums import SumAccumulator
from isotrain.engine.tallies import Tallies
from isotrain.errors import UserError
from isotrain.inference import Inference, Progress
from isotrain.kernels import trust
from isotrain.kernels.accumulation import accumulating_in_place
from isotrain.memory.spill import releasing_pages
from isotrain.memory.usage import explaining_oom, limit_gpu
from isotrain.parallel.layout import Layout
from isotrain.parallel.shards import WHOLE, Split, local_tensor
from isotrain.parallel.world import World
from isotrain.randomness.dropout import KeyedDropout
from isotrain.randomness.keys import derive, generator_states, seeded
from isotrain.randomness.masks import sample_keys
from isotrain.task import Task, evaluates_whole_set
from isotrain.terminal import counted, log, working

T = TypeVar("T")


class StepSums(NamedTuple):
    """The module's sums over a whole step. They are tensors, so that the host need not wait for the device yet."""

    totals: dict[str, Tensor]
    weight: float
    #: What the task's tallies make of the step.
    metrics: Mapping[str, Tensor] = MappingProxyType({})


def _summary_hash(examples: Examples | None) -> int:
    if examples is None:
        return 0
    draws = [Draw(index, 0) for index in range(len(examples))]
    return derive(examples.digest, repr([(int(examples.size(draw)), float(examples.weight(draw))) for draw in draws]))


class Engine:
    def __init__(self, task: Task, config: TaskConfig, plan: Plan, world: World, randomise_zeros: bool = False) -> None:
        """Builds the model, which takes its plain path until `prove` is called."""
        self.task, self.config, self.plan, self.world = task, config, plan, world
        builder = DeviceBuilder(task, config, plan, world, randomise_zeros)
        self.device, self.layout = builder.device, builder.layout
        task.world, task.device = world, self.device
        if self.device.type == "cuda":
            hardware.configure_cudnn(attention=task.few_attention_shapes)
            hardware.warn_if_emulated(plan.precision, self.device)
            if (cap := bytes_of(config.memory.cap)) is not None:
                limit_gpu(self.device, cap)
        with self._explaining_oom(), working("Loading the model"):
            builder.build()
            self.frozen_identity = builder.frozen_identity()
        self.model = builder.model
        #: The frozen pretrained parameters, which checkpoints leave out.
        self.unsaved_names = {name for name, p in self.model.named_parameters() if not builder.is_saved(name, p)}
        self.sharding, self.offload, self._runners = builder.sharding, builder.offload, builder.runners
        self.splits, self.quantized_names = builder.splits, builder.quantized_names
        set_training(self.model, True)

        #: What is known of the run's exactness, for the summary.
        self.facts: dict[str, Any] = {}
        #: Whoever runs the steps keeps this up to date, for the task to read.
        self.progress = Progress()
        self._loader = BatchLoader(self.device)
        self._compiler: Compiler | None = None
        self._tuned_matmuls: Callable[[], AbstractContextManager[None]] = nullcontext
        self._has_gradients = self._is_inferring = False
        self._unlogged_sums: set[str] = set()
        # How many ranks return the sums of the same samples.
        self._ranks_per_sample = self.layout.tensor * (self.layout.sequence if task.returns_whole_sums else 1)
        tallies, shared = task.tallies(self.model), (world, self.device, self.layout.tensor)
        self._tallies = Tallies([each for each in tallies if not each.is_needed_ahead], *shared)
        self._tallies_ahead = Tallies([each for each in tallies if each.is_needed_ahead], *shared)

    def _explaining_oom(self) -> AbstractContextManager[None]:
        return explaining_oom(self.plan.memory.micro_batch_tokens, self.plan.compile)

    def prove(self, will_train: bool = True) -> None:
        """Let the task compare its fast path with the stock one: in the run's precision, and in fp32 if it can."""
        gathers_in_fp32 = self.sharding.rules.gather_dtype(is_root=False) is None
        holds_fp32 = gathers_in_fp32 and all(p.dtype == torch.float32 for p in self.model.parameters())
        precisions = list(dict.fromkeys([torch.float32, self.plan.dtype])) if holds_fp32 else [self.plan.dtype]
        with self._explaining_oom():
            self.facts |= self.task.prove(self.model, Rehearsal(self, will_train), precisions)

    def start_training(self) -> None:
        """Prove the fast path, and then turn on the plan's tuning and compilation."""
        with working("Checking the model"):
            self.prove()
        tuning = cpu.matmul_tuning(self.device.type, self.plan.precision, self.plan.flops_per_token)
        if tuning is not None:
            self._tuned_matmuls, self._loader.prefetches = tuning.context, False
        if self.plan.compile:
            communicates = self.layout.sequence > 1 or bool(self.layout.split_axes)
            self._compiler = Compiler(self.device, blocks_communicate=communicates)
            for runner in self._runners:
                runner.compile(self._compiler, self.device)

    def stop_trimming_heap(self) -> None:
        """For a model that has left the path which the plan's `heap_limit` was made for."""
        self.offload.trimmer.limit = None

    def allocate_gradients(self) -> None:
        """Once for the run: the peak is then reached in step 1, and they can be offloaded."""
        if self._has_gradients:
            return
        self._has_gradients = True
        for unit, trained in self.trained_by_unit().items():
            parameters = list(trained.values())
            zeros = self.offload.zeros_like(unit, "gradients", parameters)
            for parameter, gradient in zip(parameters, zeros, strict=True):
                parameter.grad = gradient

    def trained_by_unit(self) -> dict[int, dict[str, nn.Parameter]]:
        units: dict[int, dict[str, nn.Parameter]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                units.setdefault(self.offload.unit_of(name), {})[name] = parameter
        return dict(sorted(units.items()))

    def report_fallbacks(self) -> None:
        """Only rank 0 logs, and another host may lack a compiler that it has."""
        own = set(trust.failures.values())
        if self._compiler is not None and self._compiler.failure is not None:
            own.add(self._compiler.failure)
        said = set(own)
        for rank, warnings in enumerate(self.world.gather(own)):
            for warning in sorted(warnings - said):
                log.warning(f"On rank {rank}: {warning}")
            said |= warnings

    def prepare_step(self, examples: Examples, order: Order, step: int) -> Work:
        """This rank's micro-batches of a training step."""
        draws = order.draws(step)
        if (made := self._examples_from_model(examples, draws, step)) is not None:
            keys = [derive(self.config.seed, "train", step, "made", index) for index in range(len(made))]
            draws = [Draw(index, key) for index, key in enumerate(keys)]
            self.task.prepare_whole_step(self.model, made, draws, self.measure)
            return self.split_step(made, draws)
        self.task.prepare_whole_step(self.model, examples, draws, self.measure)
        next_step = self.split_step(examples, order.draws(step + 1))
        return replace(self.split_step(examples, draws), following=next_step.micro_batches[0].draws)

    def _examples_from_model(self, examples: Examples, draws: Sequence[Draw], step: int) -> Examples | None:
        if type(self.task).step_examples is Task.step_examples:  # switching the model's mode would slow a GPU down
            return None
        with self.inference(), self._explaining_oom(), seeded(derive(self.config.seed, "step examples", step)):
            made = self.task.step_examples(self.model, examples, draws, step)
        if not self.world.all_equal(_summary_hash(made)):
            raise UserError(f"{self.task.describe()} made other examples for step {step} on each rank; they must agree")
        if made is not None and len(made) == 0:
            raise UserError(f"{self.task.describe()} made no examples for step {step}")
        return made

    def split_step(self, examples: Examples, draws: Sequence[Draw]) -> Work:
        splitter = BatchSplitter(
            max_tokens=self.plan.memory.micro_batch_tokens * self.layout.sequence,
            max_samples=self.task.samples_per_pass(self.model),
            data_rank=self.layout.coordinates(self.layout.sample_axes)["data"],
            data_ranks=self.layout.data,
        )
        return splitter.split(examples, draws)

    def backward(self, work: Work, loss_scale: float) -> StepSums:
        """Accumulate the gradient of the step's mean loss, times `loss_scale`, on the parameters."""
        totals, weight = SumAccumulator(self.device), work.weight or 1.0
        factor = loss_scale / (weight * self._ranks_per_sample)
        with self._explaining_oom(), self._tuned_matmuls():
            self._count_ahead(work)
            for number, (micro, batch) in enumerate(self._loader.batches(work), start=1):
                self.sharding.before_micro_batch(last=number == len(work.micro_batches))
                with record_function("forward"), self._tallies.counting(micro):
                    sums = self.forward(self.model, batch, micro.draws, self.plan.dtype, work.key)
                if not isinstance(sums, Mapping):
                    raise UserError(f'{self.task.describe()}: forward has to return a dict of sums, with a "loss"')
                self.backpropagate(sums["loss"] * (0.0 if micro.filler else factor))
                if not micro.filler:
                    totals.add(sums)
                del sums  # or anything large among them would be held through the next pass
            self._sum_gradient_shares()
        return StepSums(self._all_reduce(totals), weight, self._tallies.metrics())

    def backpropagate(self, loss: Tensor) -> None:
        self.offload.before_backward()
        with record_function("backward"), self.offload.collecting_gradients(), accumulating_in_place():
            loss.backward()
        self.offload.after_pass()

    def _count_ahead(self, work: Work) -> None:
        """With the dropout masks that the step will have."""
        if not self._tallies_ahead.members:
            return
        with self.sharding.forward_only(), torch.no_grad(), record_function("forward"):
            for micro, batch in self._loader.batches(replace(work, following=None)):
                with self._tallies_ahead.counting(micro):
                    self.forward(self.model, batch, micro.draws, self.plan.dtype, work.key)
                self.offload.after_pass()
        for tally, totals in self._tallies_ahead.totals():
            tally.set_step(totals, work.weight or 1.0)

    def _sum_gradient_shares(self) -> None:
        """FSDP has summed over the other axes. A weight that is whole along its unit's split axis is left to us."""
        if not self.layout.split_axes:
            return
        for unit, trained in self.trained_by_unit().items():
            for axis in self.layout.split_axes:
                shares = [p.grad for name, p in trained.items() if self.splits.get(name) == Split(axis)]
                self.sharding.sum_along(axis, [local_tensor(each) for each in shares if each is not None], self.device)
            self.offload.release(unit)

    def evaluate(self, examples: Examples, limit: int | None = None) -> dict[str, float]:
        """The task's metrics from exact sums over every example, or over the first `limit`."""
        totals, weight, indices = SumAccumulator(self.device), 0.0, range(len(examples))[:limit]
        if evaluates_whole_set(self.task):
            with self.inference(), self._explaining_oom():
                metrics = self.task.evaluate_whole_set(
                    self.model, examples, validation_draws(indices, self.config.seed)
                )
            return {**metrics, "val_samples": len(indices)}
        evaluate_batch = partial(self.task.evaluate_batch, self.model)
        if type(self.task).prepare_whole_step is not Task.prepare_whole_step:
            self.task.prepare_whole_step(
                self.model, examples, validation_draws(indices, self.config.seed), self.measure
            )
        with self.inference(), self._explaining_oom(), self._tuned_matmuls():
            for start in indices[::VALIDATION_CHUNK]:
                draws = validation_draws(indices[start : start + VALIDATION_CHUNK], self.config.seed)
                work = self.split_step(examples, draws)
                weight += work.weight
                for micro, batch in counted(self._loader.batches(work), "Evaluating, batch"):
                    sums = self.forward(evaluate_batch, batch, micro.draws, self.plan.dtype, work.key)
                    if not micro.filler:
                        totals.add(sums)
        reduced = self._all_reduce(totals)
        numbers = dict(zip(reduced, torch.stack(list(reduced.values())).tolist(), strict=True))
        return {**self.task.metrics(numbers, weight), "val_samples": len(indices)}

    def measure(self, function: Callable[[Any], Tensor], examples: Examples, draws: Sequence[Draw]) -> Tensor:
        """See `Measure`. The micro-batches are those that a step with these draws has."""
        work, own = self.split_step(examples, draws), []
        with self.inference(), self._explaining_oom(), self._tuned_matmuls():
            for micro, batch in self._loader.batches(work):
                values = self.forward(function, batch, micro.draws, self.plan.dtype, work.key)
                if not micro.filler:
                    own.append((micro.draws, values))
        by_draw: dict[Draw, Tensor] = {}
        for of_rank in self.world.gather([(some, values.cpu()) for some, values in own]):
            for some, values in of_rank:
                by_draw |= zip(some, values, strict=True)
        return torch.stack([by_draw[draw] for draw in draws])

    def checksum(self, names: Collection[str]) -> str:
        """Of these parameters and buffers as they are now, the same on any layout. Every rank must call this."""
        with releasing_pages():
            shards = {
                name: placement.checksum_of_shard(
                    name, [local_tensor(p)], p.shape, self.layout, self.splits.get(name, WHOLE), self.device
                )
                for name, p in self.model.named_parameters()
                if name in names and p.numel() and name not in self.quantized_names
            }
        buffers = {
            name: placement.shard_checksum(name, buffer.cpu(), Layout(), WHOLE, torch.device("cpu"))
            for name, buffer in self.model.named_buffers()
            if name in names and buffer.numel()
        }
        return content_key(placement.total_checksums(shards, self.world), buffers)

    def _all_reduce(self, totals: SumAccumulator) -> dict[str, Tensor]:
        for name in sorted(totals.left_out - self._unlogged_sums):
            log.warning(f"The module returns {name!r}, which is not a single number, so it isn't logged.")
        self._unlogged_sums |= totals.left_out
        return totals.all_reduce(self.world, self._ranks_per_sample)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """No gradients, no dropout and no trace in the global generators."""
        if self._is_inferring:
            yield
            return
        keeping_weights = partial(self.sharding.keeping_weights, fit=self.plan.gathers_for_generation)
        inference = Inference(
            self.world, self.plan.memory.micro_batch_tokens, self.progress, self.measure, keeping_weights
        )
        set_training(self.model, False)
        self._is_inferring = True
        try:
            with (
                inference.active(),
                self.sharding.forward_only(),
                torch.no_grad(),
                self._autocast(self.plan.dtype),
                seeded(derive(self.config.seed, "inference")),
            ):
                yield
        finally:
            self._is_inferring = False
            set_training(self.model, True)
            self.offload.after_pass()

    def forward(
        self, function: Callable[[Any], T], batch: Any, draws: Sequence[Draw], dtype: torch.dtype, step_key: int
    ) -> T:
        """Call the model, or a function that calls it, on the device and with randomness that is keyed by the draws."""
        keys = [draw.key for draw in draws]
        batch, row_keys = tree_map_only(Tensor, self._to_device, (batch, sample_keys(keys)))
        dropout = KeyedDropout(row_keys, axis=0, one_sample=len(draws) == 1, step_key=step_key)
        keyed_dropout = dropout.within("") if self.model.training else nullcontext()
        with seeded(derive(*keys)), self._autocast(dtype), keyed_dropout, self._watching_generators():
            return function(batch)

    @contextmanager
    def _watching_generators(self) -> Iterator[None]:
        """Warn once if a training pass draws from the global generators. A lone sample's key seeds even those."""
        is_training = self.model.training and torch.is_grad_enabled()
        if not is_training or "unkeyed" in self.facts or self.task.samples_per_pass(self.model) == 1:
            yield
            return
        before = generator_states()
        yield
        if generator_states() != before:
            self.facts["unkeyed"] = True
            log.warning(
                "The model draws random numbers other than by dropout or LayerDrop. "
                "The run repeats exactly with the same processes and parallel settings, but not with others."
            )

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda" and not tensor.is_cuda:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor

    def _autocast(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        # Its cache speeds up decoding, but comes to hold a copy of every weight.
        has_room = self.config.memory.cap is None and not self.offload.rules.parts and self.world.size == 1
        return autocast(self.device.type, dtype, cache_weights=has_room and not torch.is_grad_enabled())
