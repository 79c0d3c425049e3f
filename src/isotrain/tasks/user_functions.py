"""Loads and calls a user's function by TRL's convention for rewards, which metrics follow too."""

import asyncio
import copy
import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from isotrain.errors import UserError, brief, suggest
from isotrain.tasks.user_code import import_file

UserFunction = Callable[..., Any]

#: What a function gets beside the columns.
ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' that a function can schedule itself by."""

    #: The steps that are done.
    global_step: int
    max_steps: int
    epoch: float


def load_function(source: str, key: str) -> UserFunction:
    """This runs the file, so call it only for a name from the user's own config or command line."""
    file, _, name = source.rpartition(":")
    if source.endswith(".py") or not name:
        raise UserError(f"{key}: {source} names no function; write it as FILE.py:function")
    module = import_file(Path(file), key)
    found = getattr(module, name, None)
    if not callable(found) or inspect.isclass(found):
        names = [other for other, each in vars(module).items() if callable(each) and not inspect.isclass(each)]
        hint = suggest(name, names) or (f"; it has {', '.join(names)}" if names else "")
        raise UserError(f"{key}: {file} has no function named {name}{hint}")
    return found


def check_signature(function: UserFunction, given: Sequence[str], name: str, data_key: str) -> None:
    try:
        _signature(function).bind(**accepted(function, dict.fromkeys(given)))
    except TypeError as error:
        raise UserError(f"{name} is {error}; with {data_key} it can get {', '.join(given)}") from None


def _signature(function: UserFunction) -> inspect.Signature:
    """A decorator may take other arguments than the function that it wraps."""
    return inspect.signature(function, follow_wrapped=False)


def accepted(function: UserFunction, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A function without `**kwargs` gets only what it names."""
    parameters = _signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in arguments.items() if takes_any or name in parameters}


def as_completion(prompt: Any, text: str) -> Any:
    """In the form of its prompt: a text, or a list of messages."""
    return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]


def start_call(function: UserFunction, to_copy: Mapping[str, Any], others: Mapping[str, Any]) -> Callable[[], Any]:
    """Returns what waits for the result, so that async functions run side by side.

    A function may change what it is given, so it gets copies of the arguments that others need too.
    """
    result = function(**copy.deepcopy(accepted(function, to_copy)), **accepted(function, others))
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
    threading.Thread(target=loop.run_forever, name="isotrain-functions", daemon=True).start()
    return loop


def describe_failure(error: Exception) -> str:
    """With the line that raised it, unless that is one of ours."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(last.filename).is_relative_to(Path(__file__).parents[1])
    return f"{type(error).__name__}: {brief(error)}" + ("" if is_ours else f" ({last.filename}, line {last.lineno})")
