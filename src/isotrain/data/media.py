"""Locates users' media files, and finds out before training which of them can be used."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from isotrain.caching import cache_folder
from isotrain.data.examples import RowCounts
from isotrain.data.hashing import HashedFile
from isotrain.data.rows import Row
from isotrain.data.store import Store, hash_files
from isotrain.errors import UserError
from isotrain.files import write_cache_file


class Broken(Exception):
    """A media file that can't be used. The message says why, and not which."""


class Media(NamedTuple):
    """A file, and the row and field that name it."""

    path: Path
    place: str
    hashed: HashedFile | None = None

    def __str__(self) -> str:
        return f"{self.place}: {self.path}" if self.place else str(self.path)


def named_file(row: Row, field: str, folder: Path) -> Media:
    """The file that a row names, relative to `folder`."""
    name = row.text(field)
    if not name.strip() or "\0" in name:
        raise row.error(field, "expected the name of a file")
    if re.match(r"\s*[a-zA-Z][a-zA-Z0-9+]+://", name):
        raise row.error(field, "it is a URL, and we open none; download the file, and name that")
    found = next(filter(os.path.isfile, _spellings(name, folder)), folder / name)
    return Media(found, f"{row.place}, field {row.renamed.get(field, field)!r}")


def stored_file(content: bytes, kind: str, place: str) -> Media:
    """A file that a table holds as bytes, written to the cache's folder for its `kind`."""
    digest = hashlib.sha256(content).hexdigest()[:32]
    path = cache_folder() / kind / digest[:2] / digest
    try:
        if not path.is_file() or path.read_bytes() != content:
            write_cache_file(path, content)
    except OSError as error:
        raise UserError(f"can't write the cache in {cache_folder()} ({error}); ISOTRAIN_CACHE moves it") from None
    return Media(path, place)


def _spellings(name: str, folder: Path) -> Iterator[Path]:
    """As written; as Windows or macOS may have written it; and where Common Voice keeps it."""
    yield folder / name
    windows = PureWindowsPath(name.strip())
    tails = range(1, len(windows.parts)) if windows.drive else []  # its top folders aren't here
    for path in (name.strip(), windows.as_posix(), *("/".join(windows.parts[start:]) for start in tails)):
        yield from (folder / path, *(folder / unicodedata.normalize(form, path) for form in ("NFC", "NFD")))
    yield folder / "clips" / name.strip()


@contextmanager
def naming(media: Media) -> Iterator[None]:
    try:
        yield
    except Broken as problem:
        raise UserError(f"{media}: {problem}") from None
    if media.hashed is not None:
        media.hashed.check_unchanged()


def survey(
    files: Sequence[Media], measure: Callable[[Path], Mapping[str, Any]], recipe: str, limit: int, counts: RowCounts
) -> Iterator[tuple[int, Media, str, dict[str, Any]]]:
    """Each usable file with its number, hash and what `measure` found. Up to `limit` others are named and counted."""
    readable = [n for n, file in enumerate(files) if os.path.isfile(file.path) and os.access(file.path, os.R_OK)]  # noqa: PTH113 (the Path form raises on a long name)
    hashed = hash_files([files[number].path for number in readable])

    def measured(item: int) -> bytes:
        try:
            facts = measure(hashed[item].path)
        except Broken as problem:
            facts = {"broken": str(problem)}
        hashed[item].check_unchanged()
        return json.dumps(facts).encode()

    store = Store(recipe, [file.digest for file in hashed]).fill(measured, "Checking, file")
    item_of = {number: item for item, number in enumerate(readable)}
    broken = []
    for number, file in enumerate(files):
        item = item_of.get(number)
        facts = {"broken": "no such file, or no right to read it"} if item is None else json.loads(store[item])
        if item is None or "broken" in facts:
            broken.append(f"{file}: {facts['broken']}")
        else:
            yield number, file._replace(hashed=hashed[item]), hashed[item].digest, facts
    if len(broken) > limit:
        listed = "".join(f"\n  {each}" for each in broken[:10]) + ("\n  ..." if len(broken) > 10 else "")
        raise UserError(f"{len(broken):,} of the files can't be used, and data.max_broken is {limit}:{listed}")
    for each in broken:
        counts.skipped.append(each)
        counts.dropped["broken file"] += 1
