"""What the frozen encoders of a data set have to put into the cache, in chunks that any rank can encode."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from torch import Tensor

from isotrain.config.parts import EncoderRuntime
from isotrain.data.examples import Needs
from isotrain.data.store import THREADS, Features, decide_caching, will_cache
from isotrain.terminal import log

#: Maps `Encoding.encode_chunk` over chunks of items, here or on several ranks.
MapChunks = Callable[[Sequence[Sequence[int]]], Iterator[list[bytes]]]

# A chunk is held in memory whole. It has enough items to fill batches and to keep the decoding threads busy.
_CHUNK_ITEMS, _CHUNK_BYTES = 64, 32 * 2**20


@dataclass(frozen=True)
class Encoding:
    """One encoder's work."""

    features: Features
    #: The size of an item's features.
    item_bytes: Callable[[int], int]
    #: The features of these items, in their order. It loads the encoder if it has to.
    encode: Callable[[Sequence[int]], list[Tensor]]
    free: Callable[[], None]
    description: str
    #: Whether there is room for a copy of the encoder on each of this many ranks of a host.
    fits_every_rank: Callable[[int], bool] = lambda ranks: True

    def missing_bytes(self) -> int:
        return sum(map(self.item_bytes, self.features.missing()))

    def chunk_bytes(self) -> int:
        """The memory that a chunk takes, as tensors and as bytes."""
        sizes = list(map(self.item_bytes, self.features.missing()))
        largest = max(sizes, default=0)
        return 2 * min(sum(sizes), _chunk_length(largest) * largest)

    def encode_chunk(self, items: Sequence[int]) -> list[bytes]:
        return [Features.as_bytes(tensor) for tensor in self.encode(items)]

    def fill(self, map_chunks: MapChunks | None = None, ranks: int = 1) -> None:
        def values(items: Sequence[int]) -> Iterator[bytes]:
            length = min(_chunk_length(max(map(self.item_bytes, items))), math.ceil(len(items) / ranks))
            chunks = [items[start : start + length] for start in range(0, len(items), length)]
            yield from chain.from_iterable(map_chunks(chunks) if map_chunks else map(self.encode_chunk, chunks))
            self.features.check_encoder_unchanged()

        count, started = len(self.features.missing()), time.perf_counter()
        self.features.fill_shards(values, self.description)
        if count:
            log.info(f"A frozen encoder has encoded {count:,} items in {time.perf_counter() - started:.1f} s.")


def _chunk_length(item_bytes: int) -> int:
    return min(_CHUNK_ITEMS, max(THREADS, _CHUNK_BYTES // max(item_bytes, 1)))


@dataclass(frozen=True)
class FeatureCache:
    settings: EncoderRuntime
    #: The split's key in the config, for messages.
    key: str
    encodings: Sequence[Encoding]

    def missing_bytes(self) -> int:
        return sum(each.missing_bytes() for each in self.encodings)

    def chunk_bytes(self) -> int:
        return max(each.chunk_bytes() for each in self.encodings)

    def would_be_used(self) -> bool:
        """For the forecast. Unlike `is_used`, it says nothing, and decides nothing."""
        return will_cache(self.settings, self.missing_bytes())

    @cached_property
    def is_used(self) -> bool:
        """False if the encoders run on the fly. It is decided, and said, once."""
        return decide_caching(self.settings, self.missing_bytes(), self.key)

    def fill(self) -> None:
        """Open the features, after encoding in this process those that are still missing."""
        for encoding in self.encodings:
            encoding.fill()
            encoding.free()


def open_features(cache: FeatureCache | None, keep_encoder_loaded: Callable[[], None]) -> Features | None:
    """For a data set with one frozen encoder. None if that is to run on the fly."""
    if cache is None or not cache.is_used:
        keep_encoder_loaded()
        return None
    cache.fill()
    return cache.encodings[0].features


def encoder_needs(cache: FeatureCache | None, working_bytes: int, batch_bytes: int = 0) -> Needs:
    """A frozen encoder takes `working_bytes` all through training, or only while it fills the cache in batches."""
    if cache is None or not cache.would_be_used():
        return Needs(kept_bytes=working_bytes)
    missing = cache.missing_bytes()
    preparing = working_bytes + batch_bytes + cache.chunk_bytes() if missing else 0
    return Needs(preparing_bytes=preparing, cache_bytes=missing)
