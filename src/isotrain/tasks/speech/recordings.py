"""The recordings and transcripts that a source lists, each file checked by decoding it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from isotrain.caching import content_key
from isotrain.config.sections import Split
from isotrain.data.audio import Wave, measure_audio, read_audio, resampled_length
from isotrain.data.corpora import media_folder
from isotrain.data.examples import RowCounts
from isotrain.data.inputs import InputFormat, Question, Request
from isotrain.data.media import Broken, Media, named_file, naming, stored_file, survey
from isotrain.data.media_chats import MediaChats
from isotrain.data.parts import Part
from isotrain.data.reading import Reading, require
from isotrain.data.rows import BadRow, Row, naming_row, shown
from isotrain.tasks.speech.config import SpeechConfig
from isotrain.tasks.speech.corpora import SOUNDS, speech_layout
from isotrain.terminal import log

_FILES = ("source", "audio", "audio_filepath", "path", "file_name", "file", "wav")
_TRANSCRIPTS = ("target", "text", "sentence", "transcription", "transcript")
_OPTIONS = {"instruction": ("instruction", "prompt"), "language": ("language", "lang", "locale"), "task": ("task",)}
_KEYS, _TIMES = ("key", "id"), ("offset", "duration", "end")
SURVEY = "audio survey 3"  # raise it when the same file should give other measurements
# Manifests round their times.
_OVERRUN_SECONDS = 0.1


class _Listed(NamedTuple):
    key: str
    media: Media
    transcript: str
    options: Mapping[str, str]
    source: int
    #: In seconds, if it is a part of the file.
    start: float | None
    end: float


@dataclass(frozen=True)
class Recording:
    key: str
    media: Media
    transcript: str
    options: Mapping[str, str]
    #: The number of its source in a mix.
    source: int
    #: In the file's own samples, if it is a part of it.
    span: range | None
    digest: str
    #: At `rate`, the model's.
    samples: int
    rate: int

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    @property
    def instruction(self) -> str | None:
        return self.options.get("instruction")

    def wave(self) -> Wave:
        with naming(self.media):
            return read_audio(self.media.path, self.rate, self.span)


class RecordingList(NamedTuple):
    recordings: list[Recording]
    counts: RowCounts
    #: Of the sources of a mix.
    weights: list[float]


def list_recordings(config: SpeechConfig, split: Split, rate: int, options: Sequence[str]) -> RecordingList | None:
    """`options` are what a row may say beside its recording and its transcript."""
    names = {option: _OPTIONS[option] for option in options}
    settings = config.data
    if settings.source(split) is None:
        return None
    fields = _FILES + _TRANSCRIPTS + _KEYS + _TIMES + sum(names.values(), ())
    chats = MediaChats(["audios"])
    reading = Reading(settings, config.seed, split, fields, [[_FILES, _TRANSCRIPTS]], speech_layout, chats)
    counts = RowCounts()
    for part in reading.parts:
        first = reading.recognised(part, partial(require, {"audio": _FILES, "text": _TRANSCRIPTS}))
        log.info(f"data.{split}: {part.name} is {part.layout or _layout_of(first)}")

    def parse(row: Row, part: Part) -> _Listed:
        media = _audio_of(row, Path(settings.folder or part.folder))
        key, transcript = row.optional_text(_KEYS) or media.path.stem, row.text(row.first_of(_TRANSCRIPTS))
        given = {option: row.optional_text(names[option]) for option in names}
        if "instruction" not in names and row.values.get("instruction"):
            counts.warn(["the user's turn isn't read, since this model takes no instruction"])
        options = {option: text for option, text in given.items() if text}
        return _Listed(key, media, transcript, options, part.source, *_start_and_end(row))

    listed, recordings = list(reading.parsed(reading.parts, parse, counts)), []
    usable = survey([each.media for each in listed], measure_audio, SURVEY, settings.max_broken or 0, counts)
    for number, media, digest, facts in usable:
        try:
            span = _span(listed[number], facts["samples"], facts["rate"])
        except BadRow as error:
            counts.skip_malformed(error, settings.max_bad_rows)
            continue
        samples = resampled_length(len(span) if span else facts["samples"], facts["rate"], rate)
        digest = content_key(digest, span.start, span.stop) if span else digest
        row = listed[number]
        recordings.append(
            Recording(row.key, media, row.transcript, row.options, row.source, span, digest, samples, rate)
        )
    return RecordingList(recordings, counts, reading.weights)


class Excerpt(NamedTuple):
    """A recording that is to be transcribed, or a part of it."""

    media: Media
    span: range | None = None

    def wave(self, rate: int) -> Wave:
        with naming(self.media):
            return read_audio(self.media.path, rate, self.span)


def recordings_to_transcribe(options: Sequence[str], check: Callable[[Request, float], object]) -> InputFormat:
    """Whatever can be trained on, with or without transcripts, and folders of recordings.

    `check` gets each request with its seconds, and raises `BadRow` if the model can't take it.
    """

    def parse(row: Row, folder: Path) -> Question:
        media, (start, end) = _audio_of(row, folder), _start_and_end(row)
        try:
            facts = measure_audio(media.path)
        except Broken as problem:
            raise BadRow(f"{media}: {problem}") from None
        span = _span(_Listed("", media, "", {}, 0, start, end), facts["samples"], facts["rate"])
        own = {option: text for option in options if (text := row.optional_text(_OPTIONS[option]))}
        request = Request(Excerpt(media, span), own)
        with naming_row(row):
            check(request, (len(span) if span else facts["samples"]) / facts["rate"])
        return Question(request, str(media.path), row.optional_text(_TRANSCRIPTS))

    def read_folder(path: Path) -> Part | None:
        is_corpus = path.is_file() or (path / "wav.scp").is_file() or any(path.rglob("*.trans.txt"))
        return speech_layout(path) if is_corpus else media_folder(path, SOUNDS, "clip")

    fields = _FILES + _TRANSCRIPTS + _KEYS + _TIMES + sum((_OPTIONS[option] for option in options), ())
    return InputFormat(parse, fields, [[_FILES]], read_folder, MediaChats(["audios"]))


def _layout_of(first: Row) -> str:
    audio, text = (first.renamed.get(name, name) for name in map(first.first_of, (_FILES, _TRANSCRIPTS)))
    known = {("audio_filepath", "text"): "a NeMo manifest", ("path", "sentence"): "a Common Voice table"}
    return f"{known.get((audio, text), 'a manifest')}, with recordings in {audio} and transcripts in {text}"


def _start_and_end(row: Row) -> tuple[float | None, float]:
    """In seconds. Without an offset the row means its whole file, whatever duration it states."""
    if "offset" not in row.values:
        return None, math.inf
    start, duration, end = (_seconds(row, name) for name in _TIMES)
    if start is None:
        return None, math.inf
    return start, start + (duration or math.inf) if end is None else end


def _seconds(row: Row, field: str) -> float | None:
    if (value := row.values.get(field)) in (None, ""):
        return None
    try:
        seconds = float(value)
        if 0 <= seconds < 1e9 and not isinstance(value, bool):
            return seconds
    except (TypeError, ValueError, OverflowError):
        pass
    raise row.error(field, f"expected seconds, such as 1.5, got {shown(value)}")


def _span(listed: _Listed, samples: int, rate: int) -> range | None:
    if listed.start is None:
        return None
    span = range(round(listed.start * rate), round(min(samples, listed.end * rate)))
    if not span or samples / rate + _OVERRUN_SECONDS < listed.end < math.inf:
        raise BadRow(
            f"{listed.media}: it lasts {samples / rate:.2f} s, so it has no {listed.start:g} to {listed.end:g} s"
        )
    return None if len(span) == samples else span


def _audio_of(row: Row, folder: Path) -> Media:
    # Hub data sets have `source` or `path` columns that say where the sound in their audio column came from.
    field = row.find([name for name in _FILES if name in row.renamed or isinstance(row.values.get(name), dict)])
    field = field or row.first_of(_FILES)
    value = row.values[field]
    if not isinstance(value, dict):
        return named_file(row, field, folder)
    content = value.get("bytes")
    if not isinstance(content, bytes):
        return named_file(Row(row.place, {field: value.get("path")}, row.columns), field, folder)
    return stored_file(content, "audio", f"{row.place}, field {field!r}")
