"""Examples that are token sequences: from the cache, or made up."""

import copy
from abc import abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from isotrain.caching import content_key
from isotrain.data.cache import TableDigest
from isotrain.data.examples import Draw, Examples, Group, Needs, RowCounts
from isotrain.lm.batch import TokenBatch, Tokens, pack
from isotrain.lm.config import RandomTokens
from isotrain.lm.prefixes import PrefixSharing, group_by_prefix, pack_sharing_prefixes
from isotrain.randomness.keys import derive, random_words

_BATCH_TOKENS = 2**18
SAMPLE_SCHEMA = pa.schema(
    {
        "ids": pa.large_list(pa.int32()),
        "targets": pa.large_list(pa.bool_()),
        "answer": pa.int32(),
        "length": pa.int32(),
        "target_count": pa.int32(),
    }
)


class TextExamples(Examples):
    """A subclass sets the two arrays, with an entry for each example, and writes `tokens`."""

    lengths: NDArray[np.int32]
    target_counts: NDArray[np.int32]
    prefix_sharing = PrefixSharing()

    @abstractmethod
    def tokens(self, index: int) -> Tokens: ...

    def __len__(self) -> int:
        return len(self.lengths)

    def size(self, draw: Draw) -> int:
        return int(self.lengths[draw.index])

    def weight(self, draw: Draw) -> float:
        return float(self.target_counts[draw.index])

    def batch(self, draws: Sequence[Draw]) -> TokenBatch:
        return self._pack([self.tokens(draw.index) for draw in draws], draws)

    def _pack(self, samples: Sequence[Tokens], draws: Sequence[Draw]) -> TokenBatch:
        keys = [draw.key for draw in draws]
        return pack_sharing_prefixes(samples, keys) if self.prefix_sharing.is_on else pack(samples, keys)

    def micro_batch_groups(self, draws: Sequence[Draw], max_tokens: float, max_samples: float) -> list[Group]:
        if not self.prefix_sharing.is_on:
            return super().micro_batch_groups(draws, max_tokens, max_samples)
        return group_by_prefix([self.tokens(draw.index) for draw in draws], max_tokens, max_samples)

    def without_micro_batch_groups(self) -> "TextExamples":
        if not self.prefix_sharing.is_on:
            return self
        whole = copy.copy(self)
        whole.prefix_sharing = PrefixSharing()
        return whole

    def length_counts(self) -> dict[int, int]:
        """How many examples there are of each length."""
        lengths, counts = np.unique(self.lengths, return_counts=True)
        return dict(zip(lengths.tolist(), counts.tolist(), strict=True))

    def total_targets(self) -> int:
        return int(self.target_counts.sum(dtype=np.int64))


