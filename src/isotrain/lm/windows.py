"""Tokenises long texts a window at a time. A tokenizer takes 100 bytes or more for each character that it is given."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerFast

_WINDOW_CHARACTERS = 2**16
# Two windows are joined in the middle of the tokens that they share, if they agree on the tokens around that place.
_SHARED_TOKENS, _AGREEING_TOKENS = 512, 64
#: A tokenizer's class that has one of these of its own may do more than its backend does.
ENCODING_METHODS = ("__call__", "_encode_plus", "_switch_to_input_mode")


class Tokenized(NamedTuple):
    ids: "array[int]"
    #: The character at which each token ends, if that is asked for and the tokenizer tells it.
    ends: Sequence[int] | None


def tokenize(tokenizer: Any, texts: Sequence[str], special_tokens: bool, with_ends: bool = True) -> Iterator[Tokenized]:
    """The tokens that each text would get in one piece."""
    limit = _WINDOW_CHARACTERS if tokenizer.is_fast else float("inf")
    short = _whole(tokenizer, [text for text in texts if len(text) <= limit], special_tokens, with_ends)
    for text in texts:
        yield _in_windows(tokenizer, text, special_tokens) if len(text) > limit else next(short)


def _whole(tokenizer: Any, texts: Sequence[str], special_tokens: bool, with_ends: bool) -> Iterator[Tokenized]:
    if not tokenizer.is_fast:
        encoded = tokenizer(texts, add_special_tokens=special_tokens, return_attention_mask=False, verbose=False)
        yield from (Tokenized(array("i", ids), None) for ids in encoded["input_ids"])
        return
    for encoding in _encodings(tokenizer, texts, special_tokens, with_ends):
        yield Tokenized(array("i", encoding.ids), _Ends(encoding) if with_ends else None)


class _Ends(Sequence[int]):
    """A search needs a few of them. Listing all would take a sixth as long as tokenising."""

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding

    def __len__(self) -> int:
        return len(self._encoding)

    def __getitem__(self, index: Any) -> Any:
        # A token that the tokenizer adds has no characters, and ends where the one before it does.
        while index >= 0 and (characters := self._encoding.token_to_chars(index)) is None:
            index -= 1
        return characters[1] if index >= 0 else 0

    def __iter__(self) -> Iterator[int]:
        return accumulate([end for _, end in self._encoding.offsets], max)


def _only_calls_backend(tokenizer_class: type) -> bool:
    subclasses = takewhile(lambda each: each is not PreTrainedTokenizerFast, tokenizer_class.__mro__)
    has_own_methods = any(name in vars(each) for each in subclasses for name in ENCODING_METHODS)
    return issubclass(tokenizer_class, PreTrainedTokenizerFast) and not has_own_methods


def _encodings(tokenizer: Any, texts: Sequence[str], special_tokens: bool, with_offsets: bool) -> list[Any]:
    """Straight from the backend, where that is the same. It spares several Python lists for each text."""
    if not _only_calls_backend(type(tokenizer)):
        return tokenizer(texts, add_special_tokens=special_tokens, return_attention_mask=False, verbose=False).encodings
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    encode = backend.encode_batch if with_offsets else backend.encode_batch_fast
    return encode(texts, add_special_tokens=special_tokens)


def _in_windows(tokenizer: Any, text: str, special_tokens: bool) -> Tokenized:
    def window(start: int, stop: int) -> NDArray[np.int32]:
        """A row for each token: its id, and where it ends in the whole text."""
        [(ids, ends)] = _whole(tokenizer, [text[start:stop]], special_tokens, with_ends=True)
        assert ends is not None
        return np.stack([np.frombuffer(ids, np.int32), np.fromiter(ends, np.int32) + start], axis=1)

    done, stop = [], _WINDOW_CHARACTERS
    tokens, start, taken = window(0, stop), 0, 0
    while stop < len(text):
        next_start = int(tokens[-_SHARED_TOKENS, 1]) if len(tokens) - taken > _SHARED_TOKENS else start
        next_stop = stop + max(_WINDOW_CHARACTERS, stop - next_start)
        following = window(next_start, next_stop)
        joint = len(tokens) - _SHARED_TOKENS // 2
        if next_start > start and (place := _find(tokens[joint : joint + _AGREEING_TOKENS], following)) is not None:
            done.append(tokens[taken:joint])
            tokens, start, stop, taken = following, next_start, next_stop, place
        else:  # such as in a word that fills the window: it grows, rather than the tokens change
            stop += stop - start
            tokens = window(start, stop)
    joined = np.concatenate([*done, tokens[taken:]])
    return Tokenized(array("i", joined[:, 0].tobytes()), array("i", joined[:, 1].tobytes()))


def _find(run: NDArray[np.int32], tokens: NDArray[np.int32]) -> int | None:
    places = np.flatnonzero((tokens == run[0]).all(axis=1)).tolist()
    return next((place for place in places if np.array_equal(tokens[place : place + len(run)], run)), None)
