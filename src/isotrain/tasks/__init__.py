"""The built-in tasks."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.tasks.builtin import BuiltinTask

# What each task's extra installs.
_TASKS = {"text": [], "speech": ["av", "jiwer"], "video": ["av", "diffusers", "PIL"]}


def builtin_task(config: Config, exported: Path | None = None) -> BuiltinTask:
    """The task that the config names. With `exported`, its model is the one that a run wrote to that folder."""
    if config.task not in _TASKS:
        raise UserError(f"task: expected {' or '.join(map(repr, _TASKS))}, got {config.task!r}")
    if missing := [package for package in _TASKS[config.task] if find_spec(package) is None]:
        raise UserError(f"task: {config.task} needs {', '.join(missing)}; run: pip install 'isotrain[{config.task}]'")
    if idle := [key for key, changed in config.foreign_keys().items() if changed]:
        raise UserError(f"{idle[0]}: has no meaning for task {config.task}; leave it out, or change the task")
    family = _family(config, exported)
    home = f"{__name__}.{config.task}{f'.{family}' * (family != config.task)}.task"
    task: Callable[[Config, Path | None], BuiltinTask] = getattr(import_module(home), f"{family.title()}Task")
    return task(config, exported)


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
