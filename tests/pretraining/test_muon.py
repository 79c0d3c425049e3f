"""Muon, against torch's own, and on every layout."""

import itertools
from unittest import mock

import pytest
import torch

import isotrain
from isotrain import Update, UserError
from isotrain.optim import muon
from tests import reference
from tests.families import save_tiny
from tests.large.jobs import Models, parallel
from tests.ranks import on_ranks
from tests.running import assert_same_run, configure, losses, saved_weights, train_until
from tests.tiny import make_rows

LR, DECAY = 3e-3, 0.1


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory)


def torchs_muon(matrices):
    return torch.optim.Muon(matrices, LR, DECAY, momentum=0.9, adjust_lr_fn="match_rms_adamw")


def torch_in_fp32():
    return mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("shape", [(37, 24), (24, 37), (64, 64), (3, 50), (3, 20, 33)])
def test_the_update_is_torchs_within_bf16s_rounding(shape):
    torch.manual_seed(0)
    start, gradients = torch.randn(shape), torch.randn(3, *shape)

    def torchs_change():
        matrices = [each.clone() for each in start.view(-1, *shape[-2:])]
        optimizer = torchs_muon(matrices)
        for gradient in gradients:
            for matrix, own in zip(matrices, gradient.view(-1, *shape[-2:]), strict=True):
                matrix.grad = own.clone()
            optimizer.step()
        return torch.stack(matrices).view(shape) - start * (1 - LR * DECAY) ** 3

    weight, momentum = start.clone(), torch.zeros(shape)
    for done, gradient in enumerate(gradients):
        muon.Muon(0.9).step(Update([weight], [gradient.clone()], {"momentum": [momentum]}, LR, DECAY, done, 1.0))
    change = weight - start * (1 - LR * DECAY) ** 3
    assert distance(change, torchs_change()) < 8 * torch.finfo(torch.bfloat16).eps
    with torch_in_fp32():
        assert distance(change, torchs_change()) < 2e-4


def job(folder, model, *overrides, steps=20):
    optimizer = f"optimizer={{name: muon, lr: {LR}, weight_decay: {DECAY}, momentum: 0.9, schedule: constant}}"
    return configure(folder, model, optimizer, f"train.steps={steps}", "train.batch_size=7", *overrides)


def test_a_run_is_a_plain_loop_with_muon_for_the_hidden_matrices_and_adamw_for_the_rest(tiny, tmp_path):
    isotrain.train(config := job(tmp_path, tiny("qwen3"), steps=5))
    stock = reference.load_stock(tiny("qwen3"))
    matrices = [p for name, p in stock.named_parameters() if name.endswith("_proj.weight")]
    others = [p for name, p in stock.named_parameters() if not name.endswith("_proj.weight")]
    both = torchs_muon(matrices), torch.optim.AdamW(others, LR, weight_decay=DECAY)
    optimizer = mock.Mock(step=lambda: [each.step() for each in both], zero_grad=stock.zero_grad)
    with torch_in_fp32():
        expected = reference.train(stock, [reference.encode(tiny("qwen3"), make_rows(7))] * 5, optimizer)
    assert losses(config.output) == pytest.approx([loss for loss, _ in expected], abs=1e-5)
    for name, weight in saved_weights(config.output).items():
        torch.testing.assert_close(weight, stock.state_dict()[name], atol=2e-5, rtol=0)


def test_which_parameters_are_its_own(tmp_path):
    from transformers import AutoModelForCausalLM

    def chosen(family):
        layers = AutoModelForCausalLM.from_pretrained(save_tiny(family, tmp_path / family)).model.layers
        matrices = muon.hidden_matrices(layers)
        return {
            name.removesuffix(".weight").rpartition(".")[2] for name, p in layers.named_parameters() if p in matrices
        }

    attention = {"q_proj", "k_proj", "v_proj"}
    assert chosen("gpt_oss") == attention | {"o_proj", "router", "gate_up_proj", "down_proj"}
    assert chosen("lfm2") == attention | {"in_proj", "out_proj", "w1", "w2", "w3"}


def train_each(configs):
    """Returns how many matrices this rank has orthogonalised in each."""
    counts = []
    for config in configs:
        with mock.patch.object(muon, "orthogonalize", side_effect=muon.orthogonalize) as spy:
            isotrain.train(config)
        counts.append(sum(len(call.args[0]) for call in spy.call_args_list))
    return counts


