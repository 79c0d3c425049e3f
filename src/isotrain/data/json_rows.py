"""JSON as rows, whatever the file's ending says: an object on each line, an array, or objects one after another."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from isotrain import limits
from isotrain.data.json_values import DECODER, JsonObject, json_problem, parse_json, within_depth
from isotrain.data.rows import TOO_LONG, BadRow, Dialect, Row, plain_name, select, shown
from isotrain.data.streams import PIECE, lines, lines_of_span, texts
from isotrain.errors import UserError

JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
# With the comments and the code fence that text from a chat or a README comes with.
_SPACE = re.compile(r"(?:\s+|```\w*|//[^\r\n]*[\r\n])*+")
_WRAPPERS = ("data", "rows", "examples", "items")
_OPENS_ROWS = re.compile(rf'"(?i:{"|".join(_WRAPPERS)})"\s*:\s*\[(?!\])')
# An array, or an object whose first line ends in an open bracket.
_SPANS_LINES = re.compile(r"\[|\{([^\r\n]*[\[{])?\s*[\r\n]")


def has_row_on_each_line(path: Path, encoding: str | None = None) -> bool:
    spans_lines = _SPANS_LINES.match(_Scanner(path, (), encoding).text)
    with suppress(UserError):  # a first line that is too long for a row may be a wrapper around many
        return not spans_lines and any(lines(path, encoding))
    return False


def read_json(path: Path, wanted: Collection[str], dialect: Dialect) -> Iterator[Row]:
    if dialect.span is not None:
        numbered = enumerate(lines_of_span(path, dialect.span), start=dialect.span.preceding + 1)
    elif has_row_on_each_line(path, dialect.encoding):
        numbered = enumerate(lines(path, dialect.encoding), start=1)
    else:
        scanner = _Scanner(path, wanted, dialect.encoding)
        yield from scanner.rows(in_array=scanner.take("["))
        if scanner.text:
            raise scanner.error("not valid JSON: there is more after the array")
        return
    origin = str(path)
    for number, line in numbered:
        try:
            if line[0] == "{" or not _SPACE.fullmatch(line):
                yield from _rows(f"{origin}, line {number}", parse_json(line), wanted)
        except ValueError as error:
            yield Row(f"{path}, line {number}", {}, [], str(error))


def _rows(place: str, record: object, wanted: Collection[str]) -> Iterator[Row]:
    try:
        if not isinstance(record, JsonObject):
            raise BadRow(f"{place}: expected an object with named fields, got {shown(record)}")
        selected = select(record.names_as_written or record, wanted, place)
    except BadRow as error:
        yield Row(place, {}, [], str(error).removeprefix(f"{place}: "))
        return
    wrapped = [] if selected else [value for name, value in record.items() if plain_name(name) in _WRAPPERS]
    if len(wrapped) == 1 and isinstance(wrapped[0], list):
        for number, item in enumerate(wrapped[0], start=1):
            yield from _rows(f"{place}, entry {number}", item, wanted)
    else:
        yield Row(place, {name: record[column] for name, column in selected.items()}, list(record))


class _Scanner:
    """Takes one value at a time from a file that may not fit in memory. `text` starts at the next one."""

    def __init__(self, path: Path, wanted: Collection[str], encoding: str | None) -> None:
        self._path, self._wanted, self._texts, self.text, self._line = path, wanted, texts(path, encoding), "", 1
        self._advance(0)

    def rows(self, in_array: bool) -> Iterator[Row]:
        for number in count(1):
            if self.take("]") if in_array else not self.text:
                return
            place = f"{self._path}, line {self._line}, item {number}"
            while (value := self._whole_value()) is ...:
                if len(self.text) > limits.ROW_CHARACTERS:
                    self._enter_wrapper(in_array)
                    yield from self.rows(in_array=True)
                    self.text = '{"data": []' + self.text  # the rest of it is read as a wrapper of no rows
                elif not self._read_more():
                    raise self.error("not valid JSON: cut off")
            yield from _rows(place, value, self._wanted)
            if in_array and not self.take(",") and not self.text.startswith("]"):
                raise self.error("not valid JSON: expected , or ]")

    def take(self, character: str) -> bool:
        self._advance(found := self.text.startswith(character))
        return found

    def error(self, problem: str, at: int = 0) -> UserError:
        line = self._line + self.text.count("\n", 0, at)
        return UserError(f"{self._path}, line {line}: {problem}")

    def _whole_value(self) -> Any:
        """`...` if it goes on beyond the text that has been read."""
        try:
            value, end = DECODER.raw_decode(self.text)
            self._advance(end)
            return within_depth(value)
        except (ValueError, RecursionError) as error:
            if getattr(error, "pos", -16) + 16 > len(self.text) or str(error).startswith("Unterminated"):
                return ...
            raise self.error(json_problem(error), getattr(error, "pos", 0)) from None

    def _enter_wrapper(self, in_array: bool) -> None:
        """A value that is too long for a row must be an object around the rows. Go to the first of them."""
        for found in () if in_array else islice(_OPENS_ROWS.finditer(self.text), 20):
            with suppress(ValueError):
                if not any(_rows("", parse_json(opening := self.text[: found.end()] + "]}"), self._wanted)):
                    rest = [self.text[at : at + PIECE] for at in range(found.end(), len(self.text), PIECE)]
                    self._texts, self.text = chain(rest, self._texts), opening  # in pieces, as it came
                    return self._advance(len(opening))
        raise self.error(TOO_LONG)

    def _advance(self, length: int) -> None:
        """And past any space. Some text is kept in hand, so that no comment or number is cut in two."""
        while (end := _SPACE.match(self.text, length).end()) or (len(self.text) < 4096 and self._read_more()):  # type: ignore[union-attr]
            self.text, self._line, length = self.text[end:], self._line + self.text.count("\n", 0, end), 0

    def _read_more(self) -> bool:
        """As much again, so that a long value is parsed only a few times."""
        self.text += (more := "".join(islice(self._texts, 1 + len(self.text) // PIECE)))
        return bool(more)
