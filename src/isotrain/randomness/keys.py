"""Keyed randomness: every draw follows from what it is for, never from what was drawn before it."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray


def derive(*parts: int | str) -> int:
    """A 63-bit key from a seed and the names and numbers that identify a draw."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def random_words(key: int, count: int) -> NDArray[np.uint64]:
    """Raw PCG64 output: NumPy keeps this stream the same in every version, unlike its distributions."""
    return np.random.PCG64(key).random_raw(count)


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seed the global generators, for library code that takes none as an argument, and restore them afterwards."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            random.seed(key)
            np.random.seed(key % 2**32)
            torch.default_generator.manual_seed(key)
            if gpus:
                torch.cuda.manual_seed(key)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def generator_states() -> tuple[object, ...]:
    """A value that changes whenever anything draws from a global generator."""
    gpu = torch.cuda.get_rng_state().numpy().tobytes() if torch.cuda.is_initialized() else None
    _, numpy_words, numpy_position, *_ = np.random.get_state()
    return random.getstate(), bytes(numpy_words), numpy_position, torch.get_rng_state().numpy().tobytes(), gpu  # type: ignore[arg-type]
