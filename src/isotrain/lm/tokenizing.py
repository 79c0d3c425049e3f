"""From rows to token sequences with their targets marked."""

import sys
from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix
from typing import Any, Literal, NamedTuple

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from isotrain.data.examples import RowCounts
from isotrain.data.rows import BadRow, Row
from isotrain.errors import UserError, brief
from isotrain.lm.batch import Tokens
from isotrain.lm.chat import ChatTemplate, LostToolCall
from isotrain.lm.messages import Message
from isotrain.lm.pretokenized import given_tokens
from isotrain.lm.windows import tokenize

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 2**17
#: The ranges of a sample's tokens that are targets.
Bounds = list[tuple[int, int]]


class Marked(NamedTuple):
    """Text with the character spans that the model is to write."""

    row: Row
    text: str
    spans: list[tuple[int, int]]
    #: The answer is an empty cell, as in a sheet's row of units or totals.
    blank: bool = False
    #: What the chat template loses.
    warnings: Collection[str] = ()


@dataclass(frozen=True)
class RowTokenizer:
    """The last four fields are the settings of those names in `data`."""

    tokenizer: Any
    vocabulary: int
    max_length: int = sys.maxsize
    overlong: Literal["drop", "truncate", "error"] = "drop"
    train_on_prompt: bool = False
    date: str | None = None

    @cached_property
    def chat(self) -> ChatTemplate:
        try:
            return ChatTemplate(self.tokenizer, self.date)
        except (TemplateError, ValueError) as error:
            raise UserError(f"data.chat_template: the template fails on a question and a reply: {error}") from None

    def mark(self, schema: str, row: Row) -> Marked:
        """`row` has the plain fields of its kind."""
        if schema == "text":
            return Marked(row, row.text("text"), [])
        if schema == "chat":
            return self._conversation(row)
        prompt, completion = row.text("prompt"), row.text("completion")
        text = prompt + completion
        return Marked(row, text, [(len(prompt), len(text))], blank=row.from_cells and not completion.strip())

    def encode(self, schema: str, texts: Iterable[Marked], counts: RowCounts) -> Iterator[Tokens]:
        """A sample for each conversation or completion that is kept."""
        tokenized = self.tokenize(_counting_warnings(texts, counts), finish=schema != "chat")
        return self.within_max_length(tokenized, counts)

    def encode_documents(self, texts: Iterable[Marked], counts: RowCounts) -> Iterator[NDArray[np.int32]]:
        """Their tokens end to end, with an EOS after each, in pieces."""
        for group in _groups(_counting_warnings(texts, counts)):
            kept = [each for each in group if each.text.strip() or not (each.row.opens and each.row.closes)]
            if len(kept) < len(group):
                counts.dropped["empty text"] += len(group) - len(kept)
            ids, _, _ = self._encode_group(kept, finish=True)
            yield ids

    def encode_completions(self, items: Iterable[tuple[str, str, str]]) -> Iterator[Tokens]:
        """One sample, of any length, for each (place for errors, prompt, completion)."""
        rows = (Row(place, {"prompt": prompt, "completion": completion}, []) for place, prompt, completion in items)
        marked = (self.mark("completion", row) for row in rows)
        return (tokens for _, tokens in self.tokenize(marked, finish=True))

    def encode_row(self, schema: str, row: Row, counts: RowCounts) -> Tokens:
        """One sample, of any length."""
        if schema == "tokens":
            return given_tokens(row, self.vocabulary)
        [(_, tokens)] = self.tokenize(_counting_warnings([self.mark(schema, row)], counts), finish=schema != "chat")
        if schema == "text":
            return tokens._replace(targets=np.arange(len(tokens.ids)) > 0)
        return tokens

    def prompt_ids(self, schema: str, prompt: str) -> list[int]:
        """A prompt as training would have tokenized it."""
        if schema == "chat":
            return self.conversation_ids([{"role": "user", "content": prompt}])
        return self._with_one_bos(self._text_ids(prompt))

    def conversation_ids(self, messages: Sequence[Message], tools: Any = None) -> list[int]:
        """With the start of the assistant's next turn."""
        return self._with_one_bos(
            self.tokenizer(self.render_prompt(messages, tools), add_special_tokens=False).input_ids
        )

    def render_prompt(self, messages: Sequence[Message], tools: Any = None) -> str:
        chat = self.chat
        try:
            return chat.render(messages, prompt=True, tools=tools)
        except Exception as error:  # a template is a program, and may raise anything on a value that it didn't expect
            raise BadRow(f"the chat template refuses the conversation: {brief(error)}") from None

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        return ids[1:] if ids[:2] == [self.tokenizer.bos_token_id] * 2 else ids

    def _text_ids(self, prompt: str) -> list[int]:
        ids, continued, stripped = self.tokenizer([prompt, prompt + "a", prompt.rstrip(" ")])["input_ids"]
        if ids[-1:] == [self.tokenizer.eos_token_id]:  # added by the tokenizer
            ids, stripped = ids[:-1], stripped[:-1]
        # In training, a final space belonged to the first token of the answer.
        return (ids if continued[: len(ids)] == ids else stripped) or [self.tokenizer.eos_token_id]

    def _conversation(self, row: Row) -> Marked:
        messages = row.values["messages"]
        if not messages:
            return Marked(row, "", [])
        try:
            text, spans, warnings = self.chat.locate(messages, row.values.get("tools"))
        except LostToolCall:
            raise row.error("messages", "the chat template leaves tool calls out; give a data.chat_template") from None
        except Exception as error:  # a template is a program, and may raise anything on a value that it didn't expect
            raise row.error("messages", f"the chat template refuses it: {brief(error)}") from None
        blank = row.from_cells and not (messages[-1]["content"].strip() or "tool_calls" in messages[-1])
        return Marked(row, row.checked_text("messages", text), spans, blank, warnings)

    def tokenize(self, texts: Iterable[Marked], finish: bool) -> Iterator[tuple[Marked, Tokens]]:
        """With `finish`, the tokenizer adds its special tokens and one EOS follows; a chat template has its own."""
        for group in _groups(texts):
            ids, starts, bounds_of_each = self._encode_group(group, finish)
            targets = np.zeros(len(ids), dtype=bool)
            for marked, (start, stop), bounds in zip(group, pairwise(starts), bounds_of_each, strict=True):
                own = targets[start:stop]
                for first, last in [(1, len(own))] if self.train_on_prompt and bounds else bounds:
                    own[first or 1 : last] = True
                if finish and len(own) > 1:
                    own[-1] = True
                answer = min(bounds[-1][0], len(own) - 1) if bounds else 0
                yield marked, Tokens(ids[start:stop], own, answer)

    def _encode_group(self, group: list[Marked], finish: bool) -> tuple[NDArray[np.int32], list[int], list[Bounds]]:
        """All tokens end to end; where each text's start, and the last one's end; and each text's targets."""
        eos, bos = self.tokenizer.eos_token_id, self.tokenizer.bos_token_id
        has_spans = any(marked.spans for marked in group)
        encoded = tokenize(self.tokenizer, [marked.text for marked in group], finish, with_ends=has_spans)
        joined, starts, bounds_of_each = array("i"), [0], []
        for marked, (ids, ends) in zip(group, encoded, strict=True):
            if not marked.spans:
                bounds = []
            elif ends is None:
                bounds = self._bounds_by_prefixes(ids.tolist(), marked, finish)
            else:
                bounds = _bounds_by_offsets(ends, marked)
            if len(ids) > 1 and ids[0] == ids[1] == bos:  # the text has brought its own
                ids, bounds = ids[1:], [(max(0, first - 1), max(0, last - 1)) for first, last in bounds]
            if finish and (not ids or ids[-1] != eos):
                ids.append(eos)
            if not marked.row.opens and ids[0] == bos:
                ids = ids[1:]
            if not marked.row.closes:
                ids = ids[:-1]
            joined += ids
            starts.append(len(joined))
            bounds_of_each.append(bounds)
        tokens = np.frombuffer(joined, np.int32)
        if tokens.max(initial=0) >= self.vocabulary:
            at = int(np.argmax(tokens >= self.vocabulary))
            raise UserError(
                f"{group[bisect_right(starts, at) - 1].row.place}: token {tokens[at]} is outside the model's "
                f"vocabulary of {self.vocabulary}; model.tokenizer must fit the model"
            )
        return tokens, starts, bounds_of_each

    def _bounds_by_prefixes(self, ids: list[int], marked: Marked, finish: bool) -> Bounds:
        """For tokenizers without offsets: a token is before a boundary if the text up to there has it too."""

        def shared(end: int) -> tuple[int, int]:
            prefix = self.tokenizer(marked.text[:end], add_special_tokens=finish, verbose=False)["input_ids"]
            return len(commonprefix([ids, prefix])), len(prefix)

        bounds = []
        for start, end in marked.spans:
            first, _ = shared(start)
            common, written = shared(end)
            straddles_end = common < written
            bounds.append((first, common + 1 if straddles_end else common))
        return bounds

    def within_max_length(self, samples: Iterable[tuple[Marked, Tokens]], counts: RowCounts) -> Iterator[Tokens]:
        limit = self.max_length
        for marked, tokens in samples:
            ids, targets, answer = tokens
            if marked.blank:
                counts.dropped["the answer's cell is empty"] += 1
            elif not np.count_nonzero(targets):
                counts.dropped["nothing to predict"] += 1
            elif len(ids) <= limit:
                yield tokens
            elif self.overlong == "error":
                raise UserError(f"{marked.row.place}: {len(ids)} tokens, but data.max_length is {limit}")
            elif self.overlong == "drop":
                counts.dropped["longer than data.max_length"] += 1
            elif not targets[:limit].any():
                counts.dropped["no target within data.max_length"] += 1
            else:
                counts.shortened += 1
                yield Tokens(
                    ids[:limit].copy(), targets[:limit].copy(), answer if answer < limit else int(targets.argmax())
                )


def _counting_warnings(texts: Iterable[Marked], counts: RowCounts) -> Iterator[Marked]:
    for marked in texts:
        of_row = marked.row.values.get("warnings", ())
        if of_row or marked.warnings:
            counts.warn({*marked.warnings, *of_row})
        yield marked


def _bounds_by_offsets(ends: Sequence[int], marked: Marked) -> Bounds:
    """The range of tokens that reach into each span. One that straddles its start is a target."""
    bounds = []
    for start, end in marked.spans:
        last = 0 if end <= start else len(ends) if end == len(marked.text) else _past(ends, end)
        bounds.append((bisect_right(ends, start), last))
    return bounds


def _past(ends: Sequence[int], end: int) -> int:
    """One past the last token that starts before `end`. The bytes of one character all end at the same offset."""
    inside = bisect_right(ends, end)
    return inside if inside and ends[inside - 1] == end else inside + 1


def _groups(texts: Iterable[Marked]) -> Iterator[list[Marked]]:
    group, size = [], 0
    for marked in texts:
        group.append(marked)
        size += len(marked.text)
        if size >= _CHARACTERS_AT_ONCE or len(group) == _ROWS_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group
