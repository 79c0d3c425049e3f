"""From a YAML file, a recipe's name or a mapping, plus overrides, to a checked config. It imports no torch."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from isotrain import recipes
from isotrain.config.deepspeed import add_deepspeed
from isotrain.config.fields import Tree
from isotrain.config.loading import anchor_paths, apply_overrides, parse_overrides, read_tree
from isotrain.config.parts import NamedModel
from isotrain.config.sections import TaskConfig
from isotrain.config.validation import validate
from isotrain.config.yaml_text import dump_yaml
from isotrain.errors import UserError
from isotrain.tasks.builtin import BUILTIN, Builtin
from isotrain.tasks.config import Config
from isotrain.tasks.custom import anchored_task, load_task_class
from isotrain.tasks.user_code import names_a_file

if TYPE_CHECKING:
    from isotrain.task import Task


def load_config(
    source: str | os.PathLike[str] | Mapping[str, object],
    overrides: Sequence[str] = (),
    deepspeed: str | os.PathLike[str] | None = None,
    processes: int | None = None,
    task: "type[Task] | None" = None,
) -> Config:
    """Read and check a config. `overrides` are `key=value` strings, as on the command line.

    `deepspeed` names a DeepSpeed config to add. Its batch size may depend on `processes`, by default torchrun's count.
    For a task with a `config_class`, given here or as `task: FILE.py:Class`, the result is of that class.
    """
    folder = None
    if isinstance(source, Mapping):
        tree: Tree = copy.deepcopy(dict(source))
    else:
        path = _locate(os.fspath(source))
        tree, folder = read_tree(path), path.parent
        tree.setdefault("output", f"runs/{path.stem}")

    # The task comes first, since it says which settings there are.
    parsed = parse_overrides(overrides)
    if folder is not None and names_a_file(tree.get("task")):
        tree["task"] = anchored_task(tree["task"], folder)
    apply_overrides(tree, [(key, value) for key, value in parsed if key == "task"], TaskConfig)
    if task is None and names_a_file(tree.get("task")):
        tree["task"] = anchored_task(tree["task"], Path.cwd())
        task = load_task_class(tree["task"])
    config_class = config_class_of(task)

    if folder is not None:
        anchor_paths(tree, folder, config_class)
    apply_overrides(tree, [(key, value) for key, value in parsed if key != "task"], config_class)
    if deepspeed is not None:
        add_deepspeed(tree, Path(deepspeed), processes)
    anchor_paths(tree, Path.cwd(), config_class)
    return cast(Config, validate(config_class, tree))


def config_class_of(task: "type[Task] | None") -> type[TaskConfig]:
    """The class that a config is loaded into. A built-in task, which is None here, narrows that when it starts."""
    return Config if task is None or task.config_class is None else task.config_class


def _locate(name: str) -> Path:
    if os.path.isfile(os.path.expanduser(name)):  # noqa: PTH111, PTH113 (the Path forms raise on odd names)
        return Path(name).expanduser()
    known = recipes.available()
    if name in known:
        return known[name]
    raise UserError(f"{name}: no such config file or recipe (recipes: {', '.join(known)})")


def with_layers(config: TaskConfig, layers: int) -> TaskConfig:
    """For `verify --layers`."""
    if not isinstance(config.model, NamedModel):
        raise UserError("--layers: the task has no model.overrides, through which to set the number of layers")
    field = BUILTIN[config.task].layers_field if config.task in BUILTIN else Builtin._field_defaults["layers_field"]
    return config.replace(model=config.model.replace(overrides=vars(config.model)["overrides"] | {field: layers}))


def write_translation(deepspeed: Path, processes: int, target: Path) -> None:
    """A config to edit, with the settings of a DeepSpeed config."""
    tree: Tree = {"task": Config().task, "model": {"name": None}, "data": {"train": None}}
    add_deepspeed(tree, deepspeed, processes)
    validate(Config, tree)
    try:
        with target.open("x", encoding="utf-8") as file:
            file.write("# From a DeepSpeed config. Fill in model.name and data.train.\n")
            file.write(dump_yaml({key: value for key, value in tree.items() if value}))
    except OSError as error:
        raise UserError(f"can't write {target}: {error.strerror}") from None
