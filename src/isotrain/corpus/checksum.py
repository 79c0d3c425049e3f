"""A hash of a stream of numbers that can be put together from those of its pieces, wherever it was cut."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isotrain.data.permutation import scrambled

_BASE, _MODULUS, _AT_ONCE = 0x9E3779B97F4A7C15, 2**64, 2**14


@cache
def _powers() -> NDArray[Any]:
    return np.cumprod(np.array([1] + [_BASE] * (_AT_ONCE - 1), np.uint64))


class StreamChecksum(NamedTuple):
    """A polynomial in the scrambled numbers. It shows changes that are accidental, and not those made to fool it."""

    value: int = 0
    length: int = 0

    def followed_by(self, other: "StreamChecksum") -> "StreamChecksum":
        value = (self.value + pow(_BASE, self.length, _MODULUS) * other.value) % _MODULUS
        return StreamChecksum(value, self.length + other.length)

    def extended(self, numbers: NDArray[Any]) -> "StreamChecksum":
        result = self
        for start in range(0, len(numbers), _AT_ONCE):
            words = scrambled(numbers[start : start + _AT_ONCE].astype(np.uint64) + 1)
            result = result.followed_by(StreamChecksum(int(words @ _powers()[: len(words)]), len(words)))
        return result
