"""A fixed rollout, and the loss of its second update, after the weights have moved."""

import random
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from isotrain.commands.job import open_job
from isotrain.lm.generation import Reply
from isotrain.parallel.world import World
from isotrain.tasks.rl.task import RLTask
from tests.running import engine_of, mean_loss, own_gradients
from tests.tasks.rl.jobs import REWARDS, rl_job

PROMPTS, GROUP, LIMIT = 4, 3, 11
_rng = random.Random(0)
#: Those of the full length are truncated. Random ids are not what their text would be tokenised as.
REPLIES = [
    _rng.choices(range(2, 290), k=LIMIT) if number % 5 == 3 else [*_rng.choices(range(2, 290), k=_rng.randint(0, 9)), 0]
    for number in range(PROMPTS * GROUP)
]
#: Our settings, and TRL's.
VARIANTS = [
    ({}, {}),
    ({"loss_type": "grpo", "beta": 0.3, "temperature": 0.7}, {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7}),
    ({"loss_type": "dr_grpo", "scale_rewards": "none"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    (
        {"clip": 0.1, "clip_high": 0.28, "mask_truncated": True, "scale_rewards": "batch", "beta": 0.1},
        {
            "epsilon": 0.1,
            "epsilon_high": 0.28,
            "mask_truncated_completions": True,
            "scale_rewards": "batch",
            "beta": 0.1,
        },
    ),
    ({"loss_type": "grpo", "mask_truncated": True}, {"loss_type": "grpo", "mask_truncated_completions": True}),
    ({"name": "rloo", "beta": 0.0}, {"beta": 0.0}),
    ({"name": "rloo", "temperature": 0.7}, {"temperature": 0.7}),
]


def save_moved(base, folder, distance):
    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(round(1000 * distance))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += distance * torch.randn_like(parameter)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return str(folder)


def _fixed_replies(*_):
    zeros = [np.zeros(len(ids), np.float32) for ids in REPLIES]
    replies = [Reply(np.array(ids, np.int32), z, z, ids[-1] != 0) for ids, z in zip(REPLIES, zeros, strict=True)]
    return [replies[first : first + GROUP] for first in range(0, len(replies), GROUP)]


def our_update(folder, base, reference, moved, method, *overrides):
    """The loss, gradients and metrics: of the second update, or without `moved` of the only one."""
    method = {"rewards": [f"{REWARDS}:with_gaps"], "updates": 2 if moved else 1} | method
    if method.get("beta", method.get("name") == "rloo"):
        method["reference"] = reference
    job = open_job(rl_job(folder, base, *overrides, **method), World())
    engine = engine_of(job.task)
    engine.start_training()
    with mock.patch.object(RLTask, "write_replies", _fixed_replies):
        work = engine.prepare_step(job.data.training, job.data.order, 1)
    if moved:
        engine.model.network.load_state_dict(load_file(f"{moved}/model.safetensors"), strict=False)
        work = engine.prepare_step(job.data.training, job.data.order, 2)
    sums = engine.backward(work, 1.0)
    metrics = job.task.step_metrics({name: total.item() for name, total in sums.totals.items()}, sums.weight)
    return mean_loss(sums), own_gradients(engine), metrics
