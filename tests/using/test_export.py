"""An export's type and its model card, and the variants of LoRA, against stock transformers and PEFT."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import isotrain
from isotrain.engine import exporting
from isotrain.hub.dtypes import converted
from isotrain.hub.model_card import Results, write_model_card
from tests import reference
from tests.footage import configure_video
from tests.parallel.test_layouts import layout
from tests.ranks import on_ranks
from tests.running import configure, losses, saved_weights, verify_each
from tests.sounds import configure_speech, save_encoder, write_recordings
from tests.tiny import make_rows

ROWS = make_rows(7)


def weights_in(folder):
    return {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_rounded(folder, exact, dtype):
    found = weights_in(folder)
    assert found.keys() == exact.keys() and all(found[name].dtype == dtype for name in found)
    assert all(found[name].equal(exact[name].to(dtype)) for name in exact)


def train_with_small_files(config):
    exporting.FILE_BYTES = 1
    isotrain.train(config)


def test_an_export_in_16_bits_is_the_rounded_one(tiny, tmp_path, call):
    config = configure(tmp_path, tiny(), "model.export_dtype=bf16")
    on_ranks(2, train_with_small_files, config)
    for name, options in {
        "exact": ["--checkpoint", "last", "--dtype", "fp32"],
        "half": ["--checkpoint", "last", "--dtype", "fp16"],
        "same": ["--checkpoint", "last"],
    }.items():
        assert call("export", config.output, tmp_path / name, *options)[0] == 0
    exact = weights_in(tmp_path / "exact")
    assert any(not tensor.equal(tensor.bfloat16().float()) for tensor in exact.values())
    assert (tmp_path / "run/model/model.safetensors.index.json").is_file()
    for name, dtype in [("run/model", torch.bfloat16), ("same", torch.bfloat16), ("half", torch.float16)]:
        assert_rounded(tmp_path / name, exact, dtype)
        assert AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype="auto").dtype == dtype
    assert isinstance(isotrain.load_model(tmp_path / "half")("the cat", max_new_tokens=2), str)
    with pytest.raises(isotrain.UserError, match="too large for fp16"):
        converted("w", torch.tensor([1e6]), torch.float16)


def test_speech_and_video_models_work_in_bf16(tiny, footage, tmp_path):
    manifest, bf16 = write_recordings(tmp_path / "clips"), ("model.export_dtype=bf16", "train.steps=1")
    speech = configure_speech(tmp_path / "a", manifest, tiny(), save_encoder("whisper", tmp_path / "encoder"), *bf16)
    video = configure_video(tmp_path / "b", footage, *bf16)
    for config in (speech, video):
        isotrain.train(config)
        assert {x.dtype for x in saved_weights(config.output).values()} == {torch.bfloat16}
        assert str(tmp_path.parent) not in Path(config.output, "model/README.md").read_text()
    assert isinstance(isotrain.load_model(speech.output)(tmp_path / "clips/0.wav"), str)
    assert Path(isotrain.load_model(video.output)("a cat", steps=1, out=tmp_path / "a.gif")).stat().st_size
    assert {x.dtype for x in weights_in(Path(video.output, "model/text_encoder")).values()} == {torch.float32}


def test_every_export_has_a_card_without_local_paths(tiny, tmp_path, call):
    config = configure(
        tmp_path, tiny(), "model.lora={}", "eval.at_start=true", "optimizer.lr=0.02", validation=make_rows(3, 1)
    )
    summary = isotrain.train(config)
    for name, options in {
        "copy": [],
        "merged": ["--merge", "--dtype", "bf16"],
        "last": ["--checkpoint", "last"],
    }.items():
        assert call("export", config.output, tmp_path / name, *options)[0] == 0
    for name in ("run/model", "copy", "merged", "last"):
        card = ModelCard.load(tmp_path / name / "README.md")
        assert f"| `val_loss` | {summary['before']['val_loss']:.4g} | {summary['best']['val_loss']:.4g} |" in card.text
        assert all(
            text in card.text
            for text in [f"`{Path(tiny()).name}`", "`train.jsonl` (7 examples)", "| `optimizer.lr` | `0.02` |"]
        )
        assert str(tmp_path.parent) not in card.content and card.data.base_model is None
        assert card.data.library_name == (None if name == "merged" else "peft")
    assert {x.dtype for x in weights_in(tmp_path / "merged").values()} == {torch.bfloat16}


def test_a_card_names_what_is_on_the_hub_and_keeps_text_as_text(tmp_path):
    tree = {"model": {"name": "a/b", "revision": "v1", "commits": {"a/b@v1": "0" * 40}, "new_tokens": ["`<b>|\n"]}}
    tree["data"] = {"train": [{"source": {"hub": "c/d"}, "weight": 1}, {"source": "/home/me/e.csv", "weight": 2}]}
    tree["data"]["train"].append({"source": {"hub": "/home/me/own-set"}, "weight": 1})
    write_model_card(tmp_path, isotrain.load_config(tree).model_dump(mode="json"), Results())
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.datasets) == ("a/b", ["c/d"]) and "/home" not in card.content
    assert "| `model.new_tokens` | `['<b>\\| ]` |" in card.text and "No validation scores" in card.text


VARIANTS = {
    "dora": ("llama", {"use_dora": True}),
    "dora-conv1d": ("gpt2", {"use_dora": True, "use_rslora": True}),
    "rslora": ("qwen2", {"use_rslora": True, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied": ("llama", {"modules_to_save": ["embed_tokens"]}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_of_lora_trains_as_in_peft(name, tiny, tmp_path, call):
    family, variant = VARIANTS[name]
    base, lora = tiny(family, dtype=torch.bfloat16), f"model.lora={json.dumps({'rank': 3} | variant)}"
    start = configure(tmp_path / "start", base, lora, "optimizer.lr=0")
    config = configure(tmp_path, base, lora, "train.steps=3", "optimizer={lr: 0.01, schedule: constant}")
    assert isotrain.train(start)["path"] == isotrain.train(config)["path"] == "fast"
    samples = reference.encode(base, ROWS)
    assert losses(config.output)[0] == pytest.approx(
        reference.mean_loss(reference.load_stock(base), samples).item(), abs=1e-5
    )

    peft = PeftModel.from_pretrained(reference.load_stock(base), f"{start.output}/model", is_trainable=True)
    assert all(getattr(peft.peft_config["default"], key) for key in variant)
    optimizer = torch.optim.AdamW([p for p in peft.parameters() if p.requires_grad], 0.01, weight_decay=0)
    expected = [loss for loss, _ in reference.train(peft, [samples] * 3, optimizer)]
    assert losses(config.output) == pytest.approx(expected, abs=1e-4)

    status, _, errors = call("export", config.output, tmp_path / "merged", "--merge")
    assert status == 0, errors
    exported = PeftModel.from_pretrained(reference.load_stock(base), f"{config.output}/model")
    trained = pytest.approx(reference.mean_loss(peft, samples).item(), abs=1e-4)
    assert reference.mean_loss(exported, samples).item() == trained
    assert reference.mean_loss(reference.load_stock(tmp_path / "merged"), samples).item() == trained
    assert json.loads(call("eval", config.output, f"data.validation={config.data.train}")[1])["val_loss"] == trained


def test_the_variants_on_two_ranks(tiny, tmp_path):
    configs = [
        configure(tmp_path / name, tiny(family), f"model.lora={json.dumps({'dropout': 0.1} | variant)}", layout(3))
        for name, (family, variant) in VARIANTS.items()
    ]
    verdicts = on_ranks(2, verify_each, configs)[0]
    assert all(verdict.passed for verdict in verdicts), list(map(str, verdicts))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (["model.lora.modules_to_save=[lm_haed]"], "did you mean lm_head"),
        (["model.lora.use_dora=true", "model.quantize=nf4"], "no DoRA on a quantised base"),
    ],
)
def test_a_variant_that_cannot_work_is_refused(settings, said, tiny, tmp_path):
    with pytest.raises(isotrain.UserError, match=said):
        isotrain.train(configure(tmp_path, tiny(), *settings))
