"""A cache of traced footprints. Tracing would add seconds to each start."""

import json
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import xxhash

from isotrain.caching import cache_folder
from isotrain.data.memos import recall, remember
from isotrain.planner.trace import Footprint
from isotrain.versions import library_versions


def code_identity(classes: Iterable[type]) -> str:
    """A hash of isotrain's source, of the files that define these classes, and of every installed package."""
    files = {getattr(sys.modules.get(each.__module__), "__file__", None) for each in classes}
    sources = [*Path(__file__).parents[1].rglob("*.py"), *map(Path, filter(None, files))]
    digest = xxhash.xxh3_128(json.dumps([library_versions(), _installed()]).encode())
    for path in sorted(sources):
        with suppress(OSError):  # a module may have no file of its own
            digest.update(path.read_bytes())
    return digest.hexdigest()


@cache
def _installed() -> list[str]:
    """Each package's list of files has their hashes, and is quicker to read than its version is to parse."""
    records = (each.read_text("RECORD") or str(each.version) for each in distributions())
    return sorted(xxhash.xxh3_64_hexdigest(record.encode()) for record in records)


def cached_trace(key: str, trace: Callable[[], Footprint]) -> Footprint:
    folder = cache_folder() / "footprints"
    if (known := recall(key, folder)) is not None:
        numbers, *by_block, peaks = known
        saved, outputs = ({name: np.array(pair) for name, pair in each.items()} for each in by_block)
        return Footprint(numbers, saved, outputs, *np.array(peaks))
    found = trace()
    by_block = [{name: pair.tolist() for name, pair in each.items()} for each in (found.saved, found.outputs)]
    peaks = [each.tolist() for each in (found.after_blocks_forward, found.in_block, found.after_blocks_backward)]
    remember(key, [found.numbers, *by_block, peaks], folder)
    return found
