"""`train`: checks everything that can be checked, resumes any earlier attempt, and starts the loop."""

import json
import math
import shlex
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from isotrain.checkpoints.format import Checkpoint, Damaged, folder_name, open_checkpoint
from isotrain.checkpoints.resume import earlier_memory_choice, find_earlier
from isotrain.checkpoints.room import check_room
from isotrain.checkpoints.saver import Saver
from isotrain.checkpoints.state import State, load_references, load_task_state, load_weights
from isotrain.commands.best_metric import choose_best_metric
from isotrain.commands.continuing import Start, find_start
from isotrain.commands.data import prepare_data
from isotrain.commands.job import Job, OwnTask, checked, logging_for
from isotrain.commands.output_metrics import OutputMetrics
from isotrain.commands.reference import load_starting_weights, reference_pass_for, score_with_separate_reference
from isotrain.commands.starting import choose_plan, find_origin, start_engine
from isotrain.commands.validation import Validation
from isotrain.config.fields import value_at
from isotrain.config.sections import Optimizer, TaskConfig
from isotrain.data.examples import RowCounts
from isotrain.data.run_data import RunData
from isotrain.engine.engine import Engine
from isotrain.engine.update import Updater
from isotrain.errors import Stopped, brief
from isotrain.loop import Loop
from isotrain.optim.schedule import steps_before_decay, warmup_steps
from isotrain.output import forgiving_output
from isotrain.parallel.gpus import local_device, warn_of_unusable_gpu
from isotrain.parallel.signals import stop_requests
from isotrain.parallel.world import World, join_world
from isotrain.planner.estimates import Forecast
from isotrain.run.best import SINCE_BEST
from isotrain.run.folder import FORMAT_VERSION, STABLE_STEPS, RunFolder, to_json
from isotrain.run.profile import Profiler
from isotrain.run.progress import StepProgress
from isotrain.run.record import Callback, Record, describe_metrics
from isotrain.run.trackers import check_installed
from isotrain.tasks.user_code import source_digest
from isotrain.terminal import log, working
from isotrain.versions import library_versions
from isotrain.weights.quantized import parameter_count


def train(original: TaskConfig, task: OwnTask = None, callback: Callback | None = None) -> dict[str, Any]:
    config = checked(original)
    check_installed(config)
    world = join_world(config)
    with (
        forgiving_output("stdout", "stderr"),
        logging_for(config.task, quiet=not world.is_main) as log_to,
        RunFolder(config.output, world.is_main) as folder,
    ):
        warn_of_unusable_gpu(config.runtime)
        world.on_main(folder.claim)
        start = find_start(original, config, task, world, find_earlier(folder, world))
        job = start.job
        dtype = config.model.export_dtype
        if start.earlier and not start.is_branch and start.earlier.config.shared.model.export_dtype != dtype:
            log.warning(
                "model.export_dtype: a model that the run has written already keeps its type. "
                f"To convert it: isotrain export {shlex.quote(config.output)} FOLDER --dtype {dtype}"
            )
        if start.is_finished:
            summary = world.on_main(folder.read_summary)
            is_whole = summary["step"] == job.data.steps
            log.info(
                f"This run is finished: all {job.data.steps:,} steps are done." if is_whole else "This run is finished."
            )
            _conclude(summary, folder)
            return summary

        output_metrics = OutputMetrics(job.task, job.config, list(job.data.validation_sets))
        state = _prepare_state(start, world)
        validation = Validation(state.engine, job.data.validation_sets, output_metrics)
        best_metric = choose_best_metric(job, state, validation)
        steps_left, validates = job.data.steps - state.summary["step"], job.data.validation is not None
        folder.reserved_bytes = world.on_main(lambda: check_room(state, folder, steps_left, validates))
        world.on_main(lambda: folder.begin(state.config, state.summary, job.data.skipped()))
        folder.follow_moves()
        if world.is_main:
            log_to(folder.log)
        with StepProgress(state.summary["step"], job.data.steps) as progress:
            record = Record(state.config, folder, progress, state.summary, callback)
            profiler = Profiler(record, job.data.steps, config.runtime.profile)
            evaluate = partial(validation.evaluate, job.data.training)
            loop = Loop(state, job.data, best_metric, record, Saver(state, folder), profiler, evaluate)
            _run(loop, before=lambda: _restore_best_model(loop, start.checkpoint))
        _conclude(record.summary, folder)
    return json.loads(to_json({"format_version": FORMAT_VERSION, **record.summary}))


