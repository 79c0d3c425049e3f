"""Sums a task's tallies over the micro-batches and the ranks of a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from isotrain.data.feed import MicroBatch
from isotrain.parallel.world import World
from isotrain.tally import Tally


class Tallies:
    def __init__(self, tallies: Sequence[Tally], world: World, device: torch.device, ranks_per_token: int) -> None:
        self.members, self._world, self._device, self._ranks_per_token = tallies, world, device, ranks_per_token

    @contextmanager
    def counting(self, micro: MicroBatch) -> Iterator[None]:
        """Around a forward pass. So a block that is recomputed isn't counted twice."""
        for tally in self.members:
            tally.is_counting = not micro.filler
        try:
            yield
        finally:
            for tally in self.members:
                tally.is_counting = False

    def totals(self) -> list[tuple[Tally, Tensor]]:
        """Over all ranks. A token that a whole tensor group has counted counts once."""
        summed = [self._world.all_reduce_sum(tally.take(self._device)) for tally in self.members]
        return [(tally, each // self._ranks_per_token) for tally, each in zip(self.members, summed, strict=True)]

    def metrics(self) -> dict[str, Tensor]:
        return {name: value for tally, totals in self.totals() for name, value in tally.metrics(totals).items()}
