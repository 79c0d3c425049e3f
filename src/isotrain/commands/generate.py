"""`generate`, and `isotrain.load_model`: a trained model's answers."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isotrain import recipes
from isotrain.checkpoints.format import MANIFEST
from isotrain.commands.configure import load_config
from isotrain.commands.job import checked, logging_for, open_task
from isotrain.commands.trained import Trained
from isotrain.engine.engine import Engine
from isotrain.engine.plan import Plan
from isotrain.errors import UserError
from isotrain.parallel.gpus import warn_of_unusable_gpu
from isotrain.randomness.keys import derive, seeded
from isotrain.terminal import log


class Generator:
    """A model, loaded once."""

    def __init__(self, engine: Engine) -> None:
        self._task, self._engine, self._answered = engine.task, engine, 0

    def __call__(self, given: Any, **options: Any) -> Any:
        """The answer to one input, the name of the file that holds it, or its score.

        `options` are those of `isotrain generate`, such as `max_new_tokens`. None stands for the default.
        """
        task, engine, index = self._task, self._engine, self._answered
        options = {name: value for name, value in options.items() if value is not None}
        parameters = inspect.signature(task.generate).parameters.values()
        accepted = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        accepts_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        for name in options:
            if name not in accepted and not accepts_any:
                raise UserError(f"--{name.replace('_', '-')}: has no meaning for {task.describe()}")
        prompt: Any = os.fspath(given) if isinstance(given, os.PathLike) else given
        if not any(isinstance(prompt, kind) for kind in (str, *task.other_inputs)):
            raise UserError(f"{task.describe()} takes a string, and not a {type(given).__name__}")
        self._answered += 1
        with engine.inference(), seeded(derive(engine.config.seed, "generate", index)):
            return task.generate(engine.model, prompt, index, **options)


@contextmanager
def _opened(trained: Trained) -> Iterator[Generator]:
    """In the place of a run, `trained` may name a config. That stands for the model which it would start from."""
    if trained.run.is_dir() or not (trained.run.is_file() or str(trained.run) in recipes.available()):
        with trained.opened() as opened:
            yield Generator(opened.start_engine(*opened.open_task()))
        return
    if trained.checkpoint is not None or trained.weights is not None:
        raise UserError(f"{trained.run} is a config, and has no checkpoints; name the run's folder")
    config, world = checked(load_config(trained.run, trained.overrides)), trained.world
    if world.size == 1:
        config = config.without_layout()
    with logging_for(config.task, quiet=not world.is_main):
        task = open_task(config, world)
        if not task.generates_without_data or not task.config.model.pretrained or config.model.start_from:
            raise UserError(f"{trained.run} is a config; train it, and name the run's folder, {config.output}")
        warn_of_unusable_gpu(config.runtime)
        log.info(f"{trained.run} is a config, so this is the model that it starts from, without any training.")
        yield Generator(Engine(task, task.config, Plan.without_forecast(task.config, world), world))


def load_model(folder: Path, overrides: Sequence[str]) -> Generator:
    if (folder / MANIFEST).exists():
        raise UserError(f"{folder} is a checkpoint; export it first")
    with _opened(Trained(folder, overrides)) as generator:
        return generator


def generate(trained: Trained, inputs: Sequence[str], options: Mapping[str, Any]) -> Iterator[str]:
    with _opened(trained) as generator:
        for given in inputs:
            yield str(generator(given, **options))
