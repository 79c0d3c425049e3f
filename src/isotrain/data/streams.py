"""From a file to its text: decompressed within a limit, and decoded as it is read."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

import charset_normalizer
import pyarrow as pa

from isotrain import limits
from isotrain.data.rows import TOO_LONG, Span
from isotrain.errors import UserError
from isotrain.terminal import log

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
PIECE = 2**16
_ADVICE = "If the file has another encoding, such as cp1251 or gbk, name it in data.encoding."
_CLEARLY_UTF8 = re.compile(r"[\0-\x7f]*+[^\ufffd]+")  # more than ASCII, and nothing that could not be decoded
_warn_once = lru_cache(256)(log.warning)


def kind_of(path: Path) -> str:
    """The ending that says what the content is, such as .csv for a.CSV.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


def check_expansion(path: Path, size: int, stored: int) -> None:
    if size > max(limits.ALWAYS_EXPANDS_TO, limits.EXPANSION * stored):
        raise UserError(f"{path}: it expands beyond the limit for decompression, {limits.EXPANSION} times its size")


def pieces(path: Path, looks_ahead: bool = True) -> Iterator[bytes]:
    size, compression = 0, _COMPRESSIONS.get(path.suffix.lower())
    with path.open("rb") as stored, pa.input_stream(stored, compression) as file:
        while piece := file.read(PIECE):
            check_expansion(path, size := size + len(piece), stored.tell())
            if looks_ahead and compression and size == 2**22:  # more than a glance, so refuse it now if at all
                sum(1 for _ in pieces(path, looks_ahead=False))
            yield piece


def texts(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's text in pieces. A byte-order mark counts above `encoding`, and so does text that is clearly UTF-8."""
    found = json.detect_encoding(first := next(content := pieces(path), b""))
    name = found if encoding is None or found in ("utf-8-sig", "utf-16", "utf-32") else encoding
    decoder, line, is_ascii = codecs.getincrementaldecoder(name)(), 1, True
    for piece in chain([first], content, [b""]):
        if is_ascii and name == encoding and _CLEARLY_UTF8.fullmatch(codecs.utf_8_decode(piece, "replace")[0]):
            name, decoder = "utf-8", codecs.getincrementaldecoder("utf-8")()
        try:
            text = decoder.decode(piece, final=not piece)
        except UnicodeDecodeError as error:
            place = f"{path}, line {line + error.object[: error.start].count(10)}"  # 10 is a line feed
            if encoding or name != "utf-8" or not is_ascii or not _is_cp1252(error.object):
                raise UserError(f"{place}: not valid {name.upper().removesuffix('-SIG')}. {_ADVICE}") from None
            name, decoder = "cp1252", codecs.getincrementaldecoder("cp1252")()
            text = decoder.decode(error.object)
            _warn_once(f"{place}: not UTF-8; reading it as Windows-1252: {text[error.start :][:12]!r}. {_ADVICE}")
        if name == "cp1252" and not encoding and not _is_cp1252(piece):
            raise UserError(f"{place}: not valid UTF-8, and not all of the file is Windows-1252. {_ADVICE}")
        line, is_ascii = line + text.count("\n"), is_ascii and text.isascii()
        yield text


def _is_cp1252(sample: bytes) -> bool:
    # Another script shows as whole words of accented letters. Without those, any oddness is the text's own.
    words = b" ".join(re.findall(rb"(?<![A-Za-z\x80-\xff])(?=\S{0,3}[\xc0-\xff])[\x81-\xff]{4,}+(?![A-Za-z])", sample))
    found = charset_normalizer.from_bytes(words or sample, threshold=0.2 if words else 1e9, cp_isolation=["cp1252"])
    return bool(found) and sample.decode(errors="ignore").isascii()


def lines(path: Path, encoding: str | None) -> Iterator[str]:
    rest, count = "", 0
    for text in texts(path, encoding):
        first, *others = io.StringIO(rest[-1:] + text, newline="").readlines() or [""]  # it may end in half a CRLF
        *whole, rest = rest[:-1] + first, *others
        if len(whole[0] if whole else rest) > limits.ROW_CHARACTERS:
            raise UserError(f"{path}, line {count + 1}: {TOO_LONG}")
        count += len(whole)
        yield from whole
    yield from [rest] if rest else []


def lines_of_span(path: Path, span: Span) -> Iterator[str]:
    """A span is in UTF-8, and ends with a line."""
    with path.open("rb") as file:
        file.seek(span.start)
        while (left := span.stop - file.tell()) > 0 and (content := file.read(min(left, PIECE))):
            rest_of_line = file.readline() if left > PIECE else b""
            yield from io.StringIO((content + rest_of_line).decode(), newline="")