def assert_like_one_process(size, cases, models, folder, steps=20):
    configs = [
        job(folder / str(number), models(name), *parallel(layout), *settings, steps=steps)
        for number, (name, layout, *settings) in enumerate(cases)
    ]
    counts, alone = on_ranks(size, train_each, configs), {}
    for config, (name, layout, *settings) in zip(configs, cases, strict=True):
        work = name, *(each for each in settings if each.startswith("model."))
        if work not in alone:
            isotrain.train(one := job(folder / f"one{len(alone)}", models(name), *work[1:], steps=steps))
            alone[work] = losses(one.output)
        assert losses(config.output) == pytest.approx(alone[work], abs=1e-4), (name, layout, settings)
    return counts


def test_the_same_losses_on_four_ranks_which_share_the_matrices_out(models, tmp_path):
    cases = [("qwen3", "zero=0"), ("qwen3", "tensor=2 zero=3"), ("qwen3", "hybrid=2", "memory.offload=disk")]
    cases += [("qwen3_moe", "experts=2 tensor=2")]
    by_rank = assert_like_one_process(4, cases, models, tmp_path, steps=4)
    for counts in list(zip(*by_rank, strict=True))[:2]:
        assert sum(counts) == 4 * 14 and max(counts) <= 4 * 5, counts


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, 4, 6])
def test_the_same_losses_on_every_layout(size, models, tmp_path):
    groups = [
        f"tensor={tensor} sequence={sequence}"
        for tensor, sequence in [(1, 1), (2, 1), (1, 2)]
        if size % (tensor * sequence) == 0
    ]
    cases = [("qwen3", f"zero={zero} {each}") for zero, each in itertools.product((0, 2, 3), groups)]
    cases += [
        ("gpt2", "zero=3"),
        ("llama", "zero=3", "memory.offload=disk"),
        ("llama", "zero=2", "model.lora={rank: 2}"),
    ]
    if size % 2 == 0:
        cases += [("qwen3", "tensor=2 zero=3", "memory.offload=disk"), ("qwen3", "tensor=2", "model.lora={rank: 3}")]
        cases += [
            ("qwen3_moe", "experts=2 zero=3"),
            ("qwen3_moe", "tensor=2"),
            ("qwen3", f"tensor=2 hybrid={size // 2}"),
        ]
    if size == 6:  # an MLP of 37 is refused in tensor groups of 2 with 3 shards
        cases = [("olmo2" if name == "qwen3" else name, *rest) for name, *rest in cases]
    assert_like_one_process(size, cases, models, tmp_path)


def test_a_run_resumes_exactly_and_across_layouts(models, tmp_path):
    unbroken, stopped = (job(tmp_path / name, models("qwen3"), steps=8) for name in "ab")
    isotrain.train(unbroken)
    train_until(stopped, 3)
    isotrain.train(stopped)
    assert_same_run(stopped.output, unbroken.output)
    for size, step, settings in [(2, 2, ["parallel.tensor=2"]), (3, 5, ["parallel.zero=3"])]:
        on_ranks(size, train_until, job(tmp_path / "c", models("qwen3"), *settings, steps=8), step)
    isotrain.train(moved := job(tmp_path / "c", models("qwen3"), "memory.offload=disk", steps=8))
    assert losses(moved.output) == pytest.approx(losses(unbroken.output), abs=1e-4)


def test_the_forecast_counts_one_state_for_a_matrix(tiny, tmp_path):
    sizes = {name: 4 * p.numel() for name, p in reference.load_stock(tiny()).named_parameters()}
    expected = sum(size * (1 if "_proj" in name else 2) for name, size in sizes.items())
    assert isotrain.plan(job(tmp_path, tiny()))["breakdown"]["optimizer"] == expected


def test_a_setting_that_nothing_would_read_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match="none of those is trained"):
        isotrain.train(job(tmp_path, tiny(), "model.freeze=[layers]"))
    with pytest.raises(UserError, match=r"optimizer\.momentum needs optimizer\.name muon"):
        configure(tmp_path, tiny(), "optimizer.momentum=0.5")
