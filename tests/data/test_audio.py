import csv

import av
import numpy as np
import pytest

from isotrain.data.audio import measure_audio, read_audio, resampled_length
from isotrain.data.media import Broken
from tests.sounds import sound, write_wav


def likeness(a, b):
    length = min(len(a), len(b))
    return np.corrcoef(a[:length], b[:length])[0, 1]


def test_every_shared_format_decodes_to_its_expected_values(shared_data):
    folder = shared_data / "formats"
    with (folder / "expected.csv").open() as table:
        rows = [row for row in csv.DictReader(table) if row["sample_rate"]]
    assert len(rows) == 8
    original = read_audio(folder / "mono_16k_float.wav", 16000)
    for row in rows:
        facts, wave = measure_audio(folder / row["file"]), read_audio(folder / row["file"], 16000)
        assert (facts["rate"], facts["channels"]) == (int(row["sample_rate"]), int(row["channels"])), row
        assert (
            0 <= facts["samples"] - int(row["source_samples"]) <= (1023 if row["file"][-3:] in ("m4a", "mp4") else 0)
        ), row
        assert len(wave) == resampled_length(facts["samples"], facts["rate"], 16000)
        # The right channel is half the left, so their mean is three quarters.
        level = (1 if row["channels"] == "1" else 0.75) * (0.95 if row["codec"] == "mp3" else 1)  # as LAME encodes
        assert wave.std() / original.std() == pytest.approx(level, abs=0.03), row
        assert likeness(wave, original) > 0.98, row


@pytest.mark.parametrize("rate", [8000, 44100, 48000])
def test_resampling_filters_and_a_lone_right_channel_is_heard(rate, tmp_path):
    whistle = 0.2 * np.sin(2 * np.pi * 11000 * np.arange(rate) / rate) * (rate > 22000)  # it would fold down to 5 kHz
    wave = read_audio(write_wav(tmp_path / "a.wav", [np.zeros(rate), sound(1, rate) + whistle], rate), 16000)
    assert len(wave) == 16000 and np.abs(wave - sound(1) / 2)[100:-100].max() < 1e-3


def encode(path, codec, wave):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=44100, layout="mono")
        frame = av.AudioFrame.from_ndarray(wave[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate, frame.pts = 44100, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize(
    ("name", "codec"), [("a.wav", "pcm_f32le"), ("a.flac", "flac"), ("a.mp3", "mp3"), ("a.m4a", "aac")]
)
def test_formats_agree_and_a_truncated_file_is_broken(name, codec, tmp_path):
    path = encode(tmp_path / name, codec, sound(3, 44100))
    assert likeness(read_audio(path, 16000), sound(3)) > 0.99 and measure_audio(path)["rate"] == 44100
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(Broken):
        measure_audio(path)


def test_samples_that_are_not_numbers(tmp_path):
    with pytest.raises(Broken, match="not finite"):
        measure_audio(encode(tmp_path / "a.wav", "pcm_f32le", np.full(500, np.nan)))
