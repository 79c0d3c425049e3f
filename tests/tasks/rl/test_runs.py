"""Whole runs: layouts, kills, the reference, and what a model learns."""

import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import isotrain
from isotrain import UserError
from isotrain.parallel.world import World
from isotrain.planner.search import Planner
from isotrain.tasks.rl.task import RLTask
from tests.parallel.test_layouts import layout
from tests.ranks import Ranks, on_ranks, wait_until
from tests.running import assert_same_run, configure, lines, losses, steps_done, train_until, verify_each
from tests.tasks.rl.jobs import REWARDS, VARIETY, make_prompts, rl_job, save_reward_model
from tests.tiny import write_jsonl

QUICK, LORA = "optimizer={lr: 0.001, schedule: constant}", "model.lora={rank: 3, dropout: 0.2}"


def train_and_list_replies(config, gathers=True):
    """The replies of each rollout, the losses, and how many passes had to wait for the other ranks."""
    sampled, write, forecast, waits = [], RLTask.write_replies, Planner.forecast, []

    def recording(*arguments):
        with mock.patch.object(World, "all_reduce_max", autospec=True, side_effect=World.all_reduce_max) as agreeing:
            groups = write(*arguments)
        sampled.append([reply.ids.tolist() for group in groups for reply in group])
        waits.append(agreeing.call_count)
        return groups

    def without_room(*arguments):
        found = forecast(*arguments)
        return replace(found, plan=replace(found.plan, gathers_for_generation=False))

    with (
        mock.patch.object(RLTask, "write_replies", recording),
        mock.patch.object(Planner, "forecast", forecast if gathers else without_room),
    ):
        isotrain.train(config)
    return sampled, losses(config.output) if not dist.is_initialized() or dist.get_rank() == 0 else None, sum(waits)


def train_each(cases):
    return [train_and_list_replies(*case) for case in cases]


# For each number of processes: the layout, the micro-batch, and whether stage 3 has room to gather its weights.
LAYOUTS = {
    2: [(layout(3), 20, False)],
    3: [(layout(3), 1024, True)],
}
ALONE = [(layout(), 1, True), ("runtime.fast_path=false", 1024, True)]
ALL_LAYOUTS = [(layout(zero), tokens, tokens > 20) for zero in (0, 2, 3) for tokens in (1, 40, 1024)]
WIDE = {1: ALONE, 2: [*ALL_LAYOUTS, (layout(0, 2), 1024, True)], 3: ALL_LAYOUTS}


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [*LAYOUTS.items(), *(pytest.param(*each, marks=pytest.mark.slow) for each in WIDE.items())],
)
def test_ten_steps_sample_the_same_replies_on_any_layout(ranks, cases, tiny, tmp_path):
    """The epoch's last batch has fewer prompts than there are ranks."""
    rewards = [VARIETY, {"source": save_reward_model(tmp_path / "judge"), "weight": 0.1}]

    def job(name, *overrides):
        settings = QUICK, "train={steps: 10, batch_size: 3, precision: fp32}", "checkpoint.enabled=false", *overrides
        method = {"rewards": rewards, "beta": 0.1, "temperature": 0.7, "max_new_tokens": 7}
        return rl_job(tmp_path / name, tiny("mistral"), *settings, **method)

    expected_replies, expected_losses, _ = train_and_list_replies(plain := job("plain"))
    assert len(expected_replies) == 10 and max(step["sampling_error"] for step in lines(plain.output)) < 1e-5
    jobs = [
        (job(str(number), how, f"runtime.micro_batch_tokens={tokens}"), gathers)
        for number, (how, tokens, gathers) in enumerate(cases)
    ]
    results = on_ranks(ranks, train_each, jobs)[0] if ranks > 1 else train_each(jobs)
    for (how, _, gathers), (replies, own_losses, waits) in zip(cases, results, strict=True):
        assert replies == expected_replies
        assert own_losses == pytest.approx(expected_losses, abs=1e-4)
        assert (waits > 0) == (how == layout(3) and not gathers)


