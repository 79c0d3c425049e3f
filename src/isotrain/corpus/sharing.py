"""Shares pieces of work out among the ranks, and on each among its cores, and shows how far they have come."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from rich.progress import BarColumn, Progress, TextColumn

from isotrain.caching import content_key
from isotrain.corpus.workers import Workers, collecting_warnings, worker_count
from isotrain.data.feed import balance
from isotrain.data.memos import recall, remember, remembered
from isotrain.parallel.world import World
from isotrain.terminal import SECONDS_BETWEEN_LINES, log, messages, shows_bars

T = TypeVar("T")

# Less than this isn't worth a fork.
_FORKED_BYTES = 2**22
# The ranks meet after each worker has done about this much, so that an error on one soon stops all.
_ROUND_BYTES = 2**29


def share_out(
    world: World, work: Callable[[int], T], sizes: Sequence[int], description: str, team: Sequence[int] | None = None
) -> list[T]:
    """`work` for each number of a piece, once among the ranks of the `team`, which is all by default.

    Every rank calls this, and gets all of its team's results. `sizes` are in bytes.
    """
    team = team or range(world.size)
    own = balance(sizes, len(team))[team.index(world.rank)]
    own_bytes = sum(sizes[number] for number in own)
    count = min(len(own), worker_count(world.local_size)) if own_bytes > _FORKED_BYTES else 1
    [rounds] = world.all_reduce_max(math.ceil(own_bytes / (count * _ROUND_BYTES)) if world.size > 1 else 1)
    rounds, results, said = max(1, rounds), dict[int, T](), set[str]()

    def work_quietly(number: int) -> tuple[T, list[str]]:
        with collecting_warnings() as warnings:
            return work(number), warnings

    def run(numbers: Sequence[int]) -> dict[int, tuple[T, list[str]]]:
        done = {}
        for number, outcome in workers.run(numbers):
            done[number] = outcome
            advance(sizes[number])
        return done

    with Workers(work_quietly, count) as workers, _progress(description, own_bytes, sum(sizes)) as advance:
        for turn in range(rounds):
            by_rank = world.each(partial(run, own[turn * len(own) // rounds : (turn + 1) * len(own) // rounds]))
            for number, (result, warnings) in sorted(item for rank in team for item in by_rank[rank].items()):
                results[number] = result
                for warning in warnings:
                    if warning not in said:
                        log.warning(warning)
                    said.add(warning)
    return [results[number] for number in range(len(sizes))]


def recall_or_share_out(
    world: World, work: Callable[[int], object], keys: Sequence[str], sizes: Sequence[int], description: str
) -> list[Any]:
    """For results that are small JSON values, and are remembered under these keys. Ranks with equal keys are a team."""
    key_of_all = content_key(keys)
    results = recall(key_of_all)
    keys_by_rank, are_known = zip(*world.gather((key_of_all, results is not None)), strict=True)
    if all(are_known):
        return results
    team = [rank for rank, its_key in enumerate(keys_by_rank) if its_key == key_of_all]
    results = share_out(world, lambda number: remembered(keys[number], partial(work, number)), sizes, description, team)
    if world.size > world.local_size and world.local_rank == 0:  # next time, this host may get other pieces
        for key, result in zip(keys, results, strict=True):
            remembered(key, partial(copy, result))
    return remember(key_of_all, results)


@contextmanager
def _progress(description: str, own_bytes: int, all_bytes: int) -> Iterator[Callable[[int], None]]:
    """The ranks have equal shares, so this one's stands for all. Without a terminal, it is a line now and then."""
    started = last_line = time.monotonic()
    done = 0
    columns = BarColumn(), TextColumn("{task.description}", markup=False)

    def advance(size: int) -> None:
        nonlocal done, last_line
        done, now = done + size, time.monotonic()
        share = max(1, done) / max(1, own_bytes)
        left = timedelta(seconds=round((now - started) * (1 / share - 1)))
        line = f"{description}: {share:.0%} of {all_bytes / 1e6:,.0f} MB, {left} left"
        bar.update(task, completed=done, description=line)
        if bar.disable and now - last_line >= SECONDS_BETWEEN_LINES:
            last_line = now
            log.info(line)

    with Progress(*columns, console=messages, transient=True, disable=not shows_bars()) as bar:
        task = bar.add_task(description, total=own_bytes)
        yield advance
