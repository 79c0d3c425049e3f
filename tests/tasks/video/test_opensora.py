"""Open-Sora 1.2's autoencoder and captions, against upstream's results, and its recipe on a tiny release."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import isotrain
from isotrain import UserError
from isotrain.hub.location import Hub
from isotrain.models import OpenSoraAutoencoder, STDiT3Config
from isotrain.tasks.video.buckets import Shape
from isotrain.tasks.video.captions import CaptionEncoder
from isotrain.tasks.video.config import CaptionSettings
from isotrain.tasks.video.open_compressor import open_compressor
from isotrain.tasks.video.opensora_captions import clean_caption, with_scores
from tests.footage import read_clip, save_opensora, write_clip
from tests.running import assert_same_run, job_file, train_until
from tests.tiny import write_jsonl


@pytest.fixture
def golden(shared_data):
    if not (folder := shared_data.parent / "reference/opensora_autoencoder_golden").is_dir():
        pytest.skip("no golden tensors")
    return folder


@torch.no_grad()
@pytest.mark.parametrize("frames", [1, 8, 17, 19, 22])
def test_the_autoencoder_matches_the_golden_tensors(frames, golden):
    model, stored = OpenSoraAutoencoder.from_pretrained(golden), load_file(golden / "case.safetensors")
    case = {name.partition(".")[2]: x for name, x in stored.items() if name.startswith(f"f{frames}.")}
    pixels, spatial = case["pixels"] / 127.5 - 1, model.spatial_posterior(case["pixels"] / 127.5 - 1)
    temporal = list(map(model.temporal_posterior, spatial.mean.split(17, 2)))
    found = {
        "spatial.mean": spatial.mean,
        "spatial.logvar": spatial.logvar,
        "latent": model.encode(pixels, sample=False),
    }
    found |= {
        f"temporal.{name}": torch.cat([getattr(each, name) for each in temporal], 2) for name in ("mean", "logvar")
    }
    with mock.patch("torch.randn", side_effect=[case["spatial.noise"], *case["temporal.noise"].split(5, 2)]):
        found["latent_sampled"] = model.encode(pixels)
    for name, values in found.items():
        torch.testing.assert_close(values, case[name], atol=1e-4, rtol=0)
    torch.testing.assert_close(model.decode(case["latent"], frames), case["decoded"], atol=5e-4, rtol=0)
    with pytest.raises(ValueError, match="latent frames"):
        model.decode(case["latent"], frames + 4)


RELEASED = {
    "model_type": "VideoAutoencoderPipeline",
    "micro_frame_size": 17,
    "vae_2d": {"from_pretrained": "PixArt-alpha/pixart_sigma_sdxlvae_T5_diffusers", "subfolder": "vae"},
    "vae_temporal": {"type": "VAE_Temporal_SD", "from_pretrained": None},
}


def test_the_released_config_gives_the_released_shapes(golden, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RELEASED))
    shapes = {name: list(x.shape) for name, x in OpenSoraAutoencoder.skeleton(tmp_path).state_dict().items()}
    assert shapes == json.loads((golden / "full_size_shapes.json").read_text()) and len(shapes) == 517


def test_the_caption_pairs_match(golden):
    pairs = [pair for kind in json.loads((golden / "captions.json").read_text()).values() for pair in kind]
    assert [[text, clean_caption(text)] for text, _ in pairs] == pairs


def test_a_score_is_appended_unless_the_prompt_has_it():
    settings = CaptionSettings(aesthetic_score=6.5, motion_score=5, camera_motion="pan left")
    assert with_scores("A tram", settings) == "A tram aesthetic score: 6.5. motion score: 5.0. camera motion: pan left."
    assert with_scores("Aesthetic score: 4", CaptionSettings(aesthetic_score=6.5)) == "Aesthetic score: 4"


def recipe(folder, release, footage, *overrides):
    smaller = "data.buckets=[{size: 16x16, frames: [1, 6, 19]}]", "data.fps=8", "data.max_length=40", "data.windows=2"
    shorter = "train={steps: 3, batch_size: 4, precision: fp32, ema: 0.9}", "eval={sampler_steps: 2, samples: 1}"
    named = *release, f"model.text_encoder={footage[1]}", f"data.train={footage[0]}", f"output={folder}/run"
    return isotrain.load_config("stdit3-xl", [*named, *smaller, *shorter, "optimizer.warmup=0", *overrides])


def test_the_compressor_draws_from_both_stages_a_chunk_at_a_time(footage, tmp_path):
    config = recipe(tmp_path, save_opensora(tmp_path), footage)
    compressor = open_compressor(config.model.compressor, config, Hub({}))
    model, pixels = compressor.load(), torch.randint(256, (3, 22, 16, 24), dtype=torch.uint8)
    spatial_noise, temporal_noise = torch.randn(1, 4, 22, 2, 3), torch.randn(1, 4, 7, 2, 3)
    with torch.no_grad(), mock.patch("torch.randn", side_effect=[spatial_noise, *temporal_noise.split(5, 2)]):
        expected = model.encode(pixels[None] / 127.5 - 1)
    with mock.patch("torch.randn", side_effect=[*spatial_noise.split(17, 2), temporal_noise[0]]):
        latent = compressor.latent(compressor.encode(pixels), torch.Generator())
    torch.testing.assert_close(latent, expected[0])
    assert latent.shape == compressor.latent_shape(Shape(22, 16, 24))
    decoded = (model.decode(expected, 22)[0].clamp(-1, 1) + 1) * 127.5
    assert (compressor.decode(latent, 22) - decoded).abs().max() < 0.6
    assert compressor.working_bytes(Shape(17, 64, 64)) == compressor.working_bytes(Shape(408, 64, 64))


def test_the_recipe_trains_resumes_exports_and_generates(footage, tmp_path, call, monkeypatch):
    release = save_opensora(tmp_path / "copy")
    unbroken = recipe(tmp_path / "a", release, footage, "runtime.cache_features=false")
    isotrain.train(unbroken)
    train_until(config := recipe(tmp_path / "b", release, footage), 1)
    isotrain.train(config)
    assert_same_run(config.output, unbroken.output)

    prompts, encode = [], CaptionEncoder.encode
    monkeypatch.setattr(
        CaptionEncoder, "encode", lambda self, ids: prompts.append(self._tokenizer.decode(ids)) or encode(self, ids)
    )
    status, _, said = call("generate", job_file(config), "--prompt", "A+CAT", "--out", tmp_path / "before.mp4")
    assert status == 0 and len(read_clip(tmp_path / "before.mp4")) == 6, said
    assert call("export", config.output, tmp_path / "model")[0] == 0
    shutil.rmtree(tmp_path / "copy")
    options = "--frames", 22, "--size", "32x16", "--first-frame", Path(footage[0]).with_name("still.png")
    scores = "model.captions.aesthetic_score=null", "model.captions.motion_score=2"
    status, _, said = call(
        "generate", tmp_path / "model", *scores, "-p", "A+CAT", *options, "-o", tmp_path / "after.mp4"
    )
    assert status == 0 and read_clip(tmp_path / "after.mp4").shape == (22, 16, 32, 3), said
    assert [each.removeprefix("<bos>") for each in prompts] == [
        "a cat aesthetic score: 6.5.",
        "a cat motion score: 2.0.",
    ]


def test_only_a_pretrained_video_model_generates_from_its_config(tiny, tmp_path):
    for name, overrides in [("demo", [f"model.name={tiny()}"]), ("shapes", [])]:
        with pytest.raises(UserError, match=f"is a config; train it, and name the run's folder, runs/{name}"):
            isotrain.load_model(name, overrides)


@pytest.mark.slow
def test_plan_at_full_size_needs_only_the_configs(footage, tmp_path):
    t5 = {"model_type": "t5", "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "d_kv": 64}
    shutil.copytree(footage[1], tmp_path / "t5", ignore=shutil.ignore_patterns("*.safetensors"))
    for name, config in {"t5": t5, "vae": RELEASED, "transformer": STDiT3Config().model_dump()}.items():
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    write_clip(tmp_path / "a.mkv", np.arange(110) / 24, 240, 426)
    data = write_jsonl(tmp_path / "a.jsonl", [{"path": "a.mkv", "text": "the cat"}])
    named = (
        f"model.name={tmp_path}/transformer",
        f"model.compressor.name={tmp_path}/vae",
        f"model.text_encoder={tmp_path}/t5",
    )
    config = isotrain.load_config(
        "stdit3-xl", [*named, f"data.train={data}", "data.buckets=[{size: 240p, frames: 102}]"]
    )
    facts = isotrain.plan(config, processes=8, gpu="h100")
    assert facts["fits"] and facts["traced"] and facts["parameters"] == 1_207_643_972
