"""Each variant of the loss on a fixed rollout: against a plain loop over the replies, and against TRL."""

import json
import os
import statistics
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from isotrain.tasks.rl.advantages import advantages
from isotrain.tasks.rl.config import RLMethod
from isotrain.tasks.rl.module import clipped_loss, kl_estimate
from tests import reference
from tests.tasks.post_training.test_against_trl import PYTHON
from tests.tasks.rl.fixed import GROUP, LIMIT, PROMPTS, REPLIES, VARIANTS, our_update, save_moved
from tests.tasks.rl.jobs import make_prompts
from tests.tasks.rl.rewards import with_gaps

ROWS = make_prompts(7)[:PROMPTS]


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """The policy, a reference, and the policy after an update."""
    base = tiny("qwen3")
    return base, *(save_moved(base, tmp_path_factory.mktemp("moved"), distance) for distance in (0.08, 0.015))


def plain_loss(folders, method):
    """By the papers' formulas, one reply at a time. It also returns the model, and the share of clipped tokens."""
    old, frozen, new = (AutoModelForCausalLM.from_pretrained(each, dtype=torch.float64) for each in folders)
    tokenizer, is_rloo = AutoTokenizer.from_pretrained(folders[0]), method.name == "rloo"
    beta = 0.05 if method.beta is None and is_rloo else method.beta or 0

    def logprobs(model, number):
        prompt, reply = tokenizer(ROWS[number // GROUP]["prompt"]).input_ids, REPLIES[number]
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        return (logits / method.temperature).log_softmax(-1)[range(len(reply)), reply]

    numbers = range(len(REPLIES))
    rewards = with_gaps(REPLIES, [row["answer"] for row in ROWS for _ in range(GROUP)])
    if is_rloo:
        penalties = [(logprobs(old, n) - logprobs(frozen, n)).sum().item() for n in numbers]
        rewards = [None if r is None else r - beta * penalty for r, penalty in zip(rewards, penalties, strict=True)]
    counted = [n for n in numbers if REPLIES[n][-1] == 0 or not method.mask_truncated]
    loss, clipped_tokens, tokens = 0, 0, sum(len(REPLIES[n]) for n in counted)
    for n in counted:
        group = [r for r in rewards[n - n % GROUP :][:GROUP] if r is not None]
        advantage = 0 if rewards[n] is None else rewards[n] - statistics.mean(group)
        if is_rloo and rewards[n] is not None:
            advantage = rewards[n] - (sum(group) - rewards[n]) / (len(group) - 1)
        elif not is_rloo and method.scale_rewards != "none":
            compared = group if method.scale_rewards == "group" else [r for r in rewards if r is not None]
            advantage /= statistics.stdev(compared) + 1e-4
        now = logprobs(new, n)
        log_ratio = now - logprobs(old, n).detach()
        ratio = (log_ratio.sum() if is_rloo else log_ratio).exp()
        low, high = 1 - method.clip, 1 + (method.clip_high or method.clip)
        terms = -torch.min(ratio * advantage, ratio.clamp(low, high) * advantage)
        is_clipped = ((ratio < low) & (advantage < 0)) | ((ratio > high) & (advantage > 0))
        clipped_tokens += is_clipped.expand(len(now)).sum().item()
        if is_rloo:
            loss += terms / len(REPLIES)
            continue
        gap = logprobs(frozen, n).detach() - now
        divisor = {"dapo": tokens, "grpo": len(now) * len(REPLIES), "dr_grpo": LIMIT * len(REPLIES)}[method.loss_type]
        loss += (terms + beta * ratio * (gap.exp() - gap - 1)).sum() / divisor
    return loss, new, clipped_tokens / tokens


@pytest.mark.parametrize("number", range(len(VARIANTS)))
def test_the_second_update_is_that_of_a_plain_loop(number, models, tmp_path):
    method = VARIANTS[number][0]
    how = ["runtime.micro_batch_tokens=30", "runtime.fast_path=false", "memory.recompute=true"][number % 3]
    loss, gradients, metrics = our_update(tmp_path, *models, method, how)
    expected, model, clipped = plain_loss(models, RLMethod(**method))
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert metrics["clipped"] == pytest.approx(clipped) and clipped > 0
    reference.assert_same_gradients(
        gradients, {name: grad.float() for name, grad in reference.gradients(model).items()}
    )


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON.exists(), reason="TRL isn't installed; run make .venv-peers/installed")
def test_each_variant_matches_trl(models, tmp_path):
    base, frozen, moved = models
    cases, ours = [], []
    for method, settings in VARIANTS:
        for updates in (1, 2):
            folder, trainer = tmp_path / str(len(cases)), method.get("name", "grpo").upper()
            ours.append(our_update(folder, base, frozen, moved if updates > 1 else None, method))
            cases.append(
                {"trainer": trainer, "settings": settings | {"num_iterations": updates}, "output": f"{folder}.pt"}
            )
    work = {"model": base, "reference": frozen, "moved": moved, "rows": ROWS, "replies": REPLIES, "group": GROUP}
    (tmp_path / "work.json").write_text(json.dumps(work | {"cases": cases}))
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [PYTHON, Path(__file__).with_name("trl_peer.py"), tmp_path / "work.json"], env=environment, check=True
    )

    errors = {}
    for case, (loss, gradients, _) in zip(cases, ours, strict=True):
        expected_loss, expected = torch.load(case["output"])
        worst = max(reference.gradient_errors(gradients, expected).values())
        errors[f"{case['trainer']} {case['settings']}"] = max(worst, abs(loss - expected_loss))
    print(errors)
    assert not {name: error for name, error in errors.items() if not error < 1e-5}


def test_a_huge_log_ratio_leaves_the_gradient_finite():
    logprobs = torch.tensor([-100.0, -100.0, 0.0, 0.0], requires_grad=True)
    others, signs = torch.tensor([0.0, 0.0, -100.0, -100.0]), torch.tensor([1.0, -1.0, 1.0, -1.0])
    loss = clipped_loss(logprobs - others, signs, RLMethod(clip_high=0.2))[0] + kl_estimate(logprobs, others)
    loss.sum().backward()
    assert loss.isfinite().all() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize("method", [{}, {"name": "rloo"}, {"scale_rewards": "batch"}])
def test_equal_rewards_give_no_advantage_and_nearly_equal_ones_a_bounded_one(method):
    rewards = np.array([[0.35] * 8, [0.35] * 7 + [1.0], [np.nan] * 8, [np.nan] * 7 + [0.1]])
    found = advantages(rewards, RLMethod(**method))
    assert not found[[0, 2, 3]].any() and (found[1, :7] < 0).all() and 0 < found[1, 7] < 4
