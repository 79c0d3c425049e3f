"""`train`: checks everything that can be checked, takes up any earlier attempt, and starts the loop."""

import json
import math
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from isotrain.checkpoints.format import Checkpoint, Damaged, folder_name, open_checkpoint
from isotrain.checkpoints.resume import check_same_run, find_earlier, locate, reuse_choices
from isotrain.checkpoints.room import check_room
from isotrain.checkpoints.saver import Saver
from isotrain.checkpoints.state import State, load_weights
from isotrain.commands.data import RunData, list_data, open_task, prepare_data, space_evaluations
from isotrain.commands.plan import settle_memory, start_engine
from isotrain.config import Config
from isotrain.engine.engine import Engine
from isotrain.engine.planning import Plan, describe_choice
from isotrain.engine.update import Updater
from isotrain.errors import Stopped, brief
from isotrain.loop import Loop
from isotrain.memory.remembered import library_versions
from isotrain.output import forgiving_output
from isotrain.parallel.layout import describe_layout
from isotrain.parallel.signals import stop_requests
from isotrain.parallel.world import World, join_world, uses_gpu, warn_of_unusable_gpu
from isotrain.run.folder import FORMAT_VERSION, RunFolder, to_json
from isotrain.run.logs import logging_session
from isotrain.run.profile import Profiler
from isotrain.run.progress import StepProgress
from isotrain.run.record import Record, describe_metrics, new_summary
from isotrain.run.trackers import check_installed
from isotrain.task import Task
from isotrain.terminal import log, working


def train(config: Config, task: Task | None = None) -> dict[str, Any]:
    config = config.model_copy(deep=True)  # `auto` values are settled in this copy, which the run folder records
    check_installed(config)
    world = join_world(config)
    with (
        forgiving_output("stdout", "stderr"),
        logging_session(config.task, quiet=not world.is_main) as log_to,
        RunFolder(config.output, world.is_main) as folder,
    ):
        warn_of_unusable_gpu(config)
        world.on_main(folder.claim)
        earlier = world.on_main(lambda: find_earlier(folder))
        first_day = world.on_main(folder.first_day)
        if earlier is not None:  # the hub's branches may have moved since
            config.model.commits = earlier.config.model.commits | config.model.commits
            first_day = earlier.config.data.date or first_day
        asked = config.task
        task = open_task(config, world, task, first_day)
        if earlier is not None and config.task != asked:  # named after a user's class, which may have had another name
            config.task = earlier.config.task
        data = list_data(task, config, world)
        chosen = None
        if earlier is not None:
            chosen = reuse_choices(config, earlier, "cuda" if uses_gpu(config) else "cpu", world.size)
            check_same_run(config, data.steps, data.identity(), earlier)
            if earlier.finished and earlier.summary["steps"] == data.steps:
                log.info(f"This run is finished: all {data.steps:,} steps are done.")
                _conclude(summary := world.on_main(folder.read_summary), folder)
                return summary
            if earlier.checkpoint is None:
                log.warning("An earlier attempt stopped before its first checkpoint; starting again from step 1.")
        checkpoint = earlier.checkpoint if earlier else None
        space_evaluations(task, config, data)
        plan = settle_memory(task, config, data, world, chosen)
        state = _prepare(task, config, world, data, plan, checkpoint)

        steps_left = data.steps - state.summary["step"]
        validates = data.validation is not None
        folder.reserved_bytes = world.on_main(lambda: check_room(state, folder, steps_left, validates))
        world.on_main(lambda: folder.begin(config, state.summary, data.skipped()))
        folder.follow_moves()
        if world.is_main:
            log_to(folder.log)
        with StepProgress(state.summary["step"], data.steps) as progress:
            record = Record(config, folder, progress, state.summary)
            saver = Saver(state, folder, plan.saves_in_background)
            profiler = Profiler(record, data.steps, config.runtime.profile)
            loop = Loop(
                state.engine, state.updater, record, saver, profiler, data.order, data.training, data.validation
            )
            _run(loop, lambda: _take_up(loop, state, checkpoint))
        _conclude(record.summary, folder)
    return json.loads(to_json({"format_version": FORMAT_VERSION, **record.summary}))


def _prepare(
    task: Task, config: Config, world: World, data: RunData, plan: Plan, checkpoint: Checkpoint | None
) -> State:
    if config.optimizer.warmup > data.steps:
        log.warning(f"optimizer.warmup ({config.optimizer.warmup}) outlasts the run's {data.steps} steps.")
    origin = None
    if (start_from := config.model.start_from) is not None and checkpoint is None:
        origin = world.on_main(lambda: locate(Path(start_from)))

    prepare_data(data, world)
    engine = start_engine(task, config, data, world, plan)
    summary = (checkpoint.state["summary"] if checkpoint else new_summary()) | _announce(engine, data, plan)
    state = State(engine, Updater(engine, data.steps), summary)
    if checkpoint is not None:
        with working("Reading the checkpoint"):
            state.restore(checkpoint)
        summary |= {"checkpoint_step": checkpoint.step, "resumed_at": [*summary.get("resumed_at", []), checkpoint.step]}
        log.info(f"Resuming after step {checkpoint.step}, from {checkpoint.path}")
    elif origin is not None:
        state.start_from(origin)
        log.info(f"Starting from the weights of {origin.path} (of {origin.config.model.name}), with a new optimizer")
    return state


