"""The usual shapes of text data: which one a file has, and its rows as a conversation, a completion or a document."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from isotrain.data.reading import lines_to_add
from isotrain.data.rows import Row, listed, plain_name
from isotrain.errors import UserError
from isotrain.lm.conversion import CHOSEN, COMPLETION, MESSAGES, REJECTED, TOOLS, VERDICTS, Converter, opening_field
from isotrain.lm.messages import REASONING_KEYS, MessageReader, holds_messages
from isotrain.lm.pretokenized import TOKEN_FIELDS

Kind = Literal["chat", "completion", "text", "tokens"]

_DETAILS = ("input", "context")
_OF_A_CHAT = ("system", *TOOLS)
_MEDIA = ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios")
_OTHER_TEXTS = (*MESSAGES, *CHOSEN, "completion", "response", "output", "answer", *_DETAILS, *_OF_A_CHAT, "history")
# Columns that change what a row means. Each is named if a row has it and its schema doesn't read it.
_MEANINGFUL = {
    **dict.fromkeys(_MEDIA, "this task learns the text without its media"),
    **dict.fromkeys(("labels", "loss_mask", "completion_mask"), "the text is tokenised and masked anew"),
    "input_ids": "the text is tokenised anew, unless you set data.columns.input_ids=input_ids",
    **dict.fromkeys((*VERDICTS, "weight"), "every row is learnt alike, so remove those that should not be"),
    **dict.fromkeys((*_OTHER_TEXTS, "documents"), "if it belongs to the sample, write it into a column that is read"),
    **dict.fromkeys(REASONING_KEYS, "to learn it, write the rows as messages, with reasoning_content in the reply"),
    **dict.fromkeys(("seq_lengths", "position_ids"), "a row is one sample, so give packed ones a row each"),
    "system_prompt": "for a conversation, set data.columns.system=system_prompt",
    "chat_template_kwargs": "set those variables at the start of a data.chat_template",
}


class PreferenceRows(UserError):
    """The rows compare replies, and so are no samples to learn from as they stand."""


class Schema(NamedTuple):
    name: str
    kind: Kind
    #: For each thing that a row needs, its names.
    needs: Sequence[Sequence[str]]
    convert: Callable[[Converter], dict[str, Any]]
    optional: Sequence[str] = ()

    def apply(self, row: Row) -> Row:
        """With the plain values of its kind, and under `warnings` what of the row isn't learnt as written."""
        converter = Converter(row)
        values = self.convert(converter)
        return row.with_values(values | {"warnings": converter.warnings.union(self.unread_columns(row))})

    def reads(self, row: Row) -> set[str | None]:
        if self.convert is Converter.continued_conversation:
            return {opening_field(row), row.find(COMPLETION), *self.optional}
        return {*map(row.find, self.needs), *self.optional}

    def unread_columns(self, row: Row) -> Iterator[str]:
        doubtful = _MEANINGFUL.keys() & map(plain_name, row.columns)
        read = self.reads(row) - row.renamed.keys() if doubtful else set()
        if doubtful <= read:
            return
        named = {plain_name(column).partition(".")[0] for column in row.renamed.values()}
        for name in doubtful - read - named:
            if name in row.values and name not in row.renamed and row.values[name] in (None, "", []):
                continue
            if name in ("completion", "response") and self.convert is Converter.conversation:
                yield f"the column {name} isn't read; to learn it as the reply, set data.columns.completion={name}"
            else:
                yield f"the column {name} isn't read; {_MEANINGFUL[name]}"


def _exchange(name: str, question: str, details: Sequence[str], answer: str) -> Schema:
    optional = (*details, *_OF_A_CHAT, "history")
    return Schema(name, "chat", [[question], [answer]], lambda row: row.exchange(question, details, [answer]), optional)


_SCHEMAS = [
    Schema("messages", "chat", [MESSAGES], Converter.conversation, _OF_A_CHAT),
    Schema("prompt and completion", "completion", [["prompt"], COMPLETION], Converter.completion),
    _exchange("Alpaca", "instruction", _DETAILS, "output"),
    _exchange("Dolly", "instruction", _DETAILS[::-1], "response"),
    _exchange("question and answer", "question", ["context"], "answer"),
    Schema("plain text", "text", [["text"]], Converter.document),
]
CONTINUED = Schema(
    "a conversation and its completion",
    "chat",
    [["prompt", *MESSAGES], COMPLETION],
    Converter.continued_conversation,
    _OF_A_CHAT,
)
_SHARE_GPT = _SCHEMAS[0]._replace(name="ShareGPT")
_TOKENS = Schema("tokens", "tokens", [["input_ids"]], lambda converter: dict(converter.row.values), TOKEN_FIELDS)
SCHEMAS_BY_NAME = {schema.name: schema for schema in (*_SCHEMAS, CONTINUED, _SHARE_GPT, _TOKENS)}
SCHEMA_NEEDS = [schema.needs for schema in (*_SCHEMAS, CONTINUED)]
FIELDS = [*dict.fromkeys(name for schema in _SCHEMAS for names in schema.needs for name in names)]
FIELDS += [*_DETAILS, *_OF_A_CHAT, "history", *CHOSEN, "rejected", "kto_tag"]


