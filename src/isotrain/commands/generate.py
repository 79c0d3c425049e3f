"""`isotrain.load_model`, and what `generate` and `chat` are built on: a trained model's answers."""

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
from isotrain.config.sections import TaskConfig
from isotrain.data.inputs import Request
from isotrain.data.tables import is_table
from isotrain.engine.engine import Engine
from isotrain.engine.plan import Plan
from isotrain.errors import UserError
from isotrain.parallel.gpus import warn_of_unusable_gpu
from isotrain.randomness.keys import derive, seeded
from isotrain.task import Task
from isotrain.terminal import log

# Inputs are handed to the task this many at a time, for each process. A GPU needs more to be busy.
_INPUTS_AT_ONCE = {"cpu": 64, "cuda": 512}


class Generator:
    """A model, loaded once."""

    def __init__(self, engine: Engine) -> None:
        self.task, self.engine, self._answered = engine.task, engine, 0

    def __call__(self, given: Any, **options: Any) -> Any:
        """The answer to one input, the name of the file that holds it, or its score. For a list of inputs, a list.

        A list of messages is one input. `options` are those of `isotrain generate`, such as `max_new_tokens`. None
        stands for the default.
        """
        is_list = isinstance(given, list | tuple) and not isinstance(given, self.task.other_inputs)
        if is_list and not _is_conversation(given):
            return list(self.answers([Request(self._checked(each)) for each in given], options))
        [answer] = self.answers([Request(self._checked(given))], options)
        return answer

    def _checked(self, given: Any) -> Any:
        task = self.task
        if isinstance(given, os.PathLike):
            if not task.takes_files:
                raise UserError(
                    f"{task.describe()} takes a prompt, and {given} is a path; read the file, and pass that"
                )
            return os.fspath(given)
        if not isinstance(given, (str, *task.other_inputs)) and not (
            task.takes_conversations and _is_conversation(given)
        ):
            raise UserError(f"{task.describe()} takes a string, and not a {type(given).__name__}")
        return given

    def accepts(self, option: str) -> bool:
        parameters = inspect.signature(self.task.generate).parameters.values()
        return any(
            each.kind is each.VAR_KEYWORD or (each.kind is each.KEYWORD_ONLY and each.name == option)
            for each in parameters
        )

    def answers(self, requests: Sequence[Request], options: Mapping[str, Any]) -> Iterator[Any]:
        """In batches. An option that is given here wins over a request's own."""
        options = {name: value for name, value in options.items() if value is not None}
        seed, first_key = self.engine.config.seed, self._answered
        if "seed" in options and self.accepts("top_p") and not self.accepts("seed"):
            seed, first_key = options.pop("seed"), 0
        for name in options:
            if not self.accepts(name):
                raise UserError(f"--{name.replace('_', '-')}: has no meaning for {self.task.describe()}")
        if "stream" in options and len(requests) > 1:
            raise UserError("stream: it takes one input at a time")
        numbered = [
            Request(
                each.given, {**each.options, **options}, self._answered + n, derive(seed, "generate", first_key + n)
            )
            for n, each in enumerate(requests)
        ]
        self._answered += len(requests)
        at_once = (
            _INPUTS_AT_ONCE[self.engine.device.type] * self.engine.world.size if answers_in_batches(self.task) else 1
        )
        for start in range(0, len(numbered), at_once):
            with self.engine.inference(), seeded(numbered[start].key):
                answers = self.task.generate_batch(self.engine.model, numbered[start : start + at_once])
            yield from answers

    def check_is_no_table(self, argument: str) -> None:
        """For an input that the command line gives without `--prompt`."""
        is_there = os.path.exists(argument)  # noqa: PTH110 (the Path form raises on a long name)
        names_table = len(argument) < 256 and " " not in argument and is_table(Path(argument))
        is_for_own_task = self.task.takes_files and not answers_in_batches(self.task)
        if not is_for_own_task and (names_table or (is_there and not self.task.takes_files) or os.path.isdir(argument)):  # noqa: PTH112
            as_text = (
                "" if self.task.takes_files else " To take this name itself as the prompt, put --prompt before it."
            )
            raise UserError(f"{argument} names a file or folder. To answer what it holds: --input {argument}.{as_text}")


def _is_conversation(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and all(isinstance(each, Mapping) for each in given)


def answers_in_batches(task: Task) -> bool:
    return type(task).generate_batch is not Task.generate_batch


def names_a_config(run: Path) -> bool:
    return not run.is_dir() and (run.is_file() or str(run) in recipes.available())


def config_in_place_of_run(trained: Trained) -> TaskConfig:
    """It stands for the model that it would start from."""
    if trained.checkpoint is not None or trained.weights is not None:
        raise UserError(f"{trained.run} is a config, and has no checkpoints; name the run's folder")
    config = checked(load_config(trained.run, trained.overrides))
    return config.without_layout() if trained.world.size == 1 else config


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
    trained: Trained, prompts: Sequence[str], arguments: Sequence[str], options: Mapping[str, Any]
) -> Iterator[str]:
    """`prompts` were given with `--prompt`, and `arguments` without."""
    with opened_generator(trained) as generator:
        for argument in arguments:
            generator.check_is_no_table(argument)
        for prompt in prompts if not generator.task.takes_files else []:
            if os.path.isfile(prompt) and is_table(Path(prompt)):  # noqa: PTH113 (the Path form raises on a long name)
                log.warning(f"The prompt is the name {prompt} itself. To answer that file's rows, use --input.")
        yield from map(str, generator.answers([Request(each) for each in [*prompts, *arguments]], options))