def _take_up(loop: Loop, state: State, checkpoint: Checkpoint | None) -> None:
    """`model/` may be missing after a kill, or hold a best model from steps that will be made again."""
    record, world = loop.record, loop.engine.world
    if checkpoint is None or (step := record.best_step) is None or world.on_main(record.folder.model_step) == step:
        return
    try:
        best = world.on_main(lambda: open_checkpoint(record.folder.checkpoints / folder_name(step)))
    except Damaged as problem:
        log.warning(f"The best model so far, of step {step}, is lost ({problem}); the next evaluation takes its place.")
        record.summary["best_step"] = None
        return
    load_weights(loop.engine, best, average=True)
    loop.export(step)
    state.restore(checkpoint)


def _run(loop: Loop, take_up: Callable[[], None]) -> None:
    record, world = loop.record, loop.engine.world
    with stop_requests(speaks=world.is_main) as stop:
        try:
            take_up()
            loop.run(stop)
            loop.saver.wait()
        except BaseException as error:
            log.debug("The run stopped.", exc_info=True)
            if isinstance(error, Exception):
                _save_after_error(loop)
            record.close("stopped" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
        finished = record.step == loop.updater.steps
        record.summary |= loop.engine.facts
        world.each(lambda: record.close("finished" if finished else "stopped"))
    if not finished:
        path = record.folder.path
        output = "" if path == Path(loop.engine.config.output).expanduser().absolute() else f", with output={path}"
        saved = f"which is saved; the same command resumes{output}"
        saved = saved if loop.saver.settings.enabled else "without a checkpoint"
        raise Stopped(f"Stopped after step {record.step}, {saved}.")


def _save_after_error(loop: Loop) -> None:
    try:
        if loop.saver.save_after_error(loop.state_is_whole()):
            step, folder = loop.record.step, loop.record.folder
            log.warning(f"An error ends the run. Step {step} is saved in {folder.checkpoints / folder_name(step)}")
    except Exception as error:  # the first error is the one to show
        log.warning(f"An error ends the run, and its last step can't be saved: {brief(error)}")
        log.debug("The error in saving:", exc_info=True)


def _conclude(summary: dict[str, Any], folder: RunFolder) -> None:
    spent = timedelta(seconds=round(summary["seconds"]))
    loss = math.nan if summary.get("loss") is None else summary["loss"]
    log.info(f"{summary['step']:,} steps on {summary['tokens']:,} tokens took {spent}; the last loss was {loss:.4f}")
    if summary["best_step"] is not None:
        log.info(f"Best, after step {summary['best_step']}: {describe_metrics(summary['best'])}")
    log.info(f"The model is in {folder.model}")
    if folder.report.is_file():
        log.info(f"The report is {folder.report}")


def _announce(engine: Engine, data: RunData, plan: Plan) -> dict[str, Any]:
    """Say what is about to run, and return it for the summary."""
    config, parameters, world = engine.config, list(engine.model.parameters()), engine.world
    total, trainable = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    layout = describe_layout(config.parallel, world.size, world.local_size)
    choice = describe_choice(plan.option.choice, plan.option.offloaded_bytes)
    choice += ", compiled" if config.runtime.compile else ", not compiled"
    log.info(f"{total:,} parameters, {trainable:,} trainable ({trainable / total:.2%})")
    log.info(
        f"{data.steps:,} steps of {config.train.batch_size} samples ({data.steps / data.order.steps_per_epoch:.3g} "
        f"epochs) on {config.runtime.device} in {config.train.precision}, {layout}; "
        f"{choice}"
    )
    log.info(f"Forecast: {plan.option.peak_bytes / 2**30:.2f} GiB for each process, of {plan.limit_bytes / 2**30:.2f}")
    if config.runtime.compile:
        log.info("The first step compiles the blocks, which may take a minute.")
    return {
        "steps": data.steps,
        "rows": data.training.rows.summary(),
        "validation_rows": data.validation and data.validation.rows.summary(),
        "data": data.identity(),
        "parameters": total,
        "trainable_parameters": trainable,
        "frozen_weights": engine.frozen_identity,
        "device": config.runtime.device,
        "precision": config.train.precision,
        "processes": world.size,
        "forecast_bytes": plan.option.peak_bytes,
        "plan": {"layout": layout, "choice": choice, "breakdown": plan.option.breakdown._asdict()},
        **engine.facts,
        "versions": library_versions(),
    }
