"""Footprints that were traced before. Tracing takes seconds of each start."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np

from isotrain.memory.trace import Footprint


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("isotrain", "torch", "transformers", "peft")}


def remembered(path: Path, trace: Callable[[], Footprint]) -> Footprint:
    """A file that can't be read or written only costs time."""
    with suppress(OSError, ValueError):
        numbers, *by_block, top, inside, bottom = json.loads(path.read_text())
        saved, outputs = ({name: np.array(load) for name, load in each.items()} for each in by_block)
        return Footprint(numbers, saved, outputs, np.array(top), np.array(inside), np.array(bottom))
    found = trace()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        parts = [found.numbers, found.saved, found.outputs, found.top, found.inside, found.bottom]
        (partial := path.with_suffix(f".{os.getpid()}")).write_text(json.dumps(parts, default=np.ndarray.tolist))
        partial.replace(path)
    return found
