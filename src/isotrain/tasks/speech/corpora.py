"""The layouts of Kaldi, LibriSpeech and LJSpeech, as rows like a manifest's."""

import os
from collections.abc import Collection, Iterator
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

from isotrain.data.corpora import beside_texts
from isotrain.data.parts import Content, Part
from isotrain.data.rows import Dialect, Row
from isotrain.data.streams import lines
from isotrain.errors import UserError, brief

SOUNDS = {".aac", ".aif", ".aiff", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".sph", ".wav", ".webm"}
_LJSPEECH = "an LJSpeech table, of which the normalised text is learnt where there is one"


def speech_layout(folder: Path) -> Part | None:
    """Of a folder, or of a table without a header. These parts need no digest: their files are hashed one by one."""
    if folder.is_file():
        rows = partial(_ljspeech_rows, folder)
        return Part(str(folder), Content(), rows, folder.parent, layout=_LJSPEECH) if _is_ljspeech(folder) else None
    if (folder / "wav.scp").is_file():
        return Part(str(folder), Content(), partial(_kaldi_rows, folder), folder, layout="a Kaldi folder")
    if transcripts := sorted(folder.rglob("*.trans.txt")):
        rows = partial(_librispeech_rows, transcripts)
        return Part(str(folder), Content(), rows, folder, layout="a LibriSpeech folder")
    return beside_texts(folder, SOUNDS)


def _entries(path: Path, dialect: Dialect) -> Iterator[tuple[str, str, str]]:
    """The place, the key and the rest of each line."""
    try:
        for number, line in enumerate(lines(path, dialect.encoding), start=1):
            if line.strip():
                key, rest, *_ = *line.strip().split(maxsplit=1), ""
                yield f"{path}, line {number}", key, rest
    except (OSError, UnicodeError) as error:
        raise UserError(f"{path}: can't be read: {brief(error)}") from None


def _by_key(path: Path, dialect: Dialect) -> dict[str, str]:
    found: dict[str, str] = {}
    for place, key, rest in _entries(path, dialect):
        if found.setdefault(key, rest) != rest:
            raise UserError(f"{place}: {key} is listed twice; remove one of the two lines")
    return found


def _librispeech_rows(transcripts: list[Path], _: Collection[str], dialect: Dialect) -> Iterator[Row]:
    for path in transcripts:
        for place, key, text in _entries(path, dialect):
            files = [path.absolute().parent / f"{key}{suffix}" for suffix in (".flac", ".wav", ".opus", ".mp3")]
            values = {"key": key, "audio": str(next(filter(Path.is_file, files), files[0])), "text": text}
            yield Row(place, values, list(values))


def _ljspeech_file(table: Path, key: str) -> Path:
    return table.absolute().parent / "wavs" / f"{Path(key.strip()).name.removesuffix('.wav')}.wav"


def _is_ljspeech(table: Path) -> bool:
    """It has no header, so it is known by a first line that names a recording."""
    if table.suffix.lower() not in (".csv", ".txt") or not table.with_name("wavs").is_dir():
        return False
    key, bar, _ = next(lines(table, "latin-1"), "").partition("|")
    return bool(bar) and os.path.isfile(_ljspeech_file(table, key))  # noqa: PTH113 (the Path form raises on a long name)


def _ljspeech_rows(table: Path, _: Collection[str], dialect: Dialect) -> Iterator[Row]:
    """Each line is `ID|text` or `ID|text|normalised text`, without any quoting."""
    for number, line in enumerate(lines(table, dialect.encoding), start=1):
        place, (key, *texts) = f"{table}, line {number}", line.rstrip("\r\n").split("|")
        if len(texts) in (1, 2):
            text = _ljspeech_text(texts[0], texts[-1])
            if text is None:
                yield Row(place, {}, [], "the third field is no normalised form of the second; write ID|text")
                continue
            values = {"key": key, "audio": str(_ljspeech_file(table, key)), "text": text}
            yield Row(place, values, list(values))
        elif line.strip():
            yield Row(place, {}, [], f"expected ID|text or ID|text|normalised text, got {len(texts) + 1} fields")


def _ljspeech_text(second: str, third: str) -> str | None:
    """Tables in this style also keep a speaker's number or name in one of the two fields."""
    if not any(map(str.isalpha, third)):
        return second
    spells_out_numbers = any(map(str.isdigit, second)) and len(third) >= len(second)
    is_alike = SequenceMatcher(None, second.lower(), third.lower(), autojunk=False).ratio() > 0.4
    return third if spells_out_numbers or is_alike else None


def _kaldi_rows(folder: Path, _: Collection[str], dialect: Dialect) -> Iterator[Row]:
    files, cut = _by_key(folder / "wav.scp", dialect), (folder / "segments").is_file()
    segments = _by_key(folder / "segments", dialect) if cut else {}
    untranscribed = dict.fromkeys(segments if cut else files)
    for place, key, text in _entries(folder / "text", dialect):
        untranscribed.pop(key, None)
        recording, *times = segments.get(key, "").split() or [key]
        if cut and len(times) != 2:
            yield Row(place, {}, [], f"segments has no line of the form: {key} RECORDING START END")
        elif recording not in files:
            yield Row(place, {}, [], f"wav.scp has no recording {recording}")
        elif files[recording].endswith("|"):
            yield Row(place, {}, [], f"wav.scp has a command for {recording}, and we run none; name the file itself")
        else:
            # Kaldi's paths are relative to where its recipe runs, which is above data/train.
            bases = [folder, Path(), *folder.absolute().parents[:2]]
            file = next((base / files[recording] for base in bases if (base / files[recording]).is_file()), None)
            values = {"key": key, "audio": str(file.absolute()) if file else files[recording], "text": text}
            values |= {"offset": times[0]} | ({"end": times[1]} if times[1] != "-1" else {}) if cut else {}
            yield Row(place, values, list(values))
    for key in untranscribed:
        yield Row(str(folder / "text"), {}, [], f"it has no line for {key}")
