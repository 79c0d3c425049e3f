"""Parses JSON within our limits, and keeps how its numbers and keys were written."""

import json
from collections.abc import Sequence
from typing import Any

from isotrain import limits


class Spelled(float):
    """A number that knows how it was written."""

    text: str

    def __new__(cls, text: str) -> "Spelled":
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.text,)


class JsonObject(dict[str, Any]):
    #: Set only if a name stands twice.
    names_as_written: Sequence[str] = ()


def _object(pairs: list[tuple[str, Any]]) -> JsonObject:
    made = JsonObject(pairs)
    if len(made) < len(pairs):
        made.names_as_written = [name for name, _ in pairs]
    return made


DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Spelled, strict=False)


def parse_json(text: str) -> Any:
    """Raises a ValueError that says what is wrong."""
    try:
        value = DECODER.decode(text)
        return within_depth(value) if text.count("{") + text.count("[") > limits.JSON_DEPTH else value
    except (ValueError, RecursionError) as error:
        raise ValueError(json_problem(error)) from None


def json_problem(error: Exception) -> str:
    too_deep = f"it is nested deeper than the limit, {limits.JSON_DEPTH} levels"
    return too_deep if isinstance(error, RecursionError) else f"not valid JSON: {getattr(error, 'msg', error)}"


def within_depth(value: Any, depth: int = 1) -> Any:
    if isinstance(value, dict | list):
        if depth > limits.JSON_DEPTH:
            raise RecursionError
        for inner in value.values() if isinstance(value, dict) else value:
            within_depth(inner, depth + 1)
    return value
