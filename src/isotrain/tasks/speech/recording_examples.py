"""Examples that are recordings, for the speech LLM and for Whisper."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from isotrain.caching import content_key
from isotrain.config.sections import Split
from isotrain.data.examples import Draw, Examples, Needs, RowCounts
from isotrain.data.features import FeatureCache, open_features
from isotrain.data.store import Features
from isotrain.errors import UserError
from isotrain.tasks.speech.augment import Augmenter
from isotrain.tasks.speech.config import SpeechConfig
from isotrain.tasks.speech.encoders import AudioEncoderSpec
from isotrain.tasks.speech.frozen import FrozenAudioEncoder
from isotrain.tasks.speech.recordings import Recording, RecordingList
from isotrain.terminal import log


class Recordings(Examples):
    """A subclass calls `keep` once it has chosen its recordings."""

    def __init__(
        self, config: SpeechConfig, spec: AudioEncoderSpec, frozen: FrozenAudioEncoder | None, split: Split
    ) -> None:
        self._spec, self._frozen, self._split = spec, frozen, split
        settings = config.data.augment if split == "train" else None
        self._augmenter = None if settings is None else Augmenter(settings, spec)
        self._features: Features | None = None
        if settings is not None and frozen is not None:
            if config.runtime.cache_features is True:
                raise UserError(
                    "runtime.cache_features: with data.augment, no two epochs have the same features; leave it out"
                )
            log.info("With data.augment, the frozen encoder runs in every step, and its output isn't cached.")

    def keep(self, kept: list[Recording], listing: RecordingList, advice: str) -> None:
        """`advice` is for the error if nothing is `kept`."""
        if not kept:
            raise UserError(f"data.{self._split}: no example is left: {listing.counts}; {advice}")
        self.recordings, self._rows = kept, listing.counts
        sizes = Counter(each.source for each in kept)
        self.mixture = [(sizes[source], weight) for source, weight in enumerate(listing.weights)]

    def __len__(self) -> int:
        return len(self.recordings)

    @property
    def rows(self) -> RowCounts:
        return self._rows

    def fingerprints(self) -> list[str]:
        return [each.digest for each in self.recordings]

    def digest_with_noise(self, *ingredients: object) -> str:
        return content_key(*ingredients, *([] if self._augmenter is None else [self._augmenter.digest]))

    @cached_property
    def _cache(self) -> FeatureCache | None:
        if self._frozen is None or self._augmenter is not None:
            return None
        return self._frozen.feature_cache(self.recordings, f"data.{self._split}")

    def frozen_features(self) -> FeatureCache | None:
        return self._cache

    def needs(self) -> Needs:
        return Needs() if self._frozen is None else self._frozen.needs(self.recordings, self._cache)

    def prepare(self) -> None:
        if self._frozen is not None:
            self._features = open_features(self._cache, self._frozen.keep_loaded)

    def samples(self, recording: Recording, key: int = 0) -> int:
        """Its length in the use that has this key. Key 0 gives the longest that it can have."""
        return recording.samples if self._augmenter is None else self._augmenter.samples(recording, key)

    def audio(self, draw: Draw) -> list[Tensor]:
        """What the frozen encoder makes of the recording; or, if the encoder trains, its input for each window."""
        if self._features is not None:
            return [self._features.tensor(draw.index)]
        recording = self.recordings[draw.index]
        if self._augmenter is None:
            windows = self._spec.inputs(recording.wave())
        else:
            windows = self._augmenter.inputs(recording, draw.key)
        if self._frozen is None:
            return windows
        return [self._frozen.encode_inputs(windows, self.samples(recording, draw.key))]

    def tokens_per_second(self, token_counts: Sequence[int]) -> float:
        """Of the densest transcript, each clip counting a second longer."""
        return max(count / (each.seconds + 1) for count, each in zip(token_counts, self.recordings, strict=True))


def drop_overlong(recording: Recording, problem: str, reason: str, config: SpeechConfig, counts: RowCounts) -> None:
    """As `data.overlong` says: an error that states the `problem`, or one more row that is dropped for `reason`."""
    if config.data.overlong == "error":
        raise UserError(f"{recording.media}: {problem}")
    counts.dropped[reason] += 1


def token_budget(tokens_per_second: float, seconds: float) -> int:
    """The longest transcript to write: twice as dense as any in training."""
    return math.ceil(2 * tokens_per_second * (seconds + 1))
