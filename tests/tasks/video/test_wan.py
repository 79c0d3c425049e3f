"""Wan, against the stock transformer and through the stock pipeline."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import WanPipeline

import isotrain
from isotrain import UserError
from isotrain.commands.plan import plan
from isotrain.data.video import read_frames
from isotrain.tasks.video.captions import CaptionEncoder
from tests import reference
from tests.footage import read_clip, save_wan
from tests.parallel.test_layouts import layout
from tests.ranks import Ranks, on_ranks, wait_until
from tests.running import lines, losses, mean_loss, own_gradients, start, steps_done, task_of, verify_each
from tests.tiny import write_jsonl


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return save_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture
def job(wan, footage, tmp_path):
    def job(*overrides, name=""):
        """Clips of 1, 3 and 9 patches, which no group of 2 or 4 divides."""
        tree = {"task": "video", "output": str(tmp_path / name / "run"), "model": {"name": wan}}
        buckets = [{"size": "24x8", "frames": [1, 9]}, {"size": "8x8", "frames": [1, 5]}]
        tree["data"] = {"train": footage[0], "buckets": buckets, "max_length": 20}
        tree |= {"train": {"precision": "fp32", "batch_size": 7}, "eval": {"sampler_steps": 3, "samples": 1}}
        return isotrain.load_config(tree, overrides)

    return job


def stock_latent(stock, pixels):
    mean, deviation = (
        torch.tensor(stock.vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std")
    )
    with torch.no_grad():
        return (stock.vae.encode(pixels[None] / 127.5 - 1).latent_dist.mode()[0] - mean) / deviation


@pytest.mark.parametrize("positions", [20, None])
def test_loss_and_gradients_are_those_of_a_plain_loop_over_the_stock_parts(positions, job, wan):
    engine, work = start(job("data.windows=1", f"data.max_length={json.dumps(positions)}"))
    loss, stock, expected = mean_loss(engine.backward(work, 1.0)), WanPipeline.from_pretrained(wan), 0
    examples, draws = work.examples, [draw for micro in work.micro_batches for draw in micro.draws]
    for draw, (query, _, noise) in zip(draws, examples.batch(draws), strict=True):
        clip, sigma = examples.footage_of(draw.index), query.timestep / 1000
        clean = stock_latent(stock, read_frames(clip.media.path, clip.window(clip.starts[0]), clip.shape[1:]))
        caption, _ = stock.encode_prompt(
            examples.captions[draw.index], None, False, max_sequence_length=positions or 512
        )
        noised = (1 - sigma) * clean + sigma * noise
        output = stock.transformer(noised[None], torch.tensor([1000 * sigma]), caption.detach()).sample[0]
        expected += (output - (noise - clean)).square().mean() / len(draws)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5) and {clip.shape.frames for clip in examples.footage} == {
        1,
        5,
        9,
    }
    # Over 512 places, a change of 1e-7 in its input moves these gradients of the stock class by 1e-4.
    steady = [name for name in own_gradients(engine) if positions or not re.search(r"attn2\.\w+_[qk]\.|norm2", name)]
    both = own_gradients(engine), reference.gradients(stock.transformer)
    reference.assert_same_gradients(*({name: each[name] for name in steady} for each in both))
    assert engine.facts == {"path": "fast"}
    generator, objective = torch.Generator().manual_seed(0), engine.task.setup.objective
    assert torch.tensor([objective.draw_timestep(generator, 1) for _ in range(2000)]).median() == pytest.approx(
        750, abs=20
    )


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (2, [layout(2, 2), "memory.recompute=1"]),
        (2, [layout(3), "memory.offload=disk"]),
        pytest.param(4, [layout(3, 4), "memory.recompute=true"], marks=pytest.mark.slow),
        pytest.param(4, [layout(3, 2), "memory.offload=cpu"], marks=pytest.mark.slow),
        pytest.param(2, [layout(3, 2), "train.precision=bf16"], marks=pytest.mark.slow),
        pytest.param(2, [layout(2, 2), "runtime.compile=true"], marks=pytest.mark.slow),
    ],
)
def test_verify_passes(size, settings, job):
    configs = [
        job(*settings, "data.max_length=null"),
        job(*settings, "model.lora={rank: 3, dropout: 0.2}", "model.diffusion.caption_drop=0.4"),
    ]
    for verdict in on_ranks(size, verify_each, configs)[0]:
        assert verdict.passed, str(verdict)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_identically(job):
    settings = layout(3, 2), "train={steps: 7, batch_size: 2, ema: 0.5}", "checkpoint.every=2", "eval.every=4"
    unbroken, killed = (job(*settings, name=name) for name in "ab")
    on_ranks(2, isotrain.train, unbroken)
    with Ranks(2, isotrain.train, killed):
        wait_until(lambda: steps_done(killed.output) >= 5)
    assert on_ranks(2, isotrain.train, killed)[0]["resumed_at"] and losses(killed.output) == losses(unbroken.output)
    for file in ("model/transformer/diffusion_pytorch_model.safetensors", "samples/step-00000007-video-1.mp4"):
        assert Path(killed.output, file).read_bytes() == Path(unbroken.output, file).read_bytes()


def test_a_lora_file_gives_the_trained_model_in_the_stock_pipeline(job, wan, footage, tmp_path, call, monkeypatch):
    config = job(
        "model.lora={rank: 2, alpha: 7}", "train.steps=3", "optimizer.lr=0.03", f"data.validation={footage[0]}"
    )
    best = isotrain.train(config)["best"]
    assert json.loads(call("eval", config.output)[1]) == pytest.approx(best)
    stock, ours = WanPipeline.from_pretrained(wan), isotrain.load_model(config.output).engine.model.network
    inputs = torch.randn(1, 2, 2, 2, 6), torch.tensor([400.0]), torch.randn(1, 5, 12)
    untuned = stock.transformer(*inputs).sample
    stock.load_lora_weights(tmp_path / "run/model")
    torch.testing.assert_close(stock.transformer(*inputs).sample, ours(*inputs).sample)
    assert not torch.allclose(untuned, ours(*inputs).sample, atol=0.01)
    assert (
        call("generate", config.output, "-p", "a cat", "--frames", 5, "--size", "16x8", "-o", tmp_path / "a.mp4")[0]
        == 0
    )
    assert read_clip(tmp_path / "a.mp4").shape == (5, 8, 16, 3)
    monkeypatch.setattr(CaptionEncoder, "load", None)  # with all cached, not even samples need it
    isotrain.train(
        job(f"model.lora.adapter={tmp_path}/run/model", "optimizer.lr=0", f"data.validation={footage[0]}", name="on")
    )
    assert lines(tmp_path / "on/run", "val_loss")[0]["val_loss"] == pytest.approx(best["val_loss"])


@pytest.mark.slow
def test_an_overfitted_pipeline_gives_its_clip_back_through_the_stock_one(job, footage, tmp_path):
    folder, clips = save_wan(tmp_path / "wan", attention_head_dim=32, ffn_dim=96), Path(footage[0]).parent
    pixels = [read_frames(clips / name, range(1, 6), (16, 16)) for name in ("0.mkv", "4.mkv")]
    stock = WanPipeline.from_pretrained(folder)
    stock.vae.register_to_config(latents_mean=[0, 0], latents_std=[1, 1])
    raw = torch.cat([stock_latent(stock, each).flatten(1) for each in pixels], 1)  # or the two would hardly differ
    stock.vae.register_to_config(latents_mean=raw.mean(1).tolist(), latents_std=raw.std(1).tolist())
    stock.vae.save_config(f"{folder}/vae")
    pixels[0] = read_frames(clips / "0.mkv", range(5), (16, 16))
    table = write_jsonl(tmp_path / "one.jsonl", [{"path": str(clips / "0.mkv"), "text": "a cat"}] * 4)
    data = f"data={{train: {table}, fps: 8, windows: 1, max_length: 8, buckets: [{{size: 16x16, frames: 5}}]}}"
    isotrain.train(
        job(f"model.name={folder}", data, "train={steps: 700, batch_size: 4}", "optimizer={lr: 3e-3, warmup: 20}")
    )
    shutil.rmtree(folder)

    tuned = WanPipeline.from_pretrained(tmp_path / "run/model")
    options = {"height": 16, "width": 16, "num_frames": 5, "max_sequence_length": 8, "output_type": "latent"}
    [made] = tuned(
        "a cat", guidance_scale=1, num_inference_steps=20, generator=torch.Generator().manual_seed(1), **options
    ).frames
    own, other = ((made - (latent := stock_latent(tuned, each))).norm() / latent.norm() for each in pixels)
    assert own < 0.15 and other > 5 * own, (own, other)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"boundary_ratio": 0.875}, "two experts"),
        ("model_index.json", {"expand_timesteps": True}, "text-and-image-to-video"),
        ("model_index.json", {"_class_name": "CogVideoXPipeline"}, "is a CogVideoXPipeline"),
        ("transformer/config.json", {"image_dim": 1280}, "image-to-video"),
    ],
)
def test_other_variants_are_refused_by_name(file, changes, message, job, wan, tmp_path):
    path = shutil.copytree(wan, tmp_path / "variant") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        task_of(job(f"model.name={tmp_path}/variant"))


def test_plan_needs_the_configs_alone(job, wan, tmp_path):
    folder = shutil.copytree(wan, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    facts = plan(
        job(f"model.name={folder}", "model.lora.rank=2", layout(3, 2), "runtime.device=cuda", "memory.cap=24GiB"), 8
    ).facts
    assert facts["traced"] and facts["fits"] and facts["trainable_parameters"] == 2 * 8 * 2 * 2 * 36
