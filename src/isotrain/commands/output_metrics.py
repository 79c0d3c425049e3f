"""`eval.metrics`: the model answers a validation set's rows, and functions judge its outputs."""

import json
import math
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from isotrain.commands.generator import Generator
from isotrain.commands.text_metrics import BUILTIN_METRICS
from isotrain.config.parts import SyntheticData, TableData
from isotrain.config.sections import TaskConfig
from isotrain.data.inputs import InputRow, read_inputs
from isotrain.data.rows import BadRow
from isotrain.data.run_data import validation_key
from isotrain.engine.engine import Engine
from isotrain.errors import TrainingError, UserError, suggest
from isotrain.task import Task
from isotrain.tasks.user_code import names_a_file
from isotrain.tasks.user_functions import (
    ARGUMENTS,
    TrainerState,
    UserFunction,
    accepted,
    as_completion,
    check_signature,
    describe_failure,
    load_function,
    start_call,
)
from isotrain.terminal import log, with_progress

_KEY = "eval.metrics"
_ARGUMENTS = (*ARGUMENTS, "references")


class Judged(NamedTuple):
    metrics: dict[str, float]
    #: For each row: its prompt, its reference, the model's output, and what the functions made of it.
    lines: list[dict[str, Any]]

    def write(self, path: Path) -> None:
        text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in self.lines)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")


class OutputMetrics:
    """Making one checks the functions against the data, and needs no model."""

    def __init__(self, task: Task, config: TaskConfig, set_names: Sequence[str]) -> None:
        self._task, sources = task, _sources_to_run(task, config)
        self._builtins = [source for source in sources if source in BUILTIN_METRICS]
        self._functions: dict[str, UserFunction] = {}
        for source in sources:
            if source not in BUILTIN_METRICS:
                if (name := source.rpartition(":")[2]) in [*self._functions, *self._builtins]:
                    raise UserError(f"{_KEY}: two are called {name}; rename one")
                self._functions[name] = load_function(source, _KEY)
        if sources and not set_names:
            raise UserError(f"{_KEY}: the run has no validation data; add data.validation=FILE or data.holdout=0.1")
        self._rows = {name: self._read(config, name) for name in (set_names if sources else [])}

    def _read(self, config: TaskConfig, set_name: str) -> list[InputRow]:
        settings, key = config.data, f"data.{validation_key(set_name)}"
        if isinstance(settings, TableData) and isinstance(settings.validation, dict):
            settings = settings.replace(validation=settings.validation[set_name])
        if not isinstance(settings, TableData) or isinstance(settings.source("validation"), SyntheticData | None):
            raise UserError(f"{_KEY}: it needs validation data that is a table, with prompts to answer")
        found = list(read_inputs(settings, config.seed, self._task.input_format()))
        rows = [row for row in found if isinstance(row, InputRow) and (row.question.reference or not self._builtins)]
        problems = [str(row) for row in found if isinstance(row, BadRow)]
        reason = problems[0] if problems else "they have no answer to compare with"
        if not rows:
            raise UserError(f"{_KEY}: no row of {key} can be judged: {reason}")
        if len(rows) < len(found):
            log.warning(f"{_KEY}: leaving out {len(found) - len(rows):,} of the {len(found):,} rows of {key}: {reason}")
        columns = _column_names(rows)
        for name, function in self._functions.items():
            if hidden := [column for column in accepted(function, dict.fromkeys(columns)) if column in _ARGUMENTS]:
                raise UserError(f"{_KEY}: {name} gets {hidden[0]} from isotrain, so rename that column of {key}")
            check_signature(function, [*_ARGUMENTS, *columns], f"{_KEY}: {name}", key)
        return rows

    def judge(self, engine: Engine, set_name: str, limit: int | None = None) -> Judged | None:
        """Every rank calls this. The functions run on rank 0 alone, so they see the same call on any layout."""
        if not self._rows:
            return None
        generator, rows = Generator(engine), self._rows[set_name][:limit]
        options = {"max_new_tokens": getattr(engine.config.eval, "max_new_tokens", None)}
        answers = generator.answers([row.question.request for row in rows], options)
        outputs = list(map(str, with_progress(answers, len(rows), "Evaluating: answered")))
        columns = _column_names(self._rows[set_name])
        return engine.world.on_main(lambda: self._score(rows, columns, outputs, TrainerState(*engine.progress)))

    def _score(self, rows: list[InputRow], columns: list[str], outputs: list[str], state: TrainerState) -> Judged:
        questions, metrics = [row.question for row in rows], dict[str, float]()
        lines = [
            {"prompt": question.prompt, "reference": question.reference, "output": output}
            for question, output in zip(questions, outputs, strict=True)
        ]
        for name in self._builtins:
            metrics |= BUILTIN_METRICS[name].compute(outputs, [question.reference or "" for question in questions])
        logged: dict[str, list[float]] = defaultdict(list)

        def log_extra(column: str, values: Sequence[object]) -> None:
            for line, value in zip(lines, values, strict=True):
                line[str(column)] = value

        arguments = {name: [row.columns.get(name) for row in rows] for name in columns} | {
            "prompts": [question.prompt for question in questions],
            "completions": [
                as_completion(question.prompt, output) for question, output in zip(questions, outputs, strict=True)
            ],
            "references": [question.reference for question in questions],
            "completion_ids": list(map(self._task.output_ids, outputs)),
        }
        helpers = {
            "trainer_state": state,
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": log_extra,
        }
        for name, function in self._functions.items():
            try:
                result = start_call(function, arguments, helpers)()
            except Exception as error:
                log.debug(f"The metric {name} has raised an error:", exc_info=True)
                raise TrainingError(f"The metric {name} failed: {describe_failure(error)}") from error
            for own_name, value in result.items() if isinstance(result, Mapping) else [(name, result)]:
                _add_metric(metrics, str(own_name), _number(name, value, len(rows)))
                if isinstance(value, list | tuple):
                    log_extra(own_name, value)
        for name, values in logged.items():
            _add_metric(metrics, name, fmean(values))
        return Judged(metrics, lines)


