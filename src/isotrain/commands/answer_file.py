"""`generate --input`: answers every row of a table, and writes the rows back with their outputs."""

import base64
import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from isotrain.commands.generate import opened_generator
from isotrain.commands.generator import Generator
from isotrain.commands.trained import Trained
from isotrain.config.loading import parse_overrides
from isotrain.config.parts import TableData
from isotrain.data.inputs import InputRow, read_inputs
from isotrain.data.rows import BadRow, listed, plain_name
from isotrain.errors import UserError, suggest
from isotrain.terminal import log, with_progress

_OUTPUT, _EARLIER_OUTPUT = "output", "original_output"


def answer_file(trained: Trained, source: str, target: Path | None, options: Mapping[str, Any]) -> None:
    """Without a `target`, the rows go to standard output."""
    if target is not None and target.suffix != ".jsonl":
        raise UserError(f"--out: with --input, expected a name that ends in .jsonl, got {target}")
    if target is not None and target.exists() and Path(source).exists() and target.samefile(source):
        raise UserError(f"--out: {target} is the input; choose another name")
    with opened_generator(trained) as generator:
        named = _columns_named_for_input(generator, trained.overrides)
        rows = _read(generator, source)
        _check_has_columns(rows, named)
        if any(_OUTPUT in row.columns for row in rows):
            log.info(f"The input has a column {_OUTPUT} of its own. It is kept as {_EARLIER_OUTPUT}.")
        answers = generator.answers([row.question.request for row in rows], options)
        if not trained.world.is_main:
            list(answers)
            return
        with _writing(target) as file:
            for row, answer in zip(rows, with_progress(answers, len(rows), "Answered"), strict=True):
                print(json.dumps(_plain(_with_output(row.columns, answer)), ensure_ascii=False), file=file, flush=True)
        if target is not None:
            log.info(f"{len(rows):,} rows with their outputs are in {target}")


def _read(generator: Generator, source: str) -> list[InputRow]:
    """All of them, so that a bad one is found before any is answered."""
    config, rows = generator.engine.config, []
    settings = config.data if isinstance(config.data, TableData) else TableData()
    settings = settings.replace(train=None, holdout=None, validation=source)
    if Path(source).is_dir() and hasattr(settings, "folder"):
        settings = settings.replace(folder=None)
    try:
        for row in read_inputs(settings, config.seed, generator.task.input_format()):
            if isinstance(row, BadRow):
                raise row
            rows.append(row)
    except UserError as error:
        raise UserError(str(error).replace("data.validation", "--input")) from None
    if not rows:
        raise UserError(f"--input: {source} has no rows")
    return rows


def _columns_named_for_input(generator: Generator, overrides: Sequence[str]) -> dict[str, str]:
    """Those on the command line. The run's own `data.columns` may have an answer, which this table needn't have."""
    keys, fields = dict(parse_overrides(overrides)), generator.task.input_format().fields
    columns = getattr(generator.engine.config.data, "columns", {})
    named = {ours: theirs for ours, theirs in columns.items() if keys.keys() & {"data.columns", f"data.columns.{ours}"}}
    if unknown := [ours for ours in named if ours not in fields]:
        raise UserError(f"data.columns.{unknown[0]}: the task reads no such field{suggest(unknown[0], fields)}")
    return named


def _check_has_columns(rows: Sequence[InputRow], named: Mapping[str, str]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row.columns))
    for ours, theirs in named.items():
        if {plain_name(theirs), plain_name(theirs).partition(".")[0]}.isdisjoint(map(plain_name, columns)):
            raise UserError(f"data.columns.{ours}: the input has no {theirs!r}; it has {listed(columns)}")


@contextmanager
def _writing(target: Path | None) -> Iterator[TextIO]:
    """An earlier file is replaced only by a whole one. What has been answered before an error is kept."""
    if target is None:
        yield sys.stdout
        return
    unfinished = target.with_name(f"{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        unfinished.replace(target)
    except OSError as error:
        raise UserError(f"--out: can't write {target}: {error.strerror}") from None
    finally:
        if unfinished.is_file() and unfinished.stat().st_size:
            log.warning(f"The rows that were answered so far are in {unfinished}")
        elif unfinished.is_file():
            unfinished.unlink()


def _with_output(columns: Mapping[str, Any], answer: Any) -> dict[str, Any]:
    kept_as = _EARLIER_OUTPUT
    while kept_as in columns:
        kept_as = f"original_{kept_as}"
    return {kept_as if name == _OUTPUT else name: value for name, value in columns.items()} | {_OUTPUT: answer}


def _plain(value: Any) -> Any:
    """As JSON can hold it. Bytes, such as a picture's, are written in base64."""
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
