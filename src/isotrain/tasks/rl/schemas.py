"""The shapes of prompt data, and a row as a prompt with the columns that rewards get."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from isotrain.data.reading import lines_to_add
from isotrain.data.rows import Row, listed, plain_name
from isotrain.errors import UserError
from isotrain.lm.conversion import MESSAGES, TOOLS, Converter
from isotrain.lm.messages import Message, holds_messages
from isotrain.tasks.user_functions import ARGUMENTS

_QUESTIONS = ("question", "instruction", "problem")
_PROMPTS = ("prompt", *MESSAGES, *_QUESTIONS)
FIELDS = [*_PROMPTS, "input", "system", *TOOLS, "answer"]
SCHEMA_NEEDS = [[_PROMPTS]]


class PromptRow(NamedTuple):
    #: A text, or a conversation that awaits its reply.
    prompt: str | list[Message]
    tools: Any
    columns: dict[str, Any]
    warnings: set[str]


class Schema(NamedTuple):
    name: str
    kind: str
    #: The names under which a row may have its prompt.
    fields: Sequence[str]

    def apply(self, row: Row) -> PromptRow:
        field, converter = row.first_of(self.fields), Converter(row)
        columns = _other_columns(row, field)
        if self.kind == "completion":
            if holds_messages(row.values[field]):
                raise row.error(field, "expected text, as in the first row, and got messages")
            if not (text := converter.text(field)).strip():
                raise row.error(field, "is empty")
            if row.optional_text(["system"]):
                converter.warnings.add(
                    "a plain prompt has no system turn; for a conversation, set data.columns.question=prompt"
                )
            return PromptRow(text, None, columns, converter.warnings)

        turns = converter.turns(field, "user")
        if field == "instruction" and (details := row.optional_text(["input"])):
            turns[-1]["content"] += f"\n\n{details}"
        if turns and turns[-1]["role"] == "assistant":
            columns.setdefault("answer", turns.pop()["content"])
            converter.warnings.add("the last turn is the assistant's; it is left out, and is the default `answer`")
        if not any(turn["content"].strip() for turn in turns):
            raise row.error(field, "is empty")
        chat = converter.chat(turns)
        return PromptRow(chat["messages"], chat["tools"], columns, converter.warnings)


def _other_columns(row: Row, prompt_field: str) -> dict[str, Any]:
    """Under their names as written. One that `data.columns` has renamed has both names."""
    written = {plain_name(column): column.strip().strip("\ufeff") for column in row.columns}
    columns = {written.get(name, name): value for name, value in row.values.items()}
    for ours, theirs in row.renamed.items():
        if plain_name(theirs) in written:
            columns[written[plain_name(theirs)]] = row.values[ours]
    if prompt_field == "prompt":
        columns.pop(written.get("prompt", "prompt"))
    for name in ARGUMENTS:
        if name in columns:
            raise row.error(name, "reward functions get an argument of that name already; rename the column")
    return columns


def detect(row: Row) -> Schema:
    field = row.find(_PROMPTS)
    if field is None:
        raise UserError(
            f"{row.place}: expected a column named {', '.join(_PROMPTS)}; found {listed(row.columns)}. For a "
            f"question that goes through the chat template, or with `prompt` for plain text: "
            f"{lines_to_add({'question': None})}"
        )
    if field == "prompt" and not holds_messages(row.values[field]):
        return Schema("plain prompts, without a chat template", "completion", [field])
    return Schema("questions" if field in _QUESTIONS else "conversations", "chat", [field])
