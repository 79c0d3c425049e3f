"""Calls reward functions as TRL does, and checks what they return."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrain.errors import TrainingError
from isotrain.tasks.rl.groups import Group
from isotrain.tasks.user_functions import ARGUMENTS, TrainerState, check_signature, describe_failure, start_call
from isotrain.terminal import log

RewardFunction = Callable[..., Any]


@dataclass
class Logged:
    """What the functions have passed to `log_metric` and `log_extra`."""

    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[str]] = field(default_factory=dict)


def check_arguments(name: str, function: RewardFunction, columns: Sequence[str], split: str) -> None:
    """Now, and not after the model has been loaded."""
    check_signature(function, [*ARGUMENTS, *columns], f"method.rewards: {name}", f"data.{split}")


def call_functions(
    functions: Mapping[str, RewardFunction], groups: Sequence[Group], state: TrainerState
) -> tuple[dict[str, NDArray[np.float64]], Logged]:
    """Each function's rewards, for all replies in turn, with NaN for None. The async ones run at the same time."""
    logged, results = Logged(), {}
    for name, function in functions.items():
        try:
            results[name] = _call(function, groups, state, logged)
        except Exception as error:
            raise _failure(name, function, groups, state, error) from error
    for name, result in results.items():
        try:
            results[name] = result()
        except Exception as error:
            raise _failure(name, functions[name], groups, state, error) from error
    return {name: _checked(name, result, groups) for name, result in results.items()}, logged


def _call(function: RewardFunction, groups: Sequence[Group], state: TrainerState, logged: Logged) -> Callable[[], Any]:
    """Starts the function, and returns what waits for its result."""
    questions = [group.question for group in groups for _ in group.replies]
    arguments = {name: [each.columns[name] for each in questions] for name in questions[0].columns}
    arguments["prompts"] = [each.prompt for each in questions]

    def log_metric(name: str, value: float) -> None:
        logged.metrics[str(name)].append(float(value))

    def log_extra(column: str, values: Sequence[object]) -> None:
        if len(values) != len(questions):
            raise ValueError(f"log_extra got {len(values)} values for {len(questions)} replies")
        logged.extras[str(column)] = list(map(str, values))

    others = {
        "completions": [completion for group in groups for completion in group.completions],
        "completion_ids": [reply.ids.tolist() for group in groups for reply in group.replies],
        "trainer_state": state,
        "log_metric": log_metric,
        "log_extra": log_extra,
    }
    return start_call(function, arguments, others)


def _failure(
    name: str, function: RewardFunction, groups: Sequence[Group], state: TrainerState, error: Exception
) -> TrainingError:
    """The function is called again on each group alone, to find the row."""
    log.debug(f"The reward {name} has raised an error:", exc_info=error)
    rows = f"the {len(groups)} prompts from {groups[0].question.place} on, but on none of them alone"
    for group in groups:
        try:
            _call(function, [group], state, Logged())()
        except Exception as own_error:
            rows, error = group.question.place, own_error
            break
    return TrainingError(f"The reward {name} failed on {rows}: {describe_failure(error)}")


def _checked(name: str, result: Any, groups: Sequence[Group]) -> NDArray[np.float64]:
    places = [group.question.place for group in groups for _ in group.replies]
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(places):
        got = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:60]
        raise TrainingError(
            f"The reward {name} returned {got} for {len(places)} replies, the first to {places[0]}; "
            "it has to return a list with a number or None for each"
        )
    rewards = []
    for value, place in zip(values, places, strict=True):
        number = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(number, list) and len(number) == 1:  # such as a row of a classifier's logits
            [number] = number
        if number is not None and not (isinstance(number, Real) and math.isfinite(number)):
            raise TrainingError(
                f"The reward {name} returned {repr(number)[:60]} for a reply to {place}; "
                "expected a finite number or None"
            )
        rewards.append(math.nan if number is None else float(number))
    return np.array(rewards)
