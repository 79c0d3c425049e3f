"""The text task's examples: tokenised once into the cache, or made up."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from isotrain.config import RandomTokens, Split
from isotrain.data.cache import cached, content_key
from isotrain.data.examples import Draw, Examples, Needs, RowCounts
from isotrain.data.sources import Part
from isotrain.errors import UserError
from isotrain.keys import derive, random_words
from isotrain.tasks.text.batch import TokenBatch, Tokens, pack
from isotrain.tasks.text.encode import COLUMNS, Encoder, schema_of
from isotrain.tasks.text.tokenizer import fingerprint
from isotrain.terminal import counted

_ENCODING_VERSION = 1  # raise it when the same input should give other tokens or targets
_SCHEMA = pa.schema(
    {
        "ids": pa.large_list(pa.int32()),
        "targets": pa.large_list(pa.bool_()),
        "answer": pa.int32(),
        "length": pa.int32(),
        "target_count": pa.int32(),
    }
)


class TextExamples(Examples):
    lengths: NDArray[np.int32]
    target_counts: NDArray[np.int32]

    @abstractmethod
    def tokens(self, index: int) -> Tokens: ...

    def __len__(self) -> int:
        return len(self.lengths)

    def size(self, draw: Draw) -> int:
        return int(self.lengths[draw.index])

    def weight(self, draw: Draw) -> float:
        return float(self.target_counts[draw.index])

    def batch(self, draws: Sequence[Draw]) -> TokenBatch:
        return pack([self.tokens(draw.index) for draw in draws], [draw.key for draw in draws])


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


class CachedExamples(TextExamples):
    def __init__(self, parts: list[Part], schema: str, encoder: Encoder, split: Split) -> None:
        settings = encoder.settings
        recipe = [_ENCODING_VERSION, settings.max_length, settings.overlong, settings.train_on_prompt]
        key = content_key(recipe, encoder.vocabulary, fingerprint(encoder.tokenizer), [part.digest for part in parts])

        def prepare(counts: RowCounts) -> Iterator[pa.RecordBatch]:
            rows = counted(chain.from_iterable(part.rows(COLUMNS) for part in parts), f"Tokenising data.{split}, row")
            samples = encoder.encode(schema, rows, counts)
            while group := list(islice(samples, 1024)):
                yield _record_batch(group)

        self._entry = cached(key, _SCHEMA, prepare)
        self._table, self._rows, self._digest, _ = self._entry
        self.lengths, self.target_counts = map(self._entry.column, ("length", "target_count"))
        if not len(self):
            limited = any("max_length" in reason for reason in self._rows.dropped)
            advice = f"; data.max_length is {settings.max_length}" if limited else ""
            raise UserError(f"data.{split}: no example is left: {self._rows}{advice}")

    @property
    def rows(self) -> RowCounts:
        return self._rows

    @property
    def digest(self) -> str:
        return self._digest

    def tokens(self, index: int) -> Tokens:
        ids, targets = (self._table[name][index].values.to_numpy(zero_copy_only=False) for name in ("ids", "targets"))
        tokens = Tokens(ids.copy(), targets, self._table["answer"][index].as_py())
        self._entry.release()
        return tokens

    def needs(self) -> Needs:
        return Needs(cache_bytes=self._entry.mapping.size)


def detect_schema(parts: list[Part], split: Split) -> str:
    """The schema that the first row of every part shows."""
    schemas: dict[str, str] = {}
    for part in parts:
        if (first := next(part.rows(COLUMNS), None)) is None:
            raise UserError(f"data.{split}: {part.name} is empty: it has no rows")
        schemas.setdefault(schema_of(first), part.name)
    if len(schemas) > 1:
        kinds = ", ".join(f"{name} is {schema}" for schema, name in schemas.items())
        raise UserError(f"data.{split}: the files hold different kinds of data: {kinds}")
    return next(iter(schemas))


def _record_batch(samples: list[Tokens]) -> pa.RecordBatch:
    lengths = [len(sample.ids) for sample in samples]

    def lists(arrays: list[Any]) -> pa.Array:
        return pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), np.concatenate(arrays))

    columns = [lists([sample.ids for sample in samples]), lists([sample.targets for sample in samples])]
    counts = [[sample.answer for sample in samples], lengths, [int(sample.targets.sum()) for sample in samples]]
    return pa.record_batch(columns + [pa.array(values, pa.int32()) for values in counts], schema=_SCHEMA)
