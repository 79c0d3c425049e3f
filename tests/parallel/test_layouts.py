"""Every layout against one process."""

import itertools
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import AutoPeftModelForCausalLM
from torch import nn

import isotrain
from isotrain import UserError
from isotrain.data.order import Order
from isotrain.parallel.shards import full_tensor, local_tensor
from isotrain.parallel.world import join_world
from tests import reference
from tests.ranks import on_ranks
from tests.running import configure, engine_of, lines, losses, saved_weights, start, task_of
from tests.tasks.text.test_models import IDS, assert_close, logits
from tests.test_loop import Product, run_line
from tests.tiny import DROPOUT, FAMILIES, PLAIN_FAMILIES, make_rows

# Batches of 5, 5 and 1: no rank count here divides them, and the last is smaller than any.
WORK = "train.batch_size=5", "train.steps=20", "optimizer.lr=3e-3", "data.shuffle=true", "checkpoint.enabled=false"
MODELS = {
    "gpt2": ("gpt2", DROPOUT["gpt2"], []),
    "opt": ("opt", DROPOUT["opt"], []),
    "lora": ("llama", DROPOUT["llama"], ["model.lora={rank: 3, dropout: 0.2}"]),
    "window": ("mistral", {}, []),
}
EVERY_LAYOUT = [
    (size, zero, sequence, hybrid)
    for size, zero, sequence, hybrid in itertools.product((2, 3, 4), (0, 2, 3), (1, 2, 3, 4), (False, 2))
    if size % sequence == 0 and (not hybrid or (size == 4 and zero))
]
QUICK = {
    "gpt2": [(2, 0, 1, False), (3, 3, 3, False), (4, 2, 2, 2)],
    "opt": [(2, 3, 2, False), (3, 2, 1, False)],
    "lora": [(2, 2, 1, False), (3, 0, 3, False)],
    "window": [(4, 2, 4, False)],
}


def layout(zero=2, sequence=1, hybrid=False):
    return f"parallel={{zero: {zero}, sequence: {sequence}, hybrid: {hybrid}}}"


def gradients_at(config, steps=(1,), path=None):
    """At the starting weights, whose zeros are randomised."""
    task = task_of(config)
    examples = task.examples("train")
    order = Order(len(examples), config.train.batch_size, config.seed, config.data.shuffle)
    engine = engine_of(task, join_world(config), randomise_zeros=True)
    engine.start_training()
    assert path in (None, engine.facts.get("path")), engine.facts
    found = []
    for step in steps:
        engine.backward(engine.prepare_step(examples, order, step), 1.0)
        found.append(
            {name: full_tensor(grad).cpu().clone() for name, grad in reference.gradients(engine.model).items()}
        )
        engine.model.zero_grad()
    return found


def gradients_and_run(config):
    gradients = gradients_at(config, steps=(1, 3))
    assert isotrain.train(config)["path"] == "fast"
    return gradients


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    def job(model, *overrides):
        family, changes, own = MODELS[model]
        return configure(
            tmp_path_factory.mktemp("job"), tiny(family, **changes), *WORK, *own, *overrides, rows=make_rows(11)
        )

    return job


@pytest.fixture(scope="module")
def alone(job):
    @cache
    def alone(model):
        config = job(model)
        return gradients_and_run(config), lines(config.output)

    return alone


