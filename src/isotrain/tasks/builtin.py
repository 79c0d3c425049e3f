"""What the commands need of a task, beyond what the loop does."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from torch import nn

from isotrain.data.examples import Examples
from isotrain.task import Task


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 0.0


class BuiltinTask(Task):
    @abstractmethod
    def recall(self, notes: Mapping[str, Any]) -> None:
        """Take a checkpoint's `notes` in the place of reading the data."""

    @abstractmethod
    def preview(self, examples: Examples, count: int) -> Iterator[RenderableType]:
        """The first `count` examples as the model will see them, and the shape of the whole set."""

    @abstractmethod
    def generate(self, model: nn.Module, prompt: str, decoding: Decoding) -> str:
        """The model's answer to one input."""

    @abstractmethod
    def merge(self, folder: Path) -> None:
        """Write the exported adapter, merged into its base, as a whole model."""
