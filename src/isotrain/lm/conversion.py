"""A row's columns as plain values: `messages` and `tools`, `prompt` and `completion`, or `text`."""

from collections.abc import Sequence
from typing import Any

from isotrain.data.rows import Row
from isotrain.lm.messages import Message, MessageReader, holds_messages

MESSAGES = ("messages", "conversations", "conversation")
COMPLETION = ("completion", "label", "response")
TOOLS = ("tools", "functions")
CHOSEN = ("chosen", "chosen_messages", "chosen_response", "response_chosen")
REJECTED = ("rejected", "rejected_messages", "rejected_response", "response_rejected")
VERDICTS = ("label", "kto_tag")


class Converter:
    """For one row."""

    def __init__(self, row: Row, reader: MessageReader | None = None) -> None:
        self.row, self._reader = row, reader or MessageReader(row)
        self.warnings = self._reader.warnings

    def conversation(self) -> dict[str, Any]:
        return self.chat(self._reader.messages(self.row.first_of(MESSAGES)))

    def continued_conversation(self, replies: Sequence[str] = COMPLETION) -> dict[str, Any]:
        """Only the completion is learnt."""
        opening = opening_field(self.row)
        before, completion = self.turns(opening, "user"), self.turns(self.row.first_of(replies), "assistant")
        has_own_opening = bool(completion) and completion[0]["role"] in ("system", "developer", "user")
        if has_own_opening:
            before, completion = self._after_repeated_prompt(opening, before, completion)
        return self.chat(as_context(before) + completion)

    def _after_repeated_prompt(
        self, opening: str, prompt: list[Message], whole: list[Message]
    ) -> tuple[list[Message], list[Message]]:
        """A completion that is a whole conversation, cut after the place where it repeats the prompt."""
        for start in range(len(whole)):
            end = start + len(prompt)
            if as_context(whole[start:end]) == as_context(prompt):
                return whole[:end], whole[end:]
        name = self.row.renamed.get(opening, opening)
        self.warnings.add(
            f"the column {name} isn't read, since the reply's column is a conversation with another start"
        )
        return [], whole

    def exchange(self, question: str, details: Sequence[str], answers: Sequence[str]) -> dict[str, Any]:
        asked = [self.text(name) for name in (question, self._one_filled(details)) if name is not None]
        messages = []
        for user, assistant in self._history():
            messages += [{"role": "user", "content": user}, {"role": "assistant", "content": assistant}]
        messages.append({"role": "user", "content": "\n\n".join(filter(None, asked))})
        return self.chat(messages + self.turns(self.row.first_of(answers), "assistant"))

    def completion(self) -> dict[str, Any]:
        return {"prompt": self.text("prompt"), "completion": self.text(self.row.first_of(COMPLETION))}

    def document(self) -> dict[str, Any]:
        return {"text": self.text("text")}

    def text(self, field: str) -> str:
        value = self.row.required(field)
        if not (isinstance(value, list) and value and all(isinstance(each, str) for each in value)):
            return self.row.text(field)
        if len(value) > 1:
            name = self.row.renamed.get(field, field)
            self.warnings.add(
                f"{name} is a list of texts, which are joined with spaces; to take only the first, "
                f"set data.columns.{field}={name}.0"
            )
        return self.row.checked_text(field, " ".join(value))

    def turns(self, field: str, role: str) -> list[Message]:
        """A field that holds messages, or the text of one turn."""
        if field in MESSAGES or holds_messages(self.row.required(field)):
            return self._reader.messages(field)
        return [{"role": role, "content": self.text(field)}]

    def _history(self) -> list[tuple[str, str]]:
        row, history = self.row, self.row.structured("history") or []
        if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise row.error("history", "expected a list of pairs of a question and its answer")
        return [(row.checked_text("history", asked), row.checked_text("history", answer)) for asked, answer in history]

    def chat(self, messages: list[Message]) -> dict[str, Any]:
        system = self.row.optional_text(["system"])
        if system and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": system}, *messages]
        elif system and system != messages[0]["content"]:
            self.warnings.add("the system column gives way to the conversation's own system turn; keep only one")
        return {"messages": messages, "tools": self._reader.tools(self._one_filled(TOOLS) or "tools")}

    def _one_filled(self, names: Sequence[str]) -> str | None:
        """Of several names for one thing, the one that is read."""
        filled = [name for name in names if self.row.values.get(name) not in (None, "", [])]
        chosen = self.row.find(filled)
        for name in filled:
            if self.row.values[name] != self.row.values[chosen or name]:
                self.warnings.add(f"the column {name} isn't read, since {chosen} is; join the two")
        return chosen


def as_context(messages: Sequence[Message]) -> list[Message]:
    """The same turns, none of them learnt."""
    return [turn | {"weight": 0} for turn in messages]


def opening_field(row: Row) -> str:
    """The field that a completion continues. A conversation that awaits its reply wins over a `prompt`."""
    conversation = row.find(MESSAGES)
    if conversation is None or "prompt" in row.renamed:
        return row.first_of(["prompt", *MESSAGES] if conversation is None else ["prompt"])
    if conversation in row.renamed or "prompt" not in row.values:
        return conversation
    turns = MessageReader(row).messages(conversation) if holds_messages(row.values[conversation]) else []
    return conversation if turns and turns[-1]["role"] != "assistant" else "prompt"
