"""Cuts a large file into spans. Read one after another, they give the very rows of the whole file."""

import codecs
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from isotrain import limits
from isotrain.data.json_rows import JSON_ENDINGS, has_row_on_each_line
from isotrain.data.rows import Span
from isotrain.data.tables import TEXT_ENDINGS, read_file

# A file is cut into about this many spans, as far as each then has a size in this range.
_SPANS, _SMALLEST, _LARGEST = 32, 2**22, 2**26


class _Unit(NamedTuple):
    """The least that a span can have."""

    stop: int
    size: int
    rows: int


class _Indivisible(Exception):
    pass


def split_file(path: Path, encoding: str | None) -> list[Span]:
    """Empty if the file is small, or has to be read from its start. Reading it whole then reports any damage."""
    ending, size = path.suffix.lower(), path.stat().st_size
    spans: list[Span] = []
    if size <= _SMALLEST:
        return spans
    with suppress(_Indivisible, UnicodeDecodeError, OSError, pa.ArrowException):
        if ending == ".parquet":
            spans = _joined(_row_groups(path), start=0)
        elif ending in JSON_ENDINGS and encoding is None and has_row_on_each_line(path):
            spans = _joined(_runs_of_lines(path), _text_start(path))
        elif ending in TEXT_ENDINGS and encoding is None:
            spans = _joined(_text_rows(path), _text_start(path), keeps_cuts=True)
    return spans if len(spans) > 1 else []


def _joined(found: Iterable[_Unit], start: int, keeps_cuts: bool = False) -> list[Span]:
    """Into spans of about equal size."""
    units = list(found)
    total = sum(unit.size for unit in units)
    count = math.ceil(total / min(_LARGEST, max(_SMALLEST, total / _SPANS)))
    spans: list[Span] = []
    own: list[_Unit] = []
    done = rows = 0
    for number, unit in enumerate(units, start=1):
        own.append(unit)
        done += unit.size
        if done * count >= total * (len(spans) + 1) or number == len(units):
            cuts = [each.stop for each in own] if keeps_cuts else []
            spans.append(Span(start, unit.stop, sum(each.size for each in own), rows, cuts))
            start, rows, own = unit.stop, rows + sum(each.rows for each in own), []
    return spans


def _row_groups(path: Path) -> Iterator[_Unit]:
    with path.open("rb") as file:
        metadata = pq.read_metadata(file)
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        yield _Unit(number + 1, group.total_byte_size, group.num_rows)


def _text_start(path: Path) -> int:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    if encoding not in ("utf-8", "utf-8-sig"):
        raise _Indivisible
    return len(codecs.BOM_UTF8) if encoding == "utf-8-sig" else 0


def _runs_of_lines(path: Path) -> Iterator[_Unit]:
    length = _SMALLEST // 16
    with path.open("rb") as file:
        while content := file.read(length) + file.readline(limits.ROW_CHARACTERS - length):
            if not content.endswith(b"\n") and file.read(1):
                raise _Indivisible
            content.decode()
            endings = content.count(b"\n")
            if b"\r" in content:
                endings += content.count(b"\r") - content.count(b"\r\n")
            yield _Unit(file.tell(), len(content), endings)


def _text_rows(path: Path) -> Iterator[_Unit]:
    """The reader's own cuts, each found again in the file's bytes."""
    with path.open("rb") as file:
        file.seek(_text_start(path))
        for row in read_file(path, ["text"]):
            start, content = file.tell(), row.values["text"].encode()
            for spelling in (content, content.replace(b"\n", b"\r\n")):
                file.seek(start)
                if file.read(len(spelling)) == spelling:
                    break
            else:
                raise _Indivisible
            yield _Unit(file.tell(), len(content), 1)
