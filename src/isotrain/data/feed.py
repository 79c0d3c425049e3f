"""Cuts the draws of a step into micro-batches for each rank, and loads them ahead of their use."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from isotrain.data.examples import Draw, Examples
from isotrain.keys import derive

T = TypeVar("T")
U = TypeVar("U")


class MicroBatch(NamedTuple):
    draws: list[Draw]
    #: Counts for nothing. It keeps a rank that has no work in step with the others' collectives.
    filler: bool = False


@dataclass(frozen=True)
class Work:
    """One step, or one stretch of an evaluation. `sizes`, `weight` and `key` are those of all ranks together."""

    sizes: list[int]
    weight: float
    key: int
    micro_batches: list[MicroBatch]
    examples: Examples

    def __iter__(self) -> Iterator[tuple[MicroBatch, Any]]:
        batches = ahead(self.examples.batch, [micro.draws for micro in self.micro_batches])
        return zip(self.micro_batches, batches, strict=True)


@dataclass(frozen=True)
class Cutter:
    """Every reader works out the same plan, so they agree on the number of micro-batches without a word."""

    max_tokens: int
    max_samples: int | None
    reader: int = 0
    readers: int = 1

    def plan(self, examples: Examples, draws: Sequence[Draw]) -> Work:
        sizes = [examples.size(draw) for draw in draws]
        shares = deal(sizes, self.readers)
        rounds = max(len(self.cut([sizes[i] for i in share])) for share in shares)
        own = shares[self.reader]
        micro_batches = [MicroBatch([draws[own[i]] for i in group]) for group in self.cut([sizes[i] for i in own])]
        while len(micro_batches) < rounds:  # halving a micro-batch wastes nothing, so fillers come last
            fullest = max(micro_batches, key=lambda micro: len(micro.draws), default=MicroBatch([]))
            if half := len(fullest.draws) // 2:
                micro_batches[micro_batches.index(fullest)] = MicroBatch(fullest.draws[:half])
                micro_batches.append(MicroBatch(fullest.draws[half:]))
            else:
                micro_batches.append(MicroBatch([draws[sizes.index(min(sizes))]], filler=True))
        weight = math.fsum(examples.weight(draw) for draw in draws)
        return Work(sizes, weight, derive(*(draw.key for draw in draws)), micro_batches, examples)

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
