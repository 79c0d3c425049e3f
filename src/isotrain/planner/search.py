"""Chooses the fastest way to run that fits the memory, or says that there is none."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

import torch

from isotrain import cpu
from isotrain.config.sections import Precision, TaskConfig, bytes_of
from isotrain.data.run_data import RunData
from isotrain.engine import hardware
from isotrain.engine.plan import MemoryChoice, Plan, Tier
from isotrain.errors import UserError
from isotrain.kernels.fusing import unfuse_layers
from isotrain.memory.allocator import trim_heap
from isotrain.memory.usage import resident_bytes
from isotrain.parallel.gpus import gpu_is_usable
from isotrain.parallel.layout import Layout
from isotrain.parallel.sharding import ShardingRules
from isotrain.parallel.world import World
from isotrain.planner.estimates import MARGIN, Estimate, Forecast, Machine
from isotrain.planner.forecast import MIB, Breakdown, MemoryModel
from isotrain.planner.skeleton import Skeleton
from isotrain.planner.timing import TYPICAL_SPEEDS, ModelShape, StepTimer, card_speeds
from isotrain.planner.workload import Workload, WorkloadMeter
from isotrain.task import Task, count_flops
from isotrain.terminal import log
from isotrain.weights.submodel import Submodel

# What a process comes to hold once it trains: kernels' code and scratch, FSDP and its links, and the compiler.
_WORKING_BYTES, _DISTRIBUTED_BYTES, _COMPILER_BYTES = 90 * MIB, 30 * MIB, 400 * MIB
# A GPU's context with its libraries' kernels and workspaces, and NCCL's buffers.
_GPU_BYTES, _NCCL_BYTES = 1024 * MIB, 1024 * MIB
# Generating an answer takes about as long as training on this many examples.
_COST_OF_GENERATING = 3
_MIN_MICRO_BATCH_TOKENS, _MAX_PROCESSES = 64, 2**14


class Planner:
    def __init__(
        self,
        task: Task,
        config: TaskConfig,
        data: RunData,
        machine: Machine,
        precision: Precision,
        caches_traces: bool,
        always_traces: bool,
        most_tokens: float = math.inf,
    ) -> None:
        """Unless it `always_traces`, a job that is tiny beside its limit isn't: that takes longer than its steps.

        Micro-batches of over `most_tokens` are known to be of no use, and aren't tried.
        """
        self._most_tokens = most_tokens
        self.task, self.config, self.data, self.machine, self.precision = task, config, data, machine, precision
        self.layout = Layout.of(config.parallel, machine.processes, machine.per_host)
        self.limit = min(bytes_of(config.memory.cap) or math.inf, machine.free_bytes)
        rules = ShardingRules(self.layout, hardware.DTYPES[precision])
        self.skeleton = skeleton = Skeleton(task, config, rules)
        self.blocks, self.units = len(skeleton.blocks), len(skeleton.units)
        self._check_counts()
        self.eval_every = config.eval.every or _usual_eval_interval(task, config, data)

        draws = data.order.draws(1)
        sizes = [data.training.size(draw) for draw in draws]
        step_flops = count_flops(skeleton.task, skeleton.model, sizes, sum(map(data.training.weight, draws)))
        self._flops_per_token = step_flops / max(1, sum(sizes))
        run_flops = data.steps * step_flops / machine.processes
        self._wants_compile = hardware.wants_compile(config.runtime.compile, machine.device_type, run_flops)

        gpu_is_here = machine.device_type == "cuda" and machine.card is None and gpu_is_usable()
        traced_on = torch.device("cuda" if gpu_is_here else "cpu")
        compiled = machine.device_type == "cuda" and self._wants_compile
        if compiled and traced_on.type == "cuda":
            compiled = hardware.compiler_problem(traced_on) is None
        shape = ModelShape.of(list(skeleton.blocks.values()))
        speeds = (
            card_speeds(machine.card, precision, shape, compiled)
            if machine.card
            else TYPICAL_SPEEDS[machine.device_type]
        )
        is_counted_ahead = any(each.is_needed_ahead for each in skeleton.task.tallies(skeleton.model))
        timed_flops = self._flops_per_token * (4 / 3 if is_counted_ahead else 1)
        if self._wants_compile and machine.device_type == "cpu":
            for block in skeleton.blocks.values():
                unfuse_layers(block)  # as compiling will, which makes a block keep more
        self.meter = meter = WorkloadMeter(skeleton, data, traced_on, machine.device_type, compiled, caches_traces)
        self.traces = always_traces or not self._is_tiny(meter)
        self.workload: Callable[[int], Workload] = cache(meter.traced if self.traces else meter.guessed)
        self.workload(self._micro_batch_sizes()[0])  # now, so that what tracing imports is part of the base

        needs = [examples.needs() for examples in data.splits.values()]
        preparing = [each.preparing_bytes for each in needs]
        if machine.device_type == "cpu":
            preparing += [each.movable_bytes for each in needs]
        self.cache_bytes = sum(each.cache_bytes for each in needs)
        self.memory = MemoryModel(
            device_type=machine.device_type,
            sharding=rules,
            units=skeleton.unit_bytes(rules),
            base_bytes=self._base_bytes(),
            preparing_bytes=max(preparing),
            sampling_bytes=max(each.sampling_bytes for each in needs),
            kept_bytes=max(each.kept_bytes for each in needs),
            built_bytes=skeleton.task.built_bytes,
            timer=StepTimer(speeds, shape, machine.per_host, timed_flops, compiled),
        )

    def _check_counts(self) -> None:
        memory, model = self.config.memory, self.skeleton.model
        is_reference = isinstance(model, Submodel) and model.inference_only
        if not is_reference and not any(parameter.requires_grad for parameter in model.parameters()):
            raise UserError("model.freeze: nothing is left to train")
        if self.config.model.quantize is not None and not is_reference and not self.skeleton.quantized_names:
            raise UserError(
                "model.quantize: only frozen base weights are quantised, and the model has none; add model.lora={}"
            )
        if memory.recompute != "auto" and memory.recompute is not True and memory.recompute > self.blocks:
            raise UserError(f"memory.recompute: the model has {self.blocks} blocks; set at most that many, or true")
        if isinstance(memory.offload_parts, int) and memory.offload_parts > 2 * self.units:
            raise UserError(f"memory.offload_parts: the model has {2 * self.units} parts")

    def _is_tiny(self, meter: WorkloadMeter) -> bool:
        """Whether the run fits with so much to spare that it needn't be traced."""
        if self.skeleton.parameter_count > 2**22 or self.limit < resident_bytes() + 4096 * MIB:
            return False
        footprints = meter.guessed(self._micro_batch_sizes()[0]).training
        return all(sum(peak) < 128 * MIB for each in footprints for peak in each.phase_peaks(0))

    def _base_bytes(self) -> int:
        is_distributed = self.machine.processes > 1
        if self.machine.device_type == "cuda":
            return _GPU_BYTES + (_NCCL_BYTES if is_distributed else 0)
        trim_heap()
        total = resident_bytes() + _WORKING_BYTES + (_DISTRIBUTED_BYTES if is_distributed else 0)
        tuning = cpu.matmul_tuning("cpu", self.precision, self._flops_per_token)
        return total if tuning is None else total + tuning.resident_bytes

    @property
    def checkpoint_bytes(self) -> int:
        """One process's part of a checkpoint."""
        return sum(unit.saved_weights + unit.optimizer for unit in self.memory.units)

    @property
    def whole_checkpoint_bytes(self) -> int:
        units = self.skeleton.unit_bytes(replace(self.memory.sharding, layout=Layout()))
        return sum(unit.saved_weights + unit.optimizer for unit in units)

    # The values that the config allows for each setting, fastest first.

    def _micro_batch_sizes(self) -> list[int]:
        asked = self.config.runtime.micro_batch_tokens
        if asked != "auto":
            return [asked]
        usual = hardware.usual_micro_batch_tokens(self.machine.device_type, self.machine.processes)
        largest = usual * self.skeleton.task.micro_batch_factor
        sizes = []
        for halvings in range(12):  # such as 2560, 1920, 1280, 960
            sizes += [largest // 2**halvings, 3 * largest // (4 * 2**halvings)]
        return [size for size in sizes if min(largest, _MIN_MICRO_BATCH_TOKENS) <= size <= self._most_tokens]

    def _recompute_counts(self) -> range:
        asked = self.config.memory.recompute
        if asked == "auto":
            return range(self.blocks + 1)
        count = self.blocks if asked is True else int(asked)
        return range(count, count + 1)

    @cached_property
    def _offloads(self) -> list[tuple[Tier, int]]:
        memory, all_parts = self.config.memory, 2 * self.units
        if memory.offload == "none":
            return [("none", 0)]
        counts = list(range(all_parts + 1))
        if memory.offload_parts != "auto":
            counts = [self.units if memory.offload_parts == "optimizer" else memory.offload_parts]
        if memory.offload == "auto":
            tiers: list[Tier] = ["disk"] if self.machine.device_type == "cpu" else ["cpu", "disk"]
            return list(dict.fromkeys((tier if count else "none", count) for tier in tiers for count in counts))
        # A named tier takes everything, unless a cap says how much has to go there.
        frees_nothing = memory.offload == self.machine.device_type
        if memory.offload_parts == "auto" and (memory.cap is None or frees_nothing):
            counts = [all_parts]
        return [(memory.offload, count) for count in counts]

    def _allows(self, choice: MemoryChoice) -> bool:
        return (
            self.config.runtime.micro_batch_tokens in ("auto", choice.micro_batch_tokens)
            and choice.recompute in self._recompute_counts()
            and (choice.offload, choice.offload_parts) in self._offloads
        )

    # The search. `extra` is memory that is needed beside the estimate.

    def estimate(self, choice: MemoryChoice, saving_bytes: int = 0, workload: Workload | None = None) -> Estimate:
        workload = workload or self.workload(choice.micro_batch_tokens)
        breakdown = self.memory.breakdown(choice, workload, saving_bytes)
        seconds = self.memory.step_seconds(choice, workload)
        return Estimate(choice, breakdown, seconds, self.memory.offloaded_bytes(choice))

    def _fits(self, estimate: Estimate, extra: int) -> bool:
        fits_host = self.memory.host_bytes(estimate.choice) <= 0.8 * self.machine.free_host_bytes
        return estimate.smallest_cap + extra <= self.limit and fits_host

    def fastest_choice(self) -> MemoryChoice:
        return MemoryChoice(self._micro_batch_sizes()[0], self._recompute_counts()[0], *self._offloads[0])

    def smallest(self, offloads: Sequence[tuple[Tier, int]] = ()) -> Estimate:
        tokens, recompute = min(self._micro_batch_sizes()), self._recompute_counts()[-1]
        estimates = [self.estimate(MemoryChoice(tokens, recompute, *offload)) for offload in offloads or self._offloads]
        return min(estimates, key=lambda estimate: estimate.peak_bytes)

    def fits(self, estimate: Estimate) -> bool:
        return self._fits(estimate, extra=0)

    def without_offload(self) -> tuple[Estimate, bool]:
        """The fastest such choice and True, or the smallest and False."""
        offloads = self._offloads[:1]
        found = self._fastest_that_fits(0, offloads)
        return found or self.smallest(offloads), found is not None

    def _fastest_that_fits(self, extra: int, offloads: Sequence[tuple[Tier, int]]) -> Estimate | None:
        fastest = self.estimate(self.fastest_choice())
        if self._fits(fastest, extra):
            return fastest
        smallest = self.smallest(offloads)
        if smallest.smallest_cap + extra > self.limit:
            return None
        best = smallest if self._fits(smallest, extra) else None
        larger = None
        for tokens in self._micro_batch_sizes():
            at_best, workload = fastest.choice._replace(micro_batch_tokens=tokens), self.workload(tokens)
            if best is not None and best.step_seconds < self.memory.step_seconds(at_best, workload):
                break  # smaller micro-batches are slower, even without recomputation or offload
            if larger is None or not workload.is_like(larger):  # a smaller limit may cut the same micro-batches
                found = self._least_recomputations(tokens, offloads, extra)
                best = min(filter(None, [best, *found]), key=_time_then_size, default=None)
            larger = workload
        return best

    def _least_recomputations(
        self, tokens: int, offloads: Sequence[tuple[Tier, int]], extra: int
    ) -> Iterator[Estimate]:
        """For each offload that lets fewer blocks be recomputed than a smaller one to its tier does."""
        counts: dict[Tier, range] = {}
        for tier, parts in offloads:

            def fits(count: int, tier: Tier = tier, parts: int = parts) -> bool:
                return self._fits(self.estimate(MemoryChoice(tokens, count, tier, parts)), extra)

            fewer = counts.get(tier, counts.get("none", self._recompute_counts()))
            if fewer and fits(fewer[-1]):
                position = bisect_left(fewer, True, key=fits)
                counts[tier] = fewer[:position]
                yield self.estimate(MemoryChoice(tokens, fewer[position], tier, parts))

    def forecast(self, earlier: MemoryChoice | None = None) -> Forecast:
        """What an earlier attempt chose is kept, if the config allows it and it fits."""
        if earlier is not None and not self._allows(earlier):
            earlier = None
        compiles, on_cpu = self._wants_compile, self.machine.device_type == "cpu"
        compiler_bytes = _COMPILER_BYTES if compiles and on_cpu else 0
        preferred = self.estimate(earlier or self.fastest_choice())
        found = (
            preferred
            if self._fits(preferred, compiler_bytes)
            else self._fastest_that_fits(compiler_bytes, self._offloads)
        )
        if earlier is not None and found is not None and found.choice != earlier:
            log.warning("The memory settings that `auto` chose earlier no longer fit, so it has chosen new ones.")
        estimate = found or self.smallest()
        choice, workload = estimate.choice, self.workload(estimate.choice.micro_batch_tokens)

        gathering = self._gathering_for_generation(workload)
        gathers = gathering is not None and self._fits(self.estimate(choice, workload=gathering), compiler_bytes)
        if gathering is not None and gathers:
            workload, estimate = gathering, self.estimate(choice, workload=gathering)

        copy_bytes = self.checkpoint_bytes if on_cpu else 0
        saves_in_background = not choice.offload_parts and self._fits(estimate, compiler_bytes + copy_bytes)
        if saves_in_background and self._saves_midway(estimate):
            estimate = self.estimate(choice, copy_bytes, workload)
        overhead = estimate.breakdown.overhead + compiler_bytes
        estimate = replace(estimate, breakdown=estimate.breakdown._replace(overhead=overhead))

        traced, heap_limit = all(each.traced for each in workload.training), None
        if on_cpu and (traced or self.config.memory.cap is not None):
            heap_limit = estimate.peak_bytes - self.memory.transient_bytes(choice, workload)
        plan = Plan(
            device_type=self.machine.device_type,
            precision=self.precision,
            memory=choice,
            compile=compiles,
            eval_every=self.eval_every,
            saves_in_background=saves_in_background,
            heap_limit=heap_limit,
            flops_per_token=self._flops_per_token,
            gathers_for_generation=gathers,
        )
        samples_per_pass = self.skeleton.task.samples_per_pass(self.skeleton.model)
        return Forecast(plan, estimate, self.limit, found is not None, traced, samples_per_pass)

    def _gathering_for_generation(self, workload: Workload) -> Workload | None:
        """At stage 3: the workload if all blocks stay gathered while a step's replies are generated."""
        if not workload.generation_bytes or not self.memory.sharding.frees_gathered_block(offloaded=False):
            return None
        gathered = sum(block.gathered for block in self.memory.units[:-1])
        return workload._replace(generation_bytes=workload.generation_bytes + gathered)

    def _saves_midway(self, estimate: Estimate) -> bool:
        settings, steps = self.config.checkpoint, self.data.steps
        intervals = [settings.every, self.eval_every if self.data.validation else None]
        by_steps = any(interval is not None and interval < steps for interval in intervals)
        by_clock = settings.minutes is not None and steps * estimate.step_seconds > 60 * settings.minutes
        return settings.enabled and (by_steps or by_clock)

    def refusal(self, forecast: Forecast) -> UserError:
        """Names the smallest cap, and the fewest processes, that would do."""
        memory, estimate = self.config.memory, forecast.estimate
        is_capped = forecast.limit_bytes == bytes_of(memory.cap)
        cap = math.ceil(estimate.smallest_cap / (16 * MIB) + 1) * 16
        ways = [f"The smallest cap that would do is memory.cap={cap}MiB."]
        # On one machine's CPUs, more processes would only share the same memory.
        processes = self._fewest_processes() if is_capped or self.machine.device_type == "cuda" else None
        if processes is not None:
            ways.append(f"Within this one, {processes:,} processes at parallel.zero=3 would do.")
        settings = {
            "memory.offload": memory.offload,
            "memory.recompute": memory.recompute,
            "runtime.micro_batch_tokens": self.config.runtime.micro_batch_tokens,
        }
        if fixed := [key for key, value in settings.items() if value != "auto"]:
            ways.append(f"It may need less with {', '.join(fixed)} left to auto.")
        ways.append("Shorter samples, parallel.sequence or a smaller model need less.")
        return UserError(
            f"memory.cap: the run needs {estimate.peak_bytes / 2**30:.2f} GiB for each process, with {estimate}; "
            f"{'the cap is' if is_capped else 'this machine has'} {forecast.limit_bytes / 2**30:.2f} GiB. "
            + " ".join(ways)
        )

    def _fewest_processes(self) -> int | None:
        choice, group = self.smallest().choice, math.lcm(self.layout.sequence * self.layout.tensor, self.layout.experts)
        workload = self.workload(choice.micro_batch_tokens)

        def fits(processes: int) -> bool:
            rules = replace(
                self.memory.sharding, layout=replace(self.layout, processes=processes, shards=processes, stage=3)
            )
            memory = replace(self.memory, sharding=rules, units=self.skeleton.unit_bytes(rules))
            return sum(memory.breakdown(choice, workload)) <= (1 - MARGIN) * self.limit

        counts = range(max(2 * group, self.machine.processes), _MAX_PROCESSES + 1, group)
        first_fitting = bisect_left(counts, True, key=fits)
        return counts[first_fitting] if first_fitting < len(counts) else None


def _time_then_size(estimate: Estimate) -> tuple[float, int]:
    return estimate.step_seconds, -estimate.choice.micro_batch_tokens


def unchecked_forecast(task: Task, config: TaskConfig, data: RunData, machine: Machine) -> Forecast:
    """For a run whose forecast has failed: the usual choices, and no estimate."""
    plan = Plan.without_forecast(config, World())
    plan = replace(plan, eval_every=config.eval.every or _usual_eval_interval(task, config, data))
    estimate = Estimate(plan.memory, Breakdown(*[0] * len(Breakdown._fields)), step_seconds=0, offloaded_bytes=0)
    return Forecast(plan, estimate, machine.free_bytes, fits=True, traced=False, samples_per_pass=None)


def _usual_eval_interval(task: Task, config: TaskConfig, data: RunData) -> int | None:
    """Ten times a run, but never at a higher cost than that of the training since the last time."""
    if data.validation is None:
        return math.ceil(data.steps / 10) if task.evaluates_without_validation and config.eval.samples else None
    cost = task.evaluation_cost + (_COST_OF_GENERATING if config.eval.metrics else 0)
    cost_in_steps = cost * sum(map(len, data.validation_sets.values())) / config.train.batch_size
    return math.ceil(max(data.steps / 10, cost_in_steps))