def _add_metric(metrics: dict[str, float], name: str, value: float) -> None:
    if name in metrics:
        raise TrainingError(f"{_KEY}: two metrics are called {name}; rename one")
    metrics[name] = value


def _sources_to_run(task: Task, config: TaskConfig) -> list[str]:
    sources = list(dict.fromkeys(config.eval.metrics))
    if sources and (not task.writes_text or type(task).generate is Task.generate):
        raise UserError(f"{_KEY}: {task.describe()} generates no text to judge; leave it out")
    for source in sources:
        if source not in BUILTIN_METRICS and not names_a_file(source):
            hint = suggest(source, BUILTIN_METRICS) or f". Those are {', '.join(BUILTIN_METRICS)}"
            raise UserError(f"{_KEY}: {source} is no FILE.py:function, and no built-in metric{hint}")
        if source in BUILTIN_METRICS and (package := BUILTIN_METRICS[source].package) and find_spec(package) is None:
            raise UserError(f"{_KEY}: {source} needs {package}; run: pip install 'isotrain[metrics]'")
    if task.trained_config is not None and _KEY not in task.overridden_keys and any(map(names_a_file, sources)):
        log.warning(
            f"{_KEY}: leaving out your own functions, whose code is run only if you name it. "
            f"To run them, add {shlex.quote(f'{_KEY}={json.dumps(sources)}')}"
        )
        return [source for source in sources if source in BUILTIN_METRICS]
    return sources


def _column_names(rows: Sequence[InputRow]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.columns))


def _number(function: str, result: Any, count: int) -> float:
    """A number for the whole set, or the mean of one for each row. A row's None leaves it out."""
    result = result.tolist() if hasattr(result, "tolist") else result
    values = result if isinstance(result, list | tuple) and len(result) == count else [result]
    values = [each.item() if hasattr(each, "dtype") else each for each in values]
    if result is None or not all(isinstance(each, Real | None) for each in values):
        raise TrainingError(
            f"The metric {function} returned {repr(result)[:60]} for {count} outputs; it has to return a number, "
            "a list with a number or None for each output, or a dict of those"
        )
    known = [float(each) for each in values if each is not None]
    return fmean(known) if known else math.nan