def detect(row: Row) -> Schema:
    """From a file's first row. The columns that the user has named decide; `text` gives way to any other schema."""
    fitting = [_TOKENS] if "input_ids" in row.renamed else _fitting_schemas(row)
    if not fitting and "input_ids" in map(plain_name, row.columns):
        fitting = [_TOKENS]
    if len(fitting) != 1:
        raise _undecided(row, fitting)
    [schema] = fitting
    if schema.kind == "completion" and any(holds_messages(row.values[row.first_of(each)]) for each in schema.needs):
        schema = CONTINUED
    if unused := sorted(row.renamed.keys() - schema.reads(row)):
        raise UserError(
            f"data.columns.{unused[0]}: {row.place} is read as {schema.name}, which has no {unused[0]}; leave the key "
            "out, or name the other columns that belong with it"
        )
    return _SHARE_GPT if schema.name == "messages" and "messages" not in row.values else schema


def _fitting_schemas(row: Row) -> list[Schema]:
    if row.find(MESSAGES) and row.find(COMPLETION) in row.renamed and opening_field(row) != "prompt":
        return [CONTINUED]
    fitting = [schema for schema in _SCHEMAS if all(row.find(names) for names in schema.needs)]
    named = {schema.name: sum(row.find(names) in row.renamed for names in schema.needs) for schema in fitting}
    if any(named.values()):
        return [schema for schema in fitting if named[schema.name] == max(named.values())]
    _refuse_preferences(row)
    if len(fitting) > 1 or {"prompt", "instruction", "question"} & set(row.values):
        return [schema for schema in fitting if schema.kind != "text"]
    return fitting


def _refuse_preferences(row: Row) -> None:
    columns, chosen = set(map(plain_name, row.columns)), row.find(CHOSEN)
    if chosen is not None and columns.intersection(REJECTED):
        advice = lines_to_add(_columns_to_learn(row, chosen))
        raise PreferenceRows(
            f"{row.place}: these are preference pairs. You can learn the chosen answers alone. {advice}"
        )
    for name in VERDICTS:
        if isinstance(row.values.get(name), bool):
            raise PreferenceRows(
                f"{row.place}: these are answers marked as good or bad. To learn the good ones alone, keep the rows "
                f"whose {name} is true, and remove that column"
            )


def _columns_to_learn(row: Row, chosen: str) -> dict[str, str | None]:
    if holds_messages(row.values[chosen]):
        roles = [turn["role"] for turn in MessageReader(row).messages(chosen)]
        if roles and roles[0] != "assistant":
            return {"messages": chosen}
    if row.find(("prompt", *MESSAGES)):
        return {"completion": chosen}
    for question, answer in [("instruction", "output"), ("question", "answer")]:
        if question in row.values:
            return {answer: chosen}
    return {"prompt": None, "completion": chosen} if len(row.columns) > 2 else {"text": chosen}


def _undecided(row: Row, fitting: Sequence[Schema]) -> UserError:
    found = f"found {listed(row.columns)}"
    if fitting:
        first = {field: row.renamed.get(field, field) for field in map(row.first_of, fitting[0].needs)}
        problem = f"{found}, which fit {' and also '.join(schema.name for schema in fitting)}"
        return UserError(
            f"{row.place}: {problem}. To read it as {fitting[0].name}, name its columns. {lines_to_add(first)}"
        )
    if isinstance(row.values.get("prompt"), dict):
        return UserError(
            f"{row.place}, field 'prompt': this is a nested tree, and a sample is one conversation. Write each thread "
            'that is to be learnt as a row {"messages": [{"role": ..., "content": ...}, ...]}'
        )
    for question, answer in [("prompt", "completion"), ("instruction", "output"), ("question", "answer")]:
        if question in row.values:
            return row.error(answer, f"missing (this row has: {listed(row.columns)}). {lines_to_add({answer: None})}")
    known = "; ".join(" with ".join(names[0] for names in schema.needs) for schema in _SCHEMAS)
    columns = [column for column in row.columns if column.strip()]
    advice = lines_to_add({"text": columns[0]} if len(columns) == 1 else {"prompt": None, "completion": None})
    return UserError(f"{row.place}: expected the columns {known}; {found}. {advice}")
