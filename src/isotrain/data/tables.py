"""Reads users' files as rows. Text arrives as it was written, and each row knows where it came from."""

import codecs
import csv
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from isotrain.errors import UserError, brief
from isotrain.terminal import log

# How far down a table's header may stand, below titles and notes.
_HEADER_SEARCH_ROWS = 20


@dataclass(frozen=True)
class Row:
    """`values` holds the wanted columns, under their plain names; `columns` is every name, as written."""

    place: str
    values: Mapping[str, Any]
    columns: Collection[str]

    def error(self, field: str, problem: str) -> UserError:
        return UserError(f"{self.place}, field {field!r}: {problem}")

    def required(self, field: str) -> Any:
        if field not in self.values:
            raise self.error(field, f"missing (this row has: {', '.join(self.columns) or 'nothing'})")
        return self.values[field]

    def first_of(self, fields: Sequence[str]) -> str:
        """The first of these names for one thing that the row has."""
        if (found := next((field for field in fields if field in self.values), None)) is None:
            columns = ", ".join(self.columns) or "nothing"
            raise self.error(fields[0], f"missing, as are {', '.join(fields[1:])} (this row has: {columns})")
        return found

    def text(self, field: str) -> str:
        return self.checked_text(field, self.required(field))

    def checked_text(self, field: str, value: object) -> str:
        if isinstance(value, int) and not isinstance(value, bool):
            return str(value)  # an answer such as 42; a float has no one spelling
        if not isinstance(value, str):
            raise self.error(field, f"expected text, got {json.dumps(value, default=str)[:60]}")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.error(field, f"half of a surrogate pair at character {error.start + 1}") from None
        return value


def plain_name(column: str) -> str:
    return column.strip().casefold()


def make_row(place: str, record: object, wanted: Collection[str]) -> Row:
    if not isinstance(record, dict):
        raise UserError(f"{place}: expected an object with named fields, got {json.dumps(record)[:60]}")
    return Row(place, {name: record[column] for name, column in _select(place, record, wanted).items()}, list(record))


def _select(place: str, columns: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    selected: dict[str, str] = {}
    for column in columns:
        if (name := plain_name(column)) in selected:
            raise UserError(f"{place}: two columns are named {name!r}")
        if name in wanted:
            selected[name] = column
    return selected


def read_file(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """The rows of a file. Only `wanted` columns are looked at, so no other can fail the load."""
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(f"{path}: unknown kind of file; the name must end in one of {', '.join(READERS)}")
    try:
        yield from reader(path, wanted)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise UserError(f"{path}: can't be read: {brief(error)}") from None


def _open_text(path: Path) -> TextIO:
    return path.open(encoding=_encoding(path), newline="")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return "utf-16"
        file.seek(0)
        first_bad, has_utf8 = None, False
        for number, line in enumerate(file, start=1):
            if not line.isascii():
                try:
                    line.decode()
                    has_utf8 = True
                except UnicodeDecodeError:
                    first_bad = first_bad or number
    if first_bad is None:
        return "utf-8-sig"
    if has_utf8:
        raise UserError(f"{path}, line {first_bad}: not valid UTF-8, unlike the rest of the file")
    log.warning(f"{path} is not UTF-8 (line {first_bad}); reading it as Windows-1252")
    return "cp1252"


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line}: JSON that can't be read: {brief(error)}") from None


def _read_json(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """An array of objects or an object on each line, under either file ending."""
    with _open_text(path) as file:
        while (first := file.read(1)).isspace():
            pass
        file.seek(0)
        if first == "[":
            for number, record in enumerate(_parse_json(file.read(), path, 1), start=1):
                yield make_row(f"{path}, item {number}", record, wanted)
            return
        for number, line in enumerate(file, start=1):
            if line.strip():
                yield make_row(f"{path}, line {number}", _parse_json(line.rstrip(), path, number), wanted)


def _find_header(file: TextIO, wanted: Collection[str]) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter: those that show the most wanted columns."""
    lines = [file.readline() for _ in range(_HEADER_SEARCH_ROWS)]
    file.seek(0)

    def score(choice: tuple[int, str]) -> tuple[int, bool, int, int]:
        cells = next(csv.reader([lines[choice[0]]], delimiter=choice[1]), [])
        found = {plain_name(cell).strip('"') for cell in cells} & set(wanted)
        return len(found), any(map(str.strip, cells)), -choice[0], len(cells)

    return max(((above, delimiter) for above in range(len(lines)) for delimiter in ",;\t|"), key=score)


def _read_csv(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    with _open_text(path) as file:
        above, delimiter = _find_header(file, wanted)
        skipped = [file.readline() for _ in range(above)]
        if any(line.strip() for line in skipped):
            log.warning(f"{path}: the header is on line {above + 1}; the lines above it are not data")
        reader = csv.reader(file, delimiter=delimiter, strict=True)
        line = above + 1
        try:
            header = next(reader, [])
            selected = {name: header.index(column) for name, column in _select(str(path), header, wanted).items()}
            needed = max(selected.values(), default=0) + 1
            line = above + reader.line_num + 1
            for cells in reader:
                place, line = f"{path}, line {line}", above + reader.line_num + 1
                if not any(cell.strip() for cell in cells):
                    continue
                if len(cells) < needed or any(cells[len(header) :]):
                    raise UserError(f"{place}: {len(cells)} fields, but the header has {len(header)}")
                yield Row(place, {name: cells[position] for name, position in selected.items()}, header)
        except csv.Error as error:
            raise UserError(f"{path}, line {line}: not valid CSV: {error}") from None


def _read_parquet(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    with pq.ParquetFile(path) as file:
        columns = file.schema_arrow.names
        batches = file.iter_batches(1024, columns=list(_select(str(path), columns, wanted).values()))
        yield from arrow_rows(str(path), batches, columns, wanted)


def arrow_rows(origin: str, batches: Any, columns: Collection[str], wanted: Collection[str]) -> Iterator[Row]:
    selected, number = _select(origin, columns, wanted), 0
    for batch in batches:
        values = {name: batch.column(column).to_pylist() for name, column in selected.items()}
        for position in range(batch.num_rows):
            number += 1
            yield Row(f"{origin}, row {number}", {name: cells[position] for name, cells in values.items()}, columns)


def _read_text(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    with _open_text(path) as file:
        yield Row(str(path), {"text": file.read()}, ["text"])


READERS: dict[str, Callable[[Path, Collection[str]], Iterator[Row]]] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
