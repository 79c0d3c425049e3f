"""From a config to a job: its task, the task's own config, and its data. All ranks get the same."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TypeVar

from isotrain.commands.data import list_data, main_process_first
from isotrain.config.sections import TaskConfig
from isotrain.config.unsupported import refusal
from isotrain.config.validation import convert
from isotrain.data.run_data import RunData
from isotrain.engine.plan import Plan
from isotrain.errors import UserError
from isotrain.hub.location import Hub, hub_references
from isotrain.parallel.world import World
from isotrain.run.logs import logging_session
from isotrain.task import Task
from isotrain.tasks.builtin import BUILTIN, builtin_class
from isotrain.tasks.config import Config
from isotrain.tasks.custom import load_task_class, refuse_unread_keys, unread_keys
from isotrain.tasks.user_code import names_a_file

C = TypeVar("C", bound=TaskConfig)
#: What a caller may pass in the place of the task that the config names.
OwnTask = Task | type[Task] | None


@dataclass(frozen=True)
class Job:
    task: Task
    #: Checked, and with the task's defaults filled in. It may still say `auto`; a `Plan` has those choices.
    config: TaskConfig
    data: RunData
    is_builtin: bool
    #: As the caller passed it. A task of the caller's may have read from it.
    original: TaskConfig

    def recorded_config(self, plan: Plan) -> TaskConfig:
        """What the run folder keeps: a config that gives this very run again."""
        config = with_commits(plan.written_into(self.config), self.task.hub_commits)
        if config.train.steps is None and config.train.epochs is None and config.train.tokens is None:
            return config.replace(train=config.train.replace(epochs=1))
        return config

    def check_keys_are_read(self) -> None:
        """Call this once the task has built its model, and its examples are prepared."""
        configs = [self.config, self.original, getattr(self.task, "config", None)]
        if unread_keys(self.task, configs):
            self.data.training.sketch(self.data.order.draws(1)[:1])  # a key may be read only when a batch is made
            refuse_unread_keys(self.task, unread_keys(self.task, configs))


def checked(config: C) -> C:
    """A copy. Values that were assigned after loading are checked as those in a file are."""
    return convert(config, type(config), reader="")


def with_commits(config: C, commits: Mapping[str, str]) -> C:
    return config.replace(model=config.model.replace(commits=dict(commits)))


@contextmanager
def logging_for(task_name: str, quiet: bool = False) -> Iterator[Callable[[Path], None]]:
    with logging_session(BUILTIN[task_name].packages if task_name in BUILTIN else (), quiet) as log_to:
        yield log_to


def task_class(config: TaskConfig, hub: Hub, exported: Path | None = None) -> type[Task]:
    """The class that the config names. With `exported`, the one that has written that folder."""
    if names_a_file(config.task):
        return load_task_class(config.task)
    if config.task not in BUILTIN:
        expected = f"task: expected {', '.join(BUILTIN)} or FILE.py:Class, got {config.task!r}"
        raise UserError(refusal("task", config.task) or expected)
    return builtin_class(config if isinstance(config, Config) else convert(config, Config, ""), hub, exported)


def open_task(config: TaskConfig, world: World, given: type[Task] | None = None) -> Task:
    """Make the task of the `given` class, or else the one that the config names."""
    commits = dict(config.model.commits)

    def make() -> Task:
        hub = Hub(commits)
        chosen = given or task_class(config, hub)
        task = chosen(with_commits(config, hub.commits))
        commits.update(task.hub_commits)
        return task

    if hub_references(config.model_dump(), type(config)):  # only rank 0 then asks the hub which commits they are
        return main_process_first(make, world, commits)
    return make()


def open_job(
    original: TaskConfig,
    world: World,
    given: OwnTask = None,
    config: TaskConfig | None = None,
    first_day: str | None = None,
) -> Job:
    """`config` is a checked copy of the caller's `original`. No encoder runs yet, and no weight is loaded."""
    config = config or checked(original)
    is_builtin = given is None and config.task in BUILTIN
    if isinstance(given, Task):
        task = given
        if task.config_class is not None and task.given_config != original:
            raise UserError(f"{task.describe()} has another config, or it has changed since; pass the task's class")
        task.hub_commits.update(config.model.commits | task.hub_commits)
    else:
        task = open_task(config, world, given)
    task.world, task.first_day = world, world.on_main(lambda: first_day or date.today().isoformat())
    data = list_data(task, config if task.config_class is None else task.config, world)
    if task.config_class is not None:  # again, since listing the data may have filled in more
        config = task.config
    names_no_task = config.task in (Config().task, TaskConfig().task)
    if given is not None and names_no_task:
        config = config.replace(task=type(task).__name__)
    return Job(task, config, data, is_builtin, original)