class RandomExamples(TextExamples):
    def __init__(self, source: RandomTokens, vocabulary: int, key: int) -> None:
        self.lengths = np.full(source.rows, source.random_tokens, dtype=np.int32)
        self.target_counts = self.lengths - 1
        self._vocabulary, self._key = vocabulary, key

    @property
    def digest(self) -> str:
        return content_key(int(self.lengths[0]), self._vocabulary, self._key)

    def tokens(self, index: int) -> Tokens:
        ids = random_words(derive(self._key, index), int(self.lengths[index])) % self._vocabulary
        return Tokens(ids.astype(np.int32), np.arange(len(ids)) > 0, len(ids) // 2)


class CorpusExamples(TextExamples):
    """There may be billions, so isotrain asks for no array with an entry for each. A user's task still may."""

    @cached_property
    def lengths(self) -> NDArray[np.int32]:  # type: ignore[override]
        return np.fromiter((self.size(Draw(index, 0)) for index in range(len(self))), np.int32)

    @cached_property
    def target_counts(self) -> NDArray[np.int32]:  # type: ignore[override]
        return np.fromiter((self.weight(Draw(index, 0)) for index in range(len(self))), np.int32)

    def document_starts(self, index: int, tokens: Tokens) -> list[int]:
        """The places within this example that attention doesn't reach across."""
        return []

    def batch(self, draws: Sequence[Draw]) -> TokenBatch:
        samples = [self.tokens(draw.index) for draw in draws]
        batch, cuts = self._pack(samples, draws), []
        for draw, tokens, start in zip(draws, samples, accumulate(batch.lengths, initial=0), strict=False):
            cuts += [start + place for place in self.document_starts(draw.index, tokens)]
        return batch.cut_at(cuts) if cuts else batch

    def sketch(self, draws: Sequence[Draw]) -> TokenBatch:
        """As if each example were one document, which takes the most memory."""
        return super().batch(draws)

    def fingerprints(self) -> Iterator[int]:
        return (xxhash.xxh3_64_intdigest(self.tokens(index).ids.data) for index in range(len(self)))

    def first_release_digest(self) -> str:
        digest = TableDigest(SAMPLE_SCHEMA)
        for batch in sample_batches(map(self.tokens, range(len(self)))):
            digest.add(batch)
        return str(digest)


class MixedExamples(CorpusExamples):
    """Those of several sources, one after another."""

    def __init__(self, sources: Sequence[CorpusExamples], weights: Sequence[float]) -> None:
        self._sources, self._starts = sources, list(accumulate(map(len, sources), initial=0))
        if weights:
            self.mixture = list(zip(map(len, sources), weights, strict=True))

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> tuple[CorpusExamples, int]:
        number = bisect_right(self._starts, index) - 1
        return self._sources[number], index - self._starts[number]

    def tokens(self, index: int) -> Tokens:
        source, own = self._locate(index)
        return source.tokens(own)

    def document_starts(self, index: int, tokens: Tokens) -> list[int]:
        source, own = self._locate(index)
        return source.document_starts(own, tokens)

    def size(self, draw: Draw) -> int:
        source, own = self._locate(draw.index)
        return source.size(Draw(own, draw.key))

    def weight(self, draw: Draw) -> float:
        source, own = self._locate(draw.index)
        return source.weight(Draw(own, draw.key))

    def mean_size(self, indices: range) -> float:
        within = [each for each, start in zip(self._sources, self._starts, strict=False) if start in indices]
        return sum(len(each) * each.mean_size(range(len(each))) for each in within) / len(indices)

    def representatives(self, count: int) -> Iterator[int]:
        for source, start in zip(self._sources, self._starts, strict=False):
            yield from (start + index for index in source.representatives(count))

    def length_counts(self) -> dict[int, int]:
        return sum((Counter(each.length_counts()) for each in self._sources), Counter())

    def total_targets(self) -> int:
        return sum(each.total_targets() for each in self._sources)

    @property
    def rows(self) -> RowCounts:
        return sum((each.rows for each in self._sources), RowCounts())

    @property
    def digest(self) -> str:
        return content_key([each.digest for each in self._sources])

    def first_release_digest(self) -> str:
        return content_key([each.first_release_digest() for each in self._sources])

    def file_digests(self) -> dict[str, str]:
        return {digest: name for each in self._sources for digest, name in each.file_digests().items()}

    def needs(self) -> Needs:
        return Needs(cache_bytes=sum(each.needs().cache_bytes for each in self._sources))


def sample_batches(samples: Iterable[Tokens]) -> Iterator[pa.RecordBatch]:
    group, tokens = [], 0
    for sample in samples:
        group.append(sample)
        tokens += len(sample.ids)
        if tokens >= _BATCH_TOKENS:
            yield _record_batch(group)
            group, tokens = [], 0
    if group:
        yield _record_batch(group)


def _record_batch(samples: list[Tokens]) -> pa.RecordBatch:
    ids, targets, answers = zip(*samples, strict=True)
    lengths = list(map(len, ids))
    starts, all_targets = np.cumsum([0, *lengths]), np.concatenate(targets)
    columns = [pa.LargeListArray.from_arrays(starts, values) for values in (np.concatenate(ids), all_targets)]
    counts = [answers, lengths, np.add.reduceat(all_targets, starts[:-1], dtype=np.int32)]
    return pa.record_batch(columns + [pa.array(values, pa.int32()) for values in counts], schema=SAMPLE_SCHEMA)
