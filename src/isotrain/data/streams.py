"""From a file to its text: decompressed within a limit, and decoded."""

import codecs
import io
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyarrow as pa

from isotrain import limits
from isotrain.data.rows import TOO_LONG
from isotrain.errors import UserError
from isotrain.terminal import log

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_PIECE = 2**20


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSIONS


def kind_of(path: Path) -> str:
    """The ending that says what the content is, such as .csv for a.CSV.gz."""
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def check_expansion(path: Path, size: int, stored: int) -> None:
    if size > max(limits.ALWAYS_EXPANDS_TO, limits.EXPANSION * stored):
        raise UserError(f"{path}: it expands beyond the limit for decompression, {limits.EXPANSION} times its size")


def _expanded(file: BinaryIO, path: Path) -> BinaryIO:
    if not is_compressed(path):
        return file
    return io.BufferedReader(pa.CompressedInputStream(file, _COMPRESSIONS[path.suffix.lower()]))


def pieces(path: Path) -> Iterator[bytes]:
    size = 0
    with path.open("rb") as stored, _expanded(stored, path) as file:
        while piece := file.read(_PIECE):
            check_expansion(path, size := size + len(piece), stored.tell())
            yield piece


def open_text(path: Path, newline: str | None = "") -> TextIO:
    stat = path.stat()
    encoding = _encoding(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return io.TextIOWrapper(_expanded(path.open("rb"), path), encoding, newline=newline)


def lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limits.ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > limits.ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LONG}")
        yield line


@lru_cache(256)
def _encoding(path: Path, version: Any) -> str:
    """This reads it all, and so also finds a file that expands too far, before any row is looked at."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    start, line, first_bad, has_utf8 = b"", 1, None, False
    for piece in pieces(path):
        start, text = start or piece[:4], decoder.decode(piece)
        if not text.isascii():
            try:
                text.encode()
                has_utf8 = True
            except UnicodeEncodeError as error:
                first_bad = first_bad or line + text.count("\n", 0, error.start)
                has_utf8 = has_utf8 or not text.encode(errors="ignore").isascii()
        line += text.count("\n")
    first_bad = first_bad or (line if decoder.decode(b"", final=True) else None)
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if len(start) == 4 and b"\0\0" in (start[::2], start[1::2]):  # without its mark, but it begins with ASCII
        return "utf-16-be" if start[1] else "utf-16-le"
    if first_bad is None:
        return "utf-8-sig"
    if has_utf8:
        raise UserError(f"{path}, line {first_bad}: not valid UTF-8, unlike the rest of the file")
    log.warning(f"{path} is not UTF-8 (line {first_bad}); reading it as Windows-1252")
    return "cp1252"