def _prepare_state(start: Start, world: World) -> State:
    job, earlier, checkpoint = start.job, start.earlier, start.checkpoint
    config, data, memory_choice = job.config, job.data, None
    warmup = warmup_steps(config.optimizer, data.steps)
    if earlier is not None:
        warmup = earlier.warmup_steps
        memory_choice = earlier_memory_choice(config, earlier, local_device(config.runtime).type, world.size)
    origin = None if checkpoint else find_origin(job, world)
    forecast = choose_plan(job, world, memory_choice)
    summary = start.summary()
    summary |= _announce_schedule(config.optimizer.replace(warmup=warmup), data.steps, summary)

    prepare_data(data, world)
    references = reference_pass_for(job, data.steps)
    if checkpoint is not None:
        if not start.changed_splits:
            load_references(checkpoint, references.values, world)
        references.resume(checkpoint.state["summary"].get("reference"))
    score_with_separate_reference(job, references, world)
    engine = start_engine(job, forecast, world)
    if checkpoint is not None and references.is_needed:  # the run has been extended to examples that are new to it
        load_starting_weights(engine)
        references.run(engine)
    summary |= _announce(engine, job, forecast)
    updater = Updater(engine, data.steps, warmup)
    state = State(engine, updater, job.recorded_config(forecast.plan), summary, references.values)
    if checkpoint is not None:
        world.on_main(start.check_checkpoint_is_still_there)
        with working("Reading the checkpoint"):
            state.restore(checkpoint)
        log.info(
            f"{'Branching' if start.is_branch else 'Resuming'} after step {checkpoint.step}, from {checkpoint.path}"
        )
    elif origin is not None:
        state.start_from(origin)
        name = value_at(origin.config.tree, "model.name")
        log.info(f"Starting from the weights of {origin.path}{f' (of {name})' if name else ''}, with a new optimizer")
    references.run(engine)
    if references.summary() is not None:
        summary["reference"] = references.summary()
    return state


def _announce_schedule(settings: Optimizer, steps: int, so_far: Mapping[str, Any]) -> dict[str, Any]:
    """Say what has to be said of it, and return its part of the summary."""
    if settings.warmup > steps:
        log.warning(f"optimizer.warmup ({settings.warmup}) is longer than the whole run, which has {steps} steps.")
    if settings.schedule != "wsd":
        return {"warmup_steps": settings.warmup}
    stable_until = steps_before_decay(settings, steps)
    decay = f"decays in the last {steps - stable_until:,}" if stable_until < steps else "never decays"
    log.info(f"The learning rate warms up for {settings.warmup:,} steps, and {decay}.")
    if settings.decay > max(1, steps - settings.warmup):
        log.warning(f"optimizer.decay ({settings.decay}) is longer than the run after its warm-up.")
    stable_steps = {step for step in so_far.get(STABLE_STEPS, []) if step <= so_far["step"]}
    if so_far["step"] < stable_until < steps:
        stable_steps.add(stable_until)
    return {"warmup_steps": settings.warmup, STABLE_STEPS: sorted(stable_steps)}


def _restore_best_model(loop: Loop, checkpoint: Checkpoint | None) -> None:
    """`model/` may be missing after a kill, or hold a best model from steps that will be made again."""
    record, world, step = loop.record, loop.engine.world, loop.record.best_step
    if checkpoint is None or step is None or world.on_main(record.folder.model_step) == step:
        return
    try:
        best = open_checkpoint(record.folder.checkpoints / folder_name(step), world)
    except Damaged as problem:
        log.warning(f"The best model so far, of step {step}, is lost ({problem}); the next evaluation takes its place.")
        record.summary["best_step"] = None
        return
    load_weights(loop.engine, best, average=True)
    load_task_state(loop.engine, best)
    loop.export(step)
    loop.state.restore(checkpoint)


