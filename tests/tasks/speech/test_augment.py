from pathlib import Path

import numpy as np
import pytest

import isotrain
from isotrain.data.examples import Draw
from tests.parallel.test_layouts import layout
from tests.ranks import on_ranks
from tests.running import assert_same_run, losses, task_of, train_until, verify_each
from tests.sounds import configure_speech, save_encoder, save_whisper, write_recordings, write_wav
from tests.tiny import write_jsonl

ALL = "data.augment={speeds: [0.8, 1.0, 1.25], noise_snr: [5, 20], spec_augment: {frequency_bins: 3, time_share: 0.2}}"


def tone(pitch, seconds):
    return 0.3 * np.sin(2 * np.pi * pitch * np.arange(int(16000 * seconds)) / 16000)


def pitch_of(wave):
    return np.abs(np.fft.rfft(wave)).argmax() * 16000 / len(wave)


@pytest.fixture
def inputs(tiny, tmp_path):
    """What an encoder gets for a tone of one second, in several draws. HuBERT takes the wave as it is."""
    write_wav(tmp_path / "a.wav", tone(1000, 1))
    manifest = write_jsonl(tmp_path / "a.jsonl", [{"source": "a.wav", "target": "a"}])

    def inputs(family, augment, split="train"):
        settings = f"data.augment={augment}", "model.unfreeze=[encoder]", f"data.validation={manifest}"
        config = configure_speech(tmp_path, manifest, tiny(), save_encoder(family, tmp_path / family), *settings)
        examples = task_of(config).examples(split)
        return [examples.audio(Draw(0, key))[0].numpy() for key in range(1, 13)]

    return inputs


def test_a_speed_changes_pitch_and_length_and_validation_stays(inputs):
    waves = [np.trim_zeros(wave, "b") for wave in inputs("hubert", "{speeds: [0.8, 1.25]}")]
    assert {(round(len(wave), -2), round(pitch_of(wave), -1)) for wave in waves} == {(20000, 800), (12800, 1250)}
    assert np.array_equal(inputs("hubert", "{speeds: [0.8]}", "validation"), inputs("hubert", "null"))


def test_noise_has_the_ratio_that_is_asked_for(inputs, tmp_path):
    (tmp_path / "noise").mkdir()
    write_wav(tmp_path / "noise/hum.wav", tone(300, 0.25))
    [clean, *_] = inputs("hubert", "null")
    for source in ("", f", noise_folder: {tmp_path}/noise"):
        added = [(wave - clean)[:16000] for wave in inputs("hubert", f"{{noise_snr: [10, 20]{source}}}")]
        ratios = [10 * np.log10(np.square(clean).sum() / np.square(noise).sum()) for noise in added]
        assert 10 <= min(ratios) < 14 and 16 < max(ratios) <= 20
        assert all(pitch_of(noise) == 300 for noise in added) == bool(source)


def test_spec_augment_masks_whole_bands_and_stretches(inputs):
    [clean, *_] = inputs("whisper", "null")
    masked = inputs(
        "whisper", "{spec_augment: {time_masks: 1, time_share: 0.2, frequency_masks: 1, frequency_bins: 2}}"
    )
    for spectrogram in masked:
        is_zero = spectrogram == 0
        bands, stretches = is_zero.all(1), is_zero.all(0)
        assert bands.sum() <= 2 and stretches.sum() <= 20
        assert np.array_equal(spectrogram, np.where(bands[:, None] | stretches, 0, clean))
    assert len({each.tobytes() for each in masked}) > 8
    with pytest.raises(isotrain.UserError, match="reads waveforms"):
        inputs("hubert", "{spec_augment: {}}")


def test_an_augmented_run_is_the_same_on_any_layout_and_after_a_stop(tiny, tmp_path):
    manifest, encoder = write_recordings(tmp_path / "clips"), save_encoder("whisper", tmp_path / "encoder")
    plain, unbroken, stopped, sharded = (
        configure_speech(tmp_path / name, manifest, tiny(), encoder, "train.steps=3", *settings)
        for name, settings in {"a": [], "b": [ALL], "c": [ALL], "d": [ALL, layout(3)]}.items()
    )
    train_until(stopped, 1)
    for config in (plain, unbroken, stopped):
        isotrain.train(config)
    assert_same_run(stopped.output, unbroken.output)
    assert losses(plain.output)[0] != losses(unbroken.output)[0]
    tree = {"task": "speech", "model": {"name": save_whisper(tmp_path / "whisper")}, "data": {"train": manifest}}
    whisper = isotrain.load_config(tree, [ALL, f"output={Path(tmp_path, 'e')}"])
    assert all(verdict.passed for verdict in on_ranks(2, verify_each, [sharded, whisper])[0])
