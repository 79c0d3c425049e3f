"""Which examples a step takes. That follows from the seed and the step number alone."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from isotrain.data.examples import Draw
from isotrain.data.permutation import permuted
from isotrain.errors import UserError
from isotrain.randomness.keys import derive, random_words

#: Up to this many examples, an epoch's order is listed. Beyond, it is computed for each step.
MOST_LISTED = 2**16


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
        is_listed: bool | None = None,
    ) -> None:
        """The two kinds of order differ, so a resumed run says whether its own `is_listed`."""
        self.count, self.batch_size, self.seed, self.shuffle = count, batch_size, seed, shuffle
        self.mixture, self.steps_per_batch = mixture, steps_per_batch
        self.is_listed = count <= MOST_LISTED if is_listed is None else is_listed
        self._batches = math.ceil(count / batch_size)
        self.steps_per_epoch = self._batches * steps_per_batch
        kind = _ListedEpochs if self.is_listed else _ComputedEpochs
        self._epochs = kind(count, seed, shuffle, [size for size, _ in mixture], _quotas(count, mixture))

    def draws(self, step: int) -> list[Draw]:
        draws, copies = [], Counter[int]()
        for index in self.indices(step).tolist():
            repeat = [copies[index]] if copies[index] else []  # a small source of a mix may come twice in a step
            draws.append(Draw(index, derive(self.seed, "train", step, index, *repeat)))
            copies[index] += 1
        return draws

    def indices(self, step: int) -> NDArray[np.int64]:
        epoch, batch = divmod((step - 1) // self.steps_per_batch, self._batches)
        start = batch * self.batch_size
        return self._epochs.indices(epoch, start, min(self.count, start + self.batch_size))

    def steps_for(self, samples: int) -> int:
        """The fewest steps that draw this many."""
        epochs, rest = divmod(samples, self.count)
        return epochs * self.steps_per_epoch + math.ceil(rest / self.batch_size) * self.steps_per_batch


@dataclass
class _Epochs(ABC):
    count: int
    seed: int
    shuffle: bool
    #: In a mix: each source's examples, and its draws in an epoch.
    sizes: list[int]
    quotas: list[int]

    @abstractmethod
    def indices(self, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
        """The examples at these positions of an epoch."""


class _ComputedEpochs(_Epochs):
    """Time and memory don't depend on the count."""

    def indices(self, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
        if not self.sizes:
            return self._shuffled(np.arange(start, stop), self.count, epoch)
        return self._mixed(epoch, range(len(self.sizes)), start, stop)

    def _shuffled(self, positions: NDArray[np.int64], count: int, *name: int | str) -> NDArray[np.int64]:
        return permuted(positions, count, derive(self.seed, "order", *name)) if self.shuffle else positions

    def _mixed(self, epoch: int, sources: range, start: int, stop: int) -> NDArray[np.int64]:
        """Of the draws that go to these sources. Their two halves take turns, as evenly as their quotas allow."""
        if start == stop:
            return np.empty(0, np.int64)
        if len(sources) == 1:
            return self._of_source(sources[0], epoch * self.quotas[sources[0]] + np.arange(start, stop))
        first, second = sources[: len(sources) // 2], sources[len(sources) // 2 :]
        share, total = (sum(self.quotas[source] for source in each) for each in (first, sources))
        phase = derive(self.seed, "turns", sources.start, sources.stop, epoch) % total if self.shuffle else total // 2
        # How many draws before each position the first half has had. The products may not fit 64 bits.
        taken = [(position * share + phase) // total for position in range(start, stop + 1)]
        indices, is_first = np.empty(stop - start, np.int64), np.diff(taken) > 0
        indices[is_first] = self._mixed(epoch, first, taken[0], taken[-1])
        indices[~is_first] = self._mixed(epoch, second, start - taken[0], stop - taken[-1])
        return indices

    def _of_source(self, source: int, draws: NDArray[np.int64]) -> NDArray[np.int64]:
        """`draws` count the source's own from the start of the run."""
        size = self.sizes[source]
        passes, positions = np.divmod(draws, size)
        for number in np.unique(passes).tolist():
            positions[passes == number] = self._shuffled(positions[passes == number], size, "source", source, number)
        return sum(self.sizes[:source]) + positions


class _ListedEpochs(_Epochs):
    """Sorts random keys, one for each example."""

    _latest: tuple[int, NDArray[np.int64]] | None = None

    def indices(self, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
        return self._permutation(epoch)[start:stop]

    def _permutation(self, epoch: int) -> NDArray[np.int64]:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self._mixed(epoch) if self.sizes else self._shuffled(self.count, epoch)
        return self._latest[1]

    def _shuffled(self, count: int, *name: int | str) -> NDArray[np.int64]:
        if not self.shuffle:
            return np.arange(count)
        return np.argsort(random_words(derive(self.seed, "order", *name), count), kind="stable")

    def _mixed(self, epoch: int) -> NDArray[np.int64]:
        indices, turns = [], []
        for source, (size, quota) in enumerate(zip(self.sizes, self.quotas, strict=True)):
            first, skipped = divmod(epoch * quota, size)
            passes = [
                self._shuffled(size, "source", source, first + n) for n in range(math.ceil((skipped + quota) / size))
            ]
            indices.append(sum(self.sizes[:source]) + np.concatenate(passes)[skipped : skipped + quota])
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
