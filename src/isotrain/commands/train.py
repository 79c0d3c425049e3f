"""`train`: checks everything that can be checked, then starts the loop."""

import math
from importlib.metadata import version
from typing import Any

from isotrain.config import Config, Split
from isotrain.data.examples import Examples
from isotrain.data.order import Order
from isotrain.engine.engine import Engine
from isotrain.engine.update import Updater
from isotrain.errors import UserError
from isotrain.loop import Loop
from isotrain.run.folder import RunFolder
from isotrain.run.logs import logging_session
from isotrain.run.progress import StepProgress
from isotrain.run.record import Record, describe_metrics
from isotrain.task import Task
from isotrain.tasks import builtin_task
from isotrain.terminal import log


def train(config: Config, task: Task | None = None) -> dict[str, Any]:
    config = config.model_copy(deep=True)  # `auto` values are settled in this copy, which the run folder records
    folder = RunFolder(config.output)
    folder.check_unused()
    with logging_session() as log_to:
        task = task or builtin_task(config)
        training, validation = load_examples(task, "train"), load_examples(task, "validation")
        if training is None:
            raise UserError("data.train: required")
        order = Order(len(training), config.train.batch_size, config.seed, config.data.shuffle)
        steps = _settle_length(config, order, validation)

        engine = Engine(task, config)
        first = engine.cutter.plan(training, order.draws(1))
        engine.prepare_training(steps * task.flops(engine.model, first.sizes, first.weight))
        updater = Updater(engine.model, config, steps)
        facts = _announce(engine, steps, order, training, validation)

        folder.create(config)
        log_to(folder.log)
        with StepProgress(steps) as progress:
            record = Record(folder, progress, facts)
            try:
                Loop(engine, updater, record, order, training, validation).run()
            except BaseException as error:
                log.debug("The run stopped.", exc_info=True)
                record.close("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
                raise
        record.close("finished")
        if record.best_step is not None:
            log.info(f"Best, after step {record.best_step}: {describe_metrics(record.summary['best'])}")
        log.info(f"The model is in {folder.model}")
    return folder.read_summary()


def load_examples(task: Task, split: Split) -> Examples | None:
    examples = task.examples(split)
    if examples is not None:
        if not len(examples):
            raise UserError(f"data.{split}: the data set is empty")
        report = log.warning if examples.rows.dropped or examples.rows.shortened else log.info
        report(f"data.{split}: {examples.rows}; {len(examples):,} examples")
    return examples


def _settle_length(config: Config, order: Order, validation: Examples | None) -> int:
    if config.train.steps is None:
        config.train.epochs = config.train.epochs or 1
    steps = config.train.steps or (config.train.epochs or 1) * order.steps_per_epoch
    if config.optimizer.warmup > steps:
        log.warning(f"optimizer.warmup ({config.optimizer.warmup}) outlasts the run's {steps} steps.")
    if config.eval.every is None and validation is not None:
        # Ten times a run, but never on more examples than were trained on since the last time.
        config.eval.every = max(math.ceil(steps / 10), math.ceil(len(validation) / config.train.batch_size))
    return steps


def _announce(engine: Engine, steps: int, order: Order, training: Examples, validation: Examples | None) -> Any:
    """Say what is about to run, and return it for the summary."""
    config, parameters = engine.config, list(engine.model.parameters())
    total, trainable = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    log.info(f"{total:,} parameters, {trainable:,} trainable ({trainable / total:.2%})")
    log.info(
        f"{steps:,} steps of {config.train.batch_size} samples ({steps / order.steps_per_epoch:.3g} epochs) "
        f"on {config.runtime.device} in {config.train.precision}; micro-batches of up to "
        f"{config.runtime.micro_batch_tokens:,} tokens, {config.memory.recompute} blocks recomputed, "
        f"{'compiled' if config.runtime.compile else 'not compiled'}"
    )
    return {
        "steps": steps,
        "rows": training.rows.summary(),
        "validation_rows": None if validation is None else validation.rows.summary(),
        "parameters": total,
        "trainable_parameters": trainable,
        "device": config.runtime.device,
        "precision": config.train.precision,
        **engine.proof,
        "versions": {name: version(name) for name in ("isotrain", "torch", "transformers")},
    }
