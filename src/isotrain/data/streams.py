"""From a file to its text: decompressed within a limit, and decoded as it is read."""

import codecs
import io
import json
import re
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

import charset_normalizer
import pyarrow as pa

from isotrain import limits
from isotrain.data.rows import TOO_LONG
from isotrain.errors import UserError
from isotrain.terminal import log

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
PIECE = 2**16
_ADVICE = "If the file has another encoding, such as cp1251 or gbk, name it in data.encoding."
_warn_once = lru_cache(256)(log.warning)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSIONS


def kind_of(path: Path) -> str:
    """The ending that says what the content is, such as .csv for a.CSV.gz."""
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def check_expansion(path: Path, size: int, stored: int) -> None:
    if size > max(limits.ALWAYS_EXPANDS_TO, limits.EXPANSION * stored):
        raise UserError(f"{path}: it expands beyond the limit for decompression, {limits.EXPANSION} times its size")


def pieces(path: Path, looks_ahead: bool = True) -> Iterator[bytes]:
    size, compression = 0, _COMPRESSIONS.get(path.suffix.lower())
    with path.open("rb") as stored, pa.input_stream(stored, compression) as file:
        while piece := file.read(PIECE):
            check_expansion(path, size := size + len(piece), stored.tell())
            if looks_ahead and compression and size == 2**22:  # more than a glance, so refuse it now if at all
                deque(pieces(path, looks_ahead=False), maxlen=0)
            yield piece


def texts(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's text in pieces. A byte-order mark, or a start that is clearly UTF-8, counts above `encoding`."""
    found = json.detect_encoding(first := next(content := pieces(path), b""))
    is_utf8 = not first.isascii() and "\N{REPLACEMENT CHARACTER}" not in codecs.utf_8_decode(first, "replace")[0]
    name = found if encoding is None or is_utf8 or found in ("utf-8-sig", "utf-16", "utf-32") else encoding
    decoder, line, is_ascii = codecs.getincrementaldecoder(name)(), 1, True
    for piece in chain([first], content, [b""]):
        try:
            text = decoder.decode(piece, final=not piece)
        except UnicodeDecodeError as error:
            place = f"{path}, line {line + error.object[: error.start].count(10)}"  # 10 is a line feed
            if encoding or name != "utf-8" or not is_ascii or not _is_cp1252(error.object):
                raise UserError(f"{place}: not valid {name.upper().removesuffix('-SIG')}. {_ADVICE}") from None
            name, decoder = "cp1252", codecs.getincrementaldecoder("cp1252")()
            text = decoder.decode(error.object)
            _warn_once(f"{place}: not UTF-8; reading it as Windows-1252: {text[error.start :][:12]!r}. {_ADVICE}")
        if name == "cp1252" and not encoding and not piece.decode(errors="ignore").isascii():
            raise UserError(f"{place}: not valid UTF-8, unlike other lines of the file. {_ADVICE}")
        line, is_ascii = line + text.count("\n"), is_ascii and text.isascii()
        yield text


def _is_cp1252(sample: bytes) -> bool:
    # Another script shows as whole words of accented letters. Without those, any oddness is the text's own.
    threshold = 0.2 if re.search(rb"(?:([\x81-\xff])(?!\1)){4}", sample) else float("inf")
    return bool(charset_normalizer.from_bytes(sample, threshold=threshold, cp_isolation=["cp1252"]))


def lines(path: Path, encoding: str | None) -> Iterator[str]:
    rest, count = "", 0
    for text in texts(path, encoding):
        *whole, rest = io.StringIO(rest + text, newline="").readlines() or [""]
        if len(whole[0] if whole else rest) > limits.ROW_CHARACTERS:
            raise UserError(f"{path}, line {count + 1}: {TOO_LONG}")
        count += len(whole)
        yield from whole
    yield from [rest] if rest else []
