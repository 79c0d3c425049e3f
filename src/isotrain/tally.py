"""Counts that a module makes as it runs, and that mean something only once they are summed over a whole step."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Tally(ABC):
    #: The engine sets this around each pass that is to be counted.
    is_counting = False

    @abstractmethod
    def take(self, device: torch.device) -> Tensor:
        """The counts since the last call. The shape is the same on every rank, and for no passes too."""

    @abstractmethod
    def metrics(self, totals: Tensor) -> dict[str, Tensor]:
        """What to log of a step."""

    @property
    def is_needed_ahead(self) -> bool:
        """Whether the loss depends on the totals. The step then runs once without gradients, only to count."""
        return False

    def set_step(self, totals: Tensor, weight: float) -> None:  # noqa: B027
        """The totals of that run, and the step's weight."""
