"""Each loss and every gradient, against a plain loop over stock models."""

import random

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from isotrain import cpu
from isotrain.lm import head
from isotrain.lm.packing import Packing
from isotrain.tasks.preference import losses
from isotrain.tasks.preference.config import PreferenceMethod
from tests import reference
from tests.families import save_tiny
from tests.tasks.post_training import plain
from tests.tasks.post_training.jobs import first_step, job
from tests.tasks.post_training.plain import make_labelled, make_pairs
from tests.tiny import PLAIN_FAMILIES, make_rows, sentence

SEVERAL_PASSES = "runtime.micro_batch_tokens=70"
METHODS = {
    "dpo": {"name": "dpo", "beta": 0.1},
    "smoothed": {"name": "dpo", "beta": 0.2, "label_smoothing": 0.2, "sft_weight": 0.3},
    "ipo": {"name": "ipo", "beta": 0.3},
    "simpo": {"name": "simpo", "beta": 2.5, "gamma": 0.7},
    "orpo": {"name": "orpo", "beta": 0.4},
}


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setitem(head._LOGITS_PER_CHUNK, "cpu", 6000)
    monkeypatch.setitem(head._VOCABULARY_PER_MATMUL, "cpu", 100)


def assert_same(config, model, expected, path="fast"):
    loss, gradients, metrics = first_step(config, path)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    reference.assert_same_gradients(gradients, reference.gradients(model))
    return metrics


def assert_pairs_same(folder, frozen, method, tmp_path, path="fast"):
    model, named = reference.load_stock(folder), {} if method["name"] in ("simpo", "orpo") else {"reference": frozen}
    expected = plain.pair_loss(model, reference.load_stock(frozen), folder, make_pairs(7), **method)
    return assert_same(job(tmp_path, "preference", folder, SEVERAL_PASSES, **method, **named), model, expected, path)


