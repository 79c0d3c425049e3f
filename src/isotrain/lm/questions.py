"""From a row, or from a caller's messages, to what a language model is to answer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from isotrain.data.reading import lines_to_add
from isotrain.data.rows import BadRow, Row, listed
from isotrain.lm.conversion import CHOSEN, COMPLETION, MESSAGES, Converter, opening_field
from isotrain.lm.messages import Message, holds_messages
from isotrain.lm.schemas import FIELDS

#: For each kind of question, the columns that add to it.
_DETAILS = {"instruction": ("input", "context"), "question": ("context",), "problem": ()}
#: And the columns that answer it, before any other.
_OWN_ANSWERS = {"instruction": ("output", "response"), "question": ("answer",), "problem": ("answer",)}
_ANSWERS = (*COMPLETION, "output", "answer", *CHOSEN)
_NO_REPLY = "isotrain no reply"

QUESTION_FIELDS = (*MESSAGES, "prompt", *_DETAILS)
INPUT_FIELDS = [*FIELDS, "problem"]
INPUT_NEEDS = [[(*QUESTION_FIELDS, "text", *CHOSEN)]]


class Chat(NamedTuple):
    """A conversation that awaits its reply."""

    messages: list[Message]
    tools: Any = None

    @classmethod
    def of(cls, given: Any) -> "Chat":
        """From a caller's text or messages."""
        if isinstance(given, Chat):
            return given
        field = "question" if isinstance(given, str) else "messages"
        converter = Converter(Row("The prompt", {field: given}, [field]))
        messages = converter.turns(field, "user")
        if not messages or messages[-1]["role"] == "assistant":
            raise converter.row.error(field, "a conversation has to end in a turn for the assistant to answer")
        return cls(messages)

    def with_system(self, system: str | None) -> "Chat":
        """It takes the place of the conversation's own."""
        if system is None:
            return self
        others = self.messages[1:] if self.messages[0]["role"] == "system" else self.messages
        return self._replace(messages=[{"role": "system", "content": system}, *others])


def read_question(converter: Converter, as_chat: bool) -> tuple[str | Chat, str | None]:
    """The prompt as training would build it, and the row's own answer. With `as_chat`, a text is a user's turn."""
    row = converter.row
    field = _first_named(row, [*QUESTION_FIELDS, "text"]) or row.find(CHOSEN)
    if field is None:
        raise BadRow(
            f"{row.place}: expected a column named prompt, messages, instruction, question or text; "
            f"found {listed(row.columns)}. {lines_to_add({'prompt': None})}"
        )
    if field in MESSAGES and row.find(COMPLETION):
        field = opening_field(row)
    if field in ("prompt", "text") and not as_chat and not holds_messages(row.values[field]):
        return converter.text(field), _answer(converter, field)
    if field in _DETAILS:
        converter.row = row.with_values({**row.values, _NO_REPLY: ""})
        values = converter.exchange(field, _DETAILS[field], [_NO_REPLY])
        return Chat(values["messages"][:-1], values["tools"]), _answer(converter, field)
    values = converter.chat(converter.turns(field, "user"))
    messages = values["messages"]
    answer = (
        messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else _answer(converter, field)
    )
    if not messages:
        raise row.error(field, "it has no turn to answer")
    return Chat(messages, values["tools"]), answer


def _first_named(row: Row, fields: Sequence[str]) -> str | None:
    """One that `data.columns` names wins."""
    return row.find([name for name in fields if name in row.renamed]) or row.find(fields)


def _answer(converter: Converter, question_field: str) -> str | None:
    """None if the row has none that is a text."""
    row, names = converter.row, [*_OWN_ANSWERS.get(question_field, ()), *_ANSWERS]
    field = _first_named(row, [name for name in names if row.values.get(name) not in (None, "", [])])
    if field is None or isinstance(row.values[field], bool):
        return None
    try:
        turns = converter.turns(field, "assistant")
    except BadRow:
        return None
    return turns[-1]["content"] if turns else None
