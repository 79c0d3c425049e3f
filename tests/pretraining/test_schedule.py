"""Budgets of tokens, the wsd schedule, extending and branching, mixes, and resuming a long run."""

import json
from pathlib import Path

import pytest
import torch
from transformers import get_wsd_schedule

import isotrain
from isotrain.config.sections import Optimizer
from isotrain.data import order
from isotrain.optim.schedule import lr_factor
from isotrain.run import lines as run_lines
from tests.pretraining.corpora import documents, stream_of
from tests.ranks import on_ranks
from tests.running import assert_same_run, configure, job_file, lines, losses, saved_weights, train_until
from tests.tiny import make_rows, write_jsonl

TEXTS = documents(60)


def job(folder, model, *overrides):
    optimizer = "optimizer={name: muon, lr: 3e-3, schedule: wsd, warmup: 2, decay: 3}"
    settings = optimizer, "data.max_length=16", "data.shuffle=true", "train.batch_size=3", "checkpoint.keep=1"
    return configure(folder, model, *settings, *overrides, rows=[{"text": text} for text in TEXTS])


@pytest.mark.parametrize("shape", ["linear", "cosine", "1-sqrt"])
@pytest.mark.parametrize(("warmup", "decay"), [(7, 30), (0.07, 0.3), (0.061, 30)])
def test_the_rates_are_those_of_transformers(warmup, decay, shape):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    stock = get_wsd_schedule(optimizer, 7, 30, 100, decay_type=shape, min_lr_ratio=0.1)
    settings = Optimizer(
        schedule="wsd", warmup=warmup, decay=decay, decay_shape=shape, final_share=0.1, warmup_start=0.1
    )
    assert [lr_factor(settings, step, 100) for step in range(1, 101)] == pytest.approx(
        list(map(stock.lr_lambdas[0], range(100)))
    )


