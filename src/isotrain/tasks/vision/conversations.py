"""A row in any of the usual spellings, as a conversation and the pictures that it shows."""

import base64
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from isotrain.data.media import Media, named_file, stored_file
from isotrain.data.reading import lines_to_add
from isotrain.data.rows import Row, columns_on_path, plain_name, shown
from isotrain.errors import UserError
from isotrain.lm import questions, schemas
from isotrain.lm.conversion import MESSAGES, Converter
from isotrain.lm.messages import PICTURE, Message, MessageReader

PICTURE_COLUMNS = ("images", "image", "image_path", "image_url", "file_name", "picture", "path")
CAPTIONS = ("caption", "text")

_PARTS = ("image", "image_url", "input_image")
_KEYS_OF_A_PART = ("image", "image_url", "url", "path", "base64")
# A line break beside a placeholder belongs to it. The chat template decides what separates a picture from text.
_PLACEHOLDER = re.compile(f"{PICTURE}|<image>\n|\n<image>$|<image>")
_OTHER_PICTURES = re.compile(r"(images?|picture|image_path|image_url)[_ ]?\d*")
_QUESTIONS = ("prompt", "instruction", "question")
_ANSWERS = ("answer", "response", "output", "completion")
_DATA_URL = re.compile(r"data:[\w/+.-]*;base64,")
# While a row is read, a turn has under this key what each of its picture parts names: a source, a place in the row's
# list of pictures, or None for the next one there.
_SOURCES = "isotrain pictures"
_CAPTIONED = schemas.Schema("pictures with captions", "chat", [CAPTIONS], Converter.document, ["label", "system"])


class Conversation(NamedTuple):
    #: With `messages`, in which `PICTURE` stands for each picture; `tools`; and `warnings`.
    row: Row
    pictures: list[Media]


class _Reader(MessageReader):
    def _message(self, field: str, written: object) -> tuple[Message, bool]:
        """A turn's own list of pictures, as Ollama has it, counts as its first parts."""
        if isinstance(written, dict) and isinstance(written.get("images"), list) and "content" in written:
            content = written["content"] if isinstance(written["content"], list) else [written["content"]]
            parts = [{"type": "image", "image": each} for each in written["images"]]
            written = written | {"images": None, "content": parts + content}
        return super()._message(field, written)

    def _read_part(self, field: str, part: dict[str, Any], message: Message) -> None:
        if part.get("type") not in _PARTS:
            super()._read_part(field, part, message)
            return
        key = next((key for key in _KEYS_OF_A_PART if part.get(key)), None)
        source = None if key is None else (field, f"data:;base64,{part[key]}" if key == "base64" else part[key])
        for unread in {name for name, value in part.items() if value != ""} - {"type", "index", key}:
            self.warnings.add(f"a picture's {unread} isn't read; model.processor has the options for all pictures")
        message["content"] += PICTURE
        message.setdefault(_SOURCES, []).append(source or part.get("index"))


def _without_pictures(row: Row) -> Row:
    column = _picture_column(row) or ""
    names = {column, *columns_on_path(row.renamed.get(column, column))}
    return replace(
        row,
        values={name: value for name, value in row.values.items() if name not in names},
        columns=[name for name in row.columns if plain_name(name) not in names],
        renamed={ours: theirs for ours, theirs in row.renamed.items() if ours != column},
    )


def _unread_columns(text: Row, schema: schemas.Schema) -> Iterator[str]:
    """`text` is a row without the column of pictures that is read."""
    empty = {name for name, value in text.values.items() if not value}
    others = [name for name in text.columns if _OTHER_PICTURES.fullmatch(plain_name(name))]
    for name in {*map(plain_name, others)} - empty:
        yield f"the column {name} isn't read; list all of a row's pictures in one column"
    yield from schema.unread_columns(replace(text, columns=[name for name in text.columns if name not in others]))


def _picture_column(row: Row) -> str | None:
    return row.find([name for name in PICTURE_COLUMNS if row.values.get(name)]) or row.find(PICTURE_COLUMNS)


def detect(row: Row) -> schemas.Schema | None:
    """From a file's first row. None stands for pictures with captions."""
    has_captions = row.find(CAPTIONS) is not None and row.find(PICTURE_COLUMNS) is not None
    if has_captions and row.find(CAPTIONS) in row.renamed:
        return None
    if "text" in row.values and (answer := row.find(_ANSWERS)) and not row.find([*_QUESTIONS, *MESSAGES]):
        advice = lines_to_add({"question": "text", "answer": answer})
        raise UserError(f"{row.place}: with {answer} beside it, text may be a caption or a question. {advice}")
    try:
        schema = schemas.detect(_without_pictures(row))
    except schemas.PreferenceRows:
        raise
    except UserError:
        if has_captions and not row.find(_QUESTIONS):
            return None
        raise
    if schema.kind == "completion":  # a picture needs the chat template
        return schemas.CONTINUED
    if schema.kind != "chat" and not has_captions:
        raise UserError(f"{row.place}: task vision takes conversations, or pictures with captions, not {schema.name}")
    return schema if schema.kind == "chat" else None


