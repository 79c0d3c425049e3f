"""Calls reward functions as TRL does, and checks what they return."""

import asyncio
import copy
import inspect
import math
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrain.errors import TrainingError, UserError, brief, suggest
from isotrain.tasks.rl.groups import Group
from isotrain.tasks.rl.schemas import RESERVED
from isotrain.tasks.user_code import import_file
from isotrain.terminal import log

RewardFunction = Callable[..., Any]


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' that a reward can schedule itself by."""

    #: The steps that are done.
    global_step: int
    max_steps: int
    epoch: float


@dataclass
class Logged:
    """What the functions have passed to `log_metric` and `log_extra`."""

    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[str]] = field(default_factory=dict)


def load_function(source: str) -> RewardFunction:
    """This runs the file, so call it only for a name from the user's own config or command line."""
    file, _, name = source.rpartition(":")
    if source.endswith(".py") or not name:
        raise UserError(f"method.rewards: {source} names no function; write it as FILE.py:function")
    module = import_file(Path(file), "method.rewards")
    found = getattr(module, name, None)
    if not callable(found) or inspect.isclass(found):
        names = [key for key, each in vars(module).items() if callable(each) and not inspect.isclass(each)]
        hint = suggest(name, names) or (f"; it has {', '.join(names)}" if names else "")
        raise UserError(f"method.rewards: {file} has no function named {name}{hint}")
    return found


def check_arguments(name: str, function: RewardFunction, columns: Sequence[str], split: str) -> None:
    """Now, and not after the model has been loaded."""
    given = [*RESERVED, *columns]
    try:
        _signature(function).bind(**_accepted(function, dict.fromkeys(given)))
    except TypeError as error:
        raise UserError(f"method.rewards: {name} is {error}; with data.{split} it can get {', '.join(given)}") from None


def _signature(function: RewardFunction) -> inspect.Signature:
    """A decorator may take other arguments than the function that it wraps."""
    return inspect.signature(function, follow_wrapped=False)


def _accepted(function: RewardFunction, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A function without `**kwargs` gets only what it names."""
    parameters = _signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in arguments.items() if takes_any or name in parameters}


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
    # Copies, since a function may change what it is given.
    arguments = {name: [each.columns[name] for each in questions] for name in questions[0].columns}
    arguments = copy.deepcopy(_accepted(function, arguments | {"prompts": [each.prompt for each in questions]}))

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
    result = function(**arguments, **_accepted(function, others))
    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop()).result
    values = list(result) if isinstance(result, Iterator) else result  # now, so that its errors are the function's
    return lambda: values


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a client that a function keeps is bound to its loop. A notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="isotrain-rewards", daemon=True).start()
    return loop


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
    last = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if Path(last.filename).parent == Path(__file__).parent else f" ({last.filename}, line {last.lineno})"
    return TrainingError(f"The reward {name} failed on {rows}: {type(error).__name__}: {brief(error)}{where}")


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
