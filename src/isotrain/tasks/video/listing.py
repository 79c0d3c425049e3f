"""The clips and captions that a source lists. No media file is opened here."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from isotrain.caching import content_key
from isotrain.config.sections import Split
from isotrain.data.cache import cached
from isotrain.data.corpora import beside_texts
from isotrain.data.examples import RowCounts
from isotrain.data.media import Media, named_file
from isotrain.data.media_chats import MediaChats
from isotrain.data.parts import Part
from isotrain.data.reading import Reading, require
from isotrain.data.rows import Row
from isotrain.errors import UserError
from isotrain.tasks.video.config import Shapes, VideoConfig
from isotrain.tasks.video.shapes import shapes_table

_FILES = ("path", "file", "video_file", "file_name", "video")
_CAPTIONS = ("text", "captions", "caption", "prompt")
_STATES = "text_latent_states"
_STATES_SCHEMA = pa.schema({"states": pa.large_list(pa.float32()), "tokens": pa.int32()})
_SUFFIXES = {".avi", ".flv", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"}
_SUFFIXES |= {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


class SavedStates:
    """The captions of data that brings them already encoded, by row."""

    def __init__(self, parts: list[Part]) -> None:
        def prepare(_: RowCounts) -> Iterator[pa.RecordBatch]:
            width = None
            for row in chain.from_iterable(part.rows([_STATES]) for part in parts):
                states = _checked_states(row, width)
                width = states.shape[1]
                values = pa.LargeListArray.from_arrays([0, states.size], states.ravel())
                yield pa.record_batch([values, pa.array([len(states)], pa.int32())], schema=_STATES_SCHEMA)

        self._entry = cached(content_key(_STATES, [part.digest for part in parts]), _STATES_SCHEMA, prepare)
        self.digest, self.lengths = self._entry.digest, self._entry.column("tokens")
        self.width = self[0].shape[1]

    def __getitem__(self, row: int) -> Tensor:
        states = torch.tensor(self._entry.table["states"][row].values.to_numpy()).view(self.lengths[row], -1)
        self._entry.release()
        return states


def _checked_states(row: Row, width: int | None) -> np.ndarray:
    try:
        states = np.asarray(row.required(_STATES), np.float32)
    except (ValueError, TypeError):
        states = np.empty(0, np.float32)
    if states.ndim != 2 or not states.size or width not in (None, states.shape[1]) or not np.isfinite(states).all():
        raise row.error(_STATES, f"expected finite numbers of the shape [tokens, {width or 'width'}]")
    return states


@dataclass(frozen=True)
class ClipList:
    files: list[Media]
    #: For each file. With `states`, one placeholder each.
    captions: list[list[str]]
    #: For each file, the number of its source in a mix; and the weights of those.
    sources: list[int]
    weights: list[float]
    counts: RowCounts
    states: SavedStates | None = None


def list_clips(config: VideoConfig, split: Split) -> ClipList | None:
    settings, source = config.data, config.data.source(split)
    if source is None:
        return None
    if isinstance(source, Shapes):
        settings = settings.replace(**{split: str(shapes_table(source.shapes, split, config.seed))})
    fields, schemas = _FILES + _CAPTIONS, [[_FILES, _CAPTIONS]]
    read_folder, chats = partial(beside_texts, suffixes=_SUFFIXES), MediaChats(["videos", "images"])
    reading = Reading(settings, config.seed, split, fields, schemas, read_folder, chats)
    counts = RowCounts()
    encoded = reading.recognised(reading.parts[0], lambda row: _STATES in row.columns)
    for part in reading.parts:
        reading.recognised(part, partial(require, {"video": _FILES} | ({} if encoded else {"text": _CAPTIONS})))
    if encoded and (settings.holdout or settings.max_bad_rows):
        raise UserError(f"data.{split}: with {_STATES}, neither data.holdout nor data.max_bad_rows can leave rows out")

    def parse(row: Row, part: Part) -> tuple[Media, list[str], int]:
        media = named_file(row, row.first_of(_FILES), Path(settings.folder or part.folder))
        if row.values.get("instruction"):
            counts.warn(["the reply is taken as the caption, and the user's turn isn't read"])
        return media, ["(encoded)"] if encoded else _captions(row), part.source

    rows = list(reading.parsed(reading.parts, parse, counts))
    files, captions, sources = [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]
    return ClipList(files, captions, sources, reading.weights, counts, SavedStates(reading.parts) if encoded else None)


def _captions(row: Row) -> list[str]:
    field = row.first_of(_CAPTIONS)
    value = row.values[field]
    if value == []:
        raise row.error(field, "expected at least one caption")
    return [row.checked_text(field, each) for each in (value if isinstance(value, list) else [value])]
