"""The options with which a language model answers a user, and its answer as a stream of text."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from isotrain.errors import UserError
from isotrain.lm.generation import Sampling

MAX_NEW_TOKENS = 256


class Decoding(NamedTuple):
    sampling: Sampling
    max_new_tokens: int
    stream: Callable[[str], None] | None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Decoding":
        temperature, top_p = options.get("temperature", 0.0), options.get("top_p", 1.0)
        limit = options.get("max_new_tokens", MAX_NEW_TOKENS)
        if not 0 <= temperature < math.inf:
            raise UserError(f"--temperature: expected a number of 0 or more, got {temperature}")
        if not 0 < top_p <= 1:
            raise UserError(f"--top-p: expected a number above 0 and up to 1, got {top_p}")
        if top_p < 1 and not temperature:
            raise UserError("--top-p: it has no effect at temperature 0; add --temperature, such as 0.7")
        if limit < 1:
            raise UserError(f"--max-new-tokens: expected 1 or more, got {limit}")
        return cls(Sampling(temperature, top_p=top_p), limit, options.get("stream"))


class TextStream:
    """Takes a reply's tokens one by one, and passes on the text that each adds."""

    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[int], write: Callable[[str], None]) -> None:
        self._decode, self._stops, self._write = decode, stops, write
        self._ids: list[int] = []
        self._written = 0

    def __call__(self, token: int) -> None:
        if token not in self._stops:
            self._ids.append(token)
            # A character may take several tokens.
            self._pass_on(self._decode(self._ids).rstrip("\N{REPLACEMENT CHARACTER}"))

    def finish(self) -> None:
        self._pass_on(self._decode(self._ids))

    def _pass_on(self, text: str) -> None:
        if len(text) > self._written:
            self._write(text[self._written :])
            self._written = len(text)
