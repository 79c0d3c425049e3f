"""A source in the cache: an entry for each piece, and an index of them that is all that a warm start reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from isotrain.caching import cache_folder, content_key
from isotrain.corpus.checksum import StreamChecksum
from isotrain.corpus.sharing import recall_or_share_out, share_out
from isotrain.corpus.survey import Piece
from isotrain.data.cache import Entry, cached, present_keys, record_keys
from isotrain.data.examples import RowCounts
from isotrain.data.memos import remembered
from isotrain.data.parts import with_names, without_names
from isotrain.data.reading import Reading
from isotrain.errors import UserError
from isotrain.parallel.files import share_folders
from isotrain.parallel.world import World

# Each takes a mapping, of which Linux allows a process 65,530.
_MOST_OPEN = 8192
# The entries of a larger source are checked again only if their files have been touched.
_ALWAYS_CHECKED_BYTES = 2**24


@dataclass
class Totals:
    """Of the table of a piece, or of a whole source. Its maker keeps them up to date."""

    checksum: StreamChecksum = field(default_factory=StreamChecksum)
    #: For each length of a sample: how many there are, and the index of one.
    lengths: dict[int, tuple[int, int]] = field(default_factory=dict)
    samples: int = 0
    targets: int = 0

    def add_samples(self, lengths: NDArray[Any], targets: int) -> None:
        sizes, firsts, counts = (each.tolist() for each in np.unique(lengths, return_index=True, return_counts=True))
        by_length = dict(zip(sizes, zip(counts, firsts, strict=True), strict=True))
        self.add(Totals(StreamChecksum(), by_length, len(lengths), targets))

    def add(self, later: "Totals") -> None:
        for length, (count, index) in later.lengths.items():
            so_far, first = self.lengths.get(length, (0, self.samples + index))
            self.lengths[length] = so_far + count, first
        self.checksum = self.checksum.followed_by(later.checksum)
        self.samples, self.targets = self.samples + later.samples, self.targets + later.targets

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"lengths": list(self.lengths.items())}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Totals":
        return cls(StreamChecksum(*values["checksum"]), dict(values["lengths"]), values["samples"], values["targets"])


#: Makes a piece's table. It gets the number of the source's rows before it if some are held out, and else None.
Encode = Callable[[Piece, int | None, RowCounts, Totals], Iterable[pa.RecordBatch]]


class CachedSource:
    """Every rank makes this together with the others. An entry is opened when it is first read."""

    def __init__(
        self,
        reading: Reading,
        pieces: Sequence[Piece],
        schema: pa.Schema,
        encode: Encode,
        recipe: object,
        holds_out_rows: bool,
        world: World,
    ) -> None:
        """`recipe` is all that decides the tables, beside the rows."""
        self._reading, self.pieces, self._schema, self._encode = reading, pieces, schema, encode
        self._is_large = sum(piece.size for piece in pieces) > _ALWAYS_CHECKED_BYTES
        self._rows_before: Sequence[int | None] = [None] * len(pieces)
        common = [recipe, reading.settings.columns, reading.settings.encoding]
        if holds_out_rows and reading.holdout is not None:
            self._rows_before = self._count_rows_before(world)
            common += [vars(reading.holdout), reading.split]
        common_key = content_key(common)
        self._keys = [
            content_key(common_key, piece.identity, before)
            for piece, before in zip(pieces, self._rows_before, strict=True)
        ]
        self.entry = lru_cache(_MOST_OPEN)(self._open)
        self._fill(world)

        index = world.first_on_each_host(partial(remembered, content_key("index", self._keys), self._make_index))
        #: The first row of each piece's table among those of all, and last their number.
        self.starts: NDArray[np.int64] = np.cumsum([0, *index["table_rows"]])
        self.totals, self.cache_bytes = Totals.from_json(index["totals"]), index["bytes"]
        self.rows = self._checked_rows(RowCounts(**index["rows"]), index["skipped"])

    def _count_rows_before(self, world: World) -> list[int]:
        reading, pieces = self._reading, self.pieces[:-1]

        def count(number: int) -> int:
            return sum(1 for _ in reading.rows(pieces[number].part))

        keys = [
            content_key("rows", each.identity, reading.settings.columns, reading.settings.encoding) for each in pieces
        ]
        description = f"Counting the rows of data.{reading.split}"
        counts = recall_or_share_out(world, count, keys, [piece.size for piece in pieces], description)
        return list(accumulate(counts, initial=0))

    def _open(self, number: int) -> Entry:
        """Or make it, if it is absent or damaged."""
        piece, totals = self.pieces[number], Totals()

        def prepare(counts: RowCounts) -> Iterator[pa.RecordBatch]:
            yield from self._encode(piece, self._rows_before[number], counts, totals)
            counts.skipped = without_names(counts.skipped, [piece.part])

        return cached(self._keys[number], self._schema, prepare, totals.as_json, self._is_large)

    def _fill(self, world: World) -> None:
        """Make the entries that no host has, and send each host those that it lacks."""
        record_keys(self._keys)

        def absent_by_host() -> list[set[str]]:
            keys = set(self._keys)
            own = keys - present_keys(keys) if world.local_rank == 0 else None
            return [absent for absent in world.gather(own) if absent is not None]

        absent = absent_by_host()
        if not any(absent):
            return
        nowhere = set.intersection(*absent)
        numbers = sorted({key: n for n, key in reversed(list(enumerate(self._keys))) if key in nowhere}.values())

        def make(position: int) -> None:
            self._open(numbers[position])

        share_out(world, make, [self.pieces[n].size for n in numbers], f"Tokenising data.{self._reading.split}")
        if world.size > world.local_size:
            share_folders(world, [cache_folder() / key for key in sorted(set.union(*absent_by_host()))])

    def _make_index(self) -> dict[str, Any]:
        table_rows, totals, rows, size, skipped = [], Totals(), RowCounts(), 0, []
        for number in range(len(self.pieces)):
            entry = self._open(number)
            table_rows.append(len(entry.table))
            totals.add(Totals.from_json(entry.facts))
            skipped += [(number, problem) for problem in entry.rows.skipped]
            entry.rows.skipped = []
            rows, size = rows + entry.rows, size + entry.mapping.size
        return {
            "table_rows": table_rows,
            "totals": totals.as_json(),
            "rows": vars(rows),
            "bytes": size,
            "skipped": skipped,
        }

    def _checked_rows(self, rows: RowCounts, skipped: Sequence[tuple[int, str]]) -> RowCounts:
        """`data.max_bad_rows` holds for all pieces together, and may have been higher when they were made."""
        malformed = RowCounts()
        for number, problem in skipped:
            [named] = with_names([problem], [self.pieces[number].part])
            malformed.skip_malformed(UserError(named), self._reading.settings.max_bad_rows)
        rows.skipped = malformed.skipped
        return rows

    def locate(self, row: int) -> tuple[Entry, int]:
        """The entry that has this row of all tables, and its place there."""
        number = int(self.starts.searchsorted(row, "right")) - 1
        return self.entry(number), row - int(self.starts[number])

    def file_digests(self) -> dict[str, str]:
        return {piece.digest: piece.part.name for piece in self.pieces}