def test_verify_passes_on_a_fixed_rollout(tiny, tmp_path):
    """In bf16, the sides would sample other tokens. The plain path has another number of passes on each rank."""
    configs = [
        rl_job(tmp_path / "a", tiny("lfm2"), layout(3), "train.precision=bf16", updates=2, redraws=1),
        rl_job(tmp_path / "b", tiny("qwen3"), layout(2, 2), LORA, name="rloo"),
        rl_job(tmp_path / "c", tiny("bloom"), layout(3), "memory.offload=disk", beta=0.1),
    ]
    for verdict in on_ranks(2, verify_each, configs)[0]:
        assert verdict.passed, str(verdict)


def test_a_run_resumes_exactly_within_a_rollout_and_after_a_kill(tiny, tmp_path):
    def job(name):
        settings = QUICK, LORA, "train.steps=8", "checkpoint.every=2", "eval={every: 4, samples: 1}"
        return rl_job(tmp_path / name, tiny(), *settings, validation=make_prompts(2, 1), updates=3, beta=0.1)

    isotrain.train(unbroken := job("unbroken"))
    assert not Path(unbroken.output, "model/extra").exists()
    steps = lines(unbroken.output)
    assert [step["reward"] for step in steps[:3]] == [steps[0]["reward"]] * 3 != [step["reward"] for step in steps[3:6]]
    assert steps[0]["kl"] == steps[0]["clipped"] == 0 < steps[2]["kl"]

    train_until(config := job("broken"), 1)
    with Ranks(1, hang_in_step_6, config) as ranks:
        wait_until(lambda: steps_done(config.output) == 5 and Path(config.output, "checkpoints/step-00000004").exists())
        ranks.processes[0].kill()
    assert isotrain.train(config)["resumed_at"] == [1, 4]
    assert_same_run(config.output, unbroken.output)


def hang_in_step_6(config):
    step_examples = RLTask.step_examples

    def hanging(task, model, examples, draws, step):
        while step == 6:
            signal.pause()
        return step_examples(task, model, examples, draws, step)

    with mock.patch.object(RLTask, "step_examples", hanging):
        isotrain.train(config)


def test_several_updates_leave_out_no_prompt(tiny, tmp_path):
    seen, write = [], RLTask.write_replies

    def recording(task, model, questions, *others):
        seen.extend(question.columns["answer"] for question in questions)
        return write(task, model, questions, *others)

    with mock.patch.object(RLTask, "write_replies", recording):
        assert isotrain.train(rl_job(tmp_path, tiny(), updates=2))["steps"] == 4
    assert seen == list("0123456")


def test_the_kl_penalty_is_against_the_starting_model_with_its_adapter(tiny, tmp_path):
    isotrain.train(
        tuned := configure(tmp_path / "sft", tiny(), "model.lora.rank=3", "train.steps=2", "optimizer.lr=0.05")
    )
    starts = {"continued": f"model.lora.adapter={tuned.output}/model", "new": "model.lora.rank=2"}
    starts["dora"] = "model.lora={rank: 2, use_dora: true}"
    for name, start in starts.items():
        summary = isotrain.train(config := rl_job(tmp_path / name, tiny(), start, QUICK, "train.steps=2", beta=0.1))
        first, second = lines(config.output)
        assert first["kl"] < 1e-10 < second["kl"]
        starts[name] = summary["parameters"]
    assert starts["continued"] > 1.8 * starts["new"]  # a new adapter's base is its reference
    assert starts["dora"] > 1.8 * starts["new"]  # but DoRA's magnitudes can't be turned off
    with pytest.raises(UserError, match=r"method\.reference: required"):
        isotrain.train(rl_job(tmp_path / "other", tiny(), f"model.start_from={tuned.output}", beta=0.1))