@pytest.mark.parametrize("name", METHODS)
def test_each_preference_loss(name, tiny, tmp_path):
    metrics = assert_pairs_same(tiny(), tiny("qwen3"), METHODS[name], tmp_path)
    models = [reference.load_stock(folder) for folder in (tiny(), tiny("qwen3"))]

    def reward(pair, side):
        own, frozen = (plain.logprobs(model, tiny(), pair["prompt"], pair[side])[0] for model in models)
        return METHODS[name]["beta"] * (own.mean() if name in ("simpo", "orpo") else (own - frozen).sum()).item()

    margins = torch.tensor([reward(pair, "chosen") - reward(pair, "rejected") for pair in make_pairs(7)])
    assert metrics["margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
    assert metrics["accuracy"] == pytest.approx((margins > 0).float().mean().item())


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2", "granite", "phi", "mixtral", "lfm2", "bloom"])
def test_a_shared_prompt_in_each_kind_of_model(family, tiny, tmp_path):
    """Learnt positions, windows, caps, scaled logits, a biased output layer, experts, convolutions, the plain path."""
    path = "plain" if family in PLAIN_FAMILIES else "fast"
    assert_pairs_same(tiny(family), tiny(family), METHODS["smoothed"], tmp_path, path)


@pytest.mark.parametrize("name", ["qwen3_next", "gpt_oss"])
def test_a_shared_prompt_with_recurrent_layers_or_sinks(name, tmp_path):
    assert_pairs_same(folder := save_tiny(name, tmp_path / "base"), folder, METHODS["dpo"], tmp_path)


def test_long_shared_prompts_are_attended_to_once(tiny, tmp_path, monkeypatch):
    skipped, attend = [], cpu.causal_attention
    monkeypatch.setattr(
        cpu, "causal_attention", lambda q, k, *rest: skipped.append(len(k) - len(q)) or attend(q, k, *rest)
    )
    folder, rng = tiny("granite", max_position_embeddings=600), random.Random(0)
    pairs = [
        {"prompt": sentence(rng, prompt), "chosen": " cat", "rejected": " dog " + sentence(rng, reply)}
        for prompt, reply in [(401, 150), (5, 3), (385, 2)]
    ]
    model = reference.load_stock(folder)
    expected = plain.pair_loss(model, reference.load_stock(folder), folder, pairs, **METHODS["smoothed"])
    assert_same(job(tmp_path, "preference", folder, rows=pairs, **METHODS["smoothed"]), model, expected)
    assert {400, 384} <= set(skipped)


def test_the_probe_catches_a_fault_in_sharing(tiny, tmp_path, monkeypatch):
    def wrongly(packing, computed):
        return computed if packing.sharing is None else computed[packing.sharing.rows.sort().values]

    monkeypatch.setattr(Packing, "whole_samples", wrongly)
    assert_pairs_same(tiny(), tiny(), METHODS["dpo"], tmp_path, path="plain")


@pytest.mark.parametrize("from_pairs", [False, True])
def test_kto_has_its_baseline_from_the_whole_step(from_pairs, tiny, tmp_path):
    rows = make_pairs(5) if from_pairs else make_labelled(7)
    sides = [("chosen", True), ("rejected", False)]
    examples = [
        [row | {"completion": row[s], "label": good} for s, good in sides] if from_pairs else [row] for row in rows
    ]
    method, baselines = {"beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.6}, []
    for folder, frozen in [(tiny(), tiny("qwen3")), (tiny("qwen3"), tiny())]:
        model = reference.load_stock(folder)
        expected, baseline = plain.kto_loss(model, reference.load_stock(frozen), folder, examples, **method)
        config = job(tmp_path, "preference", folder, SEVERAL_PASSES, rows=rows, name="kto", reference=frozen, **method)
        assert assert_same(config, model, expected)["kl"] == pytest.approx(baseline, abs=1e-5)
        baselines.append(baseline)
    assert min(baselines) == 0 < max(baselines)


@pytest.mark.parametrize("nearness", [1e-3, 1e-9, 0])
def test_orpo_is_finite_for_a_certain_reply(nearness):
    logprobs = torch.tensor([[-nearness, -2], [-2, -nearness]], dtype=torch.float64, requires_grad=True)
    loss = losses.orpo(losses.Replies(logprobs, None, torch.ones(2, 2)), PreferenceMethod(beta=0.1)).sum()
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


def save_reward_model(base, folder, padding):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=padding)
    torch.nn.init.normal_(model.score.weight, std=0.3)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("family", "padding"), [("llama", 0), ("gemma2", 1), ("gpt2", 0), ("opt", 1), ("bloom", 0)])
def test_the_reward_loss(family, padding, tiny, tmp_path):
    folder = save_reward_model(tiny(family), tmp_path / "base", padding)
    model = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    pairs = [pair | {"margin": number / 4} for number, pair in enumerate(make_pairs(7))]
    config = job(tmp_path, "reward", folder, SEVERAL_PASSES, rows=pairs, centering=0.05)
    path = "plain" if family in PLAIN_FAMILIES else "fast"
    assert_same(config, model, plain.reward_loss(model, folder, pairs, centering=0.05), path)


@pytest.mark.parametrize(
    ("student", "teacher", "method"),
    [
        ("llama", "qwen3", {}),
        ("gemma2", "granite", {"beta": 1.0, "temperature": 2.0}),
        ("phi", "padded", {"beta": 0.3, "sft_share": 0.25}),
        ("padded", "gpt2", {"beta": 1.0, "sft_share": 0.5}),
        ("llama", "bloom", {"temperature": 0.7}),
        ("bloom", "llama", {"beta": 0.5}),
    ],
)
def test_each_divergence(student, teacher, method, tiny, tmp_path):
    path = "plain" if {student, teacher} & PLAIN_FAMILIES else "fast"
    student, teacher = (tiny(vocab_size=384) if name == "padded" else tiny(name) for name in (student, teacher))
    model = reference.load_stock(student)
    expected = plain.distill_loss(model, reference.load_stock(teacher), student, make_rows(7), **method)
    assert_same(job(tmp_path, "distill", student, SEVERAL_PASSES, teacher=teacher, **method), model, expected, path)
