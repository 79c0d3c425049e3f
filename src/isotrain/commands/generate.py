"""`generate` and `isotrain.load_model`: opens a trained model, or the one that a config starts from, to answer."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isotrain.checkpoints.format import MANIFEST
from isotrain.commands.generator import Generator, answers_in_batches
from isotrain.commands.job import logging_for, open_task
from isotrain.commands.trained import Trained, config_in_place_of_run, names_a_config
from isotrain.data.inputs import Request
from isotrain.data.tables import is_table
from isotrain.engine.engine import Engine
from isotrain.engine.plan import Plan
from isotrain.errors import UserError
from isotrain.parallel.gpus import warn_of_unusable_gpu
from isotrain.terminal import log


@contextmanager
def opened_generator(trained: Trained) -> Iterator[Generator]:
    if not names_a_config(trained.run):
        with trained.opened() as opened:
            yield _ready(opened.start_engine(*opened.open_task()))
        return
    config, world = config_in_place_of_run(trained), trained.world
    with logging_for(config.task, quiet=not world.is_main):
        task = open_task(config, world)
        if not task.generates_without_data or not task.config.model.pretrained or config.model.start_from:
            raise UserError(f"{trained.run} is a config; train it, and name the run's folder, {config.output}")
        warn_of_unusable_gpu(config.runtime)
        log.info(f"{trained.run} is a config, so this is the model that it starts from, without any training.")
        yield _ready(Engine(task, task.config, Plan.without_forecast(task.config, world), world))


def _ready(engine: Engine) -> Generator:
    if answers_in_batches(engine.task):  # which needs the fast path
        engine.prove(will_train=False)
    return Generator(engine)


def load_model(folder: Path, overrides: Sequence[str]) -> Generator:
    if (folder / MANIFEST).exists():
        raise UserError(f"{folder} is a checkpoint; export it first")
    with opened_generator(Trained(folder, overrides)) as generator:
        return generator


def generate(
    trained: Trained, prompts: Sequence[str], options: Mapping[str, Any], arguments: Sequence[str] = ()
) -> Iterator[str]:
    """`prompts` were given with `--prompt`, and `arguments` without."""
    with opened_generator(trained) as generator:
        for argument in arguments:
            generator.check_is_no_table(argument)
        for prompt in prompts if not generator.task.takes_files else []:
            if os.path.isfile(prompt) and is_table(Path(prompt)):  # noqa: PTH113 (the Path form raises on a long name)
                log.warning(f"The prompt is the name {prompt} itself. To answer that file's rows, use --input.")
        yield from map(str, generator.answers([Request(each) for each in [*prompts, *arguments]], options))
