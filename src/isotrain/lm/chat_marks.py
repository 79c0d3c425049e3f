"""Finds out where a chat template puts each part of a conversation, by rendering it with marks around the parts."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from isotrain.lm.messages import PICTURE, REASONING, Message

PartKind = Literal["text", "reasoning", "tool call"]

# Letters and digits pass through every filter that templates use, such as tojson.
_MARK = re.compile(r"ISO7(\d{1,9})MARK7", re.IGNORECASE)
_THINK_TAG = re.compile(r"(</?think>)")
# Some templates tell a tool's result by the tags at both ends of a user's turn.
_OUTER_TAGS = re.compile(r"(?s)(<\w{1,30}>)(.*)(</\w{1,30}>)")


class Part(NamedTuple):
    turn: int
    kind: PartKind
    text: str


class Mark(NamedTuple):
    """Part n lies between the marks 2n and 2n + 1."""

    number: int
    turn: int
    position: int


class MarkedConversation:
    def __init__(self, messages: Sequence[Message]) -> None:
        self.parts: list[Part] = []
        self.messages = [self._marked(turn, message) for turn, message in enumerate(messages)]

    def _marked(self, turn: int, message: Message) -> Message:
        marked, parts_before = dict(message), len(self.parts)
        if message.get(REASONING):
            marked[REASONING] = self._wrap(turn, "reasoning", message[REASONING])
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._marked_call(turn, call) for call in message["tool_calls"]]
        content = message.get("content") or ""
        tagged = _OUTER_TAGS.fullmatch(content)
        if message["role"] == "assistant":
            marked["content"] = "".join(self._marked_reply(turn, content))
        elif tagged:
            marked["content"] = tagged[1] + self._wrap(turn, "text", tagged[2]) + tagged[3]
        else:
            marked["content"] = self._wrap(turn, "text", content)
        if len(self.parts) == parts_before:  # even an empty turn has a place
            marked["content"] = content + self._new_part(turn, "text", "")
        return marked

    def _marked_reply(self, turn: int, content: str) -> Iterator[str]:
        """Templates cut a reply at its think tags, so each piece has marks of its own."""
        pieces = _THINK_TAG.split(content)
        for number, piece in enumerate(pieces):
            is_tag, is_reasoning = number % 2 == 1, "</think>" in pieces[number:]
            yield piece if is_tag else self._wrap(turn, "reasoning" if is_reasoning else "text", piece)

    def _marked_call(self, turn: int, call: dict[str, Any]) -> dict[str, Any]:
        def marked(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: marked(each) for key, each in value.items()}
            if isinstance(value, list):
                return [marked(each) for each in value]
            return self._wrap(turn, "tool call", value) if isinstance(value, str) else value

        return call | {"function": marked(call["function"])}

    def _wrap(self, turn: int, kind: PartKind, text: str) -> str:
        """The marks go inside any white space, which the template may trim, and inside any outer pictures."""
        core = text.strip()
        while core.startswith(PICTURE) or core.endswith(PICTURE):
            core = core.strip(PICTURE).strip()
        return text.replace(core, self._new_part(turn, kind, core), 1) if core else text

    def _new_part(self, turn: int, kind: PartKind, text: str) -> str:
        number = 2 * len(self.parts)
        self.parts.append(Part(turn, kind, text))
        return f"ISO7{number}MARK7{text}ISO7{number + 1}MARK7"

    def marks_in(self, rendered: str, text: str) -> list[Mark]:
        """From the marked rendering, the marks in order, at their positions in the unmarked `text`.

        Of a part that is written twice, as a function's name is above its result, the first counts.
        """
        pieces = _MARK.split(rendered)
        between, numbers = pieces[::2], map(int, pieces[1::2])
        to_position = _alignment("".join(between), text)
        marks: dict[int, Mark] = {}
        for number, offset in zip(numbers, accumulate(map(len, between)), strict=False):
            if number < 2 * len(self.parts) and number not in marks:
                marks[number] = Mark(number, self.parts[number // 2].turn, to_position(offset))
        return list(marks.values())

    def lost_parts(self, marks: Sequence[Mark], text: str) -> Iterator[Part]:
        """Those that are absent, or have lost some of their words."""
        positions = {mark.number: mark.position for mark in marks}
        for number, part in enumerate(self.parts):
            start, end = positions.get(2 * number), positions.get(2 * number + 1)
            written = "" if start is None or end is None else text[start:end]
            if written != part.text and (not written or _count_letters(written) < _count_letters(part.text)):
                yield part


def text_after(mark: Mark | None, rendered: str) -> str | None:
    """What follows a mark in a marked rendering, or all of it. None if the mark isn't there."""
    if mark is None:
        return _MARK.sub("", rendered)
    found = next((each for each in _MARK.finditer(rendered) if int(each[1]) == mark.number), None)
    return None if found is None else _MARK.sub("", rendered[found.end() :])


def _count_letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def _alignment(source: str, target: str) -> Callable[[int], int]:
    """From positions in one text to those in another. They differ if marks have changed a choice of the template."""
    if source == target:
        return lambda offset: offset
    source_words, target_words = (re.findall(r"(?s)\w+|.", each) for each in (source, target))
    source_starts, target_starts = ([0, *accumulate(map(len, each))] for each in (source_words, target_words))
    blocks = SequenceMatcher(None, source_words, target_words).get_matching_blocks()
    spans = [(0, 0, 0), *((source_starts[a], target_starts[b], target_starts[b + size]) for a, b, size in blocks)]

    def to_position(offset: int) -> int:
        source_start, target_start, target_end = spans[bisect_right(spans, offset, key=lambda span: span[0]) - 1]
        return min(target_start + offset - source_start, target_end)

    return to_position
