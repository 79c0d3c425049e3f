"""Sources, buckets, encoders and their cache."""

import gc
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import isotrain
from isotrain import Draw, UserError
from isotrain.tasks.video.buckets import Buckets, Grid, Shape
from isotrain.tasks.video.captions import CaptionEncoder
from isotrain.tasks.video.compressors import Autoencoder
from isotrain.tasks.video.config import Bucket
from tests.footage import AUTOENCODERS, configure_video, read_clip, save_autoencoder, save_text_encoder, write_clip
from tests.running import job_file, lines, losses, task_of
from tests.tiny import write_jsonl


def examples_of(config):
    (examples := task_of(config).examples("train")).prepare()
    return examples


def rows_of(table):
    return [json.loads(line) for line in Path(table).read_text().splitlines()]


@pytest.fixture
def own(footage, tmp_path):
    """A copy of the clips to change."""
    return shutil.copytree(Path(footage[0]).parent, tmp_path / "clips")


def test_every_kind_of_source_gives_the_same_examples(footage, own, tmp_path):
    rows = sorted(rows_of(footage[0]), key=lambda row: row["path"])
    (own / "metadata.jsonl").unlink()
    for row in rows:
        (own / row["path"]).with_suffix(".txt").write_text(row["text"] + "\n")
    (tmp_path / "table.csv").write_text("Path;Text\n" + "".join(f"clips\\{r['path']};{r['text']}\n" for r in rows))
    (tmp_path / "rows.json").write_text(json.dumps([{"file": r["path"], "captions": [r["text"]]} for r in rows]))
    sources = [[f"data.train={own}"], [f"data.train={tmp_path}/table.csv"]]
    sources += [[f"data.train={tmp_path}/rows.json", f"data.folder={own}"]]
    assert len({examples_of(configure_video(tmp_path, footage, *source)).digest for source in sources}) == 1
    (own / "3.txt").unlink()
    with pytest.raises(UserError, match=r"3\.mkv: it has no caption"):
        examples_of(configure_video(tmp_path, footage, *sources[0]))
    several = write_jsonl(own / "several.jsonl", [{"file": "0.mkv", "captions": ["a cat", "a dog", "a mat"]}])
    examples = examples_of(configure_video(tmp_path, footage, f"data.train={several}"))
    assert (len(examples), examples.rows.kept) == (3, 1)


def test_saved_data_sets_with_encoded_captions(footage, own, tmp_path, call):
    import datasets

    states = [np.random.default_rng(number).normal(size=(number + 2, 12)).astype(np.float32) for number in range(4)]
    for part in range(2):
        columns = {"video_file": [f"{2 * part}.mkv", f"{2 * part + 1}.mkv"]}
        columns["text_latent_states"] = [each.tolist() for each in states[2 * part : 2 * part + 2]]
        datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / f"saved/part-0000{part}")
    source = f"data.train={tmp_path}/saved", f"data.folder={own}", "model.text_encoder=null"
    config = configure_video(tmp_path, footage, *source, model="dit")
    examples = examples_of(config.model_copy(deep=True))
    assert all(np.array_equal(examples.caption(index), states[index]) for index in range(4))
    isotrain.train(config)
    status, _, errors = call("generate", config.output, "-p", "a")
    assert status == 2 and "model.text_encoder" in errors
    assert (
        call("generate", config.output, f"model.text_encoder={footage[1]}", "-p", "a", "-o", tmp_path / "a.mp4")[0] == 0
    )


def test_buckets():
    settings = [Bucket(size="240p", frames=[1, 17, 49]), Bucket(size="144p", frames=17)]
    choose = Buckets(settings, Grid(4, 2, 2)).choose
    assert choose(Shape(50, 1080, 1920), False, 0) == (49, 240, 426) and choose(Shape(1, 900, 901), True, 0) == (
        1,
        320,
        320,
    )
    assert choose(Shape(48, 640, 360), False, 0) == (17, 426, 240) and choose(Shape(99, 150, 266), False, 0) == (
        17,
        144,
        256,
    )
    assert choose(Shape(16, 480, 640), False, 0) == "shorter than every bucket"
    assert choose(Shape(99, 90, 160), False, 0) == "smaller than every bucket"
    assert "an image" in choose(Shape(1, 150, 266), True, 0)
    settings = [Bucket(size=64, frames=9, probability=0.5, offered=0.4), Bucket(size=64, frames=5, probability=0.5)]
    choose = Buckets([*settings, Bucket(size=32, frames=5, probability=0.1)], Grid(1, 2, 2)).choose
    counts = Counter(choose(Shape(9, 64, 64), False, key) for key in range(2000))
    assert [counts[each] / 2000 for each in [(9, 64, 64), (5, 64, 64), (5, 32, 32)]] == pytest.approx(
        [0.2, 0.3, 0.5], abs=0.04
    )


