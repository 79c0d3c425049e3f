"""Prepared data, as memory-mapped Arrow files named by a hash of everything that went into them."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from isotrain.data.examples import RowCounts
from isotrain.errors import UserError

Prepare = Callable[[RowCounts], Iterable[pa.RecordBatch]]


def cache_folder() -> Path:
    if chosen := os.environ.get("ISOTRAIN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "isotrain"


def content_key(*ingredients: object) -> str:
    return hashlib.sha256(json.dumps(ingredients, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(key: str, schema: pa.Schema, prepare: Prepare) -> tuple[pa.Table, RowCounts]:
    """The table under `key`. One process runs `prepare`, which counts its rows as it goes, while the others wait."""
    entry = cache_folder() / key
    if (found := _open(entry)) is not None:
        return found
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if (found := _open(entry)) is None:
                _write(entry, schema, prepare)
                found = _open(entry)
    except OSError as error:
        raise UserError(f"can't write the cache in {entry.parent} ({error}); ISOTRAIN_CACHE moves it") from None
    assert found is not None
    return found


def _open(entry: Path) -> tuple[pa.Table, RowCounts] | None:
    try:
        counts = RowCounts(**json.loads((entry / "rows.json").read_text()))
        return pa.ipc.open_file(pa.memory_map(str(entry / "examples.arrow"))).read_all(), counts
    except (OSError, ValueError):  # absent, or cut short by a crash of the machine
        return None


def _write(entry: Path, schema: pa.Schema, prepare: Prepare) -> None:
    partial = entry.with_suffix(".partial")
    for leftover in (partial, entry):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        counts = RowCounts()
        with (partial / "examples.arrow").open("wb") as file:
            with pa.ipc.new_file(file, schema) as writer:
                for batch in prepare(counts):
                    writer.write_batch(batch)
            file.flush()
            os.fsync(file.fileno())
        (partial / "rows.json").write_text(json.dumps(vars(replace(counts, dropped=dict(counts.dropped)))))
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
