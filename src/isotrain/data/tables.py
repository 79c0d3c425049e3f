"""Reads users' files as rows. Text arrives as it was written, and each row knows where it came from."""

import io
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from isotrain import limits
from isotrain.data.json_rows import JSON_ENDINGS, read_json
from isotrain.data.rows import USUAL, Dialect, Row, Span, select
from isotrain.data.sheets import read_csv, read_xlsx
from isotrain.data.streams import check_expansion, kind_of, pieces, texts
from isotrain.errors import UserError, brief

TEXT_ENDINGS, TOKEN_ENDINGS = (".txt", ".md"), (".bin", ".idx", ".npy")
# A cell may hold a recording, and one that is stored once may stand in every row.
_ROWS_AT_ONCE = 32
_TEXT_PIECE = 2**19
# Tokenizers split here anyway.
_LAST_LINE_START = re.compile(r"(?s).*\S\n(?=\S)")


def is_table(path: Path) -> bool:
    return kind_of(path) in _READERS


def read_file(path: Path, wanted: Collection[str], dialect: Dialect = USUAL) -> Iterator[Row]:
    """The rows of a file. Only `wanted` columns are looked at, so no other can fail the load."""
    if path.suffix.lower() in TOKEN_ENDINGS:
        raise UserError(f"{path}: unknown kind of table; if it holds tokens, name it as {{tokens: FILE}}")
    if not is_table(path):
        raise UserError(f"{path}: unknown kind of file; the name must end in one of {', '.join(_READERS)}")
    reader, is_compressed = _READERS[kind_of(path)], kind_of(path) != path.suffix.lower()
    try:
        if is_compressed and reader in (read_xlsx, _read_parquet, _read_arrow):  # they are read out of order
            with tempfile.TemporaryDirectory() as folder:
                with (unpacked := Path(folder, path.stem)).open("wb") as file:
                    file.writelines(pieces(path))
                yield from reader(unpacked, wanted, dialect)
        else:
            yield from reader(path, wanted, dialect)
    except (OSError, UnicodeError, MemoryError, pa.ArrowException) as error:  # a damaged length can ask for any memory
        raise UserError(f"{path}: can't be read: {brief(error)}") from None


def _read_parquet(path: Path, wanted: Collection[str], dialect: Dialect) -> Iterator[Row]:
    with path.open("rb") as stream, pq.ParquetFile(stream, buffer_size=2**20) as file:
        columns, groups = file.schema_arrow.names, map(file.metadata.row_group, range(file.num_row_groups))
        check_expansion(path, encoded := sum(group.total_byte_size for group in groups), stored := path.stat().st_size)
        at_once = 1 if encoded > 50 * stored else _ROWS_AT_ONCE  # it may hold a huge value
        span, selected = dialect.span, list(select(columns, wanted, str(path)).values())
        own_groups = None if span is None else range(span.start, span.stop)
        batches = partial(file.iter_batches, at_once, own_groups, selected)
        if not dialect.glance:  # before any row is worked on; each may repeat a system prompt for free
            sum(1 for _ in _within_limit(path, batches(), free=limits.REPEATED * min(file.metadata.num_rows, stored)))
        yield from arrow_rows(str(path), batches(), columns, wanted, 0 if span is None else span.preceding)


def _read_arrow(path: Path, wanted: Collection[str], _: Dialect) -> Iterator[Row]:
    """A file, or a stream such as `datasets` saves."""
    with path.open("rb") as file:
        is_file = file.peek(6).startswith(b"ARROW1")
        reader = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from arrow_rows(str(path), _within_limit(path, batches), reader.schema.names, wanted)


def _within_limit(path: Path, batches: Iterable[pa.RecordBatch], free: int = 0) -> Iterator[pa.RecordBatch]:
    """By the decoded bytes: a dictionary's value counts for each row that it stands in."""
    size, stored = -free, path.stat().st_size
    for batch in batches:
        batch.validate(full=True)  # a damaged offset would crash the process
        repeated = (each for piece in _slices([batch]) for each in piece.columns if pa.types.is_dictionary(each.type))
        for part in chain([batch], (column.dictionary_decode() for column in repeated)):
            check_expansion(path, size := size + part.get_total_buffer_size(), stored)
        yield batch


def _slices(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return (batch.slice(at, _ROWS_AT_ONCE) for batch in batches for at in range(0, len(batch), _ROWS_AT_ONCE))


def arrow_rows(
    origin: str,
    batches: Iterable[pa.RecordBatch],
    columns: Collection[str],
    wanted: Collection[str],
    preceding: int = 0,
) -> Iterator[Row]:
    selected, number = select(columns, wanted, origin), preceding
    for batch in _slices(batches):
        try:
            values = {name: batch.column(column).to_pylist() for name, column in selected.items()}
        except (ValueError, OverflowError, KeyError) as error:
            raise UserError(f"{origin}, from row {number + 1}: can't be read: {brief(error)}") from None
        for position in range(batch.num_rows):
            number += 1
            row = {name: cells[position] for name, cells in values.items()}
            yield Row(f"{origin}, row {number}", row, columns, pads_with_null=True)


def _read_text(path: Path, wanted: Collection[str], dialect: Dialect) -> Iterator[Row]:
    """One document, with any line ending as a line feed."""
    if dialect.span is not None:
        yield from _read_text_span(path, dialect.span)
        return
    endings, text, opens, size = io.IncrementalNewlineDecoder(None, translate=True), "", True, _TEXT_PIECE
    for piece in texts(path, dialect.encoding):
        text += endings.decode(piece, final=not piece)
        while len(text) > size:
            cut = line.end() if (line := _LAST_LINE_START.match(text, 0, size)) else text.rfind(" ", 0, size)
            cut = cut if cut > 0 else size
            yield Row(str(path), {"text": text[:cut]}, ["text"], opens=opens, closes=False)
            text, opens, size = text[cut:], False, size - cut + _TEXT_PIECE
    yield Row(str(path), {"text": text}, ["text"], opens=opens)


def _read_text_span(path: Path, span: Span) -> Iterator[Row]:
    with path.open("rb") as file:
        file.seek(span.start)
        for number, cut in enumerate(span.cuts, start=span.preceding):
            text = file.read(cut - file.tell()).decode().replace("\r\n", "\n")
            yield Row(str(path), {"text": text}, ["text"], opens=number == 0, closes=not file.peek(1))


_READERS: dict[str, Callable[[Path, Collection[str], Dialect], Iterator[Row]]] = {
    **dict.fromkeys(JSON_ENDINGS, read_json),
    **dict.fromkeys([".csv", ".tsv"], read_csv),
    ".xlsx": read_xlsx,
    ".parquet": _read_parquet,
    **dict.fromkeys([".arrow", ".feather"], _read_arrow),
    **dict.fromkeys(TEXT_ENDINGS, _read_text),
}
