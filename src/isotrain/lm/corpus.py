"""From `data.train` or `data.validation` to a language model's examples, for any size of corpus."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from isotrain.config.sections import Split
from isotrain.corpus.pieces import CachedSource, Totals
from isotrain.corpus.survey import Piece, survey
from isotrain.data.examples import RowCounts
from isotrain.data.reading import Reading
from isotrain.data.rows import Row
from isotrain.data.token_files import Shard, open_shards
from isotrain.errors import UserError
from isotrain.lm.batch import Tokens
from isotrain.lm.blocks import BlockExamples, CachedStream, ShardStream, TokenStream
from isotrain.lm.config import LanguageData
from isotrain.lm.examples import SAMPLE_SCHEMA, CorpusExamples, MixedExamples
from isotrain.lm.pretokenized import TOKEN_FIELDS, given_tokens
from isotrain.lm.samples import SampleExamples, counted_batches
from isotrain.lm.schemas import FIELDS, SCHEMA_NEEDS, SCHEMAS_BY_NAME, detect
from isotrain.lm.token_cache import announce_schemas, encoding_recipe, no_example_left
from isotrain.lm.tokenizing import Marked, RowTokenizer
from isotrain.parallel.world import World
from isotrain.terminal import log

_BATCH_TOKENS = 2**20
# How much of the shards is searched for the token that ends a document.
_SEARCHED_TOKENS = 2**20


class Corpus:
    """Every rank of `world` makes this, and asks for its examples, together with the others."""

    def __init__(self, settings: LanguageData, seed: int, split: Split, vocabulary: int, world: World) -> None:
        self._settings, self._split, self._world = settings, split, world
        self._reading = reading = world.first_on_each_host(
            partial(Reading, settings, seed, split, FIELDS, SCHEMA_NEEDS, token_fields=TOKEN_FIELDS)
        )
        key = "data.train" if settings.holdout else f"data.{split}"
        self._shards: dict[int, list[Shard]] = {
            number: world.first_on_each_host(partial(open_shards, files, vocabulary, key))
            for number, files in reading.token_files.items()
        }
        self._pieces = {
            number: survey(reading, parts, lambda row: detect(row).name, world)
            for number, parts in enumerate(reading.sources)
            if number not in self._shards
        }
        for pieces in self._pieces.values():
            announce_schemas(split, [(piece.part.name, SCHEMAS_BY_NAME[piece.schema]) for piece in pieces])

    @property
    def kinds(self) -> list[str]:
        """Of each source."""
        numbers = range(len(self._reading.sources))
        return ["text" if n in self._shards else SCHEMAS_BY_NAME[self._pieces[n][0].schema].kind for n in numbers]

    @property
    def has_own_tokens(self) -> bool:
        return bool(self._shards) or "tokens" in self.kinds

    def examples(self, row_tokenizer: RowTokenizer) -> CorpusExamples:
        sources = [self._source_examples(number, kind, row_tokenizer) for number, kind in enumerate(self.kinds)]
        for examples in sources:
            if not len(examples):
                raise no_example_left(self._split, examples.rows, row_tokenizer.max_length)
        return sources[0] if len(sources) == 1 else MixedExamples(sources, self._reading.weights)

    def _source_examples(self, number: int, kind: str, row_tokenizer: RowTokenizer) -> CorpusExamples:
        holdout = self._reading.holdout
        if kind != "text":
            source = self._cached(self._pieces[number], kind, row_tokenizer)
            return SampleExamples(source, is_held_out=holdout is not None and self._split == "validation")
        document_end = row_tokenizer.tokenizer.eos_token_id if self._settings.isolate_documents else None
        if number in self._shards:
            stream: TokenStream = ShardStream(self._shards[number])
            self._announce_shards(self._shards[number], stream, document_end)
        else:
            stream = CachedStream(self._cached(self._pieces[number], kind, row_tokenizer))
        return BlockExamples(stream, row_tokenizer.max_length, holdout, self._split, document_end)

    def _announce_shards(self, shards: Sequence[Shard], stream: TokenStream, document_end: int | None) -> None:
        others = f" and {len(shards) - 1:,} more shards, each counted as a row" if len(shards) > 1 else ""
        log.info(f"data.{self._split}: {len(stream):,} tokens in {shards[0].path}{others}")
        searched = min(len(stream), _SEARCHED_TOKENS)
        if document_end is not None and self._world.on_main(lambda: document_end not in stream.read(0, searched)):
            log.warning(
                f"data.isolate_documents: the tokenizer's EOS, {document_end}, isn't among the first {searched:,} "
                f"tokens of data.{self._split}. Without it, a block counts as one document."
            )

    def _cached(self, pieces: Sequence[Piece], kind: str, row_tokenizer: RowTokenizer) -> CachedSource:
        reading, recipe = self._reading, encoding_recipe(row_tokenizer, kind)
        if kind == "text":  # a document may be all that there is, so of plain text it is blocks that are held out
            schema = pa.schema({"ids": pa.uint16() if row_tokenizer.vocabulary <= 2**16 else pa.int32()})
            encode = partial(_encode_documents, reading, row_tokenizer, schema)
        elif kind == "tokens":
            if row_tokenizer.train_on_prompt:
                raise UserError(
                    "data.train_on_prompt: rows of input_ids have no prompt, so leave it out. "
                    "To learn every token, remove the columns of labels and masks"
                )
            schema, encode = SAMPLE_SCHEMA, partial(_encode_given, reading.with_token_fields(), row_tokenizer)
        else:
            schema, encode = SAMPLE_SCHEMA, partial(_encode_samples, reading, row_tokenizer)
        return CachedSource(reading, pieces, schema, encode, recipe, kind != "text", self._world)


def _marked_rows(
    reading: Reading, row_tokenizer: RowTokenizer, piece: Piece, rows_before: int | None, counts: RowCounts
) -> Iterator[Marked]:
    schema = SCHEMAS_BY_NAME[piece.schema]
    return reading.parsed_piece(
        piece.part, lambda row, _: row_tokenizer.mark(schema.kind, schema.apply(row)), counts, rows_before
    )


def _encode_documents(
    reading: Reading,
    row_tokenizer: RowTokenizer,
    schema: pa.Schema,
    piece: Piece,
    rows_before: int | None,
    counts: RowCounts,
    totals: Totals,
) -> Iterator[pa.RecordBatch]:
    texts = _marked_rows(reading, row_tokenizer, piece, rows_before, counts)
    for ids in _joined(row_tokenizer.encode_documents(texts, counts)):
        totals.checksum = totals.checksum.extended(ids)
        yield pa.record_batch([ids.astype(schema.types[0].to_pandas_dtype())], schema=schema)


def _joined(pieces: Iterable[NDArray[np.int32]]) -> Iterator[NDArray[np.int32]]:
    """Into large batches, so that an entry opens quickly."""
    waiting, count = [], 0
    for ids in pieces:
        waiting.append(ids)
        count += len(ids)
        if count >= _BATCH_TOKENS:
            yield np.concatenate(waiting)
            waiting, count = [], 0
    if count:
        yield np.concatenate(waiting)


def _encode_samples(
    reading: Reading,
    row_tokenizer: RowTokenizer,
    piece: Piece,
    rows_before: int | None,
    counts: RowCounts,
    totals: Totals,
) -> Iterator[pa.RecordBatch]:
    texts = _marked_rows(reading, row_tokenizer, piece, rows_before, counts)
    return counted_batches(row_tokenizer.encode(SCHEMAS_BY_NAME[piece.schema].kind, texts, counts), totals)


def _encode_given(
    reading: Reading,
    row_tokenizer: RowTokenizer,
    piece: Piece,
    rows_before: int | None,
    counts: RowCounts,
    totals: Totals,
) -> Iterator[pa.RecordBatch]:
    def parse(row: Row, _: object) -> tuple[Marked, Tokens]:
        tokens = given_tokens(row, row_tokenizer.vocabulary)
        counts.warn(SCHEMAS_BY_NAME[piece.schema].unread_columns(row))
        return Marked(row, "", []), tokens

    samples = reading.parsed_piece(piece.part, parse, counts, rows_before)
    return counted_batches(row_tokenizer.within_max_length(samples, counts), totals)
