"""Prompts as examples: tokenized once into the cache, each with its row's other columns."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from isotrain.caching import content_key
from isotrain.data.cache import Entry
from isotrain.data.examples import Draw, Examples, Needs, RowCounts
from isotrain.data.parts import Part, with_names, without_names
from isotrain.data.reading import Reading
from isotrain.data.rows import Row
from isotrain.errors import UserError, brief
from isotrain.lm.messages import Message
from isotrain.lm.token_cache import JoinedEntries, cached_tokens
from isotrain.lm.tokenizing import RowTokenizer
from isotrain.tasks.rl.schemas import Schema

_VERSION = 1
_BYTES = pa.large_list(pa.uint8())
_SCHEMA = pa.schema(
    {
        "ids": pa.large_list(pa.int32()),
        "length": pa.int32(),
        #: The prompt, its tools and the other columns, as JSON; a hash of those and the ids; and the row's place.
        "content": _BYTES,
        "hash": pa.uint64(),
        "place": _BYTES,
        #: Whether the row has a column that no earlier one has.
        "adds_column": pa.int8(),
    }
)


class Question(NamedTuple):
    """One prompt, as the model and the rewards see it."""

    ids: NDArray[np.int32]
    prompt: str | list[Message]
    tools: Any
    #: Every column of the data. One that this row lacks is None.
    columns: dict[str, Any]
    place: str


class PromptExamples(Examples):
    """Steps never train on these themselves, only on replies to them."""

    def __init__(
        self,
        reading: Reading,
        sources: Sequence[Mapping[Part, Schema]],
        row_tokenizer: RowTokenizer,
        reply_tokens: int,
    ) -> None:
        """`reply_tokens` is a guess of a group's, for the estimates of time."""
        self._parts, self._reply_tokens = [list(schemas) for schemas in sources], reply_tokens
        self._entries = [
            cached_tokens(
                reading,
                list(schemas),
                row_tokenizer,
                _SCHEMA,
                partial(_prepare, reading, schemas, row_tokenizer),
                "prompts",
                _VERSION,
            )
            for schemas in sources
        ]
        self._joined = JoinedEntries(self._entries, reading.weights)
        self.lengths, self.mixture = self._joined.column("length"), self._joined.mixture

    def __len__(self) -> int:
        return len(self.lengths)

    def size(self, draw: Draw) -> int:
        return int(self.lengths[draw.index]) + self._reply_tokens

    def weight(self, draw: Draw) -> float:
        return self._reply_tokens

    def batch(self, draws: Sequence[Draw]) -> list[Question]:
        return [self.question(draw.index) for draw in draws]

    def other_of_same_source(self, index: int, key: int) -> int:
        source, row = self._joined.locate(index)
        return index - row + key % len(self._entries[source].table)

    def question(self, index: int) -> Question:
        source, row = self._joined.locate(index)
        entry = self._entries[source]
        prompt, tools, columns = json.loads(_text(entry, "content", row))
        [place] = with_names([_text(entry, "place", row)], self._parts[source])
        ids = entry.table["ids"][row].values.to_numpy().copy()
        entry.release()
        return Question(ids, prompt, tools, dict.fromkeys(self.column_names) | columns, place)

    @cached_property
    def column_names(self) -> list[str]:
        rows = [(entry, row) for entry in self._entries for row in np.flatnonzero(entry.column("adds_column")).tolist()]
        return list(dict.fromkeys(name for entry, row in rows for name in json.loads(_text(entry, "content", row))[2]))

    @property
    def rows(self) -> RowCounts:
        return self._joined.rows

    @cached_property
    def digest(self) -> str:
        return content_key([xxhash.xxh3_128_hexdigest(entry.column("hash").data) for entry in self._entries])

    def fingerprints(self) -> Iterator[int]:
        return self._joined.fingerprints()

    def needs(self) -> Needs:
        return self._joined.needs()


def _text(entry: Entry, column: str, row: int) -> str:
    return entry.table[column][row].values.to_numpy().tobytes().decode(errors="surrogateescape")


def _prepare(
    reading: Reading, schemas: Mapping[Part, Schema], row_tokenizer: RowTokenizer, counts: RowCounts
) -> Iterator[pa.RecordBatch]:
    parts, known_columns = list(schemas), set[str]()

    def encode(row: Row, part: Part) -> dict[str, Any] | None:
        prompt, tools, columns, warnings = schemas[part].apply(row)
        ids = _within_max_length(_prompt_ids(row_tokenizer, row, prompt, tools), row, row_tokenizer, counts)
        if ids is None:
            return None

        def as_text(value: object) -> str:
            warnings.add(f"rewards get a value of type {type(value).__name__} as text")
            return str(value)

        content = json.dumps([prompt, tools, dict(sorted(columns.items()))], default=as_text).encode()
        counts.warn(warnings)
        adds_column = not known_columns.issuperset(columns)
        known_columns.update(columns)
        [place] = without_names([row.place], parts)
        return {
            "ids": ids,
            "length": len(ids),
            "content": np.frombuffer(content, np.uint8),
            "hash": xxhash.xxh3_64_intdigest(ids.tobytes() + content),
            "place": np.frombuffer(place.encode(errors="surrogateescape"), np.uint8),
            "adds_column": int(adds_column),
        }

    encoded = filter(None, reading.parsed(parts, encode, counts))
    while rows := list(islice(encoded, 1024)):
        yield pa.RecordBatch.from_pylist(rows, _SCHEMA)


def _prompt_ids(row_tokenizer: RowTokenizer, row: Row, prompt: str | list[Message], tools: Any) -> NDArray[np.int32]:
    if isinstance(prompt, str):
        ids = row_tokenizer.prompt_ids("completion", prompt)
    else:
        chat = row_tokenizer.chat
        try:
            text = chat.render(prompt, prompt=True, tools=tools)
        except Exception as error:  # a template is a program, and may raise anything on a value that it didn't expect
            raise row.error("prompt", f"the chat template refuses it: {brief(error)}") from None
        ids = row_tokenizer.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if max(ids) >= row_tokenizer.vocabulary:
        raise UserError(
            f"{row.place}: token {max(ids)} is outside the model's vocabulary of {row_tokenizer.vocabulary}; "
            "model.tokenizer must fit the model"
        )
    return np.array(ids, np.int32)


def _within_max_length(
    ids: NDArray[np.int32], row: Row, settings: RowTokenizer, counts: RowCounts
) -> NDArray[np.int32] | None:
    """A prompt that is shortened keeps its end, which is what the reply follows."""
    if len(ids) <= settings.max_length:
        return ids
    if settings.overlong == "error":
        raise UserError(f"{row.place}: the prompt has {len(ids)} tokens, but data.max_length is {settings.max_length}")
    if settings.overlong == "drop":
        counts.dropped["longer than data.max_length"] += 1
        return None
    counts.shortened += 1
    return ids[-settings.max_length :]
