"""Update rules: how a gradient changes a weight. Clipping, loss scaling, EMA and offloading are not their business."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from isotrain.parallel.matrices import MatrixSharing


class Update(NamedTuple):
    """Tensors that are updated together. The lists are parallel, and are to be changed in place."""

    weights: list[Tensor]
    gradients: list[Tensor]
    #: By the rule's `state_names`.
    state: Mapping[str, list[Tensor]]
    lr: float
    weight_decay: float
    #: How many updates came before this one. Skipped steps don't count.
    updates_done: int
    #: What the gradients still have to be divided by. It is 1 unless the rule `divides_gradients`.
    gradient_divisor: float
    #: For a rule that isn't elementwise: shares the work on whole matrices out among the ranks.
    matrices: MatrixSharing = MatrixSharing()


class UpdateRule(ABC):
    #: Each is an fp32 tensor of the parameter's shape that starts at zero. It is sharded, offloaded and saved with it.
    state_names: tuple[str, ...] = ()
    #: If true, the rule gets flat pieces of this rank's shards. If false, it gets whole parameters, which are DTensors
    #: in a sharded run, and all ranks call it together.
    elementwise = True
    #: Whether the rule unscales and clips by itself, with `Update.gradient_divisor`.
    divides_gradients = False

    @abstractmethod
    def step(self, update: Update) -> None: ...

    def scratch_bytes(self, shape: torch.Size) -> int:
        """For the memory forecast: what `step` allocates for a while, if it gets parameters of this shape."""
        return 0


@dataclass(frozen=True)
class AdamW(UpdateRule):
    beta1: float
    beta2: float
    eps: float

    state_names = ("exp_avg", "exp_avg_sq")
    # The fused kernel divides as it reads, which saves a pass over the gradients.
    divides_gradients = True

    def step(self, update: Update) -> None:
        device = update.weights[0].device
        step_counts = torch.full((len(update.weights),), update.updates_done, dtype=torch.float32, device=device)
        adamw(
            update.weights,
            update.gradients,
            update.state["exp_avg"],
            update.state["exp_avg_sq"],
            [],
            list(step_counts),
            fused=True,
            grad_scale=torch.full((), update.gradient_divisor, dtype=torch.float32, device=device),
            amsgrad=False,
            beta1=self.beta1,
            beta2=self.beta2,
            lr=update.lr,
            weight_decay=update.weight_decay,
            eps=self.eps,
            maximize=False,
        )