@pytest.mark.parametrize(
    ("model", "size", "zero", "sequence", "hybrid"),
    [
        pytest.param(model, *each, marks=[] if each in QUICK[model] else [pytest.mark.slow])
        for model in MODELS
        for each in EVERY_LAYOUT
    ],
)
def test_gradients_and_twenty_steps(model, size, zero, sequence, hybrid, job, alone):
    config = job(model, layout(zero, sequence, hybrid), "runtime.micro_batch_tokens=40", f"memory.recompute={size % 3}")
    gradients, expected = alone(model)
    for actual, exact in zip(on_ranks(size, gradients_and_run, config)[-1], gradients, strict=True):
        reference.assert_same_gradients(actual, exact)
    assert losses(config.output) == pytest.approx([line["loss"] for line in expected], abs=1e-4)
    for line, plain in zip(lines(config.output), expected, strict=True):
        assert line["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-4)
        assert all(line[name] == plain[name] for name in ("step", "lr", "tokens", "samples"))


def each_gradients(configs):
    return [gradients_at(config)[0] for config in configs]


@pytest.mark.slow
def test_every_fast_family_can_be_split(tiny, tmp_path):
    """Over 4 ranks: more than some have heads, and than any has key heads. A lone sample is shorter than that."""
    families = sorted(FAMILIES.keys() - PLAIN_FAMILIES)
    rows = {family: make_rows(3) for family in families} | {"qwen3": [{"prompt": "a", "completion": "b"}]}
    split = [configure(tmp_path / each, tiny(each), layout(3, 4), rows=rows[each]) for each in families]
    for family, actual in zip(families, on_ranks(4, each_gradients, split)[0], strict=True):
        stock = reference.load_stock(tiny(family))
        reference.mean_loss(stock, reference.encode(tiny(family), rows[family])).backward()
        expected = {f"network.{name}": gradient for name, gradient in reference.gradients(stock).items()}
        reference.assert_same_gradients(actual, expected)


@pytest.mark.parametrize("family", sorted(PLAIN_FAMILIES))
def test_the_plain_path_shards_but_is_not_split(family, tiny, tmp_path):
    folder = tiny(family, **DROPOUT.get(family, {}))
    [expected] = gradients_at(configure(tmp_path, folder))
    reference.assert_same_gradients(on_ranks(2, gradients_at, configure(tmp_path, folder, layout(3)))[0][0], expected)
    with pytest.raises(UserError, match=rf"parallel\.sequence: {family} can't be split, because"):
        on_ranks(2, isotrain.train, configure(tmp_path, folder, layout(3, 2)))


def test_validation_samples_and_the_export_are_those_of_one_process(tiny, tmp_path):
    """With fresh and tied weights, a frozen part, rotary buffers, EMA and fewer samples than ranks."""
    runs = {}
    for name, size, own in [
        ("one", 1, layout()),
        ("two", 2, layout(0)),
        ("three", 3, layout(2, 3)),
        ("four", 4, layout(3)),
    ]:
        common = "train.ema=0.6", "model.pretrained=false", "model.freeze=[layers.0.mlp]", "train.steps=4"
        evaluation = "eval={every: 2, at_start: true, samples: 2, max_new_tokens: 4}"
        config = configure(tmp_path / name, tiny(), *common, evaluation, own, validation=make_rows(3, seed=1))
        on_ranks(size, isotrain.train, config)
        model = reference.load_stock(Path(config.output) / "model")
        assert model.lm_head.weight is model.model.embed_tokens.weight
        runs[name] = lines(config.output, "val_loss"), lines(config.output, "output", "samples.jsonl"), logits(model)
    for evaluations, samples, exported in runs.values():
        assert evaluations == [pytest.approx(line, rel=1e-6) for line in runs["one"][0]]
        assert [line["val_samples"] for line in evaluations] == [3, 3, 3]
        assert samples == runs["one"][1]
        assert_close(exported, runs["one"][2])


def test_five_validation_samples_on_one_two_and_four_processes(tiny, tmp_path):
    rows = make_rows(5, seed=1)
    expected = reference.mean_loss(reference.load_stock(tiny()), reference.encode(tiny(), rows)).item()
    for size in (1, 2, 4):
        config = configure(
            tmp_path / str(size), tiny(), "optimizer.lr=0", f"train.batch_size={size + 3}", validation=rows
        )
        best = on_ranks(size, isotrain.train, config)[-1]["best"]
        assert (best["val_loss"], best["val_samples"]) == (pytest.approx(expected, abs=1e-6), 5)
        source = reference.load_stock(tiny()).state_dict()
        assert all(torch.equal(weight, source[name]) for name, weight in saved_weights(config.output).items())


def test_a_sharded_adapter_with_new_tokens_exports_as_in_one_process(tiny, tmp_path):
    exported = []
    for size in (1, 3):
        overrides = "model.lora={}", "model.new_tokens=[<one>]", "train.steps=3", "optimizer.lr=1e-2", layout(3)
        config = configure(
            tmp_path / str(size), tiny(), *overrides, rows=[*make_rows(4), {"prompt": "a", "completion": "<one>"}]
        )
        on_ranks(size, isotrain.train, config)
        exported.append(logits(AutoPeftModelForCausalLM.from_pretrained(Path(config.output) / "model"), IDS))
    torch.testing.assert_close(*exported, atol=1e-4, rtol=0)
    assert not torch.allclose(exported[0][..., :-1], logits(reference.load_stock(tiny())), atol=0.1)


def held_elements(config):
    engine, work = start(config, join_world(config))
    engine.backward(work, 1.0)
    parameters = list(engine.model.parameters())
    return [sum(local_tensor(x).numel() for x in tensors) for tensors in (parameters, [p.grad for p in parameters])]


@pytest.mark.parametrize(("own", "copies"), [(layout(3), 1), (layout(2, hybrid=2), 2), (layout(0), 4)])
def test_how_many_copies_the_ranks_hold(own, copies, tiny, tmp_path):
    total = reference.load_stock(tiny()).num_parameters()
    held = on_ranks(4, held_elements, configure(tmp_path, tiny(), own))
    assert [sum(column) for column in zip(*held, strict=True)] == [copies * total] * 2
    assert max(weights for weights, _ in held) < 1.1 * copies * total / 4


def verdicts(configs):
    return [isotrain.verify(config) for config in configs]


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def test_half_precision_meets_its_bound(precision, job):
    cases = [
        ("gpt2", layout(0)),
        ("opt", layout(2, 2)),
        ("lora", layout(3)),
        ("lora", layout(0, 2)),
        ("window", layout(3, 2)),
    ]
    configs = [job(*case, f"train.precision={precision}", "runtime.micro_batch_tokens=30") for case in cases]
    for verdict in on_ranks(2, verdicts, configs)[0]:
        assert verdict.passed, str(verdict)
        assert max(difference.error for difference in verdict.gradients) > 1e-4  # it did compute in 16 bits


class Gated(Product):
    """Only samples with a slope above 1 use the second weight, so in a step some ranks do and some don't."""

    def __init__(self):
        super().__init__()
        self.gated = nn.Parameter(torch.ones(5))

    def forward(self, batch):
        extra = (self.gated * batch[batch > 1].sum()).sum().float() if (batch > 1).any() else 0
        return {"loss": super().forward(batch.to(self.line.weight.dtype))["loss"] + extra}


def run_gated(folder, slopes, *overrides):
    run_line(folder, slopes, "train.batch_size=2", "optimizer.weight_decay=0.1", *overrides, model=Gated())


@pytest.mark.parametrize(("zero", "offload"), [(0, "none"), (2, "none"), (3, "none"), (2, "cpu"), (3, "disk")])
def test_unused_parameters_and_an_overflow_on_one_rank(zero, offload, tmp_path):
    slopes = [1.0, 2.0, 0.5, 0.25, 0.5, 12.0, 1.5, 1.0]  # in step 3, only the second rank's gradient overflows
    run_gated(tmp_path / "one", slopes, "train.precision=fp16")
    on_ranks(2, run_gated, tmp_path / "two", slopes, "train.precision=fp16", layout(zero), f"memory.offload={offload}")
    one, two = (lines(tmp_path / name / "run") for name in ("one", "two"))
    for run in (one, two):
        assert [(line.get("skipped"), line["loss_scale"] / 2**13) for line in run] == [
            (None, 2),
            (None, 2),
            (True, 2),
            (None, 1),
        ]
    torch.testing.assert_close(
        saved_weights(tmp_path / "two/run"), saved_weights(tmp_path / "one/run"), atol=1e-5, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("zero", [0, 2, 3])
def test_compiled_blocks_shard_and_split(zero, job, alone):
    config = job("lora", layout(zero, 2), "runtime.compile=true", "memory.recompute=1")
    reference.assert_same_gradients(on_ranks(2, gradients_at, config)[0][0], alone("lora")[0][0])


def split_attention(shape, key_heads):
    from isotrain.parallel.sequence import SequenceGroup

    def attend(query, key, value, first_head):
        heads_first = (x.movedim(0, -2) for x in (query, key, value))
        return nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True).movedim(-2, 0)

    torch.manual_seed(0)
    group, (*outer, heads, dim) = SequenceGroup(dist.group.WORLD), shape
    inputs = [torch.randn(*outer, count, dim, requires_grad=True) for count in (heads, key_heads, key_heads)]
    upstream, own = torch.randn(shape), group.own(shape[0])
    expected = attend(*inputs, 0)
    parts = [x.detach()[own].requires_grad_() for x in inputs]
    actual = group.attention(attend, *parts, shape[0])
    torch.testing.assert_close(actual, expected[own])
    gradients = torch.autograd.grad(expected, inputs, upstream)
    torch.testing.assert_close(torch.autograd.grad(actual, parts, upstream[own]), tuple(x[own] for x in gradients))
    return len(actual)


def split_attentions():
    cases = [((9, 2, 6, 4), 2), ((2, 3, 9, 4), 3), ((7, 1, 2, 4), 2), ((5, 2, 7, 3), 1)]
    return [split_attention(*case) for case in cases]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_the_exchange_with_a_batch_dimension_and_nothing_that_divides(size):
    assert [sum(stretches) for stretches in zip(*on_ranks(size, split_attentions), strict=True)] == [9, 2, 7, 5]
