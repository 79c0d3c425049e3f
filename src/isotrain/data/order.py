"""Which examples a step takes. That follows from the seed and the step number alone."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from isotrain.data.examples import Draw
from isotrain.errors import UserError
from isotrain.randomness.keys import derive, random_words


class Order:
    """Every example once an epoch. An epoch's last batch is short if the batch size doesn't divide the count.

    In a mix, an epoch has as many draws, which the sources share by weight. Each goes through its examples in turn.
    """

    def __init__(
        self,
        count: int,
        batch_size: int,
        seed: int,
        shuffle: bool,
        mixture: Sequence[tuple[int, float]] = (),
        steps_per_batch: int = 1,
    ) -> None:
        self._sizes, self._quotas = [size for size, _ in mixture], _quotas(count, mixture)
        self.count, self.batch_size, self.seed, self.shuffle = count, batch_size, seed, shuffle
        self._steps_per_batch, self._batches = steps_per_batch, math.ceil(count / batch_size)
        self.steps_per_epoch = self._batches * steps_per_batch
        self._latest: tuple[int, NDArray[np.int64]] | None = None

    def draws(self, step: int) -> list[Draw]:
        epoch, batch = divmod((step - 1) // self._steps_per_batch, self._batches)
        indices = self._permutation(epoch)[batch * self.batch_size : (batch + 1) * self.batch_size]
        draws, copies = [], Counter[int]()
        for index in indices.tolist():
            repeat = [copies[index]] if copies[index] else []  # a small source of a mix may come twice in a step
            draws.append(Draw(index, derive(self.seed, "train", step, index, *repeat)))
            copies[index] += 1
        return draws

    def _permutation(self, epoch: int) -> NDArray[np.int64]:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self._mixed(epoch) if self._sizes else self._shuffled(self.count, epoch)
        return self._latest[1]

    def _shuffled(self, count: int, *name: int | str) -> NDArray[np.int64]:
        if not self.shuffle:
            return np.arange(count)
        return np.argsort(random_words(derive(self.seed, "order", *name), count), kind="stable")

    def _mixed(self, epoch: int) -> NDArray[np.int64]:
        indices, turns = [], []
        for source, (size, quota) in enumerate(zip(self._sizes, self._quotas, strict=True)):
            first, skipped = divmod(epoch * quota, size)
            passes = [
                self._shuffled(size, "source", source, first + n) for n in range(math.ceil((skipped + quota) / size))
            ]
            indices.append(sum(self._sizes[:source]) + np.concatenate(passes)[skipped : skipped + quota])
            # Spread evenly over the epoch, so that any run of steps has the right shares too.
            jitter = random_words(derive(self.seed, "turns", source, epoch), quota) / 2**64 if self.shuffle else 0.5
            turns.append((np.arange(quota) + jitter) / quota)
        return np.concatenate(indices)[np.argsort(np.concatenate(turns), kind="stable")]


def _quotas(count: int, mixture: Sequence[tuple[int, float]]) -> list[int]:
    weights = np.cumsum([0, *(weight for _, weight in mixture)])
    quotas = np.diff(np.round(count * weights / (weights[-1] or 1))).astype(int).tolist()
    for number, ((size, _), quota) in enumerate(zip(mixture, quotas, strict=True)):
        if not size or not quota:
            problem = "its weight is too small to give it a sample in an epoch" if size else "no example is left of it"
            raise UserError(f"data.train.{number}: {problem}")
    return quotas


def validation_draws(indices: range, seed: int) -> list[Draw]:
    """Keyed without the step, so that every evaluation sees the same noise."""
    return [Draw(index, derive(seed, "validation", index)) for index in indices]
