"""All the rewards of a run: finding them by name, scoring groups with them, and their statistics."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from isotrain.data.rows import plain_name
from isotrain.errors import UserError, suggest
from isotrain.hub.location import Hub, is_hub_name
from isotrain.parallel.world import World
from isotrain.tasks.rl.builtin_rewards import answer_column, as_reward_function
from isotrain.tasks.rl.config import BUILTIN_REWARDS, Reward
from isotrain.tasks.rl.groups import Group
from isotrain.tasks.rl.reward_functions import (
    Logged,
    RewardFunction,
    call_functions,
    check_arguments,
)
from isotrain.tasks.rl.reward_models import Judge
from isotrain.tasks.user_code import names_a_file
from isotrain.tasks.user_functions import TrainerState, load_function
from isotrain.terminal import log


class Scores(NamedTuple):
    """Arrays are [groups, replies], with NaN where there is no reward."""

    total: NDArray[np.float64]
    by_name: dict[str, NDArray[np.float64]]
    logged: Logged


class Rewards:
    def __init__(self, settings: Sequence[Reward], hub: Hub, trust_remote_code: bool) -> None:
        """It runs none of the user's code yet."""
        self._settings, self._has_warned = _by_name(settings), False
        self._functions: dict[str, RewardFunction] = {}
        self.judges: dict[str, Judge] = {}
        for name, each in self._settings.items():
            if each.source in BUILTIN_REWARDS:
                self._functions[name] = as_reward_function(each)
            elif not names_a_file(each.source):
                _check_names_a_model(each.source)
                self.judges[name] = Judge(each.source, hub, trust_remote_code)

    @property
    def files(self) -> list[str]:
        """The sources that are code of the user's."""
        return [each.source for each in self._settings.values() if names_a_file(each.source)]

    def prepare(self, columns: Sequence[str], has_conversations: bool, split: str) -> None:
        """Runs the user's files, and checks that each reward can score this data."""
        for name, each in self._settings.items():
            if names_a_file(each.source):
                self._functions[name] = load_function(each.source, "method.rewards")
                check_arguments(name, self._functions[name], columns, split)
            if (column := answer_column(each)) is not None and plain_name(column) not in map(plain_name, columns):
                raise UserError(
                    f"method.rewards: {each.source} compares with the column {column}, and data.{split} has "
                    f"{', '.join(columns) or 'only prompts'}; write {{source: {each.source}, column: NAME}}"
                )
        for judge in self.judges.values():
            if has_conversations and not judge.reads_conversations:
                raise UserError(
                    f"method.rewards: the prompts are conversations, and {judge.source} has no chat template"
                )

    def score(
        self,
        groups: Sequence[Group],
        state: TrainerState,
        world: World,
        root: nn.Module,
        models: Mapping[str, nn.Module],
        one_by_one: bool,
    ) -> Scores:
        """Every rank calls it alike. Functions run on rank 0 alone, so they see the same call on any layout."""

        def call() -> tuple[dict[str, NDArray[np.float64]], Logged]:
            # A function may run a model of its own.
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                rewards, logged = call_functions(self._functions, groups, state)
            return rewards, Logged(dict(logged.metrics), logged.extras)

        found, logged = world.on_main(call)
        found |= {name: judge.score(root, models[name], groups, one_by_one) for name, judge in self.judges.items()}
        by_name = {name: found[name].reshape(len(groups), -1) for name in self._settings}
        weighted = np.stack([each.weight * by_name[name] for name, each in self._settings.items()])
        total = np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))
        self._warn_of_unscored(groups, total)
        return Scores(total, by_name, logged)

    def _warn_of_unscored(self, groups: Sequence[Group], total: NDArray[np.float64]) -> None:
        unscored = np.isnan(total).any(1)
        if unscored.any() and not self._has_warned:
            self._has_warned, place = True, groups[int(unscored.argmax())].question.place
            log.warning(
                f"A reply to {place} has no reward: all returned None. Such replies "
                "teach nothing and don't count in the mean; `unscored` in the metrics is their share."
            )


def _check_names_a_model(source: str) -> None:
    if not Path(source).is_dir() and not ("/" in source and is_hub_name(source)):
        hint = suggest(source, BUILTIN_REWARDS) or f". Those are {', '.join(BUILTIN_REWARDS)}"
        raise UserError(
            f"method.rewards: {source} is no FILE.py:function, folder or hub name, and no built-in reward{hint}"
        )


def _by_name(settings: Sequence[Reward]) -> dict[str, Reward]:
    named: dict[str, Reward] = {}
    for each in settings:
        path = Path(each.source)
        own = path.parent.name if path.name == "model" else path.name  # as in runs/NAME/model
        name = each.name or own.rpartition(":")[2] or each.source
        if name in named:
            raise UserError(f"method.rewards: two are called {name}; write one as {{source: ..., name: OTHER}}")
        named[name] = each
    return named


def _mean_and_std(values: NDArray[np.float64]) -> tuple[float, float]:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan, float(known.std(ddof=1)) if len(known) > 1 else np.nan


def statistics(groups: Sequence[Group], scores: Scores) -> dict[str, float]:
    """Over all the replies."""
    replies, found = [reply for group in groups for reply in group.replies], {}
    found["reward"], found["reward_std"] = _mean_and_std(scores.total)
    for name, values in scores.by_name.items():
        found[f"rewards/{name}/mean"], found[f"rewards/{name}/std"] = _mean_and_std(values)
    if scores.total.shape[1] > 1:
        found["equal_groups"] = float(are_equal(scores.total).mean())
    found["unscored"] = float(np.isnan(scores.total).mean())
    found["reply_length"] = fmean(len(reply.ids) for reply in replies)
    found["truncated"] = fmean(reply.truncated for reply in replies)
    found["entropy"] = float(np.concatenate([reply.entropies for reply in replies]).mean(dtype=np.float64))
    for name, logged in scores.logged.metrics.items():
        found[f"logged_{name}" if name in (*found, "kl", "clipped") else name] = fmean(logged)
    return found


def are_equal(rewards: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each group: whether no reply has a higher reward than another."""
    return ~(np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1))