def test_preview_counts_and_draws_without_loading_an_encoder(footage, tmp_path, call, monkeypatch):
    monkeypatch.setattr(CaptionEncoder, "load", None)
    config = configure_video(
        tmp_path, footage, "data.buckets=[{size: 10x6, frames: 3}]", "data.fps=4", "data.max_length=7"
    )
    status, output, _ = call("preview", job_file(config))
    assert status == 0 and "7 rows read, 5 kept, 2 of them shortened, 1 dropped (an image" in output
    assert "1 dropped (shorter than every bucket)" in output and "10x6, 3 frames 5 67 35 45" in " ".join(output.split())
    assert np.asarray(Image.open(tmp_path / "run/preview-train.png")).std() > 30


def test_broken_clips_are_named_skipped_and_counted_up_to_a_limit(footage, own, tmp_path, call):
    (own / "0.mkv").write_bytes(b"")
    (own / "1.mkv").unlink()
    (own / "2.mkv").write_bytes((own / "2.mkv").read_bytes()[:9000])
    write_clip(own / "3.mkv", np.arange(5) / 8, 241, 321)
    job = job_file(configure_video(tmp_path, footage, f"data.train={own}"))
    status, _, errors = call("train", job, "data.max_broken=2")
    assert status == 2 and "3 of the files can't be used" in errors and not (tmp_path / "run").exists()
    status, _, errors = call("train", job)
    for line, problem in [(2, "0.mkv: the file is empty"), (3, "1.mkv: no such file"), (4, "2.mkv: it is cut short")]:
        assert f"metadata.jsonl, line {line}, field 'path': {own}/{problem}" in errors
    rows = json.loads((tmp_path / "run/summary.json").read_text())["rows"]
    assert (status, rows["kept"], rows["dropped"]) == (0, 4, {"broken file": 3})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.buckets=[{size: 321x241, frames: 5}]", "nearest valid sizes are 320x240 and 322x242"),
        ("data.buckets=[{size: 250p, frames: 5}]", "unknown resolution 250p"),
        ("data.buckets=[{size: 8, frames: 99}]", "no clip is left: 7 rows read, 0 kept"),
        ("model.type=STDiT3-M/2", "sizes are STDiT3-T/2"),
        ("model.overrides.dept=1", "model.overrides.dept: STDiT3Config has no such setting; did you mean depth?"),
        ("model.overrides.num_heads=5", "hidden_size must be a multiple"),
        ("model.overrides.in_channels=4", "model.compressor: it gives 3 channels"),
        ("model.overrides.caption_channels=4", "model.text_encoder: it gives 12 channels"),
        ("model.compressor={type: vae, name: .}", "model.compressor.name: can't load"),
        ("model.diffusion={objective: iddpm, transform: true}", "needs model.diffusion.objective flow"),
        ("model.diffusion.frame_masks.middle=0.1", "model.diffusion.frame_masks"),
        ("data.chat_template=x", "data.chat_template: has no meaning for STDiT3 and DiT"),
        ("data.train={random_tokens: 5}", "data for another task"),
        ("eval.sampler_steps=ddim5", "eval.sampler_steps: rectified flow takes a number"),
    ],
)
def test_bad_settings_exit_with_2(override, message, footage, tmp_path, call):
    status, _, errors = call("train", job_file(configure_video(tmp_path, footage)), override)
    assert status == 2 and message in errors


def test_a_missing_extra_gives_the_install_command(footage, tmp_path, monkeypatch):
    monkeypatch.setattr("isotrain.tasks.builtin.find_spec", lambda name: None if name == "av" else name)
    with pytest.raises(UserError, match=r"needs av; run: pip install 'isotrain\[video\]'"):
        task_of(configure_video(tmp_path, footage))


@pytest.mark.parametrize("kind", ["t5", "clip"])
def test_captions_are_the_stock_encoders_states(kind, footage, tmp_path):
    folder = save_text_encoder(kind, tmp_path / kind)
    examples = examples_of(configure_video(tmp_path, footage, f"model.text_encoder={folder}"))
    limit = {"truncation": True, "max_length": 9 if kind == "clip" else 99}
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        examples.captions, padding=True, return_tensors="pt", **limit
    )
    stock = {"t5": transformers.T5EncoderModel, "clip": transformers.CLIPTextModel}[kind].from_pretrained(folder)
    for index, states in enumerate(stock(**batch).last_hidden_state):
        torch.testing.assert_close(examples.caption(index), states[batch["attention_mask"][index] == 1])
    assert examples.rows.shortened == (kind == "clip")


