"""A task's module, ready on its ranks, and the passes that run through it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.profiler import record_function
from torch.utils._pytree import tree_map_only

from isotrain.config import Config, bytes_of
from isotrain.data.cache import content_key
from isotrain.data.examples import Draw, Examples
from isotrain.data.feed import Cutter, Loader, Work
from isotrain.data.order import StepDraws, validation_draws
from isotrain.engine import hardware, weights
from isotrain.engine.blocks import BlockCall
from isotrain.engine.compiling import Compiler
from isotrain.engine.offload import Offload
from isotrain.engine.patterns import matching
from isotrain.engine.products import products_by_onednn, wants_onednn
from isotrain.engine.rehearsal import Rehearsal
from isotrain.kernels import trust
from isotrain.memory.allocator import trim_heap
from isotrain.memory.spill import MappedFiles, Region, Spill, sweeping
from isotrain.memory.usage import explaining_memory, limit_gpu
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import Sharding, whole
from isotrain.parallel.world import World
from isotrain.randomness.dropout import KeyedDropout
from isotrain.randomness.keys import derive, generator_states, seeded
from isotrain.randomness.masks import sample_rows
from isotrain.task import Sums, Task
from isotrain.terminal import counted, log, working

# Validation is planned this many examples at a time, so that its memory doesn't grow with the set.
_VALIDATION_STRETCH = 4096


class Engine:
    """Building one settles the config's `auto` values for device, precision and micro-batches, in place."""

    def __init__(
        self, task: Task, config: Config, world: World, randomise_zeros: bool = False, heap_limit: int | None = None
    ) -> None:
        self.task, self.config, self.world = task, config, world
        self.device = hardware.settle(config, world)
        task.world, task.device = world, self.device
        if self.device.type == "cuda":
            hardware.configure_cudnn(attention=task.few_attention_shapes)
            hardware.warn_if_emulated(config.train.precision, self.device)
        self.dtype = hardware.DTYPES[config.train.precision]
        self.mesh = Mesh(world, config.parallel, self.device)
        self.sharding = Sharding(self.mesh, config.parallel.zero, self.dtype)
        #: What is known of the run's exactness, for the summary.
        self.facts: dict[str, Any] = {}
        self._loader = Loader(self.device)
        self._compiler: Compiler | None = None
        self._has_gradients = False
        self._products: Callable[[], AbstractContextManager[None]] = nullcontext
        if self.device.type == "cuda" and (cap := bytes_of(config.memory.cap)) is not None:
            limit_gpu(self.device, cap)
        with explaining_memory(config), working("Loading the model"):
            self._assemble(randomise_zeros, heap_limit)
        set_training(self.model, True)

    def _assemble(self, randomise_zeros: bool, heap_limit: int | None) -> None:
        seed, part = self.config.seed, (self.mesh.shard, self.mesh.shards)
        with seeded(derive(seed, "build")):
            self.model = self.task.build()
        for parameter in matching(self.model, self.config.model.freeze, "model.freeze"):
            parameter.requires_grad_(False)
        blocks = self.task.blocks(self.model)
        checksums: dict[str, int] = {}
        self.offload = offload = Offload(self.config.memory, self.device, list(blocks), heap_limit)
        if offload.through_fsdp:
            self.mesh.include_lone_process(self.device)
        self._calls, files = [BlockCall(name, block, offload) for name, block in blocks.items()], MappedFiles()
        for unit in weights.units(self.model, blocks):
            weights.make_fresh(unit, self.task.initialize, seed)
            if randomise_zeros:
                weights.randomise_zeros(unit, seed)
            checksums |= weights.frozen_checksums(unit, *part, self.device)
            *_, (name, module) = unit.items()
            number, shards = offload.unit_of(name), 0 if self.mesh.devices is None else self.mesh.shards
            with offload.storing(number, weights.unit_parameters(unit), shards) as allocate:
                weights.place(unit, self.device, self.dtype, part, allocate, files.forget)
                self.sharding.apply(module, module is self.model, offload.moves(number, "weights"), offload.pinned)
            offload.overlap_transfers(number, module, weights.unit_parameters(unit), shards)
            offload.guard.check()
        trim_heap()
        # Also a patient wait for the slowest loader, before the first collective that could time out.
        terms = self.world.gather(checksums)[: self.mesh.shards]
        self.frozen_identity = content_key({name: sum(each[name] for each in terms) % 2**64 for name in checksums})

    def prove(self, will_train: bool = True) -> None:
        """Let the task choose its path, and split its samples if the layout asks for that."""
        held = {parameter.dtype for parameter in self.model.parameters()} | {self.sharding.gathers_in}
        precisions = list(dict.fromkeys([torch.float32, self.dtype])) if held == {torch.float32} else [self.dtype]
        if self.mesh.sequence is not None:
            self.task.split_sequences(self.model, self.mesh.sequence)
        self._settle_recomputation()
        with explaining_memory(self.config):
            self.facts |= self.task.prove(self.model, Rehearsal(self, will_train), precisions)

    def _settle_recomputation(self) -> None:
        asked = self.config.memory.recompute
        self.config.memory.recompute = len(self._calls) if asked is True else 0 if asked == "auto" else int(asked)
        for number, call in enumerate(self._calls):
            call.recompute = number < self.config.memory.recompute

    def allocate_gradients(self) -> None:
        """Once: the peak is then reached in step 1, and they can be offloaded."""
        if self._has_gradients:
            return
        self._has_gradients = True
        for unit, trained in self.trained_by_unit().items():
            parameters = list(trained.values())
            for parameter, zeros in zip(
                parameters, self.offload.zeros_like(unit, "gradients", parameters), strict=True
            ):
                parameter.grad = zeros

    def trained_by_unit(self) -> dict[int, dict[str, nn.Parameter]]:
        units: dict[int, dict[str, nn.Parameter]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                units.setdefault(self.offload.unit_of(name), {})[name] = parameter
        return dict(sorted(units.items()))

    def prepare_training(self, examples: Examples, typical: Sequence[Draw], steps: int) -> None:
        """Settle recomputation, products and compilation, for a run of `steps` batches like the `typical` one."""
        self._settle_recomputation()
        work = self.plan(examples, typical)
        flops = self.task.flops(self.model, work.sizes, work.weight)
        if wants_onednn(self.device.type, self.config.train.precision, flops / max(1, sum(work.sizes))):
            self._products, self._loader.ahead = products_by_onednn, False
        compiles = hardware.choose_compile(self.config, self.device, steps * flops / self.world.size)
        self.config.runtime.compile = all(self.world.gather(compiles))
        if self.config.runtime.compile:
            self._compiler = Compiler(self.device, blocks_communicate=self.mesh.sequence is not None)
            for call in self._calls:
                call.compile(self._compiler, self.device)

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

    def plan(self, examples: Examples, draws: Sequence[Draw]) -> Work:
        """This rank's micro-batches of these draws."""
        tokens = int(self.config.runtime.micro_batch_tokens) * (self.world.size // self.mesh.readers)
        cutter = Cutter(tokens, self.task.max_samples, self.mesh.reader, self.mesh.readers)
        work = cutter.plan(examples, draws)
        if isinstance(draws, StepDraws):
            return replace(work, following=cutter.plan(examples, draws.following).micro_batches[0].draws)
        return work

    def backward(self, work: Work, loss_scale: float) -> Tensor:
        """Leave the gradient of the step's mean loss, times `loss_scale`, on the parameters.

        Returns that loss as a tensor, so that the host need not wait for the device yet.
        """
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        weight = work.weight or 1.0
        with explaining_memory(self.config), self._products():
            for number, (micro, batch) in enumerate(self._loader.batches(work), start=1):
                self.sharding.before_micro_batch(last=number == len(work.micro_batches))
                with record_function("forward"):
                    loss = self.forward(batch, micro.draws, self.dtype, work.key)["loss"]
                with record_function("backward"), self.offload.collecting_gradients():
                    (loss * (0.0 if micro.filler else loss_scale / weight)).backward()
                self.offload.after_pass()
                if not micro.filler:
                    total += loss.detach()
        return self.world.sum(total) / weight  # over all ranks: each has its own samples, or its own stretch

    def evaluate(self, examples: Examples) -> dict[str, float]:
        """The task's metrics from exact sums over every example."""
        sums: dict[str, Tensor] = {}
        weight = 0.0
        with self.inference(), explaining_memory(self.config), self._products():
            for start in range(0, len(examples), _VALIDATION_STRETCH):
                stretch = range(start, min(start + _VALIDATION_STRETCH, len(examples)))
                work = self.plan(examples, validation_draws(stretch, self.config.seed))
                weight += work.weight
                for micro, batch in counted(self._loader.batches(work), "Evaluating, batch"):
                    for name, value in self.forward(batch, micro.draws, self.dtype, work.key).items():
                        sums[name] = sums.get(name, 0) + (torch.zeros_like(value) if micro.filler else value).double()
        totals = dict(zip(sums, self.world.sum(torch.stack(list(sums.values()))).tolist(), strict=True))
        return {**self.task.metrics(totals, weight), "val_samples": len(examples)}

    @contextmanager
    def inference(self) -> Iterator[None]:
        """No gradients, no dropout and no trace in the global generators."""
        set_training(self.model, False)
        try:
            with self.sharding.forward_only(), torch.no_grad(), self._autocast(self.dtype):  # noqa: SIM117
                with seeded(derive(self.config.seed, "inference")):
                    yield
        finally:
            set_training(self.model, True)
            self.offload.after_pass()

    def whole_weights(self, scratch: Path) -> dict[str, Tensor]:
        """On rank 0, what the task exports, on the CPU and in fp32. The names of a tied parameter share one tensor."""
        state = self.model.state_dict(keep_vars=True)
        chosen = {name: state[name] for name in self.task.exported_names(self.model)}
        distinct = list({id(tensor): tensor for tensor in chosen.values()}.values())
        types = {x: torch.float32 if x.is_floating_point() else x.dtype for x in distinct}
        # Those that aren't at hand pass into a scratch file, one at a time.
        absent = [x for x in distinct if isinstance(x, DTensor) or not x.is_cpu or x.dtype != types[x]]
        sizes = [x.numel() * types[x].itemsize for x in absent]
        region: Region | None = None

        def reserve() -> None:
            nonlocal region
            region = Spill(scratch, "output").region(sizes) if absent else None

        self.world.on_main(reserve)  # a full disk stops all ranks together, so that they can still save
        values = {x: x.detach() for x in distinct}
        with sweeping():
            for tensor in absent:
                value = whole(tensor)
                if region is not None:
                    values[tensor] = region.take(value.shape, types[tensor]).copy_(value)
        return {name: values[tensor] for name, tensor in chosen.items() if self.world.is_main}

    def export(self, whole_weights: dict[str, Tensor], folder: Path) -> None:
        with sweeping():
            self.task.export(self.model, whole_weights, folder)

    def forward(self, batch: Any, draws: Sequence[Draw], dtype: torch.dtype, step_key: int) -> Sums:
        keys, training = [draw.key for draw in draws], self.model.training
        batch, rows = tree_map_only(Tensor, self._to_device, (batch, sample_rows(keys)))
        dropout = KeyedDropout(rows, axis=0, one_sample=len(draws) == 1, step_key=step_key)
        # A lone sample's draws follow from its key even where they come from the global generators.
        watch = training and torch.is_grad_enabled() and self.task.max_samples != 1 and "unkeyed" not in self.facts
        with seeded(derive(*keys)), self._autocast(dtype), dropout.within("") if training else nullcontext():
            before = generator_states() if watch else None
            sums = self.model(batch)
            if watch and generator_states() != before:
                self.facts["unkeyed"] = True
                log.warning(
                    "The model draws random numbers other than by dropout or LayerDrop. "
                    "This run draws the same ones again on the same layout, but another layout would draw differently."
                )
        return sums

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda" and not tensor.is_cuda:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor

    def _autocast(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        # Its cache speeds up decoding, but comes to hold a copy of every weight.
        spare = self.config.memory.cap is None and not self.offload.parts and self.world.size == 1
        cached = spare and not torch.is_grad_enabled()
        return nullcontext() if dtype == torch.float32 else torch.autocast(self.device.type, dtype, True, cached)


def set_training(model: nn.Module, training: bool) -> None:
    model.train(training)
    for part in model.children():  # a wholly frozen part, such as an encoder, keeps its dropout off
        trains = [parameter.requires_grad for parameter in part.parameters()]
        if trains and not any(trains) and not isinstance(part, nn.ModuleList):
            part.eval()
