"""The rows that a model is to answer: for `generate --input`, and for metrics on a validation set's outputs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from isotrain.config.parts import TableData
from isotrain.data.media_chats import MediaChats
from isotrain.data.parts import Content, Part
from isotrain.data.reading import Reading, RequiredFields
from isotrain.data.rows import BadRow, Dialect, Row, plain_name
from isotrain.data.sources import FolderReader
from isotrain.data.streams import kind_of
from isotrain.data.tables import read_file

_PROMPTS = ("prompt", "text", "caption")
_REFERENCES = ("completion", "answer")


class Request(NamedTuple):
    """One input of a task's `generate`."""

    given: Any
    options: Mapping[str, Any] = MappingProxyType({})
    #: It counts inputs from 0, and `key` seeds all that is random about the answer.
    number: int = 0
    key: int = 0


class Question(NamedTuple):
    """What a task reads from a row."""

    request: Request
    #: As a metric function gets it: a text, a conversation, or a file's name.
    prompt: Any
    #: The right answer, if the row has one.
    reference: str | None = None


class InputRow(NamedTuple):
    #: Under their names as written.
    columns: dict[str, Any]
    question: Question


class InputFormat(NamedTuple):
    """How a task reads its inputs. The fields between `parse` and the last are those of `Reading`."""

    #: From a row, and the folder that its paths are relative to.
    parse: Callable[[Row, Path], Question]
    fields: Collection[str]
    schemas: Sequence[RequiredFields]
    read_folder: FolderReader | None = None
    chats: MediaChats | None = None
    #: Whether `data.holdout` counts the rows of each source of a mix from the start.
    holds_out_by_source: bool = False


def plain_prompts() -> InputFormat:
    def parse(row: Row, _: Path) -> Question:
        prompt = row.text(row.first_of(_PROMPTS))
        return Question(Request(prompt), prompt, row.optional_text(_REFERENCES))

    return InputFormat(parse, [*_PROMPTS, *_REFERENCES], [[_PROMPTS]], lines_of_text)


def read_inputs(settings: TableData, seed: int, form: InputFormat) -> Iterator[InputRow | BadRow]:
    """The rows of `settings.source("validation")`, or what is wrong with each."""
    fields = [*form.fields, *settings.columns]
    reading = Reading(
        settings, seed, "validation", fields, form.schemas, form.read_folder, form.chats, all_columns=True
    )
    for parts in reading.sources if form.holds_out_by_source else [reading.parts]:
        for written, row, part in reading.rows_with_originals(parts):
            try:
                row.check()
                question = form.parse(row, Path(getattr(settings, "folder", None) or part.folder))
            except BadRow as problem:
                yield problem
                continue
            names = {plain_name(column): column.strip().strip("\ufeff") for column in written.columns}
            columns = {names.get(name, name): value for name, value in written.values.items()}
            yield InputRow(columns, question)


def lines_of_text(path: Path) -> Part | None:
    """A text file has a prompt on each line."""
    if not path.is_file() or kind_of(path) != ".txt":
        return None

    def rows(_: Collection[str], dialect: Dialect) -> Iterator[Row]:
        text = "".join(row.text("text") for row in read_file(path, ["text"], dialect))
        for number, line in enumerate(text.split("\n"), start=1):
            if line.strip():
                yield Row(f"{path}, line {number}", {"text": line.removesuffix("\r")}, ["text"])

    return Part(str(path), Content(), rows, path.parent)
