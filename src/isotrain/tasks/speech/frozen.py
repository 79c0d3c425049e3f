"""A wholly frozen audio encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from isotrain.data.audio import Wave
from isotrain.data.examples import Needs
from isotrain.data.features import Encoding, FeatureCache, encoder_needs
from isotrain.data.prefetch import prefetch_map
from isotrain.data.store import THREADS, Features
from isotrain.hub.frozen import FrozenEncoder, group_into_batches
from isotrain.randomness.dropout import KeyedDropout
from isotrain.randomness.masks import sample_keys
from isotrain.tasks.speech.config import SpeechConfig
from isotrain.tasks.speech.encoders import AudioEncoderSpec
from isotrain.tasks.speech.recordings import Recording

_ENCODING = "audio frames 2"  # raise it when the same sound should give other frames


class FrozenAudioEncoder(FrozenEncoder):
    def __init__(self, spec: AudioEncoderSpec, config: SpeechConfig) -> None:
        super().__init__(config)
        self._spec, self._runtime = spec, config.runtime

    def identity(self) -> object:
        return self._spec.identity()

    def load_network(self) -> nn.Module:
        return self._spec.load()

    def feature_cache(self, recordings: Sequence[Recording], key: str) -> FeatureCache:
        spec = self._spec
        encoding = Encoding(
            Features(_ENCODING, self.identity, [recording.digest for recording in recordings]),
            item_bytes=lambda item: 4 * spec.width * spec.frames(recordings[item].samples),
            encode=lambda items: self.encode_all([recordings[item] for item in items]),
            free=self.free,
            description="Encoding, clip",
        )
        return FeatureCache(self._runtime, key, [encoding])

    def needs(self, recordings: Sequence[Recording], cache: FeatureCache | None) -> Needs:
        working = self._spec.working_bytes(max(each.samples for each in recordings))
        return encoder_needs(cache, working, self.batch_bytes)

    def encode(self, wave: Wave) -> Tensor:
        return self.encode_inputs(self._spec.inputs(wave), len(wave))

    def encode_inputs(self, windows: Sequence[Tensor], samples: int) -> Tensor:
        return torch.cat([self._encode_batch([window])[0] for window in windows])[: self._spec.frames(samples)]

    def encode_all(self, recordings: Sequence[Recording]) -> list[Tensor]:
        spec = self._spec
        if not self.batch_bytes:
            return list(prefetch_map(lambda recording: self.encode(recording.wave()), recordings, THREADS))
        clips = list(prefetch_map(lambda recording: spec.inputs(recording.wave()), recordings, THREADS))
        windows = [window for clip in clips for window in clip]
        owners = [number for number, clip in enumerate(clips) for _ in clip]
        costs = [spec.activation_bytes(recordings[number].samples) for number in owners]
        encoded: dict[int, Tensor] = {}
        for batch in group_into_batches(list(map(spec.batch_kind, windows)), costs, self.batch_bytes):
            encoded.update(zip(batch, self._encode_batch([windows[n] for n in batch]), strict=True))
        pieces: list[list[Tensor]] = [[] for _ in recordings]
        for position, number in enumerate(owners):
            pieces[number].append(encoded[position])
        return [torch.cat(own)[: spec.frames(each.samples)] for own, each in zip(pieces, recordings, strict=True)]

    def _encode_batch(self, windows: Sequence[Tensor]) -> list[Tensor]:
        # wav2vec2 draws for LayerDrop even when it drops nothing. Keyed, that leaves the global generator alone.
        keyed = KeyedDropout(sample_keys([0]), axis=0, one_sample=True)
        with self.running() as network:
            inputs = [window.to(self.device) for window in windows]
            with keyed.within(""):
                return [states.cpu() for states in self._spec.encode_batch(network, inputs)]
