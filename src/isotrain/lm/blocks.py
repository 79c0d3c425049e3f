"""Plain text as one stream of tokens, cut into blocks. Which tokens a block has follows from its number."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrain.caching import content_key
from isotrain.corpus.pieces import CachedSource
from isotrain.data.examples import Draw, Needs, RowCounts
from isotrain.data.holdout import Holdout
from isotrain.data.token_files import Shard
from isotrain.lm.batch import Tokens
from isotrain.lm.examples import CorpusExamples


class TokenStream(ABC):
    """Segments of tokens, end to end."""

    #: Where each segment starts, and the last one ends.
    starts: NDArray[np.int64]
    digest: str
    rows: RowCounts
    file_digests: Mapping[str, str]
    cache_bytes = 0

    def __len__(self) -> int:
        return int(self.starts[-1])

    @abstractmethod
    def _read_segment(self, number: int, start: int, stop: int) -> NDArray[Any]: ...

    def read(self, start: int, stop: int) -> NDArray[np.int32]:
        pieces = []
        while start < stop:
            number = int(self.starts.searchsorted(start, "right")) - 1
            first, end = self.starts[number : number + 2].tolist()
            pieces.append(self._read_segment(number, start - first, min(stop, end) - first))
            start = end
        return np.concatenate(pieces, dtype=np.int32, casting="unsafe")


class CachedStream(TokenStream):
    def __init__(self, source: CachedSource) -> None:
        self._source, self.starts, self.rows = source, source.starts, source.rows
        self.digest, self.file_digests = content_key(source.totals.checksum), source.file_digests()
        self.cache_bytes = source.cache_bytes

    def _read_segment(self, number: int, start: int, stop: int) -> NDArray[Any]:
        entry = self._source.entry(number)
        tokens = entry.table["ids"][start:stop].to_numpy().copy()
        entry.release()
        return tokens


class ShardStream(TokenStream):
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards, self.starts = shards, np.cumsum([0, *(shard.length for shard in shards)])
        self.digest, self.rows = content_key([shard.digest for shard in shards]), RowCounts(read=len(shards))
        self.file_digests = {shard.digest: str(shard.path) for shard in shards}

    def _read_segment(self, number: int, start: int, stop: int) -> NDArray[Any]:
        return self._shards[number].read(start, stop)


class BlockExamples(CorpusExamples):
    """All blocks have one length, except the stream's last."""

    def __init__(
        self, stream: TokenStream, length: int, holdout: Holdout | None, split: str, document_end: int | None
    ) -> None:
        """With a `holdout`, they are the split's share. Attention doesn't reach back across a `document_end`."""
        self._stream, self._length, self._holdout, self._document_end = stream, length, holdout, document_end
        self._is_held_out = holdout is not None and split == "validation"
        self._count = math.ceil(len(stream) / length) if len(stream) > 1 else 0
        if holdout is not None:
            held = holdout.count_held(self._count)
            self._count = held if self._is_held_out else self._count - held

    def __len__(self) -> int:
        return self._count

    def _bounds(self, index: int) -> tuple[int, int]:
        if self._holdout is not None:
            index = self._holdout.held(index) if self._is_held_out else self._holdout.kept(index)
        start, end = index * self._length, len(self._stream)
        # A block's first token is never a target, so a lone last token takes the one before it along.
        return min(start, end - 2), min(start + self._length, end)

    def tokens(self, index: int) -> Tokens:
        ids = self._stream.read(*self._bounds(index))
        return Tokens(ids, np.arange(len(ids)) > 0, min(32, len(ids) // 2))

    def document_starts(self, index: int, tokens: Tokens) -> list[int]:
        if self._document_end is None:
            return []
        return (np.flatnonzero(tokens.ids[:-2] == self._document_end) + 1).tolist()  # the last token predicts nothing

    def size(self, draw: Draw) -> int:
        if draw.index < self._count - 1:
            return self._length
        start, stop = self._bounds(draw.index)
        return stop - start

    def weight(self, draw: Draw) -> float:
        return self.size(draw) - 1.0

    def mean_size(self, indices: range) -> float:
        """That of a full block, so that a budget of a round number of steps gives that number."""
        return self.size(Draw(0, 0))

    def representatives(self, count: int) -> Iterator[int]:
        yield from range(min(count, self._count - 1))
        yield self._count - 1

    def length_counts(self) -> dict[int, int]:
        last = self.size(Draw(self._count - 1, 0))
        if last == self._length or self._count == 1:
            return {last: self._count}
        return {last: 1, self._length: self._count - 1}

    def total_targets(self) -> int:
        return sum((length - 1) * count for length, count in self.length_counts().items())

    @property
    def rows(self) -> RowCounts:
        return self._stream.rows

    @property
    def digest(self) -> str:
        held = self._holdout and [vars(self._holdout), self._is_held_out]
        return content_key(self._stream.digest, self._length, held)

    def file_digests(self) -> Mapping[str, str]:
        return {} if self._is_held_out else self._stream.file_digests

    def needs(self) -> Needs:
        return Needs(cache_bytes=0 if self._is_held_out else self._stream.cache_bytes)
