"""The built-in tasks."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.tasks.builtin import BuiltinTask

# Each task's class, and what its extra installs.
_TASKS = {
    "text": ("TextTask", []),
    "speech": ("SpeechTask", ["av", "jiwer"]),
    "video": ("VideoTask", ["av", "diffusers", "PIL"]),
}


def builtin_task(config: Config, exported: Path | None = None) -> BuiltinTask:
    """The task that the config names. With `exported`, its model is the one that a run wrote to that folder."""
    if config.task not in _TASKS:
        raise UserError(f"task: expected {' or '.join(map(repr, _TASKS))}, got {config.task!r}")
    name, packages = _TASKS[config.task]
    if missing := [package for package in packages if find_spec(package) is None]:
        raise UserError(f"task: {config.task} needs {', '.join(missing)}; run: pip install 'isotrain[{config.task}]'")
    if idle := [key for key, changed in config.foreign_keys().items() if changed]:
        raise UserError(f"{idle[0]}: has no meaning for task {config.task}; leave it out, or change the task")
    task: Callable[[Config, Path | None], BuiltinTask] = getattr(import_module(f"{__name__}.{config.task}.task"), name)
    return task(config, exported)
