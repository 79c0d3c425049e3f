"""Cuts the draws of a step into micro-batches, and loads them ahead of their use."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from isotrain.data.examples import Draw, Examples

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Work:
    """One step, or one stretch of an evaluation. `sizes` and `weight` are those of all its samples."""

    sizes: list[int]
    weight: float
    micro_batches: list[list[Draw]]
    load: Callable[[Sequence[Draw]], Any]

    def __iter__(self) -> Iterator[tuple[list[Draw], Any]]:
        return zip(self.micro_batches, ahead(self.load, self.micro_batches), strict=True)


@dataclass(frozen=True)
class Cutter:
    max_tokens: int
    max_samples: int | None

    def plan(self, examples: Examples, draws: Sequence[Draw]) -> Work:
        sizes = [examples.size(draw) for draw in draws]
        groups = [[draws[i] for i in group] for group in self.cut(sizes)]
        return Work(sizes, math.fsum(examples.weight(draw) for draw in draws), groups, examples.batch)

    def cut(self, sizes: Sequence[int]) -> list[list[int]]:
        """Few groups of about equal size, each within the limits unless it is a single sample. The largest is first."""
        if self.max_samples == 1:
            return deal(sizes, len(sizes))
        tokens = sum(min(size, self.max_tokens) for size in sizes)
        count = max(math.ceil(tokens / self.max_tokens), math.ceil(len(sizes) / (self.max_samples or math.inf)), 1)
        while not all(self._fits([sizes[i] for i in group]) for group in deal(sizes, count)):
            count += 1 + count // 16
        return [group for group in deal(sizes, count) if group]

    def _fits(self, sizes: list[int]) -> bool:
        return len(sizes) <= 1 or (sum(sizes) <= self.max_tokens and len(sizes) <= (self.max_samples or math.inf))


def deal(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Positions in `count` groups of about equal total size: the largest item goes to the lightest group."""
    heap: list[tuple[int, int, int, list[int]]] = [(0, 0, number, []) for number in range(count)]
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        total, members, number, group = heap[0]
        group.append(position)
        heapq.heapreplace(heap, (total + sizes[position], members + 1, number, group))
    return [sorted(group) for *_, group in sorted(heap, key=lambda entry: (-entry[0], entry[2]))]


def ahead(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Like `map`, with the next result being made in a thread while this one is used."""
    with ThreadPoolExecutor(1, thread_name_prefix="isotrain-feed") as pool:
        pending = None
        for item in items:
            pending, ready = pool.submit(function, item), pending
            if ready is not None:
                yield ready.result()
        if pending is not None:
            yield pending.result()