@pytest.mark.parametrize("budget", ["480", "481", "1e3", "3e3"])
def test_a_budget_takes_the_fewest_steps_that_reach_it(budget, tiny, tmp_path):
    steps = isotrain.prepare(job(tmp_path, tiny(), f"train.tokens={budget}"))["steps"]
    blocks = order.Order(-(-len(stream_of(TEXTS)) // 16), 3, 0, True)
    tokens = [16 * len(blocks.draws(step)) for step in range(1, steps + 1)]
    assert sum(tokens[:-1]) < float(budget) <= sum(tokens)


def test_a_mix_records_each_sources_tokens_and_epochs_through_a_resume(tiny, tmp_path):
    few = write_jsonl(tmp_path / "few.jsonl", [{"prompt": "the", "completion": " cat"}] * 4)
    mix = f"data.train=[{{source: {tmp_path}/train.jsonl, weight: 2}}, {{source: {few}, weight: 1}}]"
    train_until(config := job(tmp_path, tiny(), mix, "train.tokens=350"), 4)
    summary = isotrain.train(config)
    text, short = summary["sources"]
    assert abs(summary["tokens"] - 350) < 3 * 16 and text["tokens"] + short["tokens"] == summary["tokens"]
    assert short["tokens"] == 3 * short["samples"] and abs(short["samples"] - summary["steps"]) <= 1
    assert (text["epochs"], short["epochs"]) == (text["samples"] / text["examples"], short["samples"] / 4)


def test_extended_before_its_decay_it_is_the_longer_run(tiny, tmp_path):
    isotrain.train(long := job(tmp_path / "long", tiny(), "train.steps=12"))
    train_until(job(tmp_path / "a", tiny(), "train.steps=8", "optimizer.warmup=0.25"), 4)
    extended = job(tmp_path / "a", tiny(), "train.steps=12", "optimizer.warmup=0.25", "checkpoint.extend=true")
    train_until(extended, 6)
    assert isotrain.train(extended)["warmup_steps"] == 2
    assert_same_run(extended.output, long.output)


def test_a_branch_is_the_run_that_had_its_schedule_from_the_start(tiny, tmp_path, call):
    isotrain.train(trunk := job(tmp_path / "trunk", tiny(), "train.steps=8", "checkpoint.every=1"))
    stable = Path(trunk.output, "checkpoints/step-00000005")
    assert sorted(path.name for path in stable.parent.iterdir()) == [stable.name, "step-00000008"]
    status, _, said = call("train", job_file(trunk), "train.steps=12")
    assert status == 2 and f"train.branch_from={stable}" in said

    status, _, said = call("train", job_file(trunk), "train.steps=9", "checkpoint.extend=true")
    assert status == 0 and f"train.branch_from={stable}" in said

    schedule = "train.steps=11", "optimizer.decay=4", "optimizer.decay_shape=1-sqrt"
    isotrain.train(whole := job(tmp_path / "whole", tiny(), *schedule))
    train_until(branch := job(tmp_path / "branch", tiny(), *schedule, f"train.branch_from={stable}"), 6)
    summary = isotrain.train(branch)
    assert losses(branch.output) == losses(whole.output)[5:] and summary["branched_at"] == 5
    assert all(weight.equal(saved_weights(whole.output)[name]) for name, weight in saved_weights(branch.output).items())
    assert (
        "is finished" in call("train", job_file(branch))[2]
        and "jumps" not in Path(branch.output, "train.log").read_text()
    )

    sharded = job(tmp_path / "sharded", tiny(), *schedule, f"train.branch_from={stable}", "parallel.zero=3")
    on_ranks(2, isotrain.train, sharded)
    assert losses(sharded.output) == pytest.approx(losses(branch.output), abs=1e-4)


def test_what_a_branch_may_change(tiny, tmp_path, call):
    train_until(trunk := job(tmp_path, tiny(), "train.steps=20"), 5)
    branch = (
        "train",
        job_file(trunk),
        f"output={tmp_path}/branch",
        f"train.branch_from={trunk.output}/checkpoints/step-00000005",
    )
    for settings, message in [
        ("train.batch_size=4", "but train.batch_size was 3, and is 4"),
        ("train.steps=5", "is of step 5, and this run ends at step 5"),
        (f"train.branch_from={trunk.output}", "name one of that run's checkpoints, such as"),
        ("train.branch_from=nowhere", "train.branch_from: nowhere: no such checkpoint"),
    ]:
        status, _, said = call(*branch, settings)
        assert status == 2 and message in said
    status, _, said = call(*branch, "train.steps=6", f"data.train={write_jsonl(tmp_path / 'b.jsonl', make_rows(30))}")
    assert status == 0 and "The branch has other data" in said and "The learning rate jumps" in said


def test_a_run_keeps_the_kind_of_order_that_it_started_with(tiny, tmp_path, monkeypatch):
    listed, stopped, computed = (job(tmp_path / name, tiny(), "train.steps=5") for name in "abc")
    isotrain.train(listed)
    train_until(stopped, 1)
    monkeypatch.setattr(order, "MOST_LISTED", 0)
    train_until(stopped, 3)
    assert isotrain.train(stopped)["order"] == "listed" and isotrain.train(computed)["order"] == "computed"
    assert_same_run(stopped.output, listed.output)
    assert losses(computed.output) != losses(listed.output)


@pytest.mark.parametrize("ending", ["", '{"step": 5', "damaged\n"])
@pytest.mark.parametrize("last", [0, 40, 990, 1000])
def test_a_long_file_of_metrics_is_cut_at_its_end(last, ending, tmp_path, monkeypatch):
    monkeypatch.setattr(run_lines, "_ALWAYS_READ_BYTES", 500)
    written, seen = [json.dumps({"step": step}) + "\n" for step in range(1, 1001)], []
    (path := tmp_path / "metrics.jsonl").write_text("".join(written) + ending)
    run_lines.keep_lines(path, lambda line: seen.append(line) or line["step"] <= last)
    assert path.read_text() == "".join(written[:last]) and len(lines(tmp_path, "step")) == last
    assert len(seen) < 50 or last < 990 or ending == "damaged\n"
