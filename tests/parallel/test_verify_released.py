"""`verify` on released weights, which magnify rounding: no false alarm, and a small fault still shows."""

import json
import random

import pytest

import isotrain
from tests.parallel.test_verify import with_a_scaled_gradient, wrong_names
from tests.running import configure
from tests.tasks.text.test_real_models import SMOL
from tests.tiny import write_jsonl

pytestmark = pytest.mark.slow

SHORT = [
    ("Q: Is ice cold?\nA:", " yes"),
    ("Q: Is fire cold?\nA:", " no"),
    ("Hi", " there"),
    ("2+2=", "4"),
    ("The capital of France is", " Paris"),
    ("def f(x):\n", "    return x"),
    ("Once upon a", " time"),
    ("Translate: cat\n", "chat"),
    ("1, 2, 3,", " 4, 5"),
    ("Good", " morning!"),
    ("Sentiment of 'awful':", " negative"),
    ("A", " B"),
]


def text_job(folder, model, pairs):
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    return configure(folder, model, "train.batch_size=3", rows=rows)


@pytest.mark.parametrize("seed", range(21))
def test_smollm2_passes_on_short_rows(seed, tmp_path):
    pairs = random.Random(seed).sample(SHORT, 3) if seed else SHORT[:3]
    verdict = isotrain.verify(text_job(tmp_path, SMOL, pairs), steps=1)
    print(verdict)
    assert verdict.passed and "plain path" not in verdict.layout


@pytest.mark.parametrize(
    ("model", "name", "factor"),
    [
        (SMOL, "network.model.layers.11.input_layernorm.weight", 1.01),
        (SMOL, "network.model.layers.3.self_attn.q_proj.weight", 1.001),
        ("openai-community/gpt2", "network.transformer.h.5.mlp.c_fc.weight", 1.01),
    ],
)
def test_one_scaled_gradient_of_a_language_model_fails(model, name, factor, tmp_path):
    config = text_job(tmp_path, model, SHORT[:3])
    verdict = isotrain.verify(config, steps=1)
    assert verdict.passed and "plain path" not in verdict.layout
    assert wrong_names(with_a_scaled_gradient(config, name, factor)) == {name}


def test_whisper_tiny(shared_data, tmp_path):
    table = shared_data / "speech/digits/train.jsonl"
    rows = [json.loads(line) for line in table.read_text().splitlines()[:40:10]]
    rows = [row | {"source": str(table.parent / row["source"])} for row in rows]
    tree = {"task": "speech", "model": {"name": "openai/whisper-tiny"}, "train": {"precision": "fp32", "batch_size": 2}}
    config = isotrain.load_config(tree, [f"data.train={write_jsonl(tmp_path / 'a.jsonl', rows)}"])
    print(verdict := isotrain.verify(config, steps=2))
    assert verdict.passed and "plain path" not in verdict.layout
    name = "network.model.encoder.layers.1.fc1.weight"
    assert wrong_names(with_a_scaled_gradient(config, name, 1.01)) == {name}
