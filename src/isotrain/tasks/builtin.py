"""What the commands need of a task, beyond what the loop does."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from isotrain.config import Config, Split
from isotrain.data.examples import Examples
from isotrain.errors import UserError
from isotrain.task import Attachment, Task


@dataclass(frozen=True)
class Decoding:
    """The options of `generate`. Each task takes some, and has its own defaults."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    beams: int | None = None
    instruction: str | None = None
    language: str | None = None
    task: str | None = None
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


def refuse_changed(config: Config, keys: str, what: str) -> None:
    for key in keys.split():
        section, name = getattr(config, key.partition(".")[0]), key.partition(".")[2]
        if getattr(section, name) != type(section).model_fields[name].default:
            raise UserError(f"{key}: has no meaning for {what}; leave it out")


def on_device(batch: Any, model: nn.Module) -> Any:
    """Where the model computes. Its weights may be offloaded."""
    mesh = getattr(weight := next(model.parameters()), "device_mesh", None)
    return tree_map_only(Tensor, lambda x: x.to(mesh.device_type if mesh else weight.device), batch)
