"""Splits the draws of a step into micro-batches for each rank, and loads them ahead of their use."""

import heapq
import math
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.profiler import record_function
from torch.utils._pytree import tree_map_only

from isotrain.data.examples import Draw, Examples
from isotrain.randomness.keys import derive

T = TypeVar("T")

#: Validation is split this many examples at a time, so that its memory doesn't grow with the set.
VALIDATION_CHUNK = 4096


class MicroBatch(NamedTuple):
    draws: list[Draw]
    #: Counts for nothing. It keeps a rank that has no work in step with the others' collectives.
    filler: bool = False


@dataclass(frozen=True)
class Work:
    """One step, or one chunk of an evaluation. `sizes`, `weight` and `key` are those of all ranks together."""

    sizes: list[int]
    weight: float
    key: int
    micro_batches: list[MicroBatch]
    examples: Examples
    #: The draws of this rank's first micro-batch of the next step.
    following: list[Draw] | None = None


def to_device(batch: T, device: torch.device) -> T:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)


class BatchLoader:
    """Makes batches in a thread, one ahead of their use, also from one step to the next."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._thread = device, ThreadPoolExecutor(1, thread_name_prefix="isotrain-feed")
        self._coming: tuple[Examples, list[Draw], Future[Any]] | None = None
        self.prefetches = True

    def batches(self, work: Work) -> Iterator[tuple[MicroBatch, Any]]:
        successors = [micro.draws for micro in work.micro_batches[1:]]
        for micro, successor in zip(work.micro_batches, [*successors, work.following], strict=True):
            batch = self._start(work.examples, micro.draws)
            self._coming = None
            if successor is not None and self.prefetches:
                self._coming = work.examples, successor, self._start(work.examples, successor)
            with record_function("data"):
                batch.result()
            yield micro, batch.result()

    def _start(self, examples: Examples, draws: list[Draw]) -> Future[Any]:
        if self._coming is not None and self._coming[0] is examples and self._coming[1] == draws:
            return self._coming[2]
        return self._thread.submit(self._load, examples, draws)

    def _load(self, examples: Examples, draws: list[Draw]) -> Any:
        if self._device.type != "cuda":
            return examples.batch(draws)
        with torch.cuda.device(self._device):  # a new thread would start on GPU 0
            return tree_map_only(torch.Tensor, lambda x: x.pin_memory() if x.is_cpu else x, examples.batch(draws))


@dataclass(frozen=True)
class BatchSplitter:
    """Every data-parallel rank works out the same split, so they agree on the number of micro-batches unasked."""

    max_tokens: int
    max_samples: int | None
    data_rank: int = 0
    data_ranks: int = 1

    def split(self, examples: Examples, draws: Sequence[Draw]) -> Work:
        sizes = [examples.size(draw) for draw in draws]
        shares = self.shares(examples, draws)
        rounds = max(map(len, shares))
        micro_batches = [MicroBatch([draws[i] for i in group]) for group in shares[self.data_rank]]
        while len(micro_batches) < rounds:  # halving a micro-batch wastes nothing, so fillers come last
            fullest = max(micro_batches, key=lambda micro: len(micro.draws), default=MicroBatch([]))
            if half := len(fullest.draws) // 2:
                micro_batches[micro_batches.index(fullest)] = MicroBatch(fullest.draws[:half])
                micro_batches.append(MicroBatch(fullest.draws[half:]))
            else:
                micro_batches.append(MicroBatch([draws[sizes.index(min(sizes))]], filler=True))
        weight = math.fsum(examples.weight(draw) for draw in draws)
        return Work(sizes, weight, derive(*(draw.key for draw in draws)), micro_batches, examples)

    def shares(self, examples: Examples, draws: Sequence[Draw]) -> list[list[list[int]]]:
        """For each data-parallel rank, its micro-batches, as positions in `draws`."""
        # Every rank is to get some, and `cut` counts a group as one sample.
        per_group = math.ceil(len(draws) / self.data_ranks) if self.max_samples is None else 1
        groups = examples.micro_batch_groups(draws, self.max_tokens, per_group)
        sizes = [group.size for group in groups]
        buckets = [examples.bucket(draws[group.positions[0]]) for group in groups]
        shares = [self._cut_by_bucket(share, sizes, buckets) for share in balance(sizes, self.data_ranks)]
        return [[[p for number in micro for p in groups[number].positions] for micro in share] for share in shares]

    def _cut_by_bucket(self, share: list[int], sizes: list[int], buckets: list[Hashable]) -> list[list[int]]:
        members: dict[Hashable, list[int]] = {}
        for position in share:
            members.setdefault(buckets[position], []).append(position)
        groups = [[own[i] for i in group] for own in members.values() for group in self.cut([sizes[i] for i in own])]
        return sorted(groups, key=lambda group: -sum(sizes[i] for i in group))

    def cut(self, sizes: Sequence[int]) -> list[list[int]]:
        """Few groups of about equal size, each within the limits unless it is a single sample. The largest is first."""
        if self.max_samples == 1:
            return balance(sizes, len(sizes))
        tokens = sum(min(size, self.max_tokens) for size in sizes)
        count = max(math.ceil(tokens / self.max_tokens), math.ceil(len(sizes) / (self.max_samples or math.inf)), 1)
        while not all(self._fits([sizes[i] for i in group]) for group in balance(sizes, count)):
            count += 1 + count // 16
        return [group for group in balance(sizes, count) if group]

    def _fits(self, sizes: list[int]) -> bool:
        return len(sizes) <= 1 or (sum(sizes) <= self.max_tokens and len(sizes) <= (self.max_samples or math.inf))


def balance(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Positions in `count` groups of about equal total size: the largest item goes to the lightest group."""
    heap: list[tuple[int, int, int, list[int]]] = [(0, 0, number, []) for number in range(count)]
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        total, members, number, group = heap[0]
        group.append(position)
        heapq.heapreplace(heap, (total + sizes[position], members + 1, number, group))
    return [sorted(group) for *_, group in sorted(heap, key=lambda entry: (-entry[0], entry[2]))]
