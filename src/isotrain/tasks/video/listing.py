"""The clips and captions that a source lists. No media file is opened here."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from isotrain.config import Data, Shapes, Split
from isotrain.data.cache import cached, content_key
from isotrain.data.examples import RowCounts
from isotrain.data.media import Media, named_file
from isotrain.data.sources import Part, open_source, tables_in
from isotrain.data.tables import Row, read_file
from isotrain.errors import UserError
from isotrain.tasks.video.shapes import shapes_table
from isotrain.terminal import log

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
class Listing:
    files: list[Media]
    #: For each file. With `states`, one placeholder each.
    captions: list[list[str]]
    states: SavedStates | None = None


def list_clips(settings: Data, split: Split, seed: int) -> Listing | None:
    source = settings.source(split)
    if source is None:
        return None
    if isinstance(source, Shapes):
        source = str(shapes_table(source.shapes, split, seed))
    names = [source] if isinstance(source, str) else source
    if isinstance(names, list) and all(Path(name).is_dir() and not tables_in(Path(name)) for name in names):
        return _beside_captions([Path(name) for name in names], split)
    parts = open_source(source, split)
    files, captions, encoded = [], [], None
    for part in parts:
        for row in part.rows(_FILES + _CAPTIONS):
            files.append(named_file(row, row.first_of(_FILES), Path(settings.folder or part.folder)))
            encoded = _STATES in row.columns if encoded is None else encoded
            captions.append(["(encoded)"] if encoded else _captions(row))
    if not files:
        raise UserError(f"data.{split}: {parts[0].name} is empty: it has no rows")
    return Listing(files, captions, SavedStates(parts) if encoded else None)


def _captions(row: Row) -> list[str]:
    value = row.values[field := row.first_of(_CAPTIONS)]
    if value == []:
        raise row.error(field, "expected at least one caption")
    return [row.checked_text(field, each) for each in (value if isinstance(value, list) else [value])]


def _beside_captions(folders: list[Path], split: Split) -> Listing:
    files, captions = [], []
    for folder in folders:
        visible = [path for path in sorted(folder.rglob("*")) if "/." not in f"/{path.relative_to(folder)}"]
        texts = {path.with_suffix(""): path for path in visible if path.suffix.lower() == ".txt"}
        if not (clips := [path for path in visible if path.suffix.lower() in _SUFFIXES]):
            raise UserError(f"data.{split}: {folder} holds no clips, images or metadata table")
        for path in clips:
            if (text := texts.get(path.with_suffix("")) or texts.get(path)) is None:
                raise UserError(f"data.{split}: {path} has no caption; write it in {path.with_suffix('.txt').name}")
            files.append(Media(path, ""))
            captions.append([next(read_file(text, ["text"])).text("text").strip()])
        if lonely := sorted(texts.keys() - {name for path in clips for name in (path, path.with_suffix(""))}):
            log.warning(f"data.{split}: {len(lonely):,} text files belong to no clip, such as {texts[lonely[0]]}")
    return Listing(files, captions)
