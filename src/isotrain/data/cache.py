"""Prepared data, as memory-mapped Arrow files named by a hash of everything that went into them."""

import ctypes
import hashlib
import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from filelock import FileLock
from numpy.typing import NDArray

from isotrain.caching import cache_folder, content_key
from isotrain.data.examples import RowCounts
from isotrain.data.hashing import stamp
from isotrain.errors import UserError
from isotrain.files import atomic_write, checksum, remove, write_cache_file
from isotrain.terminal import log

Prepare = Callable[[RowCounts], Iterable[pa.RecordBatch]]

_TABLE, _NOTES, _CHECKED = "examples.arrow", "entry.json", "checked"
# A larger table is checked again only if its file has been touched.
_ALWAYS_CHECKED_BYTES = 2**24
_LIBC = ctypes.CDLL(None)
_used: ContextVar[list[str] | None] = ContextVar("cache_keys", default=None)


class Entry(NamedTuple):
    table: pa.Table
    rows: RowCounts
    #: A hash of the table's values: the same for the same examples, whatever files or versions they came from.
    digest: str
    mapping: pa.Buffer
    #: What its maker has noted about it.
    facts: dict[str, Any]

    def release(self) -> None:
        """What has been read leaves resident memory, which would otherwise grow to the size of the data."""
        _release(self.mapping)

    def column(self, name: str) -> NDArray[Any]:
        """A copy."""
        pieces = [np.empty(0, self.table[name].type.to_pandas_dtype())]
        for chunk in self.table[name].chunks:
            pieces.append(chunk.to_numpy().copy())
            self.release()
        return np.concatenate(pieces)


def _release(mapping: pa.Buffer) -> None:
    _LIBC.madvise(ctypes.c_void_p(mapping.address), ctypes.c_size_t(mapping.size), mmap.MADV_DONTNEED)


@contextmanager
def recording_keys() -> Iterator[list[str]]:
    """The keys that are asked for meanwhile, so that their entries can be sent to other hosts."""
    keys: list[str] = []
    token = _used.set(keys)
    try:
        yield keys
    finally:
        _used.reset(token)


def record_keys(keys: Iterable[str]) -> None:
    if (used := _used.get()) is not None:
        used.extend(keys)


def cached(
    key: str, schema: pa.Schema, prepare: Prepare, facts: Callable[[], dict[str, Any]] = dict, is_large: bool = False
) -> Entry:
    """The table under `key`. One process runs `prepare`, which counts its rows as it goes, while the others wait.

    `facts` is called after it. An entry that is one of many `is_large`, whatever its own size.
    """
    folder = cache_folder() / key
    record_keys([key])
    if (found := _open(folder, is_large)) is not None:
        return found
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if (found := _open(folder, is_large)) is None:
                if folder.exists():
                    log.warning(f"{folder} is damaged, or has no checksum yet. It is made again.")
                _write(folder, schema, prepare, facts)
                found = _open(folder, is_large)
    except OSError as error:
        raise UserError(f"can't write the cache in {folder.parent} ({error}); ISOTRAIN_CACHE moves it") from None
    assert found is not None
    return found


def is_cached(key: str) -> bool:
    return _checked_notes(cache_folder() / key) is not None


def present_keys(keys: Iterable[str]) -> set[str]:
    """Those that have an entry, whole or not. It asks the file system once, however many they are."""
    folder = cache_folder()
    return set(keys).intersection(os.listdir(folder)) if folder.is_dir() else set()  # noqa: PTH208


def _checked_notes(folder: Path, is_large: bool = False) -> dict[str, Any] | None:
    """None if the entry is absent or damaged."""
    table, checked = folder / _TABLE, folder / _CHECKED
    try:
        notes = dict(json.loads((folder / _NOTES).read_bytes()))
        if notes.pop("own_checksum") != content_key(folder.name, notes):
            return None
        is_large, now = is_large or table.stat().st_size > _ALWAYS_CHECKED_BYTES, stamp(table).encode()
        if is_large and checked.is_file() and checked.read_bytes() == now:
            return notes
        if checksum(table) != notes["checksum"]:
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if is_large:
        with suppress(OSError):
            write_cache_file(checked, now)
    return notes


def _open(folder: Path, is_large: bool) -> Entry | None:
    if (notes := _checked_notes(folder, is_large)) is None:
        return None
    mapping = pa.memory_map(str(folder / _TABLE)).read_buffer()
    reader, batches = pa.ipc.open_file(mapping), []
    for number in range(reader.num_record_batches):
        batches.append(reader.get_batch(number))
        _release(mapping)
    table = pa.Table.from_batches(batches, reader.schema)
    return Entry(table, RowCounts(**notes["rows"]), notes["digest"], mapping, notes.get("facts", {}))


class TableDigest:
    """Of a table's values, however they are cut into batches."""

    def __init__(self, schema: pa.Schema) -> None:
        self._hashes = [hashlib.sha256() for _ in schema]

    def add(self, batch: pa.RecordBatch) -> None:
        for column, values in zip(self._hashes, batch.columns, strict=True):
            flat = values.flatten() if pa.types.is_nested(values.type) else values
            column.update(np.ascontiguousarray(flat.to_numpy(zero_copy_only=False)).data)

    def __str__(self) -> str:
        return content_key([column.hexdigest() for column in self._hashes])


def _write(folder: Path, schema: pa.Schema, prepare: Prepare, facts: Callable[[], dict[str, Any]]) -> None:
    remove(folder)
    with atomic_write(folder) as partial:
        partial.mkdir()
        counts, digest = RowCounts(), TableDigest(schema)
        with (partial / _TABLE).open("wb") as file, pa.ipc.new_file(file, schema) as writer:
            for batch in prepare(counts):
                writer.write_batch(batch)
                digest.add(batch)
        notes = {"rows": vars(counts), "digest": str(digest), "checksum": checksum(partial / _TABLE), "facts": facts()}
        (partial / _NOTES).write_text(json.dumps(notes | {"own_checksum": content_key(folder.name, notes)}))
