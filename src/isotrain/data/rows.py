"""A row of a user's table. It knows where it came from, and which of its columns are asked for."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from isotrain import limits
from isotrain.data.json_values import Spelled, parse_json
from isotrain.errors import UserError


class BadRow(UserError):
    """The fault of one row, so the rows after it can still be read."""


class Span(NamedTuple):
    """A piece of a large file that can be read by itself."""

    #: Bytes; or in Parquet, row groups.
    start: int
    stop: int
    #: About how many bytes of data it has.
    size: int
    #: The lines or rows that come before it, for messages.
    preceding: int = 0
    #: In a text file: the bytes at which its rows end.
    cuts: Sequence[int] = ()


@dataclass(frozen=True)
class Dialect:
    """What a reader is told, beside which columns are wanted."""

    encoding: str | None = None
    #: Whether a header with these wanted columns has all that the task needs.
    fits: Callable[[Collection[str]], bool] = lambda _: False
    #: Only the first rows' columns matter, so nothing is worth a pass over the whole file.
    glance: bool = False
    #: Only this piece is read.
    span: Span | None = None


USUAL = Dialect()


@dataclass(slots=True)  # never changed, but a frozen one takes three times as long to make
class Row:
    """`values` holds the wanted columns, under their plain names; `columns` is every name, as written."""

    place: str
    values: Mapping[str, Any]
    columns: Collection[str]
    #: Why the row couldn't be read. Asking it for anything raises this.
    problem: str | None = None
    #: From a sheet, in which an empty text can't be told from a missing one.
    from_cells: bool = False
    #: From Arrow or Parquet, which fill each key that an object lacks with null.
    pads_with_null: bool = False
    #: A long text file comes as several rows. These say whether this one has its start, and its end.
    opens: bool = True
    closes: bool = True
    #: For the fields that `data.columns` has filled, the user's name.
    renamed: Mapping[str, str] = field(default_factory=dict)

    def check(self) -> None:
        if self.problem is not None:
            raise BadRow(f"{self.place}: {self.problem}")

    def error(self, field: str, problem: str) -> BadRow:
        return BadRow(f"{self.place}, field {self.renamed.get(field, field)!r}: {problem}")

    def required(self, field: str) -> Any:
        if self.problem is None and field in self.values:
            return self.values[field]
        return self.values[self.first_of([field])]

    def find(self, fields: Sequence[str]) -> str | None:
        """Of these names for one thing, the one that the user has chosen, or else the first that the row has."""
        self.check()
        for name in [*self.renamed, *fields] if self.renamed else fields:
            if name in self.values and name in fields:
                return name
        return None

    def first_of(self, fields: Sequence[str]) -> str:
        if (found := self.find(fields)) is None:
            others = f", as are {', '.join(fields[1:])}" if len(fields) > 1 else ""
            raise self.error(fields[0], f"missing{others} (this row has: {listed(self.columns)})")
        return found

    def optional_text(self, fields: Sequence[str]) -> str | None:
        name = self.find([name for name in fields if self.values.get(name) not in (None, "")])
        return name and self.text(name)

    def text(self, field: str) -> str:
        return self.checked_text(field, self.required(field))

    def structured(self, field: str) -> Any:
        """A list or an object, or None. A table holds those as JSON text."""
        value = self.values.get(field)
        if not isinstance(value, str):
            return _without_padding(value) if self.pads_with_null else value
        try:
            return parse_json(value) if value.strip() else None
        except ValueError as error:
            raise self.error(field, f"expected a list, got text ({error})") from None

    def checked_text(self, field: str, value: object) -> str:
        if type(value) is str and value.isascii() and len(value) <= limits.ROW_CHARACTERS:
            return value
        if isinstance(value, Spelled):
            return value.text
        if isinstance(value, int) and not isinstance(value, bool):
            return str(value)  # an answer such as 42; a binary float has no one spelling
        if not isinstance(value, str):
            raise self.error(field, f"expected text, got {shown(value)}")
        if len(value) > limits.ROW_CHARACTERS:
            raise self.error(field, TOO_LONG)
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.error(field, f"half of a surrogate pair at character {error.start + 1}") from None
        return value

    def with_values(self, values: Mapping[str, Any]) -> "Row":
        return Row(
            self.place,
            values,
            self.columns,
            self.problem,
            self.from_cells,
            self.pads_with_null,
            self.opens,
            self.closes,
            self.renamed,
        )

    def with_names(self, columns: Mapping[str, str]) -> "Row":
        """`columns` gives the user's name for some of our fields."""
        values, renamed = dict(self.values), {}
        for theirs in columns.values():
            values.pop(plain_name(theirs), None)
        for ours, theirs in columns.items():
            with suppress(LookupError):
                values[ours] = self._value_at(plain_name(theirs))
                renamed[ours] = theirs
        return replace(self, values=values, renamed=renamed)

    def _value_at(self, path: str) -> Any:
        """A column, or a part of one such as `instances.0.output`."""
        if path in self.values or "." not in path:
            return self.values[path]
        parent_path, _, key = path.rpartition(".")
        parent = self._value_at(parent_path)
        with suppress(ValueError):
            parent = parse_json(parent) if isinstance(parent, str) else parent
        if isinstance(parent, list) and re.fullmatch(r"-?\d{1,9}", key):
            return parent[int(key)]
        if isinstance(parent, dict):
            return {plain_name(name): value for name, value in parent.items()}[key]
        raise KeyError(path)


@contextmanager
def naming_row(row: Row) -> Iterator[None]:
    """Around code that finds fault with a row, and doesn't know which one it is."""
    try:
        yield
    except BadRow as error:
        raise BadRow(f"{row.place}: {error}") from None


def _without_padding(value: Any) -> Any:
    if isinstance(value, list) and value and all(isinstance(each, tuple) for each in value):  # Arrow's map type
        value = dict(value)
    if isinstance(value, list):
        return list(map(_without_padding, value))
    if isinstance(value, dict):
        return {key: _without_padding(each) for key, each in value.items() if each is not None}
    return value


def columns_on_path(path: str) -> list[str]:
    """The columns that a name in `data.columns` may lie in: itself, and what comes before each of its dots."""
    return list(accumulate(plain_name(path).split("."), lambda parent, key: f"{parent}.{key}"))


TOO_LONG = f"it is longer than the limit for a row, {limits.ROW_CHARACTERS:,} characters"


def shown(value: object) -> str:
    return json.dumps(value, default=str)[:60]


def listed(columns: Iterable[str]) -> str:
    names = [name[:60] for name in columns if name.strip()]
    return ", ".join(names[:40]) + (", ..." if len(names) > 40 else "") or "nothing"


@lru_cache(4096)  # every row has the same few
def plain_name(column: str) -> str:
    return column.strip().strip("\ufeff").casefold()


def select(columns: Iterable[str], wanted: Collection[str], place: str) -> dict[str, str]:
    """For each wanted column that is there, its name as written."""
    selected: dict[str, str] = {}
    for column in columns:
        if (name := plain_name(column)) in selected:
            raise BadRow(f"{place}: two columns are named {name!r}")
        if name in wanted:
            selected[name] = column
    return selected
