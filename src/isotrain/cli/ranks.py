"""Runs a command in this process, as one of torchrun's ranks, or on ranks that it starts."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from isotrain.config.fields import Tree, flattened
from isotrain.config.loading import parse_overrides
from isotrain.config.sections import TaskConfig
from isotrain.config.validation import known_part, validate
from isotrain.errors import UserError
from isotrain.output import exit_at_once
from isotrain.parallel.layout import check_layout, under_torchrun

if TYPE_CHECKING:
    from isotrain.parallel.world import World


def on_ranks(config: TaskConfig, nproc: int | None, command: Callable[[], int | None]) -> NoReturn:
    if under_torchrun():
        if nproc is not None and str(nproc) != (started := os.environ.get("LOCAL_WORLD_SIZE")):
            raise UserError(f"--nproc {nproc}: torchrun has started {started} processes here; leave --nproc out")
        from isotrain.parallel.worker import run_as_rank

        run_as_rank(command)
    check_layout(config.parallel, nproc or 1, nproc or 1)
    if nproc is not None and nproc > 1:
        from isotrain.parallel.launch import launch

        sys.exit(launch(nproc, sys.argv[1:]))
    try:
        sys.exit(command() or 0)
    except KeyboardInterrupt:
        exit_at_once(128 + signal.SIGINT)  # a save in progress would hold up an orderly exit


def with_trained_model(overrides: Sequence[str], nproc: int | None, command: Callable[["World"], None]) -> NoReturn:
    """The layout that a model was trained on doesn't count here: the overrides alone say how the ranks hold it."""
    tree: Tree = {"parallel": {"zero": 3}, "runtime": {}}
    for key, value in flattened(dict(parse_overrides(overrides))):
        section, _, name = key.partition(".")
        if section in tree and name:
            tree[section][name] = value
    config = validate(TaskConfig, known_part(TaskConfig, tree))

    on_ranks(config, nproc, lambda: command(join_ranks(config)))


def join_ranks(config: TaskConfig) -> "World":
    from isotrain.parallel.world import World, join_world  # torch takes seconds to import

    return join_world(config) if under_torchrun() else World()


def is_first_rank() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"
