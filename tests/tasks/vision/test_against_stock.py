"""The vision task against stock transformers."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoProcessor

import isotrain
from isotrain.tasks.vision.batch import Packer
from isotrain.terminal import printable
from tests.pictures import END, FAMILIES, conversations, load_stock_vision, stock_inputs, stock_loss, text
from tests.reference import assert_same_gradients
from tests.running import first_step, lines

WHOLE_TOWER = "model.unfreeze=[encoder, projector]"
OPTIONS = {
    "idefics3": {"do_image_splitting": False},
    "llava": {"do_normalize": False},
    "qwen2_5_vl": {"max_pixels": 300},
    "qwen3_vl": {"size": {"shortest_edge": 64, "longest_edge": 300}},
    "gemma3": {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8},
}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "settings",
    [[], [WHOLE_TOWER], slow([WHOLE_TOWER, "runtime.fast_path=false"]), slow(["model.unfreeze=[projector]"])],
    ids=["cached", "trained", "plain", "projector"],
)
def test_the_loss_and_every_gradient_equal_the_stock_ones(family, settings, job, tmp_path):
    config = job(*settings, family=family)
    engine, loss, gradients = first_step(config)
    assert engine.model.fast == config.runtime.fast_path

    stock, processor = load_stock_vision(family, config.model.name)
    expected = stock_loss(stock, processor, conversations(tmp_path))
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    of_stock = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in stock.named_parameters()}
    of_tower = {
        name for name in of_stock if not any(part in name for part in ("language_model", "text_model", "lm_head"))
    }
    assert of_stock.keys() - of_tower <= gradients.keys()
    trained = len(of_tower & gradients.keys())
    assert (trained > 0, trained == len(of_tower)) == (bool(settings), WHOLE_TOWER in settings)
    assert_same_gradients(gradients, {name: of_stock[name] for name in gradients})


@pytest.mark.parametrize(("family", "field"), [("qwen2_5_vl", "grid_positions"), ("gemma3", "sees_ahead")])
def test_the_probe_notices_wrong_positions_and_masks(family, field, job, monkeypatch):
    config, pack = job("train.steps=1", family=family), Packer.pack
    _, right, _ = first_step(config)
    monkeypatch.setattr(Packer, "pack", lambda *arguments: pack(*arguments)._replace(**{field: None}))
    assert "a probe with pictures" in isotrain.train(config)["path_reason"]
    assert lines(config.output)[0]["loss"] == pytest.approx(right, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "tuned"),
    [
        ("idefics3", []),
        ("qwen3_vl", ["model.lora={}", WHOLE_TOWER]),
        *(slow(family, []) for family in FAMILIES[1:]),
        slow("llava", ["model.lora={}"]),
        slow("gemma3", ["model.lora={}", "model.unfreeze=[encoder]"]),
        slow("qwen2_5_vl", [WHOLE_TOWER]),
    ],
)
def test_the_export_scores_and_answers_in_stock_transformers_as_it_does_here(family, tuned, job, tmp_path, call):
    settings = f"model.processor={json.dumps(OPTIONS[family])}", f"data.validation={tmp_path}/job/train.jsonl"
    config = job(
        *tuned,
        *settings,
        "train.steps=2",
        "optimizer.lr=1e-3",
        "eval={every: 2, samples: 1, max_new_tokens: 5}",
        family=family,
    )
    summary, rows, export = isotrain.train(config), conversations(tmp_path), tmp_path / "job/run/model"
    base, usual = load_stock_vision(family, config.model.name)
    if config.model.lora:
        assert call("export", config.output, tmp_path / "merged", "--merge")[0] == 0
    stock, processor = load_stock_vision(family, tmp_path / "merged" if config.model.lora else export)
    if not family.startswith("qwen"):  # which needs torchvision for that
        processor = AutoProcessor.from_pretrained(export)
    assert stock_loss(base, usual, rows).item() != pytest.approx(stock_loss(base, processor, rows).item(), abs=1e-5)
    for model in [stock, PeftModel.from_pretrained(base, export)] if config.model.lora else [stock]:
        assert stock_loss(model, processor, rows).item() == pytest.approx(summary["best"]["val_loss"], abs=1e-5)

    def stock_answer(parts, files):
        inputs = stock_inputs(processor, [{"role": "user", "content": parts}], files, prompt=True)
        assert processor.tokenizer.convert_tokens_to_ids(END) in torch.tensor(stock.generation_config.eos_token_id)
        ids = stock.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return processor.decode(ids, skip_special_tokens=True).strip()

    [sample] = lines(config.output, "output", "samples.jsonl")
    assert "" != sample["output"] == stock_answer(rows[0]["messages"][0]["content"], rows[0]["images"])
    assert "data:image/png;base64" in (tmp_path / "job/run/report.html").read_text()
    files, picture = rows[2]["images"], {"type": "image"}
    generate = isotrain.load_model(export)
    assert generate("the cat", image=files, max_new_tokens=5) == stock_answer(
        [picture, picture, text("the cat")], files
    )
    assert generate("the cat", max_new_tokens=5) == stock_answer([text("the cat")], [])
    status, output, _ = call("generate", export, "--image", files[0], "-p", "a<image>mat", "--max-new-tokens", 5)
    assert (status, output) == (0, printable(stock_answer([text("a"), picture, text("mat")], files)) + "\n")
    with pytest.raises(isotrain.UserError, match="is a picture; give it with --image"):
        generate(files[0])
