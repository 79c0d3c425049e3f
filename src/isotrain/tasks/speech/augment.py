"""Speed perturbation, added noise and SpecAugment. Each follows from a draw's key, so it is the same on any layout."""

import math
from pathlib import Path

import numpy as np
from torch import Tensor

from isotrain.caching import content_key
from isotrain.data.audio import Wave, measure_audio, read_audio
from isotrain.data.examples import RowCounts
from isotrain.data.media import Media, naming, survey
from isotrain.errors import UserError
from isotrain.randomness.keys import derive
from isotrain.tasks.speech.config import Augment, SpecAugment
from isotrain.tasks.speech.corpora import SOUNDS
from isotrain.tasks.speech.encoders import AudioEncoderSpec
from isotrain.tasks.speech.recordings import SURVEY, Recording


class Augmenter:
    def __init__(self, settings: Augment, encoder_spec: AudioEncoderSpec) -> None:
        if settings.spec_augment is not None and not hasattr(encoder_spec.architecture, "num_mel_bins"):
            raise UserError(
                f"data.augment.spec_augment: {encoder_spec.name} reads waveforms, not spectrograms. While it trains, "
                "it masks its own features, as mask_time_prob in its config says"
            )
        self._settings, self._spec, self.changes_speed = settings, encoder_spec, settings.speeds != [1.0]
        files = [] if settings.noise_folder is None else _noise_files(Path(settings.noise_folder))
        usable = list(survey(files, measure_audio, SURVEY, 0, RowCounts()))
        self._noises = [(media, facts["samples"], facts["rate"]) for _, media, _, facts in usable]
        self.digest = content_key([digest for _, _, digest, _ in usable])

    def _speed(self, key: int) -> float:
        """Key 0, with which a run is planned, gets the slowest."""
        speeds = self._settings.speeds
        return speeds[derive(key, "speed") % len(speeds)] if key else min(speeds)

    def samples(self, recording: Recording, key: int = 0) -> int:
        return max(1, round(recording.samples / self._speed(key)))

    def inputs(self, recording: Recording, key: int) -> list[Tensor]:
        """The encoder's, for each window."""
        generator, samples = np.random.default_rng(derive(key, "augment")), self.samples(recording, key)
        with naming(recording.media):  # resampled, and then taken to have the usual rate
            wave = read_audio(recording.media.path, round(recording.rate / self._speed(key)), recording.span)
        wave = np.pad(wave[:samples], (0, max(0, samples - len(wave))))
        if self._settings.noise_snr is not None:
            lowest, highest = sorted(self._settings.noise_snr)
            wave = _with_noise(wave, self._noise(samples, generator), generator.uniform(lowest, highest))
        windows = self._spec.inputs(wave)
        if (masking := self._settings.spec_augment) is not None:
            frames = math.ceil(samples / self._spec.extractor.hop_length)
            for window in windows:
                _mask(window[:, :frames], masking, generator)
                frames = max(0, frames - window.shape[1])
        return windows

    def _noise(self, samples: int, generator: np.random.Generator) -> Wave:
        if not self._noises:
            return generator.standard_normal(samples, np.float32)
        media, length, rate = self._noises[generator.integers(len(self._noises))]
        wanted = min(length, math.ceil(samples * rate / self._spec.rate))
        start = int(generator.integers(length - wanted + 1))
        with naming(media):
            return np.resize(read_audio(media.path, self._spec.rate, range(start, start + wanted)), samples)


def _noise_files(folder: Path) -> list[Media]:
    paths = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in SOUNDS and path.name[0] != "."]
    if not paths:
        raise UserError(f"data.augment.noise_folder: {folder} is no folder with recordings")
    return [Media(path, "data.augment.noise_folder") for path in paths]


def _with_noise(wave: Wave, noise: Wave, snr_in_db: float) -> Wave:
    signal_power, noise_power = (float(np.square(each, dtype=np.float64).mean()) for each in (wave, noise))
    if not noise_power:
        return wave
    return (wave + math.sqrt(signal_power / noise_power / 10 ** (snr_in_db / 10)) * noise).astype(np.float32)


def _mask(spectrogram: Tensor, settings: SpecAugment, generator: np.random.Generator) -> None:
    """In place, with zeros, as transformers does. `spectrogram` is [bins, frames], without its padding."""
    bins, frames = spectrogram.shape
    masks = [(0, min(bins, settings.frequency_bins))] * settings.frequency_masks
    masks += [(1, int(settings.time_share * frames))] * settings.time_masks
    for axis, widest in masks:
        width = int(generator.integers(widest + 1))
        spectrogram.narrow(axis, int(generator.integers(spectrogram.shape[axis] - width + 1)), width).zero_()