def test_groups_with_equal_rewards_are_redrawn(tiny, tmp_path):
    rewards = [{"source": "regex", "pattern": "[a-m]"}]
    counted = []
    for redraws in (0, 30):
        config = rl_job(
            tmp_path / str(redraws), tiny(), "train.steps=1", rewards=rewards, redraws=redraws, max_new_tokens=1
        )
        isotrain.train(config)
        counted.append(lines(config.output)[0])
    plain, redrawn = counted
    assert 0 < plain["equal_groups"] == redrawn["equal_groups"] and plain["reward"] == redrawn["reward"]
    # Only groups with differing rewards are computed.
    assert plain["samples"] == max(1, 4 * (1 - plain["equal_groups"])) and redrawn["samples"] == 4
    assert redrawn["redrawn"] >= 4 * plain["equal_groups"]


@pytest.mark.parametrize("name", ["grpo", pytest.param("rloo", marks=pytest.mark.slow)])
def test_a_tiny_model_learns_and_its_best_version_is_kept(name, tiny, tmp_path, call):
    settings = (
        "optimizer={lr: 0.02, schedule: constant}",
        "train.steps=14",
        "eval={at_start: true, every: 7, samples: 2}",
    )
    method = {"name": name, "rewards": [f"{REWARDS}:low_tokens"], "group": 8, "max_new_tokens": 4, "beta": 0.001}
    config = rl_job(tmp_path, tiny(), *settings, validation=make_prompts(5, 1), **method)
    summary, run = isotrain.train(config), Path(config.output)
    rewards = [line["val_reward"] for line in lines(run, "val_reward")]
    assert rewards[0] < 0.5 and summary["best"]["val_reward"] == max(rewards) > 0.8
    samples = lines(run, "best", "samples.jsonl")
    assert len(samples) == 6 and all(float(each["best reward"]) >= float(each["worst reward"]) for each in samples)
    assert "worst reward" in (run / "report.html").read_text()

    named = f"method.rewards=[{REWARDS}:low_tokens]"
    for source in ([], ["--checkpoint", "best"]):
        assert json.loads(call("eval", run, named, *source)[1])["val_reward"] == pytest.approx(max(rewards))


def test_a_run_goes_on_after_its_folder_with_the_rewards_has_moved(tiny, tmp_path):
    (tmp_path / "old").mkdir()
    shutil.copy(REWARDS, tmp_path / "old")
    train_until(rl_job(tmp_path, tiny(), rewards=[f"{tmp_path}/old/rewards.py:variety"]), 1)
    (tmp_path / "old").rename(tmp_path / "new")
    assert isotrain.train(rl_job(tmp_path, tiny(), rewards=[f"{tmp_path}/new/rewards.py:variety"]))["resumed_at"] == [1]


def test_the_forecast_grows_with_the_cache_and_a_cap_makes_the_cache_smaller(tmp_path):
    sizes = "{hidden_size: 512, intermediate_size: 64, num_hidden_layers: 16, num_attention_heads: 8}"

    def plan(*overrides):
        tree = {"task": "rl", "data": {"train": write_jsonl(tmp_path / "a.jsonl", make_prompts(64))}}
        tree |= {"method": {"rewards": ["valid_json"], "max_new_tokens": 240}, "train": {"precision": "fp32"}}
        fixed = f"model={{type: llama, overrides: {sizes}}}", "memory={recompute: true, offload: none}"
        return isotrain.plan(isotrain.load_config(tree, [*fixed, *overrides]))

    few, many = (plan(f"train.batch_size={prompts}") for prompts in (3, 6))
    cache = 3 * 8 * 240 * 16 * 2 * 512 * 4
    assert cache < many["breakdown"]["activations"] - few["breakdown"]["activations"] < 1.3 * cache
    capped = plan("train.batch_size=6", f"memory.cap={sum(few['breakdown'].values()) // 2**20}MiB")
    assert capped["breakdown"]["activations"] < few["breakdown"]["activations"]
