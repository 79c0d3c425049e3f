"""`preview`: the data as the model will see it. No weights are loaded."""

from typing import get_args

from rich.text import Text

from isotrain.config import Config, Split
from isotrain.run.logs import logging_session
from isotrain.tasks import builtin_task
from isotrain.terminal import printable, results


def preview(config: Config, count: int) -> None:
    with logging_session(config.task):
        task = builtin_task(config)
        for split in get_args(Split):
            if (examples := task.examples(split)) is not None:
                results.rule(Text(f"data.{split}"))
                results.print(str(examples.rows))
                for problem in examples.rows.skipped:
                    results.print(printable(f"Skipped {problem}"))
                for part in task.preview(examples, split, count):
                    results.print(part)
