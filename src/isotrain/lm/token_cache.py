"""Tokenises a source's rows once, into the cache, and says how it has read them."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from isotrain.caching import content_key
from isotrain.data.cache import Entry, Prepare, cached
from isotrain.data.examples import Needs, RowCounts
from isotrain.data.parts import Part, with_names, without_names
from isotrain.data.reading import Reading
from isotrain.data.rows import Row
from isotrain.errors import UserError
from isotrain.lm.chat_rendering import prints_date
from isotrain.lm.tokenizer import fingerprint
from isotrain.lm.tokenizing import RowTokenizer
from isotrain.terminal import log

_ENCODING_VERSION = 3  # raise it when the same input should give other tokens or targets


class _NamedSchema(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str: ...


SchemaT = TypeVar("SchemaT", bound=_NamedSchema)


def encoding_recipe(row_tokenizer: RowTokenizer, kind: str) -> list[object]:
    """All that decides the tokens of rows of this kind. Documents don't depend on the length of a block."""
    tokenizer = row_tokenizer.tokenizer
    recipe = [_ENCODING_VERSION, row_tokenizer.vocabulary, fingerprint(tokenizer, with_template=kind == "chat")]
    if kind == "text":
        return recipe
    date = row_tokenizer.date if prints_date(tokenizer) else None
    return [*recipe, row_tokenizer.max_length, row_tokenizer.overlong, row_tokenizer.train_on_prompt, date]


def no_example_left(split: str, rows: RowCounts, max_length: int) -> UserError:
    advice = f"; data.max_length is {max_length}" if any("max_length" in reason for reason in rows.dropped) else ""
    return UserError(f"data.{split}: no example is left: {rows}{advice}")


def cached_tokens(
    reading: Reading,
    parts: Sequence[Part],
    row_tokenizer: RowTokenizer,
    schema: pa.Schema,
    prepare: Prepare,
    *recipe: object,
) -> Entry:
    """One table for a whole source. `recipe` is what decides it beside the rows, the tokenizer and the settings."""
    key = content_key(encoding_recipe(row_tokenizer, "chat"), reading.recipe, recipe, [part.digest for part in parts])

    def prepare_without_names(counts: RowCounts) -> Iterator[pa.RecordBatch]:
        yield from prepare(counts)
        counts.skipped = without_names(counts.skipped, parts)

    entry = cached(key, schema, prepare_without_names)
    entry.rows.skipped = with_names(entry.rows.skipped, parts)
    if not len(entry.table):
        raise no_example_left(reading.split, entry.rows, row_tokenizer.max_length)
    return entry


class JoinedEntries:
    """The cache entries of a mix's sources, with their rows numbered one after another."""

    def __init__(self, entries: Sequence[Entry], weights: Sequence[float]) -> None:
        counts = [len(entry.table) for entry in entries]
        self.entries, self.starts = entries, list(accumulate(counts, initial=0))
        self.mixture = list(zip(counts, weights, strict=True)) if weights else []

    def locate(self, index: int) -> tuple[int, int]:
        """The number of its source, and its row there."""
        source = bisect_right(self.starts, index) - 1
        return source, index - self.starts[source]

    def column(self, name: str) -> NDArray[np.int32]:
        return np.concatenate([entry.column(name) for entry in self.entries])

    @property
    def rows(self) -> RowCounts:
        return sum((entry.rows for entry in self.entries), RowCounts())

    def fingerprints(self) -> Iterator[int]:
        return chain.from_iterable(map(token_fingerprints, self.entries))

    def needs(self) -> Needs:
        return Needs(cache_bytes=sum(entry.mapping.size for entry in self.entries))


def token_fingerprints(entry: Entry) -> Iterator[int]:
    for chunk in entry.table["ids"].chunks:
        ids, bounds = chunk.values.to_numpy(), chunk.offsets.to_pylist()
        yield from (xxhash.xxh3_64_intdigest(ids[start:stop].data) for start, stop in pairwise(bounds))
        entry.release()


def detect_schemas(reading: Reading, detect: Callable[[Row], SchemaT]) -> list[dict[Part, SchemaT]]:
    """For each source, what the first row of each of its parts shows."""
    sources: list[dict[Part, SchemaT]] = [{} for _ in reading.sources]
    for part in reading.parts:
        sources[part.source][part] = reading.recognised(part, detect)
    for schemas in sources:
        announce_schemas(reading.split, [(part.name, schema) for part, schema in schemas.items()])
    return sources


def announce_schemas(split: str, schemas: Sequence[tuple[str, _NamedSchema]]) -> None:
    """From the name and the schema of each part of one source. They have to be of one kind."""
    examples = {schema.name: name for name, schema in reversed(schemas)}
    found = ", ".join(f"{name} is {schema}" for schema, name in examples.items())
    if len({schema.kind for _, schema in schemas}) > 1:
        advice = "To mix them, list each as {source: FILE, weight: 1}"
        raise UserError(f"data.{split}: the files hold different kinds of data: {found}. {advice}")
    log.info(f"data.{split}: {found}")
