"""Released models: what they learn, and how often rounding tips a sampled token."""

import json
import random
from unittest import mock

import pytest
import torch

import isotrain
from isotrain.lm.generation import Prompt, Sampling, decoder
from isotrain.lm.generation.sampling import choose, draw, key_words
from tests.lm.test_generation import generate
from tests.running import engine_of, lines, task_of
from tests.tiny import write_jsonl

pytestmark = pytest.mark.slow


def test_the_recipe_goes_from_under_30_to_over_80_percent(tmp_path):
    summary = isotrain.train(isotrain.load_config("grpo", [f"output={tmp_path}"]))
    rewards = [line["val_reward"] for line in lines(tmp_path, "val_reward")]
    errors = [step["sampling_error"] for step in lines(tmp_path)]
    print(rewards, summary["seconds"], max(errors))
    assert rewards[0] < 0.3 and rewards[-1] > 0.8 and max(errors) < 1e-4
    assert "also in data.train" not in (tmp_path / "train.log").read_text()


def test_the_three_tldr_stages_raise_the_learnt_reward(shared_data, tmp_path):
    """On the titles and first words of papers. A summary of the same paper is preferred to that of another."""
    with (shared_data / "text/summaries/train.jsonl").open() as file:
        papers = list(map(json.loads, file))[:332]
    rows = [
        {"prompt": " ".join(p["prompt"].split()[:30]) + "\nTL;DR:", "label": " " + p["label"].strip()} for p in papers
    ]
    rng, train, held_out = random.Random(0), rows[:300], rows[300:]
    pairs = [{"prompt": row["prompt"], "chosen": row["label"], "rejected": rng.choice(train)["label"]} for row in train]
    files = {name: write_jsonl(tmp_path / f"{name}.jsonl", each) for name, each in [("a", train), ("b", held_out)]}
    data = f"data={{train: {files['a']}, validation: {files['b']}, max_length: 128}}"
    stages = {
        "tldr": [data, "train={steps: 12, batch_size: 8}", "optimizer.lr=1e-4", "eval.samples=0"],
        "tldr-reward": [
            f"model.name={tmp_path}/tldr/model",
            f"data={{train: {write_jsonl(tmp_path / 'pairs.jsonl', pairs)}, holdout: 0.1, max_length: 128}}",
            *("train={steps: 30, batch_size: 8}", "optimizer.lr=2e-4"),
        ],
        "tldr-rl": [
            *(f"model.name={tmp_path}/tldr/model", f"method.rewards=[{tmp_path}/tldr-reward/model]", data),
            *("method.max_new_tokens=24", "train={steps: 14, batch_size: 4}", "optimizer.lr=1e-4", "eval.group=2"),
        ],
    }
    for recipe, settings in stages.items():
        short = f"output={tmp_path / recipe}", "checkpoint.enabled=false", "eval.every=999"
        summary = isotrain.train(isotrain.load_config(recipe, [*settings, *short]))
        assert summary["path"] == "fast"
        print(recipe, summary["best"])
    before, after = lines(tmp_path / "tldr-rl", "val_reward")
    print(before)
    standard_error = ((before["val_reward_std"] ** 2 + after["val_reward_std"] ** 2) / (2 * len(held_out))) ** 0.5
    assert after["val_reward"] > before["val_reward"] + 2 * standard_error


def test_rounding_seldom_tips_a_token(shared_data):
    """Replies are sampled in one batch, and then two at a time. Each pair of distributions gets many more draws."""
    task = task_of(isotrain.load_config("grpo", ["train.precision=fp32"]))
    task.examples("train")
    (engine := engine_of(task)).prove(will_train=False)
    engine.model.network.generation_config.eos_token_id = None
    with (shared_data / "text/preferences/validation.jsonl").open() as file:
        chats = [json.loads(line)["prompt"] for line in file][:4]
    texts = [task.row_tokenizer.chat.render(chat, prompt=True) for chat in chats]
    prompts = [
        Prompt(task.tokenizer(text).input_ids, range(4 * n, 4 * n + 4), [24] * 4) for n, text in enumerate(texts)
    ]
    generate(engine, [prompts[0]._replace(max_new_tokens=[1] * 4)], Sampling())  # the probe

    def weights_and_replies(micro_batch_tokens):
        weights = {}

        def recording(logits, sampling, keys, position):
            weights.update(
                {(key, int(position)): row for key, row in zip(keys[:, 0].tolist(), logits.softmax(-1), strict=True)}
            )
            return choose(logits, sampling, keys, position)

        with mock.patch.object(decoder, "choose", recording):
            groups = generate(engine, prompts, Sampling(), micro_batch_tokens)
        return weights, [reply.ids.tolist() for group in groups for reply in group]

    (together, replies), (apart, other_replies) = weights_and_replies(1024), weights_and_replies(16)
    assert replies == other_replies
    keys, tipped = key_words(range(10_000)), 0
    for number, place in enumerate(together):
        one, other = (draw(each[place][None], keys, torch.tensor([number])) for each in (together, apart))
        tipped += int((one != other).sum())
    print(f"{tipped} of {len(together) * len(keys):,} draws")
    assert tipped < 2e-5 * len(together) * len(keys)
