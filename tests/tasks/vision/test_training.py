"""The vision task on every layout, and stopped and resumed."""

import pytest

import isotrain
from tests.parallel.test_layouts import layout
from tests.pictures import FAMILIES, conversations
from tests.ranks import Ranks, on_ranks, wait_until
from tests.running import assert_same_run, losses, steps_done, verify_each

WHOLE_TOWER = "model.unfreeze=[encoder, projector]"
WIDE = pytest.mark.slow


@pytest.mark.parametrize(
    ("families", "settings"),
    [
        # Of the first two rows, one has no picture, and so one rank has none.
        (["llava"], [layout(3), WHOLE_TOWER, "train.batch_size=2"]),
        (["qwen3_vl", "gemma3"], [layout(2, 2), WHOLE_TOWER]),
        pytest.param(FAMILIES, [layout(3), WHOLE_TOWER, "train.batch_size=2", "memory.recompute=true"], marks=WIDE),
        pytest.param(FAMILIES, [layout(0), "model.unfreeze=[encoder]", "model.lora.dropout=0.2"], marks=WIDE),
        pytest.param(FAMILIES, ["parallel.tensor=2", WHOLE_TOWER], marks=WIDE),
        pytest.param(FAMILIES, [layout(3), "model.lora={}", "model.quantize=nf4"], marks=WIDE),
        pytest.param(FAMILIES, [layout(3), WHOLE_TOWER, "train.precision=bf16"], marks=WIDE),
    ],
)
def test_verify_passes_on_two_processes(families, settings, job):
    for verdict in on_ranks(2, verify_each, [job(*settings, family=each, name=each) for each in families])[0]:
        assert verdict.passed, str(verdict)


@pytest.mark.parametrize("tuned", [WHOLE_TOWER, pytest.param("model.unfreeze=[]", marks=WIDE)])
def test_a_killed_run_resumes_bit_identically(tuned, job, tmp_path):
    settings = tuned, layout(3), "train={steps: 9, batch_size: 3, precision: fp32}", "checkpoint.every=2"
    settings += f"data.validation={tmp_path}/a/train.jsonl", "eval={every: 5, samples: 1, max_new_tokens: 3}"
    unbroken, killed = (job(*settings, "optimizer.lr=3e-3", family="qwen2_5_vl", name=name) for name in "ab")
    on_ranks(2, isotrain.train, unbroken)
    with Ranks(2, isotrain.train, killed):
        wait_until(lambda: steps_done(killed.output) >= 5)
    assert on_ranks(2, isotrain.train, killed)[0]["resumed_at"]
    assert_same_run(killed.output, unbroken.output)


def test_cached_features_give_the_run_of_fresh_ones_and_are_made_once(job, tmp_path, monkeypatch):
    rows = conversations(tmp_path)
    cached, fresh = (job("train.steps=2", f"runtime.cache_features={x}", rows=rows, name=x) for x in ("true", "false"))
    isotrain.train(cached)
    isotrain.train(fresh)
    monkeypatch.setattr("isotrain.tasks.vision.tower.picture_features", None)
    isotrain.train(again := job("train.steps=2", rows=rows))
    assert losses(cached.output) == losses(fresh.output) == losses(again.output)
