"""What the commands need of a task, beyond what the loop does."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from torch import nn

from isotrain.config import Split
from isotrain.data.examples import Examples
from isotrain.task import Attachment, Task


@dataclass(frozen=True)
class Decoding:
    """The options of `generate`. Each task takes some, and has its own defaults."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    beams: int | None = None
    instruction: str | None = None
    size: str | None = None
    frames: int | None = None
    fps: float | None = None
    steps: str | None = None
    guidance: float | None = None
    first_frame: Path | None = None
    redraw: float | None = None
    out: Path | None = None


class BuiltinTask(Task):
    #: The fields of `Decoding` that `generate` reads.
    decoding_options: tuple[str, ...]

    @abstractmethod
    def recall(self, notes: Mapping[str, Any]) -> None:
        """Take a checkpoint's `notes` in the place of reading the data."""

    @abstractmethod
    def preview(self, examples: Examples, split: Split, count: int) -> Iterator[RenderableType]:
        """The first `count` examples as the model will see them, and the shape of the whole set."""

    @abstractmethod
    def generate(self, model: nn.Module, prompt: str, decoding: Decoding, number: int) -> str:
        """The model's answer to the input of this number, or the name of the file that holds it."""

    def records(self, model: nn.Module, examples: Examples) -> Attachment | None:
        """What the evaluation that has just ended made of each example, if the task keeps that."""
        return None

    def merge(self, folder: Path) -> None:
        """Write the exported adapter, merged into its base, as a whole model."""
        raise NotImplementedError
