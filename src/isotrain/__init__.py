"""isotrain: the same run on any layout. Only the names in `__all__` are public."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain.platforms import check_platform

if TYPE_CHECKING:
    from isotrain import models
    from isotrain.config import Config
    from isotrain.config_file import load_config
    from isotrain.data.examples import Draw, Examples
    from isotrain.errors import Stopped, TrainingError, UserError
    from isotrain.parallel.verdict import Verdict
    from isotrain.task import Attachment, Task

__all__ = [
    "Attachment",
    "Config",
    "Draw",
    "Examples",
    "Stopped",
    "Task",
    "TrainingError",
    "UserError",
    "Verdict",
    "load_config",
    "load_model",
    "models",
    "plan",
    "train",
    "verify",
]

# Imported on first use, so that `--help` is quick and the allocator is set before torch loads.
_HOMES = {
    "Attachment": "task",
    "Config": "config",
    "Draw": "data.examples",
    "Examples": "data.examples",
    "Stopped": "errors",
    "Task": "task",
    "TrainingError": "errors",
    "UserError": "errors",
    "Verdict": "parallel.verdict",
    "load_config": "config_file",
}


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("isotrain.models")
    if name in _HOMES:
        return getattr(import_module(f"isotrain.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'isotrain' has no attribute {name!r}")


def train(config: "Config | Mapping[str, Any] | str", task: "Task | None" = None) -> dict[str, Any]:
    """Run a training, or resume it, and return its summary: the content of `summary.json`.

    `config` is a `Config` or anything that `load_config` takes. `task` replaces the built-in task that it names.
    """
    checked = _before_torch(config)
    from isotrain.commands.train import train

    return train(checked, task)


def verify(config: "Config | Mapping[str, Any] | str", task: "Task | None" = None, steps: int = 3) -> "Verdict":
    """Compare the layout that this process is part of with one plain process. Print the result, and ask `passed`."""
    checked = _before_torch(config)
    from isotrain.commands.verify import verify

    return verify(checked, task, steps)


def plan(config: "Config | Mapping[str, Any] | str", task: "Task | None" = None, processes: int = 1) -> dict[str, Any]:
    """Forecast a run's memory, as `isotrain plan --json` does. Ask `fits` and `peak_bytes`."""
    checked = _before_torch(config)
    from isotrain.commands.plan import plan

    return plan(checked, processes, task=task).facts


def load_model(folder: str | PathLike[str], overrides: Sequence[str] = ()) -> Callable[..., str]:
    """A run's model, or an exported one, as a function that takes one input and the options of `isotrain generate`."""
    check_platform()
    from isotrain.commands.trained import load_model

    return load_model(Path(folder), overrides)


def _before_torch(config: "Config | Mapping[str, Any] | str") -> "Config":
    check_platform()
    from isotrain.config import Config
    from isotrain.config_file import load_config
    from isotrain.memory.allocator import tune_allocator

    tune_allocator()
    return config if isinstance(config, Config) else load_config(config)
