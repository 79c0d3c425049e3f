"""The conversations that a source lists, each picture checked by decoding it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from isotrain.config.sections import Split
from isotrain.data.corpora import beside_texts
from isotrain.data.examples import RowCounts
from isotrain.data.media import Media, naming, survey
from isotrain.data.parts import Part
from isotrain.data.pictures import SUFFIXES, measure_picture, read_picture
from isotrain.data.reading import Reading
from isotrain.data.rows import BadRow, Row
from isotrain.lm.schemas import FIELDS, SCHEMA_NEEDS
from isotrain.tasks.vision.config import VisionConfig
from isotrain.tasks.vision.conversations import CAPTIONS, PICTURE_COLUMNS, Conversation, detect, read_conversation
from isotrain.tasks.vision.processor import Layout, PictureProcessor
from isotrain.terminal import log

_SURVEY = "picture survey 1"  # raise it when the same file should give other measurements


@dataclass(frozen=True)
class Picture:
    media: Media
    digest: str
    layout: Layout

    def read(self) -> Image.Image:
        with naming(self.media):
            return read_picture(self.media.path)


class Listed(NamedTuple):
    row: Row
    pictures: list[Picture]
    #: The number of its source in a mix.
    source: int


class Listing:
    def __init__(self, config: VisionConfig, split: Split, processor: PictureProcessor) -> None:
        self._settings, self._processor, self.counts = config.data, processor, RowCounts()
        fields, needs = [*FIELDS, *PICTURE_COLUMNS, *CAPTIONS], [*SCHEMA_NEEDS, [PICTURE_COLUMNS, CAPTIONS]]
        self._reading = Reading(config.data, config.seed, split, fields, needs, _pictures_beside_texts)
        #: Of the sources of a mix.
        self.weights = self._reading.weights

    def _conversations(self) -> list[tuple[Conversation, int]]:
        reading, settings, schemas = self._reading, self._settings, {}
        for part in reading.parts:
            schema = schemas[id(part)] = reading.recognised(part, detect)
            layout = part.layout or (schema.name if schema else "pictures with captions")
            log.info(f"data.{reading.split}: {part.name} is read as {layout}")

        def parse(row: Row, part: Part) -> tuple[Conversation, int]:
            folder = Path(settings.folder or part.folder)
            return read_conversation(row, schemas[id(part)], folder, settings.caption_prompt), part.source

        return list(reading.parsed(reading.parts, parse, self.counts))

    def __iter__(self) -> Iterator[Listed]:
        """The rows whose pictures can all be used."""
        conversations, of_files = self._conversations(), RowCounts()
        files = [media for conversation, _ in conversations for media in conversation.pictures]
        surveyed = survey(files, measure_picture, _SURVEY, self._settings.max_broken or 0, of_files)
        usable = {number: (media, digest, tuple(facts["size"])) for number, media, digest, facts in surveyed}
        self.counts.skipped += of_files.skipped
        layouts = self._processor.layouts(sorted({size for _, _, size in usable.values()}))

        def picture(number: int) -> Picture:
            media, digest, size = usable[number]
            if isinstance(layout := layouts[size], str):
                raise BadRow(f"{media}: {layout}")
            return Picture(media, digest, layout)

        numbers = range(0)
        for conversation, source in conversations:
            numbers = range(numbers.stop, numbers.stop + len(conversation.pictures))
            if not all(number in usable for number in numbers):
                self.counts.dropped["broken file"] += 1
                continue
            try:
                pictures = list(map(picture, numbers))
            except BadRow as error:
                self.counts.skip_malformed(error, self._settings.max_bad_rows)
                continue
            yield Listed(conversation.row, pictures, source)


_pictures_beside_texts = partial(beside_texts, suffixes=SUFFIXES, kind="picture")