@pytest.mark.parametrize("kind", AUTOENCODERS)
def test_each_autoencoder_from_clips_to_a_video_that_plays(kind, footage, tmp_path, call):
    import diffusers

    settings = save_autoencoder(kind, tmp_path / "codec"), "data.buckets=[{size: 16x16, frames: [1, 5]}]"
    config = configure_video(tmp_path, footage, *settings, "train.steps=2")
    task, stock = (
        task_of(config.model_copy(deep=True)),
        getattr(diffusers, kind).from_pretrained(tmp_path / "codec"),
    )
    compressor, examples = task.setup.compressor, task.examples("train")

    # The stored statistics are applied once, and undone once.
    pixels = examples.pixels(examples.footage[1], range(5))
    stock_input = (pixels / 127.5 - 1).transpose(0, 1) if compressor.by_frame else (pixels / 127.5 - 1)[None]

    def ours(x):
        return x.detach().transpose(0, 1) if compressor.by_frame else x.detach()[0]

    encoded = stock.encode(stock_input)
    plain = encoded.latents if kind == "VQModel" else encoded.latent_dist.mode()
    expected = {
        "AutoencoderKL": lambda: (plain - 0.2) * 0.7,
        "VQModel": lambda: stock.quantize(plain)[0],
        "AutoencoderKLWan": lambda: (
            (plain - torch.tensor([0.3, -0.2]).view(2, 1, 1, 1)) / torch.tensor([2, 0.5]).view(2, 1, 1, 1)
        ),
        "AutoencoderKLLTXVideo": lambda: (
            (plain - stock.latents_mean.view(2, 1, 1, 1)) * 0.8 / stock.latents_std.view(2, 1, 1, 1)
        ),
        "AutoencoderKLHunyuanVideo": lambda: plain * 0.476986,
    }[kind]()
    latent = compressor.latent(compressor.encode(pixels), None)
    torch.testing.assert_close(latent, ours(expected), atol=1e-4, rtol=1e-4)
    assert (
        compressor.decode(latent, pixels.shape[1]) - (ours(stock.decode(plain).sample).clamp(-1, 1) + 1) * 127.5
    ).abs().max() < 0.6

    # The cache gives what encoding on the fly does, and freezes neither the window nor the posterior's sample.
    draws = [Draw(3, key) for key in range(12)]
    live = examples_of(configure_video(tmp_path, footage, *settings, "runtime.cache_features=false"))
    assert all(a.clean.equal(b.clean) for a, b in zip(examples.batch(draws), live.batch(draws), strict=True))
    assert len({clip.clean.sum().item() for clip in examples.batch(draws)}) == (4 if kind == "VQModel" else 12)

    isotrain.train(config)
    assert read_clip(tmp_path / "run" / lines(config.output, "video", "samples.jsonl")[0]["video"]).shape[1:] == (
        16,
        16,
        3,
    )
    assert call("export", config.output, tmp_path / "exported")[0] == 0
    for gone in ("codec", "run"):
        shutil.rmtree(tmp_path / gone)
    arguments = "generate", tmp_path / "exported", "-p", "a cat", "-o", tmp_path / "a.mp4"
    assert call(*arguments, "--size", "32x16", "--frames", 9)[0] == 0
    assert read_clip(tmp_path / "a.mp4").shape == (9, 16, 32, 3)
    if not compressor.by_frame:
        status, _, errors = call(*arguments, "--frames", 8)
        assert status == 2 and "the nearest are" in errors and "and 9" in errors


def test_a_short_clip_gives_every_window_and_a_long_one_windows_from_end_to_end(footage, tmp_path):
    examples = examples_of(configure_video(tmp_path, footage))
    for index, starts in [(2, {0, 1, 2, 3, 4}), (3, {0, 12, 23, 35})]:
        frames = examples.pixels(examples.footage[index], range(max(starts) + 5)) / 127.5 - 1
        clips = examples.batch([Draw(index, key) for key in range(40)])
        assert {next(n for n in range(40) if frames[:, n : n + 5].equal(clip.clean)) for clip in clips} == starts


def test_encoders_run_once_by_content_and_are_then_freed(footage, own, tmp_path, monkeypatch):
    calls = Counter()
    for owner in (Autoencoder, CaptionEncoder):
        monkeypatch.setattr(
            owner, "encode", lambda self, x, real=owner.encode: calls.update([type(self)]) or real(self, x)
        )
    settings = [save_autoencoder("AutoencoderKL", tmp_path / "vae", 1), f"data.train={own}"]
    settings += [
        f"model.text_encoder={save_text_encoder('t5', tmp_path / 't5', 1)}",
        "data.buckets=[{size: 8, frames: 3}]",
    ]

    def encoded(*overrides):
        calls.clear()
        task = task_of(configure_video(tmp_path, footage, *settings, *overrides))
        task.examples("train").prepare()
        gc.collect()
        assert task.setup.compressor._network is task.setup.captions._network is None
        return set(calls)

    assert encoded() == {Autoencoder, CaptionEncoder}
    moved = shutil.copytree(own, tmp_path / "moved")
    assert encoded("output=elsewhere", f"data.train={moved}", "seed=3") == set()
    save_text_encoder("t5", tmp_path / "t5", 2)
    assert encoded() == {CaptionEncoder}
    save_autoencoder("AutoencoderKL", tmp_path / "vae", 2)
    assert encoded() == {Autoencoder}
    write_clip(own / "0.mkv", np.arange(6) / 8, seed=9)
    assert encoded() == {Autoencoder}


def test_encoding_on_the_fly_gives_the_same_run(footage, tmp_path):
    for name in ("true", "false"):
        isotrain.train(configure_video(tmp_path / name, footage, f"runtime.cache_features={name}", "train.steps=3"))
    assert losses(tmp_path / "true/run") == losses(tmp_path / "false/run")
