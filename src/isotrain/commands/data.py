"""A run's examples, prepared once and the same on every rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from isotrain.config import Config, Split
from isotrain.data.cache import cache_folder, content_key, noting_keys
from isotrain.data.examples import Examples
from isotrain.data.features import FeatureCache
from isotrain.data.order import Order
from isotrain.data.reading import HELD_OUT
from isotrain.errors import UserError
from isotrain.hub import Commits, hub_references
from isotrain.memory.allocator import trim_heap
from isotrain.parallel.files import share_folder
from isotrain.parallel.pool import with_workers
from isotrain.parallel.world import World
from isotrain.task import Task
from isotrain.tasks import adopt_task, builtin_task
from isotrain.terminal import log

T = TypeVar("T")


@dataclass(frozen=True)
class RunData:
    training: Examples
    validation: Examples | None
    order: Order
    steps: int

    def identity(self) -> dict[str, Any]:
        splits = {"train": self.training, "validation": self.validation}
        return {split: each and {"examples": len(each), "digest": _digest(each)} for split, each in splits.items()}

    def skipped(self) -> list[dict[str, str]]:
        splits = {"train": self.training, "validation": self.validation}
        return [
            {"split": split, "problem": text} for split, each in splits.items() if each for text in each.rows.skipped
        ]


def _digest(examples: Examples) -> str:
    return content_key(examples.digest, examples.mixture) if examples.mixture else examples.digest


def _warn_of_overlap(training: Examples, validation: Examples) -> None:
    held = list(validation.fingerprints())
    seen = set(held).intersection(training.fingerprints()) if held else set()
    if twins := [number for number, fingerprint in enumerate(held, start=1) if fingerprint in seen]:
        log.warning(
            f"data.validation: {len(twins):,} of its {len(held):,} examples are also in data.train, such as number "
            f"{twins[0]}, so its metrics flatter the model."
        )


def open_task(config: Config, world: World, given: Task | None = None, first_day: str | None = None) -> Task:
    """The user's task, or else the built-in one. A resumed run passes the day on which it began."""
    if given is not None:
        return adopt_task(given, config)
    is_dated = config.data.date is not None
    if hub_references(config.model):  # rank 0 goes first, so that the others need not ask which commits they are
        task = _main_first(lambda: builtin_task(config), world, config.model.commits)
    else:
        task = builtin_task(config)
    if config.data.date is not None and not is_dated:  # the task has taken today's, by this host's clock
        config.data.date = world.on_main(lambda: first_day or config.data.date)
    return task


def list_data(task: Task, config: Config, world: World) -> RunData:
    """No encoder runs yet. Also settles the run's length in the config, if it gave none."""
    training = load_examples(task, "train", world, config.model.commits)
    validation = load_examples(task, "validation", world, config.model.commits)
    if training is None:
        raise UserError("data.train: required")
    order = Order(len(training), config.train.batch_size, config.seed, config.data.shuffle, training.mixture)
    if validation is not None:
        world.on_main(lambda: _warn_of_overlap(training, validation))
    if config.train.steps is None:
        config.train.epochs = config.train.epochs or 1
    steps = config.train.steps or (config.train.epochs or 1) * order.steps_per_epoch
    return RunData(training, validation, order, steps)


def space_evaluations(task: Task, config: Config, data: RunData) -> None:
    """Ten times a run, but never at a higher cost than that of the training since the last time."""
    if config.eval.every is None and data.validation is not None:
        cost_in_steps = task.evaluation_cost * len(data.validation) / config.train.batch_size
        config.eval.every = math.ceil(max(data.steps / 10, cost_in_steps))


def prepare_data(data: RunData, world: World) -> None:
    for examples in (data.training, data.validation):
        if examples is None:
            continue
        if (cache := examples.frozen_features()) is not None:
            _encode_on_all_ranks(cache, world)
        _main_first(examples.prepare, world)
    trim_heap()


def _encode_on_all_ranks(cache: FeatureCache, world: World) -> None:
    """Into rank 0's cache, which alone says what is missing."""
    if not world.on_main(lambda: cache.is_used):
        return
    for encoding in cache.encodings:
        if world.size > 1 and all(world.each(partial(encoding.fits_every_rank, world.local_size))):
            with_workers(world, encoding.encode_chunk, partial(encoding.fill, ranks=world.size))
        else:
            world.on_main(encoding.fill)
        encoding.free()


def _main_first(work: Callable[[], T], world: World, commits: Commits | None = None) -> T:
    """Rank 0 goes first, and sends what it has put in the cache to the hosts that share no disk with it.

    The other ranks also get what it has added to `commits`.
    """
    results: list[T] = []

    def once() -> list[str]:
        with noting_keys() as keys:
            if not results:
                results.append(work())
        return keys

    for key in world.on_main(once):
        share_folder(world, cache_folder() / key)
    if commits is not None:
        commits.update(world.on_main(lambda: commits))
    world.each(once)
    return results[0]


def load_examples(task: Task, split: Split, world: World, commits: Commits | None = None) -> Examples | None:
    examples = _main_first(lambda: task.examples(split), world, commits)
    identities = world.each(lambda: None if examples is None else (len(examples), examples.digest))
    if others := [rank for rank, identity in enumerate(identities) if identity != identities[0]]:
        raise UserError(
            f"data.{split}: rank {others[0]} finds other examples than rank 0; every host needs the same data"
        )
    if examples is not None:
        if not len(examples):
            raise UserError(f"data.{split}: the data set is empty")
        report = log.warning if set(examples.rows.dropped) - {HELD_OUT} or examples.rows.shortened else log.info
        for problem in examples.rows.skipped[:10]:
            log.warning(f"Skipping {problem}")
        report(f"data.{split}: {examples.rows}; {len(examples):,} examples")
    return examples
