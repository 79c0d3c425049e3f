"""A wholly frozen encoder. It is no part of the trained module, and gives the same frames cached or on the fly."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain.config import Config
from isotrain.data.examples import Needs
from isotrain.data.features import Encoding, FeatureCache
from isotrain.data.feed import ahead
from isotrain.data.store import THREADS, Features, will_cache
from isotrain.parallel.world import own_device
from isotrain.randomness.dropout import KeyedDropout
from isotrain.randomness.masks import sample_rows
from isotrain.tasks.encoding import EncoderDevice, batch_bytes, batches
from isotrain.tasks.speech.encoders import Hearing
from isotrain.tasks.speech.recordings import Recording

_ENCODING = "audio frames 2"  # raise it when the same sound should give other frames


class FrozenEncoder:
    def __init__(self, hearing: Hearing, config: Config) -> None:
        self._hearing, self._config, self._device = hearing, config, EncoderDevice(own_device(config))
        self._network: Any = None
        self._kept, self._lock = False, threading.RLock()

    def feature_cache(self, recordings: Sequence[Recording], key: str) -> FeatureCache:
        hearing = self._hearing
        encoding = Encoding(
            Features(_ENCODING, hearing.identity, [recording.digest for recording in recordings]),
            item_bytes=lambda item: 4 * hearing.width * hearing.frames(recordings[item].samples),
            encode=lambda items: self.encode_all([recordings[item] for item in items]),
            free=self._free,
            description="Encoding, clip",
        )
        return FeatureCache(self._config, key, [encoding])

    def needs(self, recordings: Sequence[Recording], cache: FeatureCache) -> Needs:
        working = self._hearing.working_bytes(max(each.samples for each in recordings))
        if not will_cache(self._config, needed := cache.missing_bytes()):
            return Needs(kept_bytes=working)
        preparing = working + batch_bytes(self._config) + cache.chunk_bytes() if needed else 0
        return Needs(preparing_bytes=preparing, cache_bytes=needed)

    def prepare(self, cache: FeatureCache) -> Features | None:
        """The frames of all, from the cache; or None, and the encoder stays loaded."""
        if not cache.is_used:
            self._kept = True
            self._load()  # now, not in the thread that loads batches: it seeds the global generators
            return None
        cache.fill()
        return cache.encodings[0].features

    def _load(self) -> Any:
        with self._lock:
            if self._network is None:
                self._network = self._device.place(self._hearing.load())
            return self._network

    def _free(self) -> None:
        if not self._kept:
            self._network = None
            torch.cuda.empty_cache()

    def encode(self, wave: NDArray[np.float32]) -> Tensor:
        encoded = [self._encode_batch([window])[0] for window in self._hearing.inputs(wave)]
        return torch.cat(encoded)[: self._hearing.frames(len(wave))]

    def encode_all(self, recordings: Sequence[Recording]) -> list[Tensor]:
        hearing, budget = self._hearing, batch_bytes(self._config)
        if not budget:
            return list(ahead(lambda recording: self.encode(recording.wave()), recordings, THREADS))
        clips = list(ahead(lambda recording: hearing.inputs(recording.wave()), recordings, THREADS))
        windows = [window for clip in clips for window in clip]
        owners = [number for number, clip in enumerate(clips) for _ in clip]
        costs = [hearing.activation_bytes(recordings[number].samples) for number in owners]
        encoded: dict[int, Tensor] = {}
        for batch in batches(list(map(hearing.batch_kind, windows)), costs, budget):
            encoded.update(zip(batch, self._encode_batch([windows[n] for n in batch]), strict=True))
        pieces: list[list[Tensor]] = [[] for _ in recordings]
        for position, number in enumerate(owners):
            pieces[number].append(encoded[position])
        return [torch.cat(own)[: hearing.frames(each.samples)] for own, each in zip(pieces, recordings, strict=True)]

    def _encode_batch(self, windows: Sequence[Tensor]) -> list[Tensor]:
        # wav2vec2 draws for LayerDrop even when it drops nothing. Keyed, that leaves the global generator alone.
        keyed = KeyedDropout(sample_rows([0]), axis=0, one_sample=True)
        with self._lock:
            network = self._load()
            with self._device.running():
                inputs = [window.to(self._device.device) for window in windows]
                with keyed.within(""):
                    return [states.cpu() for states in self._hearing.encode_batch(network, inputs)]
