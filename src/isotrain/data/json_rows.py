"""JSON as rows, whatever the file's ending says: an object on each line, an array, or objects one after another."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

from isotrain import limits
from isotrain.data.rows import TOO_LONG, BadRow, Row, Spelled, plain_name, select, shown
from isotrain.data.streams import lines, open_text
from isotrain.errors import UserError, brief

_TOO_DEEP = f"it is nested deeper than the limit, {limits.JSON_DEPTH} levels"
# With the comments and the code fence that text from a chat or a README comes with.
_SPACE = re.compile(r"(?:\s+|```\w*|//[^\r\n]*[\r\n])*+")


class _Repeating(dict[str, Any]):
    """An object in which a name stands twice."""

    names: list[str]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(plain := dict(pairs)) == len(pairs):
        return plain
    repeating = _Repeating(plain)
    repeating.names = [name for name, _ in pairs]
    return repeating


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Spelled, strict=False)


def parse_json(text: str) -> Any:
    """Raises a ValueError that says what is wrong."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"not valid JSON: {getattr(error, 'msg', brief(error))}") from None
    if text.count("[") + text.count("{") > limits.JSON_DEPTH and _too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(limits.JSON_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [each for each in chain.from_iterable(inside) if isinstance(each, dict | list)]):
            return False
    return True


def read_json(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    with open_text(path) as file:
        start = next(filter(None, map(str.lstrip, iter(lambda: file.read(2**16), ""))), "")
    start = _SPACE.sub("", start, count=1)
    with open_text(path) as file:
        if re.match(r"\[|\{\s*[\r\n]|\{\s*\"[^\"]*\"\s*:\s*\[\s*[\r\n]", start):
            items = _Scanner(file, path).items(in_array=start[0] == "[")
            yield from chain.from_iterable(_rows(f"{path}, {place}", record, wanted) for place, record in items)
            return
        for number, line in enumerate(lines(file, path), start=1):
            try:
                if not _SPACE.fullmatch(line):
                    yield from _rows(f"{path}, line {number}", parse_json(line), wanted)
            except ValueError as error:
                yield Row(f"{path}, line {number}", {}, [], str(error))


def _rows(place: str, record: object, wanted: Collection[str]) -> Iterator[Row]:
    if not isinstance(record, dict):
        yield Row(place, {}, [], f"expected an object with named fields, got {shown(record)}")
        return
    try:
        selected = select(getattr(record, "names", record), wanted, place)
    except BadRow as error:
        yield Row(place, {}, [], str(error).removeprefix(f"{place}: "))
        return
    wrapped = [value for name, value in record.items() if plain_name(name) in ("data", "rows", "examples", "items")]
    if not selected and len(wrapped) == 1 and isinstance(wrapped[0], list):
        for number, item in enumerate(wrapped[0], start=1):
            yield from _rows(f"{place}, entry {number}", item, wanted)
    else:
        yield Row(place, {name: record[column] for name, column in selected.items()}, list(record))


class _Scanner:
    """Takes one value at a time from a file that may not fit in memory."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._text, self._at, self._line = file, path, "", 0, 1

    def items(self, in_array: bool) -> Iterator[tuple[str, Any]]:
        if in_array:
            self._take("[")
        for number in count(1):
            if self._take("]") if in_array else not self._next_character():
                break
            yield f"line {self._line}, item {number}", self._value()
            if in_array and not self._take(",") and self._next_character() != "]":
                raise self._error("not valid JSON: expected , or ]")
        if self._next_character():
            raise self._error("not valid JSON: there is more after the array")

    def _error(self, problem: str, at: int = 0) -> UserError:
        line = self._line + self._text.count("\n", self._at, at)
        return UserError(f"{self._path}, line {line}: {problem}")

    def _advance(self, to: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, to), to

    def _read_more(self) -> bool:
        more = self._file.read(max(2**16, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _next_character(self) -> str:
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        if found := self._next_character() == character:
            self._at += 1
        return found

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise self._error(_TOO_DEEP) from None
            except ValueError as error:
                at, message = getattr(error, "pos", 0), getattr(error, "msg", brief(error))
                cut_off = at > len(self._text) - 16 or message.startswith("Unterminated")
                if cut_off and len(self._text) - self._at > limits.ROW_CHARACTERS:
                    raise self._error(TOO_LONG) from None
                if not cut_off or not self._read_more():
                    raise self._error(f"not valid JSON: {message}", at) from None
        if _too_deep(value):
            raise self._error(_TOO_DEEP)
        self._advance(end)
        return value
