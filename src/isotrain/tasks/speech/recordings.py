"""The recordings and transcripts that a source lists, each file checked by decoding it."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from isotrain.config import Data, Split
from isotrain.data.audio import measure_audio, read_audio, resampled_length
from isotrain.data.cache import cache_folder
from isotrain.data.examples import RowCounts
from isotrain.data.media import Media, named_file, naming, survey
from isotrain.data.sources import open_source
from isotrain.data.tables import Row
from isotrain.errors import UserError

_FILES = ("source", "audio", "audio_filepath", "path", "file_name", "file")
_TRANSCRIPTS = ("target", "text", "sentence", "transcription", "transcript")
_KEYS, _INSTRUCTIONS = ("key", "id"), ("instruction", "prompt")
_SURVEY = "audio survey 1"  # raise it when the same file should give other measurements


@dataclass(frozen=True)
class Recording:
    key: str
    media: Media
    transcript: str
    instruction: str | None
    digest: str
    #: At `rate`, the model's.
    samples: int
    rate: int

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def wave(self) -> NDArray[np.float32]:
        with naming(self.media):
            return read_audio(self.media.path, self.rate)


def list_recordings(settings: Data, split: Split, rate: int, counts: RowCounts) -> list[Recording] | None:
    if (source := settings.source(split)) is None:
        return None
    parts, listed = open_source(source, split), []
    for part in parts:
        for row in part.rows(_FILES + _TRANSCRIPTS + _KEYS + _INSTRUCTIONS):
            media = _audio_of(row, Path(settings.folder or part.folder))
            key = _optional(row, _KEYS) or media.path.stem
            listed.append((key, media, row.text(row.first_of(_TRANSCRIPTS)), _optional(row, _INSTRUCTIONS)))
    if not listed:
        raise UserError(f"data.{split}: {parts[0].name} is empty: it has no rows")
    counts.read = len(listed)
    usable = survey([media for _, media, *_ in listed], measure_audio, _SURVEY, settings.max_broken or 0, counts)
    return [
        Recording(*listed[number], digest, resampled_length(facts["samples"], facts["rate"], rate), rate)
        for number, digest, facts in usable
    ]


def _optional(row: Row, fields: tuple[str, ...]) -> str | None:
    return next((row.text(field) for field in fields if row.values.get(field) not in (None, "")), None)


def _audio_of(row: Row, folder: Path) -> Media:
    # Hub data sets have `source` or `path` columns that say where the sound in their audio column came from.
    field = next((name for name in _FILES if isinstance(row.values.get(name), dict)), None) or row.first_of(_FILES)
    if not isinstance(value := row.values[field], dict):
        return named_file(row, field, folder)
    if not isinstance(content := value.get("bytes"), bytes):
        return named_file(Row(row.place, {field: value.get("path")}, row.columns), field, folder)
    digest = hashlib.sha256(content).hexdigest()[:32]
    path = cache_folder() / "audio" / digest[:2] / digest
    try:
        if not path.is_file() or path.stat().st_size != len(content):
            path.parent.mkdir(parents=True, exist_ok=True)
            (partial := path.with_suffix(f".{os.getpid()}.partial")).write_bytes(content)
            partial.replace(path)
    except OSError as error:
        raise UserError(f"can't write the cache in {cache_folder()} ({error}); ISOTRAIN_CACHE moves it") from None
    return Media(path, f"{row.place}, field {field!r}")
