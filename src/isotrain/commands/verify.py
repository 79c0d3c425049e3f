"""`verify`: the layout that was asked for against one plain process, on the same weights and samples."""

import copy
import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch
from torch import Tensor

from isotrain.commands.data import prepare_data
from isotrain.commands.job import Job, OwnTask, checked, logging_for, open_job
from isotrain.commands.reference import (
    free_unused_models,
    load_starting_weights,
    reference_job,
    reference_pass_for,
    score_with_separate_reference,
)
from isotrain.commands.starting import choose_plan, find_origin, start_engine
from isotrain.config.sections import Memory, Precision, TaskConfig
from isotrain.data.run_data import RunData
from isotrain.engine import rounding
from isotrain.engine.engine import Engine
from isotrain.engine.plan import MemoryChoice, Plan
from isotrain.engine.reference_pass import ReferencePass
from isotrain.engine.update import Updater
from isotrain.errors import UserError
from isotrain.inference import Progress
from isotrain.memory.usage import free_host_bytes
from isotrain.parallel.gpus import local_device, warn_of_unusable_gpu
from isotrain.parallel.layout import Layout
from isotrain.parallel.sharding import ShardingRules
from isotrain.parallel.shards import full_tensor
from isotrain.parallel.world import World, join_world
from isotrain.planner.skeleton import Skeleton
from isotrain.terminal import counted, log
from isotrain.verdict import Difference, Verdict

GRADIENT_TOLERANCE, LOSS_TOLERANCE = 1e-5, 1e-4
# In 16 bits, the error allowed is this many times that of one plain process in the same precision.
HALF_PRECISION_MULTIPLE = 4
# Where fp32 misses the fixed bounds, it is allowed this many times the stock model's own rounding, in so many trials.
ROUNDING_MULTIPLE, ROUNDING_TRIALS = 3, 8
# A gradient that is truly zero holds only rounding noise, so the scale is at least this share of the median.
_FLOOR = 0.1


@dataclass
class _Trace:
    gradients: dict[str, Tensor]
    losses: list[float]


def verify(original: TaskConfig, task: OwnTask = None, steps: int = 3) -> Verdict:
    config = checked(original)
    world = join_world(config)
    with logging_for(config.task, quiet=not world.is_main):
        warn_of_unusable_gpu(config.runtime)
        job = open_job(original, world, task, config)
        find_origin(job, world)
        forecast = choose_plan(job, world)
        plan, steps = forecast.plan, min(steps, job.data.steps)
        prepare_data(job.data, world)
        reference = _Reference(job, plan)
        traces: dict[Precision, _Trace] = {}

        def run_references() -> None:
            _check_size(job)
            for precision in ("fp32", plan.precision):
                if precision not in traces:
                    log.info(f"One plain process in {precision}: the stock forward pass, one sample at a time")
                    traces[precision] = reference.trace(precision, steps)

        job.task.sampled_steps = {}
        world.on_main(run_references)
        job.task.sampled_steps = world.on_main(lambda: job.task.sampled_steps)
        layout = f"{Layout.of(config.parallel, world.size, world.local_size)}, {plan.precision}; {forecast.estimate}"
        log.info(f"The layout: {layout}")
        # The references' gradients are here too, so the cap chooses how to run, but is no limit.
        reference.reset_task()
        references = reference_pass_for(job, steps, uses_cache=False)
        score_with_separate_reference(job, references, world)
        engine = start_engine(job, replace(forecast, plan=replace(plan, heap_limit=None)), world, randomise_zeros=True)
        trace = _trace(engine, job.data, references, steps)
        if "path_reason" in engine.facts:
            layout += f"; the plain path, because {engine.facts['path_reason']}"
        del engine
        gc.collect()  # to make room for more plain processes

        def judge() -> Verdict:
            if plan.precision != "fp32":
                return _judge_half(layout, trace, traces["fp32"], traces[plan.precision], plan.dtype)
            return _judge_fp32(layout, trace, traces["fp32"], partial(reference.trace, "fp32"))

        verdict = world.on_main(judge)
        job.task.sampled_steps = None  # the caller may go on to train with this task
        return verdict