def read_conversation(row: Row, schema: schemas.Schema | None, folder: Path, caption_prompt: str) -> Conversation:
    text = _without_pictures(row)
    converter = Converter(text, _Reader(text))
    if schema is None:
        caption = row.first_of(CAPTIONS)
        turns = [("user", caption_prompt), ("assistant", converter.text(caption))]
        values = converter.chat([{"role": role, "content": content} for role, content in turns])
        converter.warnings.update(_unread_columns(text, _CAPTIONED))
        for name in {name for name in (*CAPTIONS, "label") if row.values.get(name)} - {caption}:
            converter.warnings.add(f"the column {name} isn't read, since {caption} is the caption")
        row = replace(row, from_cells=True)  # so that an empty caption is counted, and not learnt
    else:
        values = schema.convert(converter)
        converter.warnings.update(_unread_columns(text, schema))
    column = _picture_column(row) or "images"
    if schema is None and not _listed_pictures(row, column):
        raise row.error(column, "it names no picture for the caption")
    pictures = _pictures_of(row, values["messages"], folder)
    return Conversation(row.with_values(values | {"warnings": converter.warnings}), pictures)


def read_question(row: Row, folder: Path, caption_prompt: str) -> tuple[Conversation, str | None]:
    """For generating: the conversation up to the model's turn, and the row's own answer."""
    text = _without_pictures(row)
    converter = Converter(text, _Reader(text))
    has_captions = row.find(CAPTIONS) in row.renamed or not row.find(questions.QUESTION_FIELDS)
    if has_captions and row.find(PICTURE_COLUMNS):
        values, answer = converter.chat([{"role": "user", "content": caption_prompt}]), row.optional_text(CAPTIONS)
    else:
        chat, answer = questions.read_question(converter, as_chat=True)
        assert isinstance(chat, questions.Chat)
        values = chat._asdict()
    return Conversation(row.with_values(values), _pictures_of(row, values["messages"], folder)), answer


def _pictures_of(row: Row, messages: list[Message], folder: Path) -> list[Media]:
    """In the order in which the messages show them."""
    column = _picture_column(row) or "images"
    sources = _place_pictures(row, column, messages, [(column, each) for each in _listed_pictures(row, column)])
    return [_media(row, field, source, folder) for field, source in sources]


def question(given: str | list[Message], pictures: list[Media]) -> Conversation:
    """From a caller's text or messages, for generating. The messages may name pictures of their own, too."""
    row = Row("The prompt", {"messages": given}, ["messages"])
    if isinstance(given, str):
        messages = [{"role": "user", "content": row.checked_text("prompt", given)}]
    else:
        messages = _Reader(row).messages("messages")
    sources = _place_pictures(row, "--image", messages, [("--image", each) for each in pictures])
    files = [each if isinstance(each, Media) else _media(row, field, each, Path()) for field, each in sources]
    return Conversation(row.with_values({"messages": messages}), files)


def _listed_pictures(row: Row, column: str) -> list[Any]:
    value = row.values.get(column)
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = row.structured(column)
    return [] if value in (None, "") else value if isinstance(value, list) else [value]


def _place_pictures(
    row: Row, column: str, messages: list[Message], listed: list[tuple[str, Any]]
) -> list[tuple[str, Any]]:
    """Turns each placeholder into `PICTURE`. Returns the field and the source of each, in their order."""
    sources: list[Any] = []
    for message in messages:
        of_parts = iter(message.pop(_SOURCES, []))
        found = [next(of_parts) if each == PICTURE else None for each in _PLACEHOLDER.findall(message["content"])]
        if found and message["role"] == "assistant":
            raise row.error(column, "a reply has a picture or an <image> placeholder, but the model writes only text")
        message["content"] = _PLACEHOLDER.sub(PICTURE, message["content"])
        sources += found
    first_question = next((message for message in messages if message["role"] == "user"), None)
    if not sources and first_question is not None:
        first_question["content"] = PICTURE * len(listed) + first_question["content"]
        return listed
    places = [each for each in sources if not isinstance(each, tuple)]
    if len(places) != len(listed):
        raise row.error(column, f"the text has {len(places)} placeholders, and this has {len(listed)} pictures")
    places = [number if place is None else place for number, place in enumerate(places)]
    if any(type(place) is not int for place in places) or sorted(places) != list(range(len(listed))):
        raise row.error(column, f"the parts' index must name each of its pictures once, from 0; got {shown(places)}")
    remaining = (listed[place] for place in places)
    return [source if isinstance(source, tuple) else next(remaining) for source in sources]


def _media(row: Row, field: str, source: object, folder: Path) -> Media:
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("url") or source.get("path")
    if isinstance(source, str) and (header := _DATA_URL.match(source)):
        try:
            source = base64.b64decode(source[header.end() :])
        except ValueError:
            raise row.error(field, "its data is not in base64") from None
    if isinstance(source, bytes):
        return stored_file(source, "pictures", f"{row.place}, field {row.renamed.get(field, field)!r}")
    if not isinstance(source, str):
        raise row.error(field, f"expected the name of a picture's file, or its bytes, got {shown(source)}")
    return named_file(row.with_values({field: source.removeprefix("file://")}), field, folder)
