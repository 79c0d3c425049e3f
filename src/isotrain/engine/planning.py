"""Chooses the fastest way to run that fits the memory, or says that there is none."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch

from isotrain.config import Config, bytes_of
from isotrain.data.examples import Examples
from isotrain.data.order import Order
from isotrain.engine import hardware
from isotrain.engine.products import KERNEL_BYTES, wants_onednn
from isotrain.engine.sketch import Sketch
from isotrain.errors import UserError
from isotrain.memory.allocator import trim_heap
from isotrain.memory.forecast import MIB, Breakdown, Choice, Forecaster, Tier
from isotrain.memory.usage import resident_bytes
from isotrain.parallel.gpus import gpu_is_usable
from isotrain.parallel.layout import shard_count
from isotrain.task import Task
from isotrain.terminal import log

# What a process comes to hold once it trains: kernels' code and scratch, FSDP and its links, and the compiler.
_WORKING_BYTES, _DISTRIBUTED_BYTES, _COMPILER_BYTES = 90 * MIB, 30 * MIB, 400 * MIB
# A GPU's context with its libraries' kernels and workspaces, and NCCL's buffers.
_GPU_BYTES, _NCCL_BYTES = 1024 * MIB, 1024 * MIB
# Without a GPU at hand the passes are traced as on a CPU, where the output layer's chunks are smaller.
_UNTRACED_GPU_BYTES = 1024 * MIB
# Of a limit, this share is left for the forecast's error.
_MARGIN = 0.03
_FEWEST_TOKENS, _MOST_PROCESSES = 64, 2**14


@dataclass(frozen=True)
class Hardware:
    device: Literal["cpu", "cuda"]
    processes: int
    per_host: int
    #: For each process: on its device, and on the host beside a GPU. Unknown for hardware that isn't here.
    free_bytes: float = math.inf
    free_host_bytes: float = math.inf


@dataclass(frozen=True)
class Option:
    choice: Choice
    breakdown: Breakdown
    seconds: float
    offloaded_bytes: int

    @property
    def peak_bytes(self) -> int:
        return sum(self.breakdown)

    @property
    def smallest_cap(self) -> int:
        return math.ceil(self.peak_bytes / (1 - _MARGIN))


@dataclass(frozen=True)
class Plan:
    """If nothing fits, `option` is the smallest."""

    option: Option
    limit_bytes: float
    fits: bool
    compile: Literal["auto"] | bool
    saves_in_background: bool
    #: Beyond this resident size between two blocks, the heap gives back what it doesn't use.
    heap_limit: int | None
    traced: bool
    #: The task's, on the path that was assumed.
    max_samples: int | None

    def apply(self, config: Config) -> None:
        memory, choice = config.memory, self.option.choice
        config.runtime.micro_batch_tokens, memory.recompute, memory.offload, memory.offload_parts = choice
        config.runtime.compile = self.compile


@dataclass(frozen=True)
class Job:
    task: Task
    config: Config
    training: Examples
    validation: Examples | None
    order: Order
    steps: int


class Planner:
    def __init__(self, job: Job, machine: Hardware, thorough: bool = True) -> None:
        """Unless `thorough`, a job that is tiny beside its limit isn't traced: that takes longer than its steps."""
        self.job, self.machine, config = job, machine, job.config
        self.shards = shard_count(config.parallel, machine.processes, machine.per_host) if machine.processes > 1 else 1
        traced_on = torch.device("cuda" if machine.device == "cuda" and gpu_is_usable() else "cpu")
        self.sketch = sketch = Sketch(job.task, config, machine.processes, self.shards, job.order, job.steps, traced_on)
        self._check_counts()
        self.limit = min(bytes_of(config.memory.cap) or math.inf, machine.free_bytes)
        draws = job.order.planned(1)
        sizes = [job.training.size(draw) for draw in draws]
        flops = sketch.task.flops(sketch.model, sizes, sum(map(job.training.weight, draws)))
        self._run_flops = job.steps * flops / machine.processes
        if machine.device == "cuda" and hardware.wants_compile(config, "cuda", self._run_flops):
            sketch.compiled = traced_on.type == "cpu" or hardware.compiler_problem(traced_on) is None
        self.traces = thorough or not self._is_trifling()
        self.demand = cache(lambda tokens: sketch.demand(tokens, job.training, job.validation, self.traces))
        self.demand(next(self._micro_batch_sizes()))  # so that what tracing imports is part of the base
        trim_heap()
        on_host = resident_bytes() + _WORKING_BYTES + _DISTRIBUTED_BYTES * (machine.processes > 1)
        on_host += KERNEL_BYTES * wants_onednn(machine.device, config.train.precision, flops / max(1, sum(sizes)))
        on_gpu = _GPU_BYTES + _NCCL_BYTES * (machine.processes > 1) + _UNTRACED_GPU_BYTES * (traced_on.type == "cpu")
        self.needs = needs = [each.needs() for each in (job.training, job.validation) if each is not None]
        self.forecaster = Forecaster(
            machine.device,
            sketch.units,
            None if machine.processes == 1 else config.parallel.zero * (self.shards > 1),
            on_host if machine.device == "cpu" else on_gpu,
            max(max(each.preparing_bytes, each.movable_bytes * (machine.device == "cpu")) for each in needs),
            max(each.sampling_bytes for each in needs),
            max(each.kept_bytes for each in needs),
            sketch.task.built_bytes,
            flops / max(1, sum(sizes)),
            sketch.compiled,
        )

    def _is_trifling(self) -> bool:
        job, tokens = self.job, next(self._micro_batch_sizes())
        if sum(p.numel() for p in self.sketch.parameters) > 2**22 or self.limit < resident_bytes() + 4096 * MIB:
            return False
        guesses = self.sketch.demand(tokens, job.training, None, traced=False).training
        return all(sum(phase) < 128 * MIB for each in guesses for phase in each.phases(0))

    def _check_counts(self) -> None:
        memory, blocks = self.job.config.memory, len(self.sketch.blocks)
        if not any(parameter.requires_grad for parameter in self.sketch.parameters):
            raise UserError("model.freeze: nothing is left to train")
        if memory.recompute != "auto" and memory.recompute > blocks:
            raise UserError(f"memory.recompute: the model has {blocks} blocks to recompute")
        if isinstance(memory.offload_parts, int) and memory.offload_parts > 2 * len(self.sketch.units):
            raise UserError(f"memory.offload_parts: the model has {2 * len(self.sketch.units)} parts")

    @property
    def checkpoint_bytes(self) -> int:
        """Of one process's shards."""
        fresh = not self.job.config.model.pretrained
        return sum(unit.optimizer + (unit.weights if fresh else unit.gradients) for unit in self.sketch.units)

    def _micro_batch_sizes(self) -> Iterator[int]:
        if (asked := self.job.config.runtime.micro_batch_tokens) != "auto":
            yield asked
            return
        most = hardware.usual_micro_batch_tokens(self.machine.device, self.machine.processes)
        most *= self.job.task.micro_batch_factor
        sizes = (size for power in range(12) for size in (most >> power, 3 * most >> power + 2))
        yield from (size for size in sizes if size >= min(most, _FEWEST_TOKENS))

    def _offloads(self) -> list[tuple[Tier, int]]:
        memory, every = self.job.config.memory, 2 * len(self.sketch.units)
        if memory.offload == "none":
            return [("none", 0)]
        usual: list[Tier] = ["disk"] if self.machine.device == "cpu" else ["cpu", "disk"]
        asked = memory.offload_parts
        tiers = usual if memory.offload == "auto" else [memory.offload]
        counts = list(range(every + 1)) if asked == "auto" else [every // 2 if asked == "optimizer" else asked]
        if memory.offload != "auto" and memory.offload_parts == "auto" and (memory.cap is None or self._idle_tier):
            counts = [every]
        return list(
            dict.fromkeys((tier if n or memory.offload != "auto" else "none", n) for tier in tiers for n in counts)
        )

    @property
    def _idle_tier(self) -> bool:
        return self.job.config.memory.offload == "cpu" == self.machine.device

    def _recomputations(self) -> range:
        asked, blocks = self.job.config.memory.recompute, len(self.sketch.blocks)
        return range(blocks + 1) if asked == "auto" else range(count := blocks if asked is True else asked, count + 1)

    def option(self, choice: Choice, saving: int = 0) -> Option:
        demand, forecaster = self.demand(choice.micro_batch_tokens), self.forecaster
        breakdown, seconds = forecaster.breakdown(choice, demand, saving), forecaster.seconds(choice, demand)
        return Option(choice, breakdown, seconds, forecaster.offloaded_bytes(choice))

    def _fits(self, option: Option, extra: int = 0) -> bool:
        fits_host = self.forecaster.host_bytes(option.choice) <= 0.8 * self.machine.free_host_bytes
        return option.smallest_cap + extra <= self.limit and fits_host

    def _fastest(self, extra: int) -> Option | None:
        if self._fits(first := self.option(self.fastest_choice()), extra):
            return first
        if (best := self.smallest()).smallest_cap + extra > self.limit:
            return None
        for tokens in self._micro_batch_sizes():
            if (
                self._fits(best, extra)
                and self.option(first.choice._replace(micro_batch_tokens=tokens)).seconds > best.seconds
            ):
                break  # smaller micro-batches are slower, even if nothing else has to give
            found = (self._least_recomputation(tokens, *moved, extra) for moved in self._offloads())
            for option in filter(None, found):
                if not self._fits(best, extra) or (option.seconds, -tokens) < (best.seconds, -best.choice[0]):
                    best = option
        return best if self._fits(best, extra) else None

    def _least_recomputation(self, tokens: int, tier: Tier, parts: int, extra: int) -> Option | None:
        counts = self._recomputations()
        at = bisect_left(counts, True, key=lambda n: self._fits(self.option(Choice(tokens, n, tier, parts)), extra))
        return self.option(Choice(tokens, counts[at], tier, parts)) if at < len(counts) else None

    def fastest_choice(self) -> Choice:
        return Choice(next(self._micro_batch_sizes()), self._recomputations()[0], *self._offloads()[0])

    def smallest(self) -> Option:
        tokens, recompute = min(self._micro_batch_sizes()), self._recomputations()[-1]
        return min(
            (self.option(Choice(tokens, recompute, *each)) for each in self._offloads()), key=lambda o: o.peak_bytes
        )

    def _allows(self, choice: Choice) -> bool:
        tokens = self.job.config.runtime.micro_batch_tokens in ("auto", choice.micro_batch_tokens)
        return tokens and choice.recompute in self._recomputations() and choice[2:] in self._offloads()

    def plan(self, earlier: Choice | None = None) -> Plan:
        """What an earlier attempt chose is kept, if it fits."""
        config, compile = self.job.config, self.job.config.runtime.compile
        if earlier is not None and not self._allows(earlier):
            earlier = None
        compiles = hardware.wants_compile(config, self.machine.device, self._run_flops)
        extra = _COMPILER_BYTES * (compiles and self.machine.device == "cpu")
        if compile == "auto" and extra and not self._fits(self.option(earlier or self.fastest_choice()), extra):
            compile, extra = False, 0
        found = self.option(earlier) if earlier and self._fits(self.option(earlier), extra) else self._fastest(extra)
        if earlier is not None and found is not None and found.choice != earlier:
            log.warning("What `auto` chose before doesn't fit now, so it has chosen anew.")
        option = found or self.smallest()
        copy = self.checkpoint_bytes * (self.machine.device == "cpu")
        in_background = not option.choice.offload_parts and self._fits(option, extra + copy)
        option = self.option(option.choice, copy * (in_background and self._saves_midway(option)))
        option = replace(option, breakdown=option.breakdown._replace(overhead=option.breakdown.overhead + extra))
        demand = self.demand(option.choice.micro_batch_tokens)
        traced = all(each.traced for each in demand.training)
        guarded = self.machine.device == "cpu" and (traced or config.memory.cap is not None)
        heap_limit = option.peak_bytes - self.forecaster.headroom(option.choice, demand) if guarded else None
        return Plan(
            option, self.limit, bool(found), compile, in_background, heap_limit, traced, self.sketch.task.max_samples
        )

    def _saves_midway(self, option: Option) -> bool:
        config, steps = self.job.config, self.job.steps
        every = [config.checkpoint.every, config.eval.every if self.job.validation else None]
        by_clock = config.checkpoint.minutes is not None and steps * option.seconds > 60 * config.checkpoint.minutes
        return config.checkpoint.enabled and (by_clock or any(each and each < steps for each in every))

    def refusal(self, plan: Plan) -> UserError:
        """Names the smallest cap, and the fewest processes, that would do."""
        memory, choice = self.job.config.memory, plan.option.choice
        capped = plan.limit_bytes == bytes_of(memory.cap)
        cap = math.ceil(plan.option.smallest_cap / (16 * MIB) + 1) * 16
        ways = [f"The smallest cap that would do is memory.cap={cap}MiB."]
        if (enough := self._fewest_processes() if capped or self.machine.device == "cuda" else None) is not None:
            ways.append(f"Within this one, {enough:,} processes at parallel.zero=3 would do.")
        fixed = {"memory.offload": memory.offload, "memory.recompute": memory.recompute}
        fixed |= {"runtime.micro_batch_tokens": self.job.config.runtime.micro_batch_tokens}
        if keys := [key for key, value in fixed.items() if value != "auto"]:
            ways.append(f"It may need less with {', '.join(keys)} left to auto.")
        ways.append("Shorter samples, parallel.sequence or a smaller model need less.")
        return UserError(
            f"memory.cap: the run needs {plan.option.peak_bytes / 2**30:.2f} GiB for each process, with "
            f"{describe_choice(choice, plan.option.offloaded_bytes)}; "
            f"{'the cap is' if capped else 'this machine has'} {plan.limit_bytes / 2**30:.2f} GiB. {' '.join(ways)}"
        )

    def _fewest_processes(self) -> int | None:
        config = self.job.config.model_copy(deep=True)
        config.parallel.zero, config.parallel.hybrid = 3, False
        current = self.smallest().choice
        demand, group = self.demand(current.micro_batch_tokens), config.parallel.sequence

        def fits(processes: int) -> bool:
            forecaster = replace(self.forecaster, units=self.sketch.units_over(processes), stage=3)
            return sum(forecaster.breakdown(current, demand)) <= (1 - _MARGIN) * self.limit

        low, high = max(1, self.machine.processes // group - 1), _MOST_PROCESSES // group
        if not fits(high * group):
            return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if fits(middle * group) else (middle, high)
        return high * group


def describe_choice(choice: Choice, offloaded_bytes: int) -> str:
    moved = f"{offloaded_bytes / 2**30:.2f} GiB offloaded to {choice.offload}" if choice.offload_parts else "no offload"
    return f"micro-batches of up to {choice.micro_batch_tokens:,} tokens, {choice.recompute} blocks recomputed, {moved}"
