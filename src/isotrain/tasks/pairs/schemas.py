"""The shapes of preference data. Each reply becomes a row of its own, which the text reader then reads."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from isotrain.data.reading import RequiredFields, lines_to_add
from isotrain.data.rows import Row, listed, plain_name, shown
from isotrain.errors import UserError
from isotrain.lm import schemas
from isotrain.lm.conversion import CHOSEN, COMPLETION, MESSAGES, REJECTED, VERDICTS, Converter, as_context
from isotrain.lm.messages import MessageReader, holds_messages

FIELDS = [*dict.fromkeys([*schemas.FIELDS, *REJECTED, "margin"])]
SCHEMA_NEEDS: list[RequiredFields] = [[CHOSEN, REJECTED], *([VERDICTS, *needs] for needs in schemas.SCHEMA_NEEDS)]

# For each column that may hold the prompt, the field under which the text reader looks for its reply.
_REPLY_FIELDS = dict.fromkeys(("prompt", *MESSAGES), "completion") | {"instruction": "output", "question": "answer"}
_VERDICT_WORDS = {"true": True, "1": True, "false": False, "0": False}
_HUMAN, _ASSISTANT, _SUMMARY = "Human:", "\n\nAssistant:", "TL;DR:"
# The end of a word, in the scripts that put spaces between words. The others lie from U+0E00 to U+1DFF and from U+2E80.
_WORD_END = re.compile(r"[^\s\u0e00-\u1dff\u2e80-\uffff]+\Z")
# Replies to another column's prompt often begin alike for this long, as with "Sure, here is".
_CHANCE_CHARACTERS = 16
_LONGEST_WORD = 100


class Comparison(NamedTuple):
    """The rows have the plain fields of the text reader. A row that is only marked as good or bad has one of them."""

    chosen: Row | None
    rejected: Row | None
    margin: float = 0.0


class PairSchema(NamedTuple):
    name: str
    kind: schemas.Kind
    of_reply: schemas.Schema
    is_labelled: bool

    def apply(self, row: Row, reads_margin: bool) -> Comparison:
        if self.is_labelled:
            reply = self.of_reply.apply(_without(row, row.first_of(VERDICTS), "margin"))
            if self.kind == "chat" and self.of_reply.convert is not Converter.continued_conversation:
                reply = _with_context(reply, len(reply.values["messages"]) - 1)
            return Comparison(reply, None) if _verdict(row) else Comparison(None, reply)
        rows = _reply_rows(row)
        chosen, rejected = map(self.of_reply.apply, rows)
        if self.kind == "chat":
            common = _common_turns(chosen.values["messages"], rejected.values["messages"])
            chosen, rejected = _with_context(chosen, common), _with_context(rejected, common)
        warnings = set(chosen.values["warnings"])
        if not reads_margin and row.values.get("margin") not in (None, ""):
            warnings.add("the column margin isn't read; only task reward has margins")
        if self.kind == "completion" and row.values.get("system"):
            warnings.add("the prompt is plain text; for a conversation, set data.columns.instruction=prompt")
        if _may_lack_prompt(row, rows[0]):
            warnings.add(
                "the replies have next to no prompt; if another column has it, name that in data.columns.prompt"
            )
        return Comparison(_with_values(chosen, warnings=warnings), rejected, _margin(row) if reads_margin else 0.0)


def detect(row: Row, takes_labels: bool) -> PairSchema:
    """From a file's first row."""
    if row.find(CHOSEN) and row.find(REJECTED) and row.find(VERDICTS) not in row.renamed:
        chosen, _ = _reply_rows(row)
        if _may_lack_prompt(row, chosen):
            problem = (
                f"the replies begin with next to no common prompt, and none of {listed(row.columns)} is named prompt"
            )
            advice = f"If there is no prompt, keep only those two columns. {lines_to_add({'prompt': None})}"
            raise UserError(f"{row.place}: {problem}. {advice}")
        of_reply = schemas.detect(chosen)
        return PairSchema(f"pairs, as {of_reply.name}", of_reply.kind, of_reply, is_labelled=False)
    verdict = row.find(VERDICTS)
    if verdict is None or (verdict not in row.renamed and _as_verdict(row.values[verdict]) is None):
        missing = {names[0]: None for names in (CHOSEN, REJECTED) if row.find(names) is None}
        labels = ", or replies with a label that is true or false" if takes_labels else ""
        problem = f"expected pairs, with the columns chosen and rejected{labels}; found {listed(row.columns)}"
        raise UserError(f"{row.place}: {problem}. {lines_to_add(missing)}")
    if not takes_labels:
        raise UserError(
            f"{row.place}: these are replies marked as good or bad, not pairs. To train on them, "
            "set task=preference and method.name=kto"
        )
    of_reply = schemas.detect(_without(row, verdict, "margin"))
    if of_reply.kind == "text":
        raise UserError(f"{row.place}: KTO needs a prompt. {lines_to_add({'prompt': None, 'completion': None})}")
    return PairSchema(f"labelled replies, as {of_reply.name}", of_reply.kind, of_reply, is_labelled=True)


