"""A run's examples, prepared once and the same on every rank."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from isotrain.caching import cache_folder, content_key
from isotrain.config.parts import TableData
from isotrain.config.sections import Split, TaskConfig
from isotrain.data.cache import recording_keys
from isotrain.data.examples import Examples
from isotrain.data.features import FeatureCache
from isotrain.data.memos import remembered
from isotrain.data.order import Order
from isotrain.data.reading import HELD_OUT
from isotrain.data.run_data import RunData, count_steps, validation_key
from isotrain.errors import UserError
from isotrain.memory.allocator import trim_heap
from isotrain.parallel.files import share_folder
from isotrain.parallel.pool import with_workers
from isotrain.parallel.world import World
from isotrain.task import Task
from isotrain.terminal import log

T = TypeVar("T")

# Comparing so many with the validation examples takes about a second.
_MOST_COMPARED_TOKENS = 2**25


def list_data(task: Task, config: TaskConfig, world: World) -> RunData:
    """No encoder runs yet."""
    training, validation_sets = load_examples(task, "train", world), load_validation_sets(task, world)
    if training is None:
        raise UserError("data.train: required")
    batch_size, shuffle = config.train.batch_size, config.data.shuffle
    order = Order(len(training), batch_size, config.seed, shuffle, training.mixture, task.steps_per_batch)
    for name, validation in validation_sets.items():
        world.on_main(partial(_warn_of_overlap, training, validation, f"data.{validation_key(name)}"))
    return RunData(training, validation_sets, order, count_steps(config.train, training, order))


def validation_names(config: object) -> list[str]:
    """One empty name, unless `data.validation` has named sets."""
    data = getattr(config, "data", None)
    # Not as an attribute, which would count as the task having read the key.
    validation = vars(data)["validation"] if isinstance(data, TableData) else None
    return list(validation) if isinstance(validation, dict) else [""]


@contextmanager
def choosing_validation_set(task: Task, name: str) -> Iterator[None]:
    """Meanwhile the task's config has this set as its only one, so no task needs to know of names."""
    if not name:
        yield
        return
    sets = task.config.data.validation
    task.config = task.config.replace(data=task.config.data.replace(validation=sets[name]))
    log.info(f"The validation set {name}:")
    try:
        yield
    except UserError as error:
        raise UserError(re.sub(r"^data\.validation(?=:)", f"data.validation.{name}", str(error))) from None
    finally:
        task.config = task.config.replace(data=task.config.data.replace(validation=sets))


def load_validation_sets(task: Task, world: World) -> dict[str, Examples]:
    sets = {}
    for name in validation_names(getattr(task, "config", None)):
        with choosing_validation_set(task, name):
            if (examples := load_examples(task, "validation", world)) is not None:
                sets[name] = examples
    return sets


def load_examples(task: Task, split: Split, world: World) -> Examples | None:
    examples: Examples | None
    task.world = world
    if task.lists_examples_together():
        examples = task.examples(split)
    else:
        examples = main_process_first(lambda: task.examples(split), world, task.hub_commits)
    if examples is not None and callable(examples.digest):
        raise UserError(f"{type(examples).__name__}.digest has to be a string or a property, and not a method")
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
        for warning, count in examples.rows.warnings.items():
            log.warning(f"data.{split}: in {count:,} of {examples.rows.read:,} rows, {warning}.")
        report(f"data.{split}: {examples.rows}; {len(examples):,} examples")
    return examples


def _warn_of_overlap(training: Examples, validation: Examples, key: str) -> None:
    trained_on = training.file_digests()
    if trained_on and len(training) * training.mean_size(range(len(training))) > _MOST_COMPARED_TOKENS:
        log.info(f"data.train is large, so only its files are compared with {key}, and not its examples.")
        if shared := [name for digest, name in validation.file_digests().items() if digest in trained_on]:
            log.warning(f"{key}: {shared[0]} is also in data.train, so its metrics will look too good.")
        return

    def compare() -> list[int]:
        held_out = list(validation.fingerprints())
        in_both = set(held_out).intersection(training.fingerprints()) if held_out else set()
        numbers = [number for number, fingerprint in enumerate(held_out, start=1) if fingerprint in in_both]
        return [len(numbers), len(held_out), min(numbers, default=0)]

    identity = [(type(each).__name__, len(each), each.digest) for each in (training, validation)]
    is_known_by_content = training.digest and validation.digest
    count, total, first = remembered(content_key("overlap", identity), compare) if is_known_by_content else compare()
    if count:
        log.warning(
            f"{key}: {count:,} of its {total:,} examples are also in data.train, such as "
            f"number {first}, so its metrics will look too good."
        )


def prepare_data(data: RunData, world: World) -> None:
    prepare_examples(data.splits.values(), world)


def prepare_examples(splits: Iterable[Examples], world: World) -> None:
    """Run the frozen encoders, and whatever else the examples leave until the run is known to fit."""
    for examples in splits:
        if (cache := examples.frozen_features()) is not None:
            _encode_on_all_ranks(cache, world)
        main_process_first(examples.prepare, world)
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


def main_process_first(work: Callable[[], T], world: World, commits: dict[str, str] | None = None) -> T:
    """Rank 0 goes first, and sends what it has put in the cache to the hosts that share no disk with it.

    The other ranks also get the hub commits that it has added to `commits`.
    """
    results: list[T] = []

    def work_once() -> list[str]:
        with recording_keys() as keys:
            if not results:
                results.append(work())
        return keys

    for key in world.on_main(work_once):
        share_folder(world, cache_folder() / key)
    if commits is not None:
        commits.update(world.on_main(lambda: commits))
    world.each(work_once)
    return results[0]
