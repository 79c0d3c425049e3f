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
from isotrain.data.store import Features, settle_caching, will_cache
from isotrain.parallel.world import own_device
from isotrain.randomness.dropout import KeyedDropout, sample_rows
from isotrain.tasks.speech.encoders import Hearing
from isotrain.tasks.speech.recordings import Recording

_ENCODING = "audio frames 2"  # raise it when the same sound should give other frames


class FrozenEncoder:
    def __init__(self, hearing: Hearing, config: Config) -> None:
        self._hearing, self._config, self._device = hearing, config, own_device(config)
        self._network: Any = None
        self._kept, self._lock = False, threading.RLock()

    def _features(self, recordings: Sequence[Recording]) -> tuple[Features, int]:
        """And how many bytes of them the cache lacks."""
        hearing = self._hearing
        features = Features([_ENCODING, hearing.identity()], [recording.digest for recording in recordings])
        return features, 4 * hearing.width * sum(hearing.frames(recordings[n].samples) for n in features.missing())

    def needs(self, recordings: Sequence[Recording]) -> Needs:
        working = self._hearing.working_bytes(max(each.samples for each in recordings))
        cached = will_cache(self._config, needed := self._features(recordings)[1])
        return Needs(working * bool(needed), 0, needed) if cached else Needs(kept_bytes=working)

    def prepare(self, recordings: Sequence[Recording], key: str) -> Features | None:
        """The frames of all, from the cache; or None, and the encoder stays loaded."""
        features, needed = self._features(recordings)
        if not settle_caching(self._config, needed, key):
            self._kept = True
            self._load()  # now, not in the thread that loads batches: it seeds the global generators
            return None
        features.encode(lambda item: self.encode(recordings[item].wave()), "Encoding, clip")
        if not self._kept:
            self._network = None
            torch.cuda.empty_cache()
        return features

    def _load(self) -> Any:
        with self._lock:
            if self._network is None:
                self._network = self._hearing.load().to(self._device, torch.float32).eval()
            return self._network

    def encode(self, wave: NDArray[np.float32]) -> Tensor:
        # wav2vec2 draws for LayerDrop even when it drops nothing. Keyed, that leaves the global generator alone.
        keyed = KeyedDropout(sample_rows([0]), axis=0, one_sample=True)
        with self._lock, torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            network, inputs = self._load(), [window.to(self._device) for window in self._hearing.inputs(wave)]
            with keyed.within(""):
                return self._hearing.encode(network, inputs)[: self._hearing.frames(len(wave))].cpu()