def _may_lack_prompt(row: Row, chosen: Row) -> bool:
    """Whether the prompt is probably in a column whose name we don't know. `chosen` is from `_reply_rows`."""
    replies = row.first_of(CHOSEN), row.first_of(REJECTED)
    read = {plain_name(row.renamed.get(name, name)) for name in (*replies, "margin")}
    if row.find([*_REPLY_FIELDS, "input"]) or not set(map(plain_name, row.columns)) - read:
        return False
    if "messages" in chosen.values:
        return not _opens_conversation(row, replies[0])
    return len(chosen.values["prompt"]) <= _CHANCE_CHARACTERS


def chosen_side(row: Row) -> Row:
    """Of a pair, its prompt with the chosen reply. Any other row stays as it is."""
    field = row.find(CHOSEN)
    if field is None or row.find(REJECTED) is None:
        return row
    if _opens_conversation(row, field):
        return _with_field(_without(row, "prompt", *COMPLETION), "messages", row.values[field], field)
    return _reply_rows(row)[0]


def _reply_rows(row: Row) -> list[Row]:
    """The chosen reply with its prompt, and the rejected one, each as a row that the text reader knows."""
    fields = row.first_of(CHOSEN), row.first_of(REJECTED)
    replies, rest = [row.required(field) for field in fields], _prompt_columns(row, fields)
    prompt_field = rest.find(list(_REPLY_FIELDS))
    if _opens_conversation(row, fields[0]):  # the replies are whole conversations, which may repeat `prompt`
        reply_field = "completion" if prompt_field == "prompt" else "messages"
    elif prompt_field is not None:
        reply_field = _REPLY_FIELDS[prompt_field]
        if prompt_field == "prompt" and all(isinstance(each, str) for each in [rest.values["prompt"], *replies]):
            prompt, replies = _with_summary_mark(rest.values["prompt"], replies)
            rest = _with_values(rest, prompt=prompt)
    elif holds_messages(replies[0]):
        reply_field = "messages"
    else:  # whole texts
        prompt, replies = _split_texts(*map(row.text, fields))
        reply_field, rest = "completion", _with_values(rest, prompt=prompt)
    if reply_field in rest.renamed:
        raise UserError(f"data.columns.{reply_field}: {row.place} is a pair, whose replies are chosen and rejected")
    names = [row.renamed.get(field, field) for field in fields]
    return [_with_field(rest, reply_field, reply, name) for reply, name in zip(replies, names, strict=True)]


