"""A loaded model that answers inputs in batches: for `generate`, `chat`, `load_model` and `eval.metrics`."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from isotrain.data.inputs import Request
from isotrain.data.tables import is_table
from isotrain.engine.engine import Engine
from isotrain.errors import UserError
from isotrain.randomness.keys import derive, seeded
from isotrain.task import Task

# Inputs are handed to the task this many at a time, for each process. A GPU needs more to be busy.
_INPUTS_AT_ONCE = {"cpu": 64, "cuda": 512}


class Generator:
    """A model, loaded once."""

    def __init__(self, engine: Engine) -> None:
        self.task, self.engine, self._answered = engine.task, engine, 0

    def __call__(self, given: Any, **options: Any) -> Any:
        """The answer to one input, the name of the file that holds it, or its score. For a list of inputs, a list.

        A list of messages is one input. `options` are those of `isotrain generate`, such as `max_new_tokens`. None
        stands for the default.
        """
        is_list = isinstance(given, list | tuple) and not isinstance(given, self.task.other_inputs)
        if is_list and not _is_conversation(given):
            return list(self.answers([Request(self._checked(each)) for each in given], options))
        [answer] = self.answers([Request(self._checked(given))], options)
        return answer

    def _checked(self, given: Any) -> Any:
        task = self.task
        if isinstance(given, os.PathLike):
            if not task.takes_files:
                raise UserError(
                    f"{task.describe()} takes a prompt, and {given} is a path; read the file, and pass that"
                )
            return os.fspath(given)
        if not isinstance(given, (str, *task.other_inputs)) and not (
            task.takes_conversations and _is_conversation(given)
        ):
            raise UserError(f"{task.describe()} takes a string, and not a {type(given).__name__}")
        return given

    def accepts(self, option: str) -> bool:
        parameters = inspect.signature(self.task.generate).parameters.values()
        return any(
            each.kind is each.VAR_KEYWORD or (each.kind is each.KEYWORD_ONLY and each.name == option)
            for each in parameters
        )

    def answers(self, requests: Sequence[Request], options: Mapping[str, Any]) -> Iterator[Any]:
        """In batches. An option that is given here wins over a request's own."""
        options = {name: value for name, value in options.items() if value is not None}
        seed, first_key = self.engine.config.seed, self._answered
        if "seed" in options and self.accepts("top_p") and not self.accepts("seed"):
            seed, first_key = options.pop("seed"), 0
        for name in options:
            if not self.accepts(name):
                raise UserError(f"--{name.replace('_', '-')}: has no meaning for {self.task.describe()}")
        if "stream" in options and len(requests) > 1:
            raise UserError("stream: it takes one input at a time")
        numbered = [
            Request(
                each.given, {**each.options, **options}, self._answered + n, derive(seed, "generate", first_key + n)
            )
            for n, each in enumerate(requests)
        ]
        self._answered += len(requests)
        at_once = (
            _INPUTS_AT_ONCE[self.engine.device.type] * self.engine.world.size if answers_in_batches(self.task) else 1
        )
        for start in range(0, len(numbered), at_once):
            with self.engine.inference(), seeded(numbered[start].key):
                answers = self.task.generate_batch(self.engine.model, numbered[start : start + at_once])
            yield from answers

    def check_is_no_table(self, argument: str) -> None:
        """For an input that the command line gives without `--prompt`."""
        is_there = os.path.exists(argument)  # noqa: PTH110 (the Path form raises on a long name)
        names_table = len(argument) < 256 and " " not in argument and is_table(Path(argument))
        is_for_own_task = self.task.takes_files and not answers_in_batches(self.task)
        if not is_for_own_task and (names_table or (is_there and not self.task.takes_files) or os.path.isdir(argument)):  # noqa: PTH112
            as_text = (
                "" if self.task.takes_files else " To take this name itself as the prompt, put --prompt before it."
            )
            raise UserError(f"{argument} names a file or folder. To answer what it holds: --input {argument}.{as_text}")


def _is_conversation(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and all(isinstance(each, Mapping) for each in given)


def answers_in_batches(task: Task) -> bool:
    return type(task).generate_batch is not Task.generate_batch
