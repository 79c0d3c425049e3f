"""Which examples a step takes. That follows from the seed and the step number alone."""

import math

import numpy as np
from numpy.typing import NDArray

from isotrain.data.examples import Draw
from isotrain.keys import derive, random_words


class StepDraws(list[Draw]):
    #: Those of the next step, which are loaded while this one ends.
    following: list[Draw]


class Order:
    """Every example once an epoch. An epoch's last batch is short if the batch size doesn't divide the count."""

    def __init__(self, count: int, batch_size: int, seed: int, shuffle: bool) -> None:
        self.count, self.batch_size, self.seed, self.shuffle = count, batch_size, seed, shuffle
        self.steps_per_epoch = math.ceil(count / batch_size)
        self._latest: tuple[int, NDArray[np.int64]] | None = None

    def draws(self, step: int) -> StepDraws:
        draws = StepDraws(self.planned(step))
        draws.following = self.planned(step + 1)
        return draws

    def planned(self, step: int) -> list[Draw]:
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        indices = self._permutation(epoch)[batch * self.batch_size : (batch + 1) * self.batch_size]
        return [Draw(index, derive(self.seed, "train", step, index)) for index in indices.tolist()]

    def _permutation(self, epoch: int) -> NDArray[np.int64]:
        if self._latest is None or self._latest[0] != epoch:
            if self.shuffle:
                order = np.argsort(random_words(derive(self.seed, "order", epoch), self.count), kind="stable")
            else:
                order = np.arange(self.count)
            self._latest = epoch, order
        return self._latest[1]


def validation_draws(indices: range, seed: int) -> list[Draw]:
    """Keyed without the step, so that every evaluation sees the same noise."""
    return [Draw(index, derive(seed, "validation", index)) for index in indices]