def _prompt_columns(row: Row, reply_fields: Sequence[str]) -> Row:
    """The row without its replies, and without the columns that only repeat them."""
    replies = [row.values[field] for field in reply_fields]
    spare = [name for name in (*MESSAGES, "response", "completion") if row.values.get(name) in replies]
    if _opens_conversation(row, reply_fields[0]):
        spare += [*MESSAGES, *(["prompt"] if row.values.get("prompt") in (None, "") else [])]
    rest = _without(row, *reply_fields, "margin", *(name for name in spare if name not in row.renamed))
    if rest.find(list(_REPLY_FIELDS)) is None and "input" in rest.values:
        return _with_field(_without(rest, "input"), "question", rest.values["input"], row.renamed.get("input", "input"))
    return rest


def _opens_conversation(row: Row, field: str) -> bool:
    turns = MessageReader(row).messages(field) if holds_messages(row.values[field]) else []
    return bool(turns) and turns[0]["role"] != "assistant"


def _split_texts(chosen: str, rejected: str) -> tuple[str, list[str]]:
    """Two whole texts as their prompt and their replies."""
    prompt = commonprefix([chosen, rejected])
    if prompt.lstrip().startswith(_HUMAN) and _ASSISTANT in prompt:  # Anthropic's transcripts
        prompt = prompt[: prompt.rindex(_ASSISTANT) + len(_ASSISTANT)]
    else:
        following = [text[len(prompt) : len(prompt) + 1] for text in (chosen, rejected)]
        if chosen == rejected or any(character.strip() for character in following):
            prompt = prompt[:-_LONGEST_WORD] + _WORD_END.sub("", prompt[-_LONGEST_WORD:])  # it is not yet whole
        prompt = prompt.rstrip(" ")  # a space belongs to the word after it
    return prompt, [text[len(prompt) :] for text in (chosen, rejected)]


def _with_summary_mark(prompt: str, replies: list[str]) -> tuple[str, list[str]]:
    """In the TL;DR comparisons the mark opens both replies. In the summaries, it ends the prompt."""
    if not all(reply.startswith(_SUMMARY) for reply in replies):
        return prompt, replies
    separator = "" if prompt.endswith("\n") else "\n"
    return prompt + separator + _SUMMARY, [reply.removeprefix(_SUMMARY) for reply in replies]


def _common_turns(chosen: list[dict[str, Any]], rejected: list[dict[str, Any]]) -> int:
    """Each side keeps at least its last turn."""
    pairs = list(zip(as_context(chosen[:-1]), as_context(rejected[:-1]), strict=False))
    return next((number for number, (one, other) in enumerate(pairs) if one != other), len(pairs))


def _with_context(row: Row, turns: int) -> Row:
    messages = row.values["messages"]
    return _with_values(row, messages=as_context(messages[:turns]) + messages[turns:])


def _with_values(row: Row, **values: Any) -> Row:
    return replace(row, values={**row.values, **values})


def _with_field(row: Row, field: str, value: Any, column: str) -> Row:
    """As if `data.columns` had named the column for this field."""
    return replace(row, values={**row.values, field: value}, renamed={**row.renamed, field: column})


def _without(row: Row, *fields: str) -> Row:
    def others(mapping: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in mapping.items() if name not in fields}

    gone = {plain_name(row.renamed.get(field, field)) for field in fields}
    columns = [column for column in row.columns if plain_name(column) not in gone]
    return replace(row, values=others(row.values), renamed=others(row.renamed), columns=columns)


def _as_verdict(value: object) -> bool | None:
    if isinstance(value, int | float):
        return bool(value) if value in (0, 1) else None
    return _VERDICT_WORDS.get(value.strip().lower()) if isinstance(value, str) else None


def _verdict(row: Row) -> bool:
    field = row.first_of(VERDICTS)
    if (verdict := _as_verdict(row.values[field])) is None:
        raise row.error(field, f"expected true or false, got {shown(row.values[field])}")
    return verdict


def _margin(row: Row) -> float:
    value = row.values.get("margin")
    if value in (None, ""):
        return 0.0
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    raise row.error("margin", f"expected a number, got {shown(value)}")
