"""The built-in tasks."""

from pathlib import Path

from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.tasks.builtin import BuiltinTask


def builtin_task(config: Config, exported: Path | None = None) -> BuiltinTask:
    """The task that the config names. With `exported`, its model is the one that a run wrote to that folder."""
    if config.task == "text":
        from isotrain.tasks.text.task import TextTask

        return TextTask(config, exported)
    raise UserError(f"task: expected 'text', got {config.task!r}")
