"""`data.holdout`: of each run of 1/share items, one is for validation. The seed says which."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from isotrain.randomness.keys import derive


@dataclass(frozen=True)
class Holdout:
    share: float
    seed: int

    def _start(self, run: int) -> int:
        return math.ceil(run / self.share)

    def _run_of(self, place: int) -> int:
        run = int(place * self.share) + 1  # rounding may make the estimate one too low
        while self._start(run) > place:
            run -= 1
        return run

    def held(self, number: int) -> int:
        """The place of this validation item among all items."""
        start = self._start(number)
        return start + derive(self.seed, "holdout", start) % (self._start(number + 1) - start)

    def kept(self, number: int) -> int:
        """The place of this training item among all items."""
        run = int(number * self.share / (1 - self.share)) + 2
        while self._start(run) - run > number:
            run -= 1
        place = number + run
        return place if place < self.held(run) else place + 1

    def count_held(self, items: int) -> int:
        run = self._run_of(items)
        return run + (self.held(run) < items)

    def marks(self, first: int = 0) -> Iterator[bool]:
        """Whether each item is held out, from this place on."""
        for run in count(self._run_of(first)):
            held = self.held(run)
            for place in range(max(first, self._start(run)), self._start(run + 1)):
                yield place == held
