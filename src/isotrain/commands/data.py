"""A run's examples, prepared once and the same on every rank."""

from dataclasses import dataclass
from typing import Any

from isotrain.config import Config, Split
from isotrain.data.cache import cache_folder, noting_keys
from isotrain.data.examples import Examples
from isotrain.data.order import Order
from isotrain.errors import UserError
from isotrain.parallel.files import share_folder
from isotrain.parallel.world import World
from isotrain.task import Task
from isotrain.terminal import log


@dataclass(frozen=True)
class RunData:
    training: Examples
    validation: Examples | None
    order: Order
    steps: int

    def identity(self) -> dict[str, Any]:
        splits = {"train": self.training, "validation": self.validation}
        return {split: each and {"examples": len(each), "digest": each.digest} for split, each in splits.items()}


def load_data(task: Task, config: Config, world: World) -> RunData:
    """Also settles the run's length in the config, if it gave none."""
    training, validation = load_examples(task, "train", world), load_examples(task, "validation", world)
    if training is None:
        raise UserError("data.train: required")
    order = Order(len(training), config.train.batch_size, config.seed, config.data.shuffle)
    if config.train.steps is None:
        config.train.epochs = config.train.epochs or 1
    return RunData(
        training, validation, order, config.train.steps or (config.train.epochs or 1) * order.steps_per_epoch
    )


def load_examples(task: Task, split: Split, world: World) -> Examples | None:
    """Rank 0 goes first, and sends what it has put in the cache to the hosts that share no disk with it."""
    loaded: list[Examples | None] = []

    def prepare() -> list[str]:
        with noting_keys() as keys:
            loaded.append(task.examples(split))
        return keys

    def identify() -> tuple[int, str] | None:
        if not loaded:
            prepare()
        return None if loaded[0] is None else (len(loaded[0]), loaded[0].digest)

    for key in world.on_main(prepare):
        share_folder(world, cache_folder() / key)
    identities = world.each(identify)
    if others := [rank for rank, identity in enumerate(identities) if identity != identities[0]]:
        raise UserError(
            f"data.{split}: rank {others[0]} finds other examples than rank 0; every host needs the same data"
        )
    if (examples := loaded[0]) is not None:
        if not len(examples):
            raise UserError(f"data.{split}: the data set is empty")
        report = log.warning if examples.rows.dropped or examples.rows.shortened else log.info
        report(f"data.{split}: {examples.rows}; {len(examples):,} examples")
    return examples
