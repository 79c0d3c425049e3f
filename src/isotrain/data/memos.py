"""Small JSON values in the cache, such as a file's hash. Each saves reading the data again; none is needed."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotrain.caching import cache_folder, content_key
from isotrain.files import write_cache_file


def _path(key: str, folder: Path | None) -> Path:
    return (folder or cache_folder() / "memos") / f"{key}.json"


def recall(key: str, folder: Path | None = None) -> Any:
    """None if it is absent or damaged."""
    with suppress(OSError, ValueError):
        checksum, text = _path(key, folder).read_text().split("\n")
        if checksum == content_key(key, text):
            return json.loads(text)
    return None


def remember(key: str, value: object, folder: Path | None = None) -> Any:
    """Returns the value as `recall` will."""
    text, path = json.dumps(value), _path(key, folder)
    with suppress(OSError):
        write_cache_file(path, f"{content_key(key, text)}\n{text}".encode())
    return json.loads(text)


def remembered(key: str, make: Callable[[], object]) -> Any:
    known = recall(key)
    return remember(key, make()) if known is None else known
