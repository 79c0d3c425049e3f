import csv

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from isotrain.data import video
from isotrain.data.media import Broken
from isotrain.data.video import measure_video, read_frames, retime, write_video
from tests.footage import picture, read_clip, write_clip


def as_array(pixels):
    return pixels.permute(1, 2, 3, 0).numpy().astype(int)


def test_every_shared_format_decodes_to_its_expected_values(shared_data):
    folder = shared_data / "formats"
    with (folder / "expected.csv").open() as table:
        rows = [row for row in csv.DictReader(table) if row["frames"]]
    assert len(rows) == 7
    for row in rows:
        facts, frames = measure_video(folder / row["file"]), int(row["frames"])
        size = int(row["height"]), int(row["width"])
        assert (len(facts["times"]) - 1, facts["height"], facts["width"]) == (frames, *size), row
        assert facts["times"][-1] == pytest.approx(float(row["duration_s"]), abs=1e-3), row
        assert read_frames(folder / row["file"], range(frames)).shape == (3, frames, *size)
        if row["fps"] != "variable":
            assert retime(facts["times"], float(row["fps"])) == list(range(frames))
    ticks = [*range(20), *range(20, 45, 3), 47, 48, 49]
    assert measure_video(folder / "variable_rate.mp4")["times"][:-1] == pytest.approx([tick / 25 for tick in ticks])
    upright = np.asarray(Image.open(folder / "rotated_90_upright_frame0.png").convert("RGB"))
    assert np.abs(as_array(read_frames(folder / "rotated_90.mp4", [0]))[0] - upright).mean() < 3
    hevc, vp9 = (as_array(read_frames(folder / name, [0, 49])) for name in ("hevc_10bit.mp4", "vp9.webm"))
    assert np.abs(hevc - vp9).mean() < 6


def test_the_same_motion_at_any_frame_rate_gives_the_same_clip(tmp_path):
    uneven = sorted({*np.arange(8) / 4, *np.random.default_rng(0).integers(0, 40, 15) / 20})
    expected = np.stack([picture(tick / 4, 20, 28) for tick in range(8)])
    for name, times in {"24": np.arange(48) / 24, "60": np.arange(120) / 60, "variable": uneven}.items():
        path = write_clip(tmp_path / f"{name}.mkv", times)
        assert np.abs(as_array(read_frames(path, retime(measure_video(path)["times"], 4))) - expected).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_upright(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(picture(0, 32, 48)).save(path := tmp_path / "photo%d.jpg", exif=exif, quality=98, subsampling=0)
    assert (
        np.abs(as_array(read_frames(path, [0]))[0] - np.asarray(ImageOps.exif_transpose(Image.open(path)))).mean() < 2
    )


def test_frames_cover_the_size_and_are_cropped_at_the_centre(tmp_path):
    Image.fromarray(picture(0, 241, 321)).save(tmp_path / "a.png")
    expected = ImageOps.fit(Image.open(tmp_path / "a.png"), (32, 48), Image.Resampling.BILINEAR)
    assert np.abs(as_array(read_frames(tmp_path / "a.png", [0], (48, 32)))[0] - np.asarray(expected)).mean() < 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mkv", {}),
        ("b.mp4", {"codec": "libx264", "pixels": "yuv420p"}),
        ("c.mp4", {"codec": "libx264", "pixels": "yuv420p", "movflags": "faststart"}),
    ],
)
def test_a_truncated_file_is_broken(name, options, tmp_path):
    path = write_clip(tmp_path / name, np.arange(100) / 25, 48, 64, **options)
    assert len(measure_video(path)["times"]) == 101
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    with pytest.raises(Broken):
        measure_video(path)


@pytest.mark.parametrize(("name", "height", "width"), [("a.mp4", 20, 28), ("odd.mp4", 21, 27), ("a.gif", 21, 27)])
def test_written_video_plays(name, height, width, tmp_path):
    frames = np.stack([picture(tick / 10, height, width) for tick in range(5)])
    write_video(tmp_path / name, torch.from_numpy(frames).permute(3, 0, 1, 2), 10)
    assert np.abs(read_clip(tmp_path / name).astype(int) - frames).mean() < 8
    assert measure_video(tmp_path / name)["times"][-1] == pytest.approx(0.5)


@pytest.mark.parametrize("encoder", ["libvpx-vp9", "mpeg4"])
def test_video_is_written_without_libx264(encoder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(av, "codecs_available", {encoder})
    monkeypatch.setattr(video, "_mp4_encoder", video._mp4_encoder.__wrapped__)
    frames = np.stack([picture(tick / 10, 21, 27) for tick in range(5)])
    write_video(tmp_path / "a.mp4", torch.from_numpy(frames).permute(3, 0, 1, 2), 10)
    assert np.abs(read_clip(tmp_path / "a.mp4").astype(int) - frames).mean() < 8 and encoder in caplog.text
