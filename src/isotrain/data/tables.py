"""Reads users' files as rows. Text arrives as it was written, and each row knows where it came from."""

import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from isotrain.data.json_rows import read_json
from isotrain.data.rows import Row, select
from isotrain.data.sheets import read_csv, read_xlsx
from isotrain.data.streams import check_expansion, is_compressed, kind_of, open_text, pieces
from isotrain.errors import UserError, brief

# A cell may hold a recording, and one that is stored once may stand in every row.
_ROWS_AT_ONCE = 32
_TEXT_PIECE = 2**19
# Tokenizers split here anyway.
_LAST_LINE_START = re.compile(r"(?s).*\S\n(?=\S)")


def is_table(path: Path) -> bool:
    return kind_of(path) in _READERS


def read_file(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """The rows of a file. Only `wanted` columns are looked at, so no other can fail the load."""
    if not is_table(path):
        raise UserError(f"{path}: unknown kind of file; the name must end in one of {', '.join(_READERS)}")
    reader = _READERS[kind_of(path)]
    try:
        if is_compressed(path) and reader in (read_xlsx, _read_parquet, _read_arrow):
            yield from _read_unpacked(path, wanted)
        else:
            yield from reader(path, wanted)
    except (OSError, UnicodeError, MemoryError, pa.ArrowException) as error:  # a damaged length can ask for any memory
        raise UserError(f"{path}: can't be read: {brief(error)}") from None


def _read_unpacked(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """For the formats that are read out of order."""
    folder = Path(tempfile.mkdtemp())
    try:
        with (unpacked := folder / path.stem).open("wb") as file:
            file.writelines(pieces(path))
        yield from read_file(unpacked, wanted)
    finally:
        shutil.rmtree(folder)


def _read_parquet(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    with path.open("rb") as stream, pq.ParquetFile(stream, buffer_size=2**20) as file:
        columns, groups = file.schema_arrow.names, map(file.metadata.row_group, range(file.num_row_groups))
        check_expansion(path, sum(group.total_byte_size for group in groups), path.stat().st_size)
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=list(select(columns, wanted, str(path)).values()))
        yield from arrow_rows(str(path), batches, columns, wanted)


def _read_arrow(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """A file, or a stream such as `datasets` saves."""
    with path.open("rb") as file:
        is_file = file.peek(6).startswith(b"ARROW1")
        reader = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)

        def checked() -> Iterator[pa.RecordBatch]:
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
                batch.validate(full=True)  # a damaged offset would crash the process
                check_expansion(path, batch.nbytes, path.stat().st_size)
                yield batch

        yield from arrow_rows(str(path), checked(), reader.schema.names, wanted)


def arrow_rows(
    origin: str, batches: Iterable[pa.RecordBatch], columns: Collection[str], wanted: Collection[str]
) -> Iterator[Row]:
    selected, number = select(columns, wanted, origin), 0
    for batch in (whole.slice(at, _ROWS_AT_ONCE) for whole in batches for at in range(0, len(whole), _ROWS_AT_ONCE)):
        try:
            values = {name: batch.column(column).to_pylist() for name, column in selected.items()}
        except (ValueError, OverflowError, KeyError) as error:
            raise UserError(f"{origin}, from row {number + 1}: can't be read: {brief(error)}") from None
        for position in range(batch.num_rows):
            number += 1
            yield Row(f"{origin}, row {number}", {name: cells[position] for name, cells in values.items()}, columns)


def _read_text(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """One document, with any line ending as a line feed."""
    with open_text(path, newline=None) as file:
        text, opens = file.read(_TEXT_PIECE), True
        while more := file.read(_TEXT_PIECE):
            cut = line.end() if (line := _LAST_LINE_START.match(text)) else max(text.rfind(" "), 0) or len(text)
            yield Row(str(path), {"text": text[:cut]}, ["text"], opens=opens, closes=False)
            text, opens = text[cut:] + more, False
        yield Row(str(path), {"text": text}, ["text"], opens=opens)


_READERS: dict[str, Callable[[Path, Collection[str]], Iterator[Row]]] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    **dict.fromkeys([".csv", ".tsv"], read_csv),
    ".xlsx": read_xlsx,
    ".parquet": _read_parquet,
    **dict.fromkeys([".arrow", ".feather"], _read_arrow),
    **dict.fromkeys([".txt", ".md"], _read_text),
}
