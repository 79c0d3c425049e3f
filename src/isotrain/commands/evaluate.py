"""`eval`: the metrics of a trained model, or of the untouched model that a config starts from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from isotrain.commands.data import load_validation_sets, prepare_examples
from isotrain.commands.job import logging_for, open_job
from isotrain.commands.output_metrics import OutputMetrics
from isotrain.commands.reference import load_starting_weights, score_with_separate_reference
from isotrain.commands.starting import find_origin
from isotrain.commands.trained import Trained, config_in_place_of_run, names_a_config
from isotrain.commands.validation import Validation
from isotrain.data.examples import Examples
from isotrain.data.run_data import validation_key
from isotrain.engine.engine import Engine
from isotrain.engine.plan import Plan
from isotrain.engine.reference_pass import ReferencePass
from isotrain.errors import UserError
from isotrain.files import atomic_write, unique_partial
from isotrain.parallel.gpus import warn_of_unusable_gpu
from isotrain.run.evaluation import joined_metrics
from isotrain.run.folder import RunFolder
from isotrain.task import Attachment
from isotrain.terminal import log


def evaluate(trained: Trained) -> dict[str, float]:
    opening = _starting_model if names_a_config(trained.run) else _trained_model
    run, by_set = RunFolder(trained.run), {}
    folder = run.attachments if run.summary.is_file() else Path()
    with opening(trained) as (engine, validation):
        for name, examples in validation.sets.items():
            by_set[name], outputs = validation.of_set(name)
            files = {"eval": engine.task.predictions(examples), "outputs": outputs}
            for kind, file in files.items():
                if file is not None and trained.world.is_main:
                    _write(file, folder / f"{kind}-{examples.digest[:8]}{file.suffix}")
    return joined_metrics(by_set)


@contextmanager
def _trained_model(trained: Trained) -> Iterator[tuple[Engine, Validation]]:
    with trained.opened() as opened:
        task, config = opened.open_task()
        sets = load_validation_sets(task, trained.world)
        if not sets:
            raise UserError("data.validation: the run has none; add data.validation=FILE")
        output_metrics = OutputMetrics(task, config, list(sets))
        prepare_examples(sets.values(), trained.world)
        opened.score_with_reference(task, config, _by_key(sets))
        engine = opened.start_engine(task, config)
        engine.prove(will_train=False)
        yield engine, Validation(engine, sets, output_metrics)


@contextmanager
def _starting_model(trained: Trained) -> Iterator[tuple[Engine, Validation]]:
    """The training data is listed too, since it decides the chat template and the length of transcripts."""
    config, world = config_in_place_of_run(trained), trained.world
    with logging_for(config.task, quiet=not world.is_main):
        job = open_job(config, world)
        if not (sets := job.data.validation_sets):
            raise UserError("data.validation: the config has none; add data.validation=FILE or data.holdout=0.1")
        log.info(f"{trained.run} is a config, so this is the model that it starts from, without any training.")
        warn_of_unusable_gpu(config.runtime)
        output_metrics = OutputMetrics(job.task, job.config, list(sets))
        find_origin(job, world)
        prepare_examples(sets.values(), world)
        references = ReferencePass(job.task, _by_key(sets))
        score_with_separate_reference(job, references, world)
        engine = Engine(job.task, job.config, Plan.without_forecast(job.config, world), world)
        load_starting_weights(engine)
        engine.prove(will_train=False)
        references.run(engine)
        yield engine, Validation(engine, sets, output_metrics)


def _by_key(sets: Mapping[str, Examples]) -> dict[str, Examples]:
    return {validation_key(name): examples for name, examples in sets.items()}


def _write(predictions: Attachment, path: Path) -> None:
    try:
        with atomic_write(path, unique_partial(path)) as scratch:
            predictions.write(scratch)
        log.info(f"The result for each example is in {path}")
    except OSError as error:
        log.warning(f"can't write the result for each example to {path}: {error.strerror}")
