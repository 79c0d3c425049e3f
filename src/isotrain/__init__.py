"""isotrain: the same run on any layout.

Only the names in `__all__` are public, here and in `config`, `lm` and `models`.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain.lazy import lazy_attributes
from isotrain.platforms import check_platform

if TYPE_CHECKING:
    from isotrain import config, lm, models
    from isotrain.commands.configure import load_config
    from isotrain.config.fields import ModelName, PathName, Section, Trait
    from isotrain.config.sections import TaskConfig
    from isotrain.data.examples import Draw, Examples
    from isotrain.errors import Stopped, TrainingError, UserError
    from isotrain.optim.rules import Update, UpdateRule
    from isotrain.task import Attachment, Task
    from isotrain.tasks.config import Config
    from isotrain.verdict import Verdict
    from isotrain.weights.submodel import Submodel, call_in_root

    ConfigSource = TaskConfig | Mapping[str, Any] | str
    OwnTask = Task | type[Task] | None

__all__ = [
    "Attachment",
    "Config",
    "Draw",
    "Examples",
    "ModelName",
    "PathName",
    "Section",
    "Stopped",
    "Submodel",
    "Task",
    "TaskConfig",
    "TrainingError",
    "Trait",
    "Update",
    "UpdateRule",
    "UserError",
    "Verdict",
    "call_in_root",
    "config",
    "lm",
    "load_config",
    "load_model",
    "models",
    "plan",
    "prepare",
    "train",
    "verify",
]

__getattr__ = lazy_attributes(
    __name__,
    {
        "Attachment": "isotrain.task",
        "Config": "isotrain.tasks.config",
        "Draw": "isotrain.data.examples",
        "Examples": "isotrain.data.examples",
        "ModelName": "isotrain.config.fields",
        "PathName": "isotrain.config.fields",
        "Section": "isotrain.config.fields",
        "Stopped": "isotrain.errors",
        "Submodel": "isotrain.weights.submodel",
        "Task": "isotrain.task",
        "TaskConfig": "isotrain.config.sections",
        "TrainingError": "isotrain.errors",
        "Trait": "isotrain.config.fields",
        "Update": "isotrain.optim.rules",
        "UpdateRule": "isotrain.optim.rules",
        "UserError": "isotrain.errors",
        "Verdict": "isotrain.verdict",
        "call_in_root": "isotrain.weights.submodel",
        "config": "isotrain.config",
        "lm": "isotrain.lm",
        "load_config": "isotrain.commands.configure",
        "models": "isotrain.models",
    },
)


def train(
    config: "ConfigSource", task: "OwnTask" = None, callback: Callable[[dict[str, Any]], object] | None = None
) -> dict[str, Any]:
    """Run a training, or resume it, and return its summary: the content of `summary.json`.

    `config` is a loaded config, or anything that `load_config` takes. `task` replaces the task that it names: a
    subclass of `Task`, or an instance of one. `callback` gets each line of `metrics.jsonl`, on rank 0. If it
    returns True, the run saves, writes its model and returns.
    """
    loaded = _before_torch(config, task)
    from isotrain.commands.train import train

    return train(loaded, task, callback)


def prepare(config: "ConfigSource", task: "OwnTask" = None) -> dict[str, Any]:
    """Fill the cache, as `isotrain prepare` does. Returns the run's `steps`, and each split's `examples` and `rows`."""
    loaded = _before_torch(config, task)
    from isotrain.commands.prepare import prepare

    return prepare(loaded, task)


def verify(config: "ConfigSource", task: "OwnTask" = None, steps: int = 3) -> "Verdict":
    """Compare the layout that this process is part of with one plain process. Print the result, and ask `passed`."""
    loaded = _before_torch(config, task)
    from isotrain.commands.verify import verify

    return verify(loaded, task, steps)


def plan(config: "ConfigSource", task: "OwnTask" = None, processes: int = 1, gpu: str | None = None) -> dict[str, Any]:
    """Forecast a run's memory, as `isotrain plan --json` does. Ask `fits` and `peak_bytes`.

    With a `gpu`, such as "h100", `config` has the best layout, and `estimates` the speed and the duration.
    """
    loaded = _before_torch(config, task)
    from isotrain.commands.plan import plan

    return plan(loaded, processes, task=task, gpu=gpu).facts


def load_model(folder: str | PathLike[str], overrides: Sequence[str] = ()) -> Callable[..., Any]:
    """A run's model, or an exported one, as a function that takes the options of `isotrain generate`.

    It answers one input, such as a prompt or a list of messages, or a list of inputs.
    """
    check_platform()
    from isotrain.commands.generate import load_model

    return load_model(Path(folder), overrides)


def _before_torch(config: "ConfigSource", task: "OwnTask") -> "TaskConfig":
    check_platform()
    from isotrain.commands.configure import load_config
    from isotrain.config.sections import TaskConfig
    from isotrain.memory.allocator import tune_allocator

    tune_allocator()
    if isinstance(config, TaskConfig):
        return config
    return load_config(config, task=task if task is None or isinstance(task, type) else type(task))
