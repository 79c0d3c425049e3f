"""Writes files and folders so that a kill, a crash or a full disk leaves none half-written."""

import hashlib
import math
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash


@contextmanager
def atomic_write(target: Path, partial: Path | None = None, synced: bool = True) -> Iterator[Path]:
    """Yields a path at which to make a file or a folder. Only once that is whole does it become `target`.

    A symlink at `target` is replaced, since a stranger's may point anywhere. To follow one, resolve it first.
    A folder can't take the place of one that holds anything.
    What a killed attempt left at `partial` is removed, so writers that hold no lock pass `unique_partial(target)`.
    """
    partial = partial or target.with_name(f".{target.name}.partial")
    target.parent.resolve().mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        if synced:
            for path in [*partial.rglob("*"), partial]:
                sync(path)
        partial.replace(target)
        if synced:
            sync(target.parent)
    finally:
        remove(partial)


def write_cache_file(path: Path, content: bytes) -> None:
    """Whole or not at all, also with several writers. It isn't synced, so its reader has to check it."""
    with atomic_write(path, unique_partial(path), synced=False) as partial:
        partial.write_bytes(content)


def unique_partial(target: Path) -> Path:
    """It has the target's ending, by which some writers choose their format."""
    return target.with_name(f".partial-{uuid.uuid4().hex[:12]}{target.suffix}")


def remove(path: Path) -> None:
    """A file or a folder of our own, if it is there and can be removed."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk itself."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def nearest_existing(path: Path) -> Path:
    """`path`, or the folder in which it would be made, wherever symlinks lead."""
    path = path.resolve()
    return next(each for each in (path, *path.parents) if os.access(each, os.F_OK))


def free_disk(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def is_occupied(path: Path) -> bool:
    """Whether it is a file, or a folder that holds more than a fresh file system does."""
    if path.is_dir():
        return any(each.name != "lost+found" for each in path.iterdir())
    return path.is_file()


def finite_only(value: Any) -> Any:
    """For a JSON file, which has no NaN: a number that is not finite becomes None."""
    if isinstance(value, Mapping):
        return {key: finite_only(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
