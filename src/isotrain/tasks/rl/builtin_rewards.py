"""The rewards that come with isotrain. Each judges one reply."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from isotrain.data.rows import plain_name
from isotrain.tasks.rl.config import Reward

_NUMBER = re.compile(
    r"""
    ((?<![\w)])-[$€£]?)?                                # a minus that is no subtraction
    ((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?        # with commas between thousands, or without
    |(?<![\w.])\.\d+)                                  # or without its leading zero
    """,
    re.VERBOSE,
)
_FENCE = re.compile(r"(?s)```(?:json)?\s*(.*?)\s*```")


def answer_column(settings: Reward) -> str | None:
    return (settings.column or "answer") if settings.source in ("exact_match", "final_number") else None


def _answers(value: object) -> list[str]:
    """A list holds several right answers."""
    return [_as_text(each) for each in (value if isinstance(value, list) else [value]) if each not in (None, "")]


def _as_text(answer: object) -> str:
    """As a reply would write it: true and not True, 42 and not 42.0, and no exponent."""
    if isinstance(answer, bool):
        return json.dumps(answer)
    return format(Decimal(repr(answer)).normalize(), "f") if isinstance(answer, float) else str(answer)


def exact_match(reply: str, answer: object) -> float | None:
    answers = [each.strip() for each in _answers(answer)]
    return float(reply.strip() in answers) if answers else None


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    if not numbers:
        return None
    minus, digits = numbers[-1]
    return Decimal(("-" if minus else "") + digits.replace(",", ""))


def final_number(reply: str, answer: object) -> float | None:
    numbers = [_last_number(each) for each in _answers(answer)]
    if None in numbers:
        raise ValueError(f"the answer {str(answer)[:60]!r} holds no number")
    return float(_last_number(reply) in numbers) if numbers else None


def valid_json(reply: str) -> float:
    """An object or a list, alone or in one code fence."""
    fenced = _FENCE.fullmatch(reply.strip())

    def refuse(constant: str) -> None:
        raise ValueError(f"JSON has no {constant}")

    try:
        return float(isinstance(json.loads(fenced[1] if fenced else reply, parse_constant=refuse), dict | list))
    except (ValueError, RecursionError):
        return 0.0


def as_reward_function(settings: Reward) -> Callable[..., list[float | None]]:
    column = answer_column(settings)

    def judge(reply: str, ids: list[int], answer: object) -> float | None:
        match settings.source:
            case "exact_match":
                return exact_match(reply, answer)
            case "final_number":
                return final_number(reply, answer)
            case "regex":
                return float(re.search(str(settings.pattern), reply) is not None)
            case "valid_json":
                return valid_json(reply)
            case _:
                assert settings.tokens is not None
                return -abs(len(ids) - settings.tokens) / settings.tokens

    def function(completions: list[Any], completion_ids: list[list[int]], **columns: Any) -> list[float | None]:
        texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
        by_plain_name = {plain_name(name): values for name, values in columns.items()}
        answers = [None] * len(texts) if column is None else by_plain_name[plain_name(column)]
        return list(map(judge, texts, completion_ids, answers))

    return function
