"""`verify`: the layout that was asked for against one plain process, on the same weights and samples."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from isotrain.checkpoints.resume import locate
from isotrain.checkpoints.state import load_weights
from isotrain.commands.data import RunData, list_data, open_task, prepare_data
from isotrain.commands.plan import settle_memory, start_engine
from isotrain.config import Config, Memory, Parallel
from isotrain.engine import hardware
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
        task = task or open_task(config, world)
        data = list_data(task, config, world)
        plan = settle_memory(task, config, data, world)
        prepare_data(data, world)
        device, steps = hardware.settle(config, world), min(steps, data.steps)
        references: list[_Trace] = []

        def run_references() -> None:
            _check_size(task, device)
            for precision in dict.fromkeys(["fp32", config.train.precision]):
                log.info(f"One plain process in {precision}: the stock forward pass, one sample at a time")
                plain = _plain_engine(task, config, precision)
                references.append(_trace(plain, data, steps))
                plain.model.to_empty(device="meta")  # the task may still refer to it

        world.on_main(run_references)
        layout = f"{describe_layout(config.parallel, world.size, world.local_size)}, {config.train.precision}"
        layout += f"; {describe_choice(plan.option.choice, plan.option.offloaded_bytes)}"
        log.info(f"The layout: {layout}")
        # The references' gradients are here too, so the cap chooses how to run, but is no limit.
        engine = start_engine(task, config, data, world, replace(plan, heap_limit=None), randomise_zeros=True)
        trace = _trace(engine, data, steps)
        return world.on_main(lambda: _judge(layout, trace, references, engine.dtype))


def _check_size(task: Task, device: torch.device) -> None:
    parameters = list(copy.copy(task).skeleton().parameters())
    # Weights, and for those that train a gradient and two moments. The gradients to compare stay on the host.
    state = sum(p.numel() * (16 if p.requires_grad else 4) for p in parameters)
    kept = sum(p.numel() * 12 for p in parameters if p.requires_grad)
    fits_device = device.type == "cpu" or state < torch.cuda.mem_get_info(device)[0]
    if not fits_device or kept + state * (device.type == "cpu") > free_host_bytes():
        raise UserError(
            f"the model is too large for the one plain process that verify compares with ({state / 2**30:.1f} GiB of "
            "state). Add --layers 2 to verify the same architecture with fewer layers."
        )


def _plain_engine(task: Task, config: Config, precision: str) -> Engine:
    plain = config.model_copy(deep=True, update={"parallel": Parallel(), "memory": Memory()})
    plain.train = plain.train.model_copy(update={"precision": precision})
    plain.runtime.micro_batch_tokens = 1
    return Engine(task, plain, World(), randomise_zeros=True)


def _trace(engine: Engine, data: RunData, steps: int) -> _Trace:
    """The gradients of step 1, on rank 0, and the losses of a few updates."""
    if (origin := engine.config.model.start_from) is not None:
        load_weights(engine, engine.world.on_main(lambda: locate(Path(origin))), average=False)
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


def _judge(layout: str, trace: _Trace, references: list[_Trace], dtype: torch.dtype) -> Verdict:
    exact, *half = references
    errors = _gradient_errors(trace, exact)
    allowed, loss_allowed = dict.fromkeys(errors, GRADIENT_TOLERANCE), LOSS_TOLERANCE
    if half:
        # One run's rounding errors can happen to be small, so each has a floor: the typical one, or the type's own.
        own = _gradient_errors(half[0], exact)
        allowed = {name: HALF_PRECISION_MULTIPLE * max(error, median(own.values())) for name, error in own.items()}
        gaps = [abs(a - b) for a, b in zip(half[0].losses, exact.losses, strict=True)]
        loss_allowed = HALF_PRECISION_MULTIPLE * max(*gaps, torch.finfo(dtype).eps / 4)
    losses = [
        Difference(f"loss at step {step}: {ours:.6f}, against {plain:.6f}", abs(ours - plain), loss_allowed)
        for step, (ours, plain) in enumerate(zip(trace.losses, exact.losses, strict=True), start=1)
    ]
    return Verdict(layout, [Difference(name, error, allowed[name]) for name, error in errors.items()], losses)
