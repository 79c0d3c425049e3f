"""The message for a write that a run can't go on without."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from isotrain.errors import TrainingError, brief


@contextmanager
def explaining_write_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise TrainingError(
            f"can't write {path} ({brief(error)}). Make room, and run the same command again."
        ) from None
