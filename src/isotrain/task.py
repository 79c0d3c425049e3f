"""What the loop needs of a task."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import Tensor, nn

from isotrain.config import Config, Split
from isotrain.data.examples import Draw, Examples
from isotrain.errors import UserError
from isotrain.parallel.sequence import SequenceGroup
from isotrain.parallel.world import World

Sums = dict[str, Tensor]
#: A batch, and its draws.
Pass = tuple[Any, Sequence[Draw]]


class Rehearse(Protocol):
    """Runs the module as training would, and leaves no trace."""

    #: False if the model is only to be evaluated, so that its gradients don't matter.
    will_train: bool

    def __call__(self, batch: Any, draws: Sequence[Draw], dtype: torch.dtype) -> Sums:
        """The sums of a forward pass without gradients, computed in `dtype`."""

    def gradients(self, passes: Sequence[Pass], dtype: torch.dtype, leaves: Mapping[str, Tensor]) -> Sums:
        """The "loss" of these passes, and a short vector that stands for the gradient of each trained parameter and of
        each of the `leaves`. All are summed over the ranks."""


class Attachment(NamedTuple):
    """A file that belongs to a sample, such as a video. Only the rank that keeps the run folder calls `write`."""

    suffix: str
    write: Callable[[Path], None]


Sample = Mapping[str, str | Attachment]


class Task(ABC):
    """A model, its examples and a summed loss. Only `examples` and `build` must be written."""

    #: The most samples that one forward pass can take, if there is a limit.
    max_samples: int | None = None
    #: How many times the usual tokens a micro-batch takes, where `auto` chooses and memory allows.
    micro_batch_factor = 1
    #: Whether attention meets only a few shapes. cuDNN's kernels are then used, which build a plan for each shape.
    few_attention_shapes = False
    #: The metric, lower being better, that chooses the best model.
    best_by = "val_loss"
    #: How many training examples cost as much as one of validation. It spaces the evaluations, unless the config does.
    evaluation_cost = 1
    #: The ranks that run the module.
    world = World()
    #: Where the module computes. Batches are moved there; `samples` has to move its own inputs.
    device = torch.device("cpu")
    #: How much of the model `build` really allocates, and doesn't leave on the meta device or in a mapped file.
    built_bytes = 0

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def examples(self, split: Split) -> Examples | None:
        """The data of a split, or None if there is none. Called before `build`."""

    @abstractmethod
    def build(self) -> nn.Module:
        """A new module to train, on the CPU. Its `forward(batch)` returns sums over the batch, never means.

        The sum under "loss" is divided by the weight of the whole step and minimised; the others reach `metrics`.
        Parameters may be on the meta device; `initialize` then gives them their values.
        """

    def skeleton(self) -> nn.Module:
        """The module of `build` with its parameters on the meta device, for the forecast of memory, which takes it
        apart. Called on a shallow copy of the task."""
        try:
            with init_empty_weights(include_buffers=False):
                module = self.build()
        except RuntimeError:  # it reads the weights that it makes
            module = self.build()
        self.built_bytes = sum(p.nbytes for p in module.parameters())
        return copy.deepcopy(module, {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in module.parameters()})

    def fall_back(self, model: nn.Module) -> bool:
        """The skeleton has failed on a fast path. Take the plain one, and say if that has changed anything."""
        return False

    def initialize(self, module: nn.Module) -> None:
        """Fill the parameters that `build` left on the meta device. Called children first, seeded by module name."""
        reset = getattr(module, "reset_parameters", None)
        if reset is not None:
            reset()

    def blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        """The repeated layers by name: the units that are sharded, recomputed and compiled."""
        return dict(_members_of_outermost_lists(model, ""))

    def prove(self, model: nn.Module, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> dict[str, Any]:
        """Compare any fast path with the stock one, in each precision, and choose. The result joins the summary."""
        return {}

    def split_sequences(self, model: nn.Module, group: SequenceGroup) -> None:
        """From now on, each rank of `group` gets the same batch, and is to return the sums of its own stretch."""
        raise UserError(f"parallel.sequence: the task {type(self).__name__} can't split its samples; set it to 1")

    def flops(self, model: nn.Module, sizes: Sequence[int], weight: float) -> float:
        """The useful floating-point operations of training on samples of these sizes and this total weight."""
        return sum(sizes) * sum(p.numel() * (6 if p.requires_grad else 4) for p in model.parameters())

    def metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        """Validation metrics from the sums over the whole set."""
        return {f"val_{name}": total / weight for name, total in sums.items()}

    def samples(self, model: nn.Module, examples: Examples) -> Sequence[Sample]:
        """What the model makes of the first `eval.samples` examples. Every rank calls it alike; a sharded model can be
        entered through `forward`, or through a method named `generate`."""
        return []

    def notes(self) -> dict[str, Any]:
        """What the task has learnt from its data, as JSON, so that a checkpoint can be exported without the data."""
        return {}

    def exported_names(self, model: nn.Module) -> list[str]:
        """The entries of the state dict that `export` needs."""
        return list(model.state_dict())

    def export(self, model: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
        """Write the model in the form that its own ecosystem loads. `weights` are whole, on the CPU, in fp32."""
        first = {id(tensor): name for name, tensor in weights.items()}  # safetensors refuses shared memory
        save_file({n: x if first[id(x)] == n else x.clone() for n, x in weights.items()}, folder / "model.safetensors")


def _members_of_outermost_lists(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield prefix + name, child
        else:
            yield from _members_of_outermost_lists(child, f"{prefix}{name}.")
