"""`verify`: the layout that was asked for against one plain process, on the same weights and samples."""

import copy
import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from isotrain.checkpoints.resume import locate
from isotrain.checkpoints.state import load_weights
from isotrain.commands.data import RunData, list_data, open_task, prepare_data
from isotrain.commands.plan import settle_memory, start_engine
from isotrain.config import Config, Memory, Parallel
from isotrain.engine import hardware, rounding
from isotrain.engine.engine import Engine
from isotrain.engine.planning import describe_choice
from isotrain.engine.update import Updater
from isotrain.errors import UserError
from isotrain.memory.usage import free_host_bytes
from isotrain.parallel.layout import describe_layout
from isotrain.parallel.sharding import whole
from isotrain.parallel.verdict import Difference, Verdict
from isotrain.parallel.world import World, join_world, warn_of_unusable_gpu
from isotrain.run.logs import logging_session
from isotrain.task import Task
from isotrain.terminal import counted, log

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


def verify(config: Config, task: Task | None = None, steps: int = 3) -> Verdict:
    config = config.model_copy(deep=True)
    world = join_world(config)
    with logging_session(config.task, quiet=not world.is_main):
        warn_of_unusable_gpu(config)
        task = open_task(config, world, task)
        data = list_data(task, config, world)
        plan = settle_memory(task, config, data, world)
        prepare_data(data, world)
        device, steps = hardware.settle(config, world), min(steps, data.steps)
        references: list[_Trace] = []

        def run_references() -> None:
            _check_size(task, device)
            for precision in dict.fromkeys(["fp32", config.train.precision]):
                log.info(f"One plain process in {precision}: the stock forward pass, one sample at a time")
                references.append(_plain_trace(task, config, precision, data, steps))

        world.on_main(run_references)
        layout = f"{describe_layout(config.parallel, world.size, world.local_size)}, {config.train.precision}"
        layout += f"; {describe_choice(plan.option.choice, plan.option.offloaded_bytes)}"
        log.info(f"The layout: {layout}")
        # The references' gradients are here too, so the cap chooses how to run, but is no limit.
        engine = start_engine(task, config, data, world, replace(plan, heap_limit=None), randomise_zeros=True)
        trace = _trace(engine, data, steps)
        if "path_reason" in engine.facts:
            layout += f"; the plain path, because {engine.facts['path_reason']}"
        dtype = engine.dtype
        del engine
        gc.collect()  # to make room for more plain processes

        def judge() -> Verdict:
            if dtype != torch.float32:
                return _judge_half(layout, trace, references[0], references[1], dtype)
            return _judge_fp32(layout, trace, references[0], partial(_plain_trace, task, config, "fp32", data))

        return world.on_main(judge)


def _check_size(task: Task, device: torch.device) -> None:
    parameters = list(copy.copy(task).skeleton().parameters())
    # Weights, and for those that train a gradient and two moments. Four sets of gradients stay on the host.
    state = sum(p.numel() * (16 if p.requires_grad else 4) for p in parameters)
    kept = sum(p.numel() * 16 for p in parameters if p.requires_grad)
    fits_device = device.type == "cpu" or state < torch.cuda.mem_get_info(device)[0]
    if not fits_device or kept + state * (device.type == "cpu") > free_host_bytes():
        raise UserError(
            f"the model is too large for the one plain process that verify compares with ({state / 2**30:.1f} GiB of "
            "state). Add --layers 2 to verify the same architecture with fewer layers."
        )


def _plain_trace(task: Task, config: Config, precision: str, data: RunData, steps: int, nudge: int = 0) -> _Trace:
    """With a `nudge`, which seeds that, the weights move by their last bit. That makes the model round anew."""
    plain = config.model_copy(deep=True, update={"parallel": Parallel(), "memory": Memory()})
    plain.train = plain.train.model_copy(update={"precision": precision})
    plain.runtime.micro_batch_tokens = 1
    engine = Engine(task, plain, World(), randomise_zeros=True)
    trace = _trace(engine, data, steps, nudge)
    engine.model.to_empty(device="meta")  # the task may still refer to it
    return trace


def _trace(engine: Engine, data: RunData, steps: int, nudge: int = 0) -> _Trace:
    """The gradients of step 1, on rank 0, and the losses of a few updates."""
    if (origin := engine.config.model.start_from) is not None:
        load_weights(engine, engine.world.on_main(lambda: locate(Path(origin))), average=False)
    if nudge:
        rounding.nudge(engine.model, nudge)
    updater, trace = Updater(engine, data.steps), _Trace({}, [])
    for step in counted(range(1, steps + 1), "Comparing, step"):
        work = engine.plan(data.training, data.order.draws(step))
        loss = engine.backward(work, updater.counters.loss_scale)
        while not math.isfinite(updater.gradient_norm()) and updater.counters.loss_scale > 1:
            # This only lowers fp16's loss scale, so both sides make the same steps.
            updater.update(step, torch.zeros_like(loss))
            loss = engine.backward(work, updater.counters.loss_scale)
        for name, parameter in updater.trained.items() if step == 1 else []:
            assert parameter.grad is not None
            gradient = whole(parameter.grad)
            if engine.world.is_main:
                trace.gradients[name] = gradient.cpu() / updater.counters.loss_scale
        trace.losses.append(updater.update(step, loss)["loss"])
    return trace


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
    if (verdict := Verdict(layout, *_compare(trace, stock))).passed:
        return verdict
    log.info("That misses the fixed bounds. Measuring the stock model's own rounding")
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
    if not difference.allowed < (allowed := ROUNDING_MULTIPLE * own_error) < math.inf:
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
