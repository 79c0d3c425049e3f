"""Conversations, completions and rows of tokens in the cache: one example for each row that is kept."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

import numpy as np
import pyarrow as pa

from isotrain.caching import content_key
from isotrain.corpus.pieces import CachedSource, Totals
from isotrain.data.examples import Draw, Needs, RowCounts
from isotrain.lm.batch import Tokens
from isotrain.lm.examples import CorpusExamples, sample_batches
from isotrain.lm.token_cache import token_fingerprints

# Planning a step asks for each of its sizes several times.
_SIZES_KEPT = 2**14


def counted_batches(samples: Iterable[Tokens], totals: Totals) -> Iterator[pa.RecordBatch]:
    for batch in sample_batches(samples):
        starts = batch["ids"].offsets.to_numpy()[:-1]
        # Each token with its flags: a target, the first of a sample, the first of an answer.
        words = batch["ids"].values.to_numpy().astype(np.uint64) * 8
        words += batch["targets"].values.to_numpy(zero_copy_only=False)
        words[starts] += 2
        words[starts + batch["answer"].to_numpy()] += 4
        totals.checksum = totals.checksum.extended(words)
        totals.add_samples(batch["length"].to_numpy(), int(batch["target_count"].to_numpy().sum()))
        yield batch


class SampleExamples(CorpusExamples):
    def __init__(self, source: CachedSource, is_held_out: bool) -> None:
        self._source, self._totals, self._is_held_out = source, source.totals, is_held_out
        self._counts = lru_cache(_SIZES_KEPT)(self._read_counts)

    def __len__(self) -> int:
        return self._totals.samples

    def tokens(self, index: int) -> Tokens:
        entry, row = self._source.locate(index)
        ids, targets = (entry.table[name][row].values.to_numpy(zero_copy_only=False) for name in ("ids", "targets"))
        tokens = Tokens(ids.copy(), targets, entry.table["answer"][row].as_py())
        entry.release()
        return tokens

    def _read_counts(self, index: int) -> tuple[int, int]:
        entry, row = self._source.locate(index)
        counts = entry.table["length"][row].as_py(), entry.table["target_count"][row].as_py()
        entry.release()
        return counts

    def size(self, draw: Draw) -> int:
        return self._counts(draw.index)[0]

    def weight(self, draw: Draw) -> float:
        return float(self._counts(draw.index)[1])

    def mean_size(self, indices: range) -> float:
        return sum(length * count for length, count in self.length_counts().items()) / len(self)

    def representatives(self, count: int) -> Iterator[int]:
        """One example stands for all of its length."""
        for _, (copies, index) in sorted(self._totals.lengths.items(), reverse=True):
            yield from [index] * max(1, min(copies, count))
            count -= copies

    def length_counts(self) -> dict[int, int]:
        return {length: count for length, (count, _) in self._totals.lengths.items()}

    def total_targets(self) -> int:
        return self._totals.targets

    @property
    def rows(self) -> RowCounts:
        return self._source.rows

    @property
    def digest(self) -> str:
        return content_key(self._totals.checksum)

    def fingerprints(self) -> Iterator[int]:
        for number in range(len(self._source.pieces)):
            yield from token_fingerprints(self._source.entry(number))

    def file_digests(self) -> Mapping[str, str]:
        return {} if self._is_held_out else self._source.file_digests()

    def needs(self) -> Needs:
        return Needs(cache_bytes=self._source.cache_bytes)
