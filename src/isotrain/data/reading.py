"""The one way from `data.train` or `data.validation` to a task's rows: renamed, held out, checked and counted."""

import copy
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, repeat
from typing import TypeVar

import yaml

from isotrain.config.parts import Source, SyntheticData, TableData, TokenFiles, Weighted
from isotrain.config.sections import Split
from isotrain.data.examples import RowCounts
from isotrain.data.holdout import Holdout
from isotrain.data.media_chats import MediaChats
from isotrain.data.parts import Part
from isotrain.data.rows import BadRow, Dialect, Row, columns_on_path, listed
from isotrain.data.sources import FolderReader, open_source
from isotrain.errors import UserError, suggest
from isotrain.terminal import counted

T = TypeVar("T")
RequiredFields = Sequence[Sequence[str]]

HELD_OUT = "held out for validation"
_PLACEHOLDER = "COLUMN"


class _AnyColumn(set[str]):
    """Every column with a name is wanted. Those that it lists are the ones by which a sheet's header is found."""

    def __contains__(self, name: object) -> bool:
        return bool(name)


class Reading:
    """`fields` are the task's names for its columns. `schemas` has, for each kind of row, the names of each thing that
    it needs. `read_folder` knows the task's own layouts, and `chats` its rows that are conversations."""

    def __init__(
        self,
        settings: TableData,
        seed: int,
        split: Split,
        fields: Collection[str],
        schemas: Sequence[RequiredFields] = (),
        read_folder: FolderReader | None = None,
        chats: MediaChats | None = None,
        all_columns: bool = False,
        token_fields: Collection[str] = (),
    ) -> None:
        """A task with `token_fields` takes token shards, and tables with those columns. Of other tables, they aren't
        read."""
        self.settings, self.split, self._seed, self._token_fields = settings, split, seed, token_fields
        self.holdout = None if settings.holdout is None else Holdout(settings.holdout, seed)
        self._check_columns([*fields, *token_fields])
        self._schemas, self._chats = schemas, chats
        self._wanted = {*fields, *(chats.columns if chats else ())}
        if all_columns:
            self._wanted = _AnyColumn(self._wanted)
        for theirs in settings.columns.values():
            self._wanted.update(columns_on_path(theirs))
        named, origin = self.settings.source(split), "train" if self.settings.holdout else split
        mix = [each for each in named if isinstance(each, Weighted)] if isinstance(named, list) else []
        assert named is not None and not isinstance(named, SyntheticData)
        listing: Sequence[Source] = [each.source for each in mix] or [named]
        #: By the source's number. Those have no parts.
        self.token_files = {n: each for n, each in enumerate(listing) if token_fields and isinstance(each, TokenFiles)}
        #: For each source of a mix, or for the only one.
        self.sources = [
            [] if number in self.token_files else open_source(each, origin, read_folder)
            for number, each in enumerate(listing)
        ]
        self.weights = [each.weight for each in mix] if split == "train" else []
        self.parts = [replace(part, source=number) for number, parts in enumerate(self.sources) for part in parts]

    def _check_columns(self, fields: Collection[str]) -> None:
        for ours, theirs in self.settings.columns.items():
            if ours not in fields:
                hint = f"; ours comes first, as in {theirs}: {ours}" if theirs in fields else suggest(ours, fields)
                raise UserError(f"data.columns.{ours}: the task has no such field{hint or f' ({listed(fields)})'}")

    @property
    def recipe(self) -> list[object]:
        """What decides which rows come, beside the parts' content."""
        held = self.settings.holdout and [self.settings.holdout, self.split, self._seed]
        return [self.settings.columns, self.settings.encoding, self.settings.max_bad_rows, held]

    def with_token_fields(self) -> "Reading":
        other = copy.copy(self)
        other._wanted = {*self._wanted, *self._token_fields}
        return other

    def _fits(self, names: Collection[str]) -> bool:
        """Whether a header with these plain names has all that some schema needs."""
        columns = self.settings.columns
        if not all(set(columns_on_path(theirs)).intersection(names) for theirs in columns.values()):
            return False
        fields = {*names, *columns}
        return any(all(fields.intersection(thing) for thing in needs) for needs in self._schemas)

    def rows(self, part: Part, glance: bool = False) -> Iterator[Row]:
        rows = part.rows(self._wanted, Dialect(self.settings.encoding, self._fits, glance))
        return map(self._with_our_names, rows) if self.settings.columns or self._chats else rows

    def _with_our_names(self, row: Row) -> Row:
        if self.settings.columns:
            row = row.with_names(self.settings.columns)
        return row if self._chats is None else self._chats.as_manifest_row(row)

    def rows_with_originals(self, parts: Sequence[Part]) -> Iterator[tuple[Row, Row, Part]]:
        """The split's rows, each as it is written and as the task reads it."""
        dialect = Dialect(self.settings.encoding, self._fits)
        rows = ((row, part) for part in parts for row in part.rows(self._wanted, dialect))
        for row, part in self._own_share(rows, RowCounts()):
            yield row, self._with_our_names(row), part

    def recognised(self, part: Part, recognise: Callable[[Row], T]) -> T:
        """What the first row shows; or a later one, if so many may be malformed."""
        errors = []
        for row in islice(self.rows(part, glance=True), 1 + self.settings.max_bad_rows):
            try:
                row.check()
                for ours, theirs in self.settings.columns.items():
                    if ours not in row.renamed and len(self.sources) == 1:
                        raise UserError(
                            f"data.columns.{ours}: {part.name} has no {theirs!r}; it has {listed(row.columns)}"
                        )
                return recognise(row)
            except UserError as error:
                errors.append(error)
        raise errors[0] if errors else UserError(f"data.{self.split}: {part.name} is empty: it has no rows")

    def parsed(self, parts: Sequence[Part], parse: Callable[[Row, Part], T], counts: RowCounts) -> Iterator[T]:
        rows = ((row, part) for part in parts for row in self.rows(part))
        return self._parsed(counted(self._own_share(rows, counts), f"Reading data.{self.split}, row"), parse, counts)

    def parsed_piece(
        self, piece: Part, parse: Callable[[Row, Part], T], counts: RowCounts, rows_before: int | None
    ) -> Iterator[T]:
        """`rows_before` it in its source decide which are held out. With None, none is."""
        rows = zip(self.rows(piece), repeat(piece))
        return self._parsed(rows if rows_before is None else self._own_share(rows, counts, rows_before), parse, counts)

    def _parsed(
        self, rows: Iterable[tuple[Row, Part]], parse: Callable[[Row, Part], T], counts: RowCounts
    ) -> Iterator[T]:
        for row, part in rows:
            counts.read += row.opens
            try:
                row.check()
                yield parse(row, part)
            except BadRow as error:
                counts.skip_malformed(error, self.settings.max_bad_rows)

    def _own_share(self, rows: Iterable[T], counts: RowCounts, first: int = 0) -> Iterator[T]:
        if self.holdout is None:
            yield from rows
            return
        for row, is_held in zip(rows, self.holdout.marks(first), strict=False):
            if is_held == (self.split == "validation"):
                yield row
            elif is_held:
                counts.read += 1
                counts.dropped[HELD_OUT] += 1


def require(fields: Mapping[str, Sequence[str]], row: Row) -> Row:
    """`fields` has the usual names of each thing that a row needs."""
    if missing := [thing for thing, names in fields.items() if row.find(names) is None]:
        usual = "; ".join(f"the {thing} is looked for as {', '.join(fields[thing])}" for thing in missing)
        raise UserError(f"{row.place}: found {listed(row.columns)}; {usual}. {lines_to_add(dict.fromkeys(missing))}")
    return row


def lines_to_add(columns: Mapping[str, str | None]) -> str:
    """For each of our fields the user's column, or None where only the user can know it."""
    lines = "".join(f"\n    {ours}: {_yaml_text(theirs or _PLACEHOLDER)}" for ours, theirs in columns.items())
    how = (
        f", with one of your columns for each {_PLACEHOLDER} (a nested one as a.0.b)"
        if None in columns.values()
        else ""
    )
    return f"Add these lines to the config{how}:\ndata:\n  columns:{lines}"


def _yaml_text(name: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_][\w.]*", name) and yaml.safe_load(name) == name
    return name if is_plain else json.dumps(name, ensure_ascii=False)