def _check_size(job: Job) -> None:
    rules, device = ShardingRules(Layout(), torch.float32), local_device(job.config.runtime)
    units = Skeleton(job.task, job.config, rules).unit_bytes(rules)
    state = sum(unit.weights + unit.gradients + unit.optimizer for unit in units)
    on_host = 4 * sum(unit.gradients for unit in units)  # the gradients of four runs are compared at once
    if device.type == "cpu":
        fits = state + on_host <= free_host_bytes()
    else:
        fits = state < torch.cuda.mem_get_info(device)[0] and on_host <= free_host_bytes()
    if not fits:
        raise UserError(
            f"the model is too large for the one plain process that verify compares with ({state / 2**30:.1f} GiB of "
            "state). Add --layers 2 to verify the same architecture with fewer layers."
        )


class _Reference:
    """The same build, with a plan that has none of the layout's features. It never leaves the plain path."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self._job, self._device_type = job, plan.device_type
        self._task_state = copy.deepcopy(job.task.state_dict())

    def reset_task(self) -> None:
        """Every run that is compared starts from the same state."""
        if self._task_state:
            self._job.task.load_state_dict(copy.deepcopy(self._task_state))

    def trace(self, precision: Precision, steps: int, nudge: int = 0) -> _Trace:
        """With a `nudge`, which seeds that, the weights move by their last bit. That makes the model round anew."""
        self.reset_task()
        plan = Plan(self._device_type, precision, MemoryChoice(1, recompute=0, offload="none", offload_parts=0))
        references = reference_pass_for(self._job, steps, uses_cache=False)
        if (other := reference_job(self._job)) is not None:
            references.run(Engine(other.task, other.config.replace(memory=Memory()), plan, World()))
            free_unused_models()
        engine = Engine(self._job.task, self._job.config.replace(memory=Memory()), plan, World(), randomise_zeros=True)
        trace = _trace(engine, self._job.data, references, steps, nudge)
        engine.model.to_empty(device="meta")  # a user's task may still refer to it
        return trace


def _trace(engine: Engine, data: RunData, references: ReferencePass, steps: int, nudge: int = 0) -> _Trace:
    """The gradients of step 1, on rank 0, and the losses of a few updates."""
    load_starting_weights(engine)
    if nudge:
        rounding.nudge(engine.model, nudge)
    references.run(engine)
    updater, trace = Updater(engine, data.steps), _Trace({}, [])
    for step in counted(range(1, steps + 1), "Comparing, step"):
        engine.progress = Progress(*data.progress(step - 1))
        work = engine.prepare_step(data.training, data.order, step)
        sums = engine.backward(work, updater.scaler.scale)
        while not math.isfinite(updater.gradient_norm()) and updater.scaler.scale > 1:
            # This only lowers fp16's loss scale, so both sides make the same steps.
            updater.update(step, sums._replace(totals={"loss": torch.zeros_like(sums.totals["loss"])}))
            sums = engine.backward(work, updater.scaler.scale)
        if step == 1:
            trace.gradients = _gather_gradients(updater, keep=engine.world.is_main)
        trace.losses.append(updater.update(step, sums).metrics["loss"])
    return trace


def _gather_gradients(updater: Updater, keep: bool) -> dict[str, Tensor]:
    gradients = {}
    for name, parameter in updater.trained.items():
        assert parameter.grad is not None
        gradient = full_tensor(parameter.grad)
        if keep:
            gradients[name] = gradient.cpu() / updater.scaler.scale
    return gradients


def _gradient_errors(trace: _Trace, exact: _Trace) -> dict[str, float]:
    def norm(tensor: Tensor) -> float:
        return math.sqrt(tensor.square().sum())

    norms = {name: norm(gradient) for name, gradient in exact.gradients.items()}
    floor = _FLOOR * median([each for each in norms.values() if each] or [1.0])
    return {name: norm(trace.gradients[name] - exact.gradients[name]) / max(norms[name], floor) for name in norms}


def _loss_errors(trace: _Trace, exact: _Trace) -> list[float]:
    return [abs(ours - plain) for ours, plain in zip(trace.losses, exact.losses, strict=False)]


def _loss_names(trace: _Trace, exact: _Trace) -> list[str]:
    pairs = enumerate(zip(trace.losses, exact.losses, strict=True), start=1)
    return [f"loss at step {step}: {ours:.6f}, against {plain:.6f}" for step, (ours, plain) in pairs]


def _compare(trace: _Trace, exact: _Trace) -> tuple[list[Difference], list[Difference]]:
    """The gradients and the losses, by the fixed bounds."""
    gradients = [Difference(*each, GRADIENT_TOLERANCE) for each in _gradient_errors(trace, exact).items()]
    named = zip(_loss_names(trace, exact), _loss_errors(trace, exact), strict=True)
    return gradients, [Difference(*each, LOSS_TOLERANCE) for each in named]


def _judge_fp32(layout: str, trace: _Trace, stock: _Trace, run_plain: Callable[[int, int], _Trace]) -> Verdict:
    """By the fixed bounds. Where those are missed, the stock model shows how far rounding alone moves it."""
    verdict = Verdict(layout, *_compare(trace, stock))
    if verdict.passed:
        return verdict
    log.info("The difference is above the fixed tolerance. Measuring the stock model's own rounding error")
    steps = len(trace.losses)
    # Anew, so that a fault which the layout has left in the task can't pass for rounding.
    baseline = run_plain(steps, 0)
    with rounding.SumsInFp64():
        precise = run_plain(steps, 0)
    gradients, losses = _compare(trace, precise)
    lost = _lost_in_sums(gradients, _gradient_errors(baseline, precise))
    gradients = [_widened(each, lost[each.name]) for each in gradients]
    losses = list(map(_widened, losses, _loss_errors(baseline, precise)))
    del precise  # to make room
    for trial in range(1, ROUNDING_TRIALS + 1):
        if Verdict(layout, gradients, losses).passed:
            break
        nudged = run_plain(1 if all(each.passed for each in losses) else steps, trial)
        # Which parameter a model magnifies rounding in changes from run to run, so the worst one counts for all.
        chance = max(_gradient_errors(nudged, baseline).values())
        gradients = [_widened(each, lost[each.name] + chance) for each in gradients]
        for step, error in enumerate(_loss_errors(nudged, baseline)):
            losses[step] = _widened(losses[step], error)
        del nudged
    return Verdict(layout, gradients, losses)


def _lost_in_sums(ours: list[Difference], stock: dict[str, float]) -> dict[str, float]:
    """How much of each gradient's distance from the precise one is put down to long sums."""
    typical = median(stock.values())
    # Rounding in the loss reaches every gradient. A layout that has less of it than the stock model is allowed less.
    share = min(1.0, median(each.error for each in ours) / typical) if typical else 1.0
    return {name: share * max(error, typical) for name, error in stock.items()}


def _widened(difference: Difference, own_error: float) -> Difference:
    allowed = ROUNDING_MULTIPLE * own_error
    if not difference.allowed < allowed < math.inf:
        return difference
    return replace(difference, allowed=allowed, bound=f"{ROUNDING_MULTIPLE} times the stock model's rounding")


def _judge_half(layout: str, trace: _Trace, exact: _Trace, half: _Trace, dtype: torch.dtype) -> Verdict:
    # One run's rounding errors can happen to be small, so each has a floor: the typical one, or the type's own.
    own, bound = _gradient_errors(half, exact), f"{HALF_PRECISION_MULTIPLE} times the stock model's rounding"
    gradients = [
        Difference(name, error, HALF_PRECISION_MULTIPLE * max(own[name], median(own.values())), bound)
        for name, error in _gradient_errors(trace, exact).items()
    ]
    allowed = HALF_PRECISION_MULTIPLE * max(*_loss_errors(half, exact), torch.finfo(dtype).eps / 4)
    named = zip(_loss_names(trace, exact), _loss_errors(trace, exact), strict=True)
    return Verdict(layout, gradients, [Difference(*each, allowed, bound) for each in named])
