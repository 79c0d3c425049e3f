"""A shuffled order that is computed for any position, and never held: a Feistel network on the index."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrain.randomness.keys import random_words

# Four mix a large range. A range of a few values needs more.
_ROUNDS = 12


def scrambled(words: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's finaliser, on uint64: each bit of a result depends on all bits of its word."""
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    return words ^ (words >> 31)


def permuted(positions: NDArray[np.int64], count: int, key: int) -> NDArray[np.int64]:
    """Where these positions lead, in the permutation of `range(count)` that `key` chooses.

    The network permutes the smallest square that holds the range. A result outside the range goes through it again.
    """
    side, round_keys = math.isqrt(count - 1) + 1, random_words(key, _ROUNDS)
    values, is_pending = positions.astype(np.uint64), np.ones(len(positions), bool)
    while is_pending.any():
        left, right = np.divmod(values[is_pending], side)
        for round_key in round_keys:
            left, right = right, (left + scrambled(right + round_key) % side) % side
        values[is_pending] = left * side + right
        is_pending = values >= count
    return values.astype(np.int64)
