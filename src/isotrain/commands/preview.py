"""`preview`: the data as the model will see it. No weights are loaded."""

from rich.text import Text

from isotrain.commands.data import choosing_validation_set, validation_names
from isotrain.commands.job import checked, logging_for, open_task
from isotrain.config.sections import Split, TaskConfig
from isotrain.data.run_data import validation_key
from isotrain.parallel.world import World
from isotrain.task import Task
from isotrain.terminal import printable, results


def preview(config: TaskConfig, count: int) -> None:
    with logging_for(config.task):
        task = open_task(checked(config), World())
        _show(task, "train", "train", count)
        for name in validation_names(getattr(task, "config", None)):
            with choosing_validation_set(task, name):
                _show(task, "validation", validation_key(name), count)


def _show(task: Task, split: Split, key: str, count: int) -> None:
    if (examples := task.examples(split)) is None:
        return
    results.rule(Text(f"data.{key}"))
    results.print(str(examples.rows))
    for warning, rows in examples.rows.warnings.items():
        results.print(printable(f"In {rows:,} of them, {warning}."))
    for problem in examples.rows.skipped:
        results.print(printable(f"Skipped {problem}"))
    for part in task.preview(examples, split, count):
        results.print(part)
