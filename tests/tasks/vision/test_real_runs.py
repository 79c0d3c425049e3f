"""The real SmolVLM learns a rule about pictures, and stock transformers finds it in the export."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

import isotrain
from tests.pictures import stock_inputs

PARTS = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/parts.py"))


def share_of_right_answers(model, processor, table):
    """An answer is right if it names the right bin, and no other."""
    right, rows = 0, list(map(json.loads, table.read_text().splitlines()))
    for row in rows:
        inputs = stock_inputs(processor, row["prompt"], [row["image"]], prompt=True)
        ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers = processor.decode(ids).lower(), row["completion"][0]["content"][0]["text"]
        named, wanted = ({name for name in PARTS["BINS"].values() if name in answer} for answer in answers)
        right += named == wanted
    return right / len(rows)


@pytest.mark.slow
def test_smolvlm_learns_to_sort_parts(tmp_path):
    train, unseen = PARTS["write_parts"](tmp_path / "train", 48, 0), PARTS["write_parts"](tmp_path / "unseen", 24, 1)
    config = isotrain.load_config("vision-lora", [f"output={tmp_path}/run", f"data.train={train}", "eval.samples=0"])
    assert isotrain.train(config)["path"] == "fast"
    model = AutoModelForImageTextToText.from_pretrained(config.model.name, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(tmp_path / "run/model")
    before = share_of_right_answers(model, processor, unseen)
    after = share_of_right_answers(PeftModel.from_pretrained(model, tmp_path / "run/model"), processor, unseen)
    print(f"Right answers: {before:.0%} before, {after:.0%} after")
    assert before < 0.5 and after > 0.9
