"""`metrics.jsonl` and `samples.jsonl`: a JSON object on each line, and each has its step."""

import json
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from isotrain.files import atomic_write
from isotrain.terminal import log

Line = dict[str, Any]

#: What isotrain itself writes into a training step's line. Any other name there is one of the task's.
STEP_FIELDS = frozenset(
    {"step", "loss", "grad_norm", "lr", "loss_scale", "skipped", "samples", "tokens", "seconds", "flops", "peak_bytes"}
)

# Of a longer file, a resumed run reads only as much of the end as it has to.
_ALWAYS_READ_BYTES = 2**22


class Backlog:
    """Lines that the disk hasn't taken yet. They wait here while it is full."""

    def __init__(self) -> None:
        self._waiting: dict[str, bytearray] = {}
        self._lock = threading.Lock()  # saving flushes from its own thread

    def add(self, path: Path, line: str) -> None:
        with self._lock:
            self._waiting.setdefault(path.name, bytearray()).extend(f"{line}\n".encode())

    def flush(self, path: Path) -> None:
        with self._lock:
            if waiting := self._waiting.get(path.name):
                with path.open("ab", buffering=0) as file:
                    while waiting:
                        del waiting[: file.write(bytes(waiting))]


def read_lines(path: Path) -> Iterator[Line]:
    """Without those that are damaged, or that a kill has cut off."""
    if path.is_file():
        with path.open("rb") as file:
            yield from filter(None, map(_parsed, file))


def keep_lines(path: Path, keep: Callable[[Line], bool]) -> None:
    """Drop the others. Damaged ones are set aside."""
    if not path.is_file() or _cut_off_end(path, keep):
        return
    damaged = []
    with atomic_write(path) as partial, path.open("rb") as old, partial.open("wb") as new:
        for text in old:
            if (line := _parsed(text)) is not None:
                if keep(line):
                    new.write(text)
            elif text.strip() and text.endswith(b"\n"):
                damaged.append(text)
        if damaged:
            aside = path.with_name(f"{path.name}.damaged")
            with aside.open("ab") as file:
                file.writelines(damaged)
            log.warning(f"{path}: {len(damaged):,} of its lines are damaged. They are set aside in {aside.name}.")


def _cut_off_end(path: Path, keep: Callable[[Line], bool]) -> bool:
    """Lines are in the order of their steps, so those to drop come last. False if the whole file has to be read."""
    size, length = path.stat().st_size, _ALWAYS_READ_BYTES
    if path.is_symlink():  # it may point anywhere
        return False
    while length < size:
        with path.open("rb") as file:
            file.seek(size - length)
            file.readline()
            end_of_kept, has_dropped = None, False
            for text in file:
                line = _parsed(text)
                is_kept = line is not None and keep(line)
                if (line is None and text.endswith(b"\n")) or (is_kept and has_dropped):
                    return False
                if is_kept:
                    end_of_kept = file.tell()
                else:
                    has_dropped = True
        if end_of_kept is not None:
            os.truncate(path, end_of_kept)
            return True
        length *= 4
    return False


def _parsed(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if text.endswith(b"\n") and isinstance(line, dict) and isinstance(line.get("step"), int) else None