def _run(loop: Loop, before: Callable[[], None]) -> None:
    record, world = loop.record, loop.engine.world
    with stop_requests(speaks=world.is_main) as stop:
        try:
            before()
            loop.run(stop)
            loop.saver.wait()
        except BaseException as error:
            log.debug("The run stopped.", exc_info=True)
            if isinstance(error, Exception):
                _save_after_error(loop)
            record.close("stopped" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
        finished = loop.is_finished
        record.summary |= loop.engine.facts
        world.each(lambda: record.close("finished" if finished else "stopped"))
    if finished or record.is_called_off:
        return
    if not loop.saver.settings.enabled:
        raise Stopped(f"Stopped after step {record.step}, without a checkpoint.")
    has_moved = record.folder.path != Path(loop.engine.config.output).expanduser().absolute()
    output = f", with output={record.folder.path}" if has_moved else ""
    raise Stopped(f"Stopped after step {record.step}, which is saved; the same command resumes{output}.")


def _save_after_error(loop: Loop) -> None:
    try:
        if loop.saver.save_after_error(loop.state.roll_back()):
            step, folder = loop.record.step, loop.record.folder
            log.warning(f"An error ends the run. Step {step} is saved in {folder.checkpoints / folder_name(step)}")
    except Exception as error:  # the first error is the one to show
        log.warning(f"An error ends the run, and its last step can't be saved: {brief(error)}")
        log.debug("The error in saving:", exc_info=True)


def _conclude(summary: dict[str, Any], folder: RunFolder) -> None:
    if summary["status"] == "stopped":
        log.info(f"The callback has stopped the run after step {summary['step']:,} of {summary['steps']:,}.")
    elif summary["step"] < summary["steps"]:
        log.info(
            f"Stopped early, after step {summary['step']:,} of {summary['steps']:,}: {summary[SINCE_BEST]} evaluations "
            "in a row brought no better model. To train on, run the same command with a higher eval.patience."
        )
    spent = timedelta(seconds=round(summary["seconds"]))
    loss = math.nan if summary.get("loss") is None else summary["loss"]
    log.info(f"{summary['step']:,} steps on {summary['tokens']:,} tokens took {spent}; the last loss was {loss:.4f}")
    for number, source in enumerate(summary.get("sources", [])):
        log.info(f"data.train.{number}: {source['tokens']:,} tokens, {source['epochs']:.3g} epochs")
    if summary["best_step"] is not None:
        log.info(f"Best, after step {summary['best_step']}: {describe_metrics(summary['best'])}")
    log.info(f"The model is in {folder.model}")
    if folder.report.is_file():
        log.info(f"The report is {folder.report}")


def _validation_rows(data: RunData) -> dict[str, Any] | None:
    rows = [each.rows for each in data.validation_sets.values()]
    return sum(rows, RowCounts()).summary() if rows else None


def _announce(engine: Engine, job: Job, forecast: Forecast) -> dict[str, Any]:
    """Say what is about to run, and return it for the summary."""
    data, plan, estimate, parameters = job.data, forecast.plan, forecast.estimate, list(engine.model.parameters())
    total, trainable = parameter_count(engine.model), sum(p.numel() for p in parameters if p.requires_grad)
    choice = f"{estimate}, {'compiled' if plan.compile else 'not compiled'}"
    log.info(f"{total:,} parameters, {trainable:,} trainable ({trainable / total:.2%})")
    log.info(
        f"{data.steps:,} steps of {job.config.train.batch_size} samples ({data.steps / data.order.steps_per_epoch:.3g} "
        f"epochs) on {plan.device_type} in {plan.precision}, {engine.layout}; {choice}"
    )
    if estimate.peak_bytes:
        log.info(
            f"Forecast of peak memory: {estimate.peak_bytes / 2**30:.2f} GiB for each process, "
            f"of {forecast.limit_bytes / 2**30:.2f} GiB available"
        )
    if plan.compile:
        log.info("The first step compiles the blocks, which may take a minute.")
    return {
        "steps": data.steps,
        "rows": data.training.rows.summary(),
        "validation_rows": _validation_rows(data),
        "data": data.identity(),
        "order": "listed" if data.order.is_listed else "computed",
        "task_source": source_digest(job.config.task),
        "parameters": total,
        "trainable_parameters": trainable,
        "frozen_weights": engine.frozen_identity,
        "device": plan.device_type,
        "precision": plan.precision,
        "processes": engine.world.size,
        "forecast_bytes": estimate.peak_bytes,
        "plan": {"layout": str(engine.layout), "choice": choice, "breakdown": estimate.breakdown._asdict()},
        **engine.facts,
        "versions": library_versions(),
    }
