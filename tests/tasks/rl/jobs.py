"""Tiny RL jobs."""

import json
import random
import shutil
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, GenerationConfig

from tests.running import configure
from tests.tiny import save_model, sentence

REWARDS = Path(__file__).with_name("rewards.py")
VARIETY = f"{REWARDS}:variety"


def make_prompts(count, seed=0):
    rng = random.Random(seed)
    return [{"prompt": sentence(rng, rng.randint(1, 20)) + ":", "answer": str(number)} for number in range(count)]


def with_many_stops(folder):
    """One token in eight ends a reply, so that a random model's replies have uneven lengths."""
    GenerationConfig(eos_token_id=list(range(0, 280, 8))).save_pretrained(folder)
    return str(folder)


def rl_job(folder, model, *overrides, rows=None, validation=None, **method):
    folder.mkdir(exist_ok=True)
    if not (folder / "policy").exists():
        with_many_stops(shutil.copytree(model, folder / "policy"))
    method = {"rewards": [VARIETY], "group": 3, "max_new_tokens": 11} | method
    settings = "task=rl", f"method={json.dumps(method)}", "train.batch_size=4", "eval.samples=0", *overrides
    return configure(folder, str(folder / "policy"), *settings, rows=rows or make_prompts(7), validation=validation)


def save_reward_model(folder, family="llama", **changes):
    save_model(family, folder, **changes)
    torch.manual_seed(1)
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, pad_token_id=1)
    torch.nn.init.normal_(model.score.weight if hasattr(model, "score") else model.classifier.weight)
    model.save_pretrained(folder)
    return str(folder)
