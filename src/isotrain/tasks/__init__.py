"""The built-in tasks."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.task import Task
from isotrain.tasks.builtin import BuiltinTask
from isotrain.terminal import log

# What each task's extra installs.
_TASKS = {"text": [], "speech": ["av", "jiwer"], "video": ["av", "diffusers", "PIL"]}
_READ_FOR_ANY_TASK = {"model.freeze", "model.start_from", "model.pretrained", "data.shuffle"}


def builtin_task(config: Config, exported: Path | None = None) -> BuiltinTask:
    """The task that the config names. With `exported`, its model is the one that a run wrote to that folder."""
    if config.task not in _TASKS:
        raise UserError(
            f"task: expected {' or '.join(map(repr, _TASKS))}, got {config.task!r}. "
            "A task of your own is trained, and its model used, from Python."
        )
    if missing := [package for package in _TASKS[config.task] if find_spec(package) is None]:
        raise UserError(f"task: {config.task} needs {', '.join(missing)}; run: pip install 'isotrain[{config.task}]'")
    if idle := [key for key, changed in config.foreign_keys().items() if changed]:
        raise UserError(f"{idle[0]}: has no meaning for task {config.task}; leave it out, or change the task")
    family = _family(config, exported)
    home = f"{__name__}.{config.task}{f'.{family}' * (family != config.task)}.task"
    task: Callable[[Config, Path | None], BuiltinTask] = getattr(import_module(home), f"{family.title()}Task")
    return task(config, exported)


def adopt_task(task: Task, config: Config) -> Task:
    """Make a user's own task part of the run whose config this is."""
    if isinstance(task, BuiltinTask):
        return task
    task.config = config
    if config.task == Config().task:
        config.task = type(task).__name__
    given = config.model_dump(include={"model", "data"}, exclude_defaults=True)
    keys = {f"{section}.{name}" for section, values in given.items() for name in values}
    keys |= {key for key, changed in config.foreign_keys().items() if changed}
    if idle := sorted(keys - _READ_FOR_ANY_TASK):
        log.warning(f"{', '.join(idle)}: with your own task, a key such as this counts only if the task reads it.")
    return task


def _family(config: Config, exported: Path | None) -> str:
    """Some stock models bring all of their task's parts along."""
    if config.task == "speech" and config.model.encoder is None:
        from isotrain.tasks.text.architecture import configured

        if exported is not None or (config.model.name and configured(config.model).model_type == "whisper"):
            return "whisper"
    if config.task == "video":
        from isotrain.tasks.video.backbones import SIZES
        from isotrain.tasks.video.wan.pipeline import is_pipeline

        if exported is not None:
            return "video" if (exported / "config.json").is_file() else "wan"
        if config.model.name not in (None, *SIZES) and is_pipeline(config.model):
            return "wan"
    return config.task
