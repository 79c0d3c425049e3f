"""A user's own task: loading it from `FILE.py:Class`, and finding the settings that it ignores."""

import inspect
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

from isotrain.config.loading import anchored_path
from isotrain.config.sections import TaskConfig
from isotrain.errors import UserError, suggest
from isotrain.tasks.config import Config, RecordsReads
from isotrain.tasks.user_code import import_file
from isotrain.terminal import log

if TYPE_CHECKING:
    from isotrain.task import Task


def anchored_task(task: str, folder: Path) -> str:
    """With an absolute path, if the file exists under `folder`."""
    file, _, name = task.rpartition(":")
    return f"{anchored_path(file, folder)}:{name}" if file.endswith(".py") else task


def load_task_class(task: str) -> "type[Task]":
    """This runs the file, so call it only for a name from the user's own config or command line."""
    from isotrain.task import Task

    file, _, name = task.rpartition(":")
    if task.endswith(".py") or not name:
        raise UserError(f"task: {task} names no class; write it as FILE.py:Class")
    module = import_file(Path(file), "task")
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, Task)):
        classes = [each for each in vars(module).values() if isinstance(each, type) and issubclass(each, Task)]
        names = [each.__name__ for each in classes if each.__module__ == module.__name__]
        hint = suggest(name, names) or (f"; it has {', '.join(names)}" if names else "")
        raise UserError(f"task: {file} has no subclass of isotrain.Task named {name}{hint}")
    if inspect.isabstract(found):
        raise UserError(f"task: {name} in {file} has to define {' and '.join(sorted(found.__abstractmethods__))}")
    if found.config_class is not None and not issubclass(found.config_class, TaskConfig):
        raise UserError(f"task: the config_class of {name} has to be a subclass of isotrain.TaskConfig")
    return found


def unread_keys(task: "Task", configs: Sequence[object]) -> list[str]:
    """The changed keys that isotrain leaves to a task without a `config_class`, and that nobody has read so far.

    `configs` are those that the task may have been given. The first is the one that the run was started with.
    """
    given = configs[0]
    if task.config_class is not None or not isinstance(given, Config):
        return []
    changed = [key for key, is_changed in given.replace(task="").foreign_keys().items() if is_changed]

    def is_read(key: str) -> bool:
        section, name = key.split(".")
        sections = [getattr(config, section, None) for config in configs]
        return any(isinstance(each, RecordsReads) and each.has_been_read(name) for each in sections)

    return [key for key in changed if not is_read(key)]


def refuse_unread_keys(task: "Task", keys: Sequence[str]) -> None:
    """A method such as `samples` may still read a key later. If the task's code names it, it only gets a warning."""
    names = _attribute_names(type(task))
    for key in keys:
        if "model_dump" not in names and not names.issuperset(key.split(".")):
            raise UserError(f"{key}: {task.describe()} doesn't read it; leave it out, or declare it in a config_class")
        log.warning(f"{key}: {task.describe()} hasn't read it so far. It has an effect only if a later step does.")


def _attribute_names(task_class: type) -> set[str]:
    """Those that the user's methods use, and the functions and classes of the same file that they refer to."""
    names: set[str] = set()
    seen: list[Any] = []
    pending: list[Any] = [each for each in task_class.__mro__ if not each.__module__.startswith("isotrain.")]
    while pending:
        found = pending.pop()
        if any(found is each for each in seen):
            continue
        seen.append(found)
        if inspect.isclass(found):
            pending += vars(found).values()
        elif isinstance(found, property):
            pending.append(found.fget)
        elif isinstance(found, cached_property):
            pending.append(found.func)
        elif isinstance(found, staticmethod | classmethod):
            pending.append(found.__func__)
        elif inspect.isfunction(found):
            function = inspect.unwrap(found)
            used = set(_names_in(function.__code__))
            names |= used
            referred = [function.__globals__[name] for name in used & function.__globals__.keys()]
            pending += [each for each in referred if getattr(each, "__module__", None) == function.__module__]
    return names


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
