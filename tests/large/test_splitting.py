"""Tensor and expert parallelism, against stock transformers and against one process."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import Shard, _StridedShard
from torch.nn.utils.rnn import pad_sequence

import isotrain
from isotrain import UserError
from isotrain.lm.packed_task import language_models
from isotrain.parallel.shards import can_shard_again, chunk, local_tensor
from isotrain.parallel.world import join_world
from tests import reference
from tests.families import CAUSAL_TYPES, save_tiny
from tests.large.jobs import CUT, LORA, ROWS, assert_like_one_process, first_gradients, parallel, stock_gradients
from tests.ranks import on_ranks
from tests.running import configure, engine_of, lines, losses, saved_weights, task_of, train_until, verify_each
from tests.tasks.post_training.jobs import job
from tests.tasks.rl.jobs import VARIETY, rl_job, save_reward_model
from tests.tiny import make_rows

DENSE = ["llama", "qwen3", "gemma3_text", "phi3", "olmo2", "gpt_neox"]
SPARSE = ["qwen3_moe", "mixtral", "deepseek_v3", "qwen2_moe"]
NF4, ADAPTED = "model.quantize=nf4", "model.lora={}"


def test_every_gradient_on_four_ranks(models, tmp_path):
    cases = [
        ("qwen3", "tensor=2"),
        ("dropout", "tensor=2 sequence=2 zero=0"),
        ("dropout", "tensor=2 zero=3", LORA, NF4),
        ("idle", "experts=2 zero=3"),
        ("moe-dropout", "experts=4 tensor=2 sequence=2", "model.router_loss=true"),
        ("qwen3_moe", "experts=2 tensor=2", ADAPTED, NF4),
    ]
    assert_like_one_process(4, cases, models, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("name", [*DENSE, "dropout"])
def test_tensor_groups_with_each_stage_and_sequence_groups(name, size, models, tmp_path):
    tensors = (2, 4) if name in ("phi3", "olmo2", "gpt_neox") else (2,)
    layouts = [
        f"tensor={tensor} zero={zero} sequence={sequence}"
        for tensor, zero, sequence in itertools.product(tensors, (0, 2, 3), (1, 2))
        if size % (tensor * sequence) == 0
    ]
    layouts += [f"tensor=2 hybrid={hybrid} zero=3" for hybrid in (2, 4) if hybrid < size]
    cases = [(name, layout) for layout in layouts]
    cases += [(name, layouts[-1], LORA), (name, layouts[0], LORA, NF4), (name, layouts[1], "runtime.fast_path=false")]
    cases += [(name, layouts[0], "memory.offload=disk")] if name == "llama" else []
    cases = [case for case in cases if "sequence=2" not in case[1] or "runtime.fast_path=false" not in case]
    assert_like_one_process(size, cases, models, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("name", [*SPARSE, "idle", "moe-dropout"])
def test_expert_groups_alone_and_with_all_else(name, size, models, tmp_path):
    grid = itertools.product((2, 4), (1,) if name == "idle" else (1, 2), (0, 2, 3), (1, 2))
    layouts = [
        f"experts={experts} tensor={tensor} zero={zero} sequence={sequence}"
        for experts, tensor, zero, sequence in grid
        if size % experts == 0 and size % (tensor * sequence) == 0
    ]
    layouts = layouts[:: 1 if name == "qwen3_moe" or size == 2 else 5]
    cases = [(name, layout) for layout in layouts] + [(name, "experts=2 hybrid=2")] * (size > 2)
    cases += [
        (name, layouts[-1], ADAPTED),
        (name, layouts[1], ADAPTED, NF4),
        (name, "experts=2", "memory.offload=disk"),
    ]
    cases += [(name, "experts=2", "runtime.fast_path=false")] + [(name, "tensor=2")] * (name != "idle")
    assert_like_one_process(size, cases, models, tmp_path)


def splittable(folder, tmp_path):
    """The layout of two ranks that splits all that the model lets be split, if anything."""
    task = task_of(configure(tmp_path, folder))
    model = task.skeleton()
    return " ".join(f"{axis}=2" for axis in ("tensor", "experts") if 2 in task.split_degrees(model, axis, [2]))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", CAUSAL_TYPES)
def test_every_type_that_takes_a_degree_keeps_its_gradients_and_its_path(model_type, tmp_path):
    try:
        folder = save_tiny(model_type, tmp_path / "base")
        layout = splittable(folder, tmp_path)
    except Exception:
        pytest.skip("no tiny one can be built, or it is refused")
    if not layout:
        pytest.skip("it has nothing to split")
    config = configure(tmp_path, folder, *parallel(layout), rows=make_rows(4))
    engine = engine_of(task_of(config))
    engine.start_training()
    [verdict] = on_ranks(2, verify_each, [config])[0]
    assert verdict.passed, str(verdict)
    assert ("plain path" in verdict.layout) == (engine.facts["path"] == "plain"), verdict.layout


def test_a_plan_that_splits_heads_wrongly_is_caught_by_the_probe(tmp_path):
    """Gemma 3n's MLP takes statistics over all of its features, which its plan splits."""
    config = configure(tmp_path, save_tiny("gemma3n_text", tmp_path / "base"), "parallel.tensor=2", "train.steps=1")
    gradients = on_ranks(2, gradients_then_train, config)[0]
    expected = {name: each for name, each in stock_gradients(config.model.name).items() if each is not None}
    reference.assert_same_gradients({name: gradients[name] for name in expected}, expected)
    assert "every rank computes all heads" in Path(config.output, "train.log").read_text()


@pytest.mark.parametrize("family", ["mixtral", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_the_balancing_loss_is_the_stock_one_of_the_whole_batch(family, tmp_path):
    folder = save_tiny(family, tmp_path / "base", router_aux_loss_coef=0.7)
    stock, samples = reference.load_stock(folder), reference.encode(folder, ROWS)
    ids, labels = (pad_sequence(list(each), True, fill) for each, fill in zip(zip(*samples), (0, -100), strict=True))  # noqa: B905
    mask = pad_sequence([torch.ones_like(each) for each, _ in samples], True)
    output = stock(input_ids=ids, attention_mask=mask, labels=labels, output_router_logits=True)
    output.loss.backward()
    expected = {f"network.{name}": gradient for name, gradient in reference.gradients(stock).items()}
    chosen = torch.stack([logits[mask.flatten() > 0].topk(2).indices for logits in output.router_logits])
    loads = torch.stack([layer.flatten().bincount(minlength=4) for layer in chosen]).double()

    settings = "model.router_loss=true", "train.steps=1", *CUT
    for number, (size, layout) in enumerate([(1, ""), (4, "experts=2 tensor=2")]):
        config = configure(tmp_path / str(number), folder, *settings, *parallel(layout), rows=ROWS)
        reference.assert_same_gradients(on_ranks(size, gradients_then_train, config)[0], expected)
        [line] = lines(config.output)
        assert line["loss"] == pytest.approx(output.loss.item(), abs=1e-5)
        assert line["router_loss"] == pytest.approx(0.7 * output.aux_loss.item(), rel=1e-5)
        assert line["expert_imbalance"] == pytest.approx((loads.amax(1) / loads.mean(1)).mean().item())
        assert line["idle_experts"] == (loads == 0).double().mean()


def gradients_then_train(config):
    [gradients] = first_gradients([config])
    isotrain.train(config)
    return gradients


def test_the_idle_model_leaves_a_ranks_experts_without_a_token(models):
    for name, gradient in stock_gradients(models("idle")).items():
        if ".experts." in name:
            assert gradient[:2].any() and not gradient[2:].any()


def post_training_jobs(folder, models, layout):
    def make(label, task, *overrides, **method):
        return job(folder / label, task, models("qwen3_moe"), *parallel(layout), *CUT, *overrides, **method)

    rewards = [VARIETY, save_reward_model(folder / "judge")]
    return {
        "dpo": make("dpo", "preference", reference=models("llama")),
        "kto": make("kto", "preference", ADAPTED, NF4, name="kto"),
        "reward": make("reward", "reward", ADAPTED, NF4),
        "distill": make("distill", "distill", NF4, teacher=models("gpt2")),
        "grpo": rl_job(
            folder / "grpo", models("qwen3_moe"), *parallel(layout), ADAPTED, NF4, beta=0.1, rewards=rewards
        ),
    }


@pytest.mark.parametrize(
    ("size", "layout", "names"),
    [
        (2, "tensor=2 experts=2", ["dpo", "grpo"]),
        pytest.param(4, "tensor=2 experts=4 zero=3", None, marks=pytest.mark.slow),
        pytest.param(4, "experts=2 zero=0", None, marks=pytest.mark.slow),
        pytest.param(8, "tensor=2 experts=2 sequence=2", None, marks=pytest.mark.slow),
    ],
)
def test_post_training_passes_verify_by_its_fixed_bounds(size, layout, names, models, tmp_path):
    configs = post_training_jobs(tmp_path, models, layout)
    names = names or list(configs)
    for name, verdict in zip(names, on_ranks(size, verify_each, [configs[name] for name in names])[0], strict=True):
        assert verdict.passed and max(each.error for each in verdict.gradients) <= 1e-5, f"{name}: {verdict}"


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["train.precision=bf16", "train.precision=fp16", "runtime.compile=true"])
def test_in_16_bits_and_compiled(settings, models, tmp_path):
    routed_to_all = save_tiny("qwen3_moe", tmp_path / "base", num_experts_per_tok=4)  # so rounding tips no choice
    cases = [(models("dropout"), "tensor=2", LORA, NF4), (routed_to_all, "tensor=2 experts=2 zero=3")]
    cases += [(routed_to_all, "experts=2", ADAPTED, NF4), (routed_to_all, "zero=2", ADAPTED)]
    configs = [
        configure(tmp_path / str(number), model, *parallel(layout), settings, *CUT, *others)
        for number, (model, layout, *others) in enumerate(cases)
    ]
    for verdict in on_ranks(2, verify_each, configs)[0]:
        assert verdict.passed, str(verdict)


def test_a_run_moves_from_a_tensor_group_to_an_expert_group_to_one_process(models, tmp_path):
    def config(name, layout=""):
        settings = "train={steps: 20, batch_size: 5, ema: 0.7, precision: fp32}", "optimizer.lr=1e-3"
        more = (
            "model.freeze=[layers.0.mlp, layers.1.self_attn.o_proj]",
            "eval={every: 6, samples: 3, max_new_tokens: 4}",
        )
        overrides = *settings, *more, "model.router_loss=true", *parallel(layout)
        return configure(tmp_path / name, models("moe-dropout"), *overrides, rows=make_rows(11), validation=ROWS)

    isotrain.train(unbroken := config("unbroken"))
    on_ranks(2, train_until, config("moved", "tensor=2"), 7)
    on_ranks(4, train_until, config("moved", "experts=4"), 13)
    moved = config("moved")
    assert isotrain.train(moved)["resumed_at"] == [7, 13]
    assert losses(moved.output) == pytest.approx(losses(unbroken.output), abs=1e-4)
    for key in ("grad_norm", "expert_imbalance"):
        norms = ([line[key] for line in lines(run.output)] for run in (moved, unbroken))
        assert next(norms) == pytest.approx(next(norms), rel=1e-4)
    assert lines(moved.output, "val_loss") == [pytest.approx(x, rel=1e-4) for x in lines(unbroken.output, "val_loss")]
    assert lines(moved.output, "output", "samples.jsonl") == lines(unbroken.output, "output", "samples.jsonl")
    assert saved_weights(moved.output).keys() == stored_names(models("moe-dropout"))


def stored_names(folder):
    from safetensors import safe_open

    return {name for path in Path(folder).glob("*.safetensors") for name in safe_open(path, "pt").keys()}  # noqa: SIM118


def held_and_read(config):
    """Of the experts' weights: the elements that this rank holds, and the experts that it has read."""
    from isotrain.hub import stored_weights

    opened, read = stored_weights.safe_open, set()

    class Watched:
        def __init__(self, path, framework):
            self.file, self.is_listing = opened(path, framework), False

        def keys(self):
            self.is_listing = True  # which only maps the file
            return self.file.keys()

        def get_tensor(self, key):
            read.update([] if self.is_listing else re.findall(r"experts\.(\d)\.", key))
            return self.file.get_tensor(key)

    stored_weights.safe_open = Watched
    engine = engine_of(task_of(config), join_world(config))
    split = [p for name, p in engine.model.named_parameters() if name.endswith(("_proj", "_proj.weight"))]
    assert all(layer.group for layer in language_models(engine.model)[""].experts)
    return sum(local_tensor(p).numel() for p in split) / sum(p.numel() for p in split), read


def test_a_rank_reads_and_holds_only_its_own_part(models, tmp_path):
    config = configure(tmp_path, models("mixtral"), *parallel("experts=4 tensor=4 zero=0"), "model.freeze=[layers.0]")
    assert on_ranks(4, held_and_read, config) == [(0.25, {str(rank)}) for rank in range(4)]


@pytest.mark.parametrize(
    ("name", "layout", "processes", "message"),
    [
        ("llama", "tensor=4", 4, "llama has 2 key-value heads, which 4 ranks can't share evenly. .*tensor=1, 2$"),
        ("gpt2", "tensor=2", 2, "gpt2 has no tensor-parallel plan .*parallel.tensor=1$"),
        ("llama", "experts=2", 2, "llama has no experts .*parallel.experts=1$"),
        ("mixtral", "experts=3", 3, "mixtral has 4 experts in a layer, .*parallel.experts=1, 2, 4$"),
        ("llama", "tensor=2", 3, "groups of 2 don't divide 3 processes. What would work: parallel.tensor=1, 3 "),
        ("llama", "tensor=2 sequence=2", 2, "4 ranks share each sample.*parallel.tensor=1 as it is.*--nproc 4"),
    ],
)
def test_what_cannot_work_is_refused_with_the_degrees_that_would(name, layout, processes, message, models, tmp_path):
    with pytest.raises(UserError, match=message):
        isotrain.plan(configure(tmp_path, models(name), *parallel(layout)), processes=processes)


def test_uneven_parts_are_sharded_only_where_torch_agrees_on_their_rows(models, tmp_path):
    for rows, parts, shards in itertools.product([5, 24, 37, 50], [2, 3, 4], [2, 3, 4]):
        placements, agrees = [_StridedShard(0, split_factor=parts), Shard(0)], True
        for shard, part in itertools.product(range(shards), range(parts)):
            [length], _ = _compute_local_shape_and_global_offset([rows], [shards, parts], [shard, part], placements)
            agrees &= length == len(chunk(chunk(range(rows), parts, part), shards, shard))
        assert can_shard_again(rows, parts, shards) == agrees, (rows, parts, shards)
    with pytest.raises(UserError, match=r"parallel\.tensor: 2 doesn't divide the 37 rows of .*among 3 ranks"):
        isotrain.plan(configure(tmp_path, models("qwen3"), *parallel("tensor=2 zero=3")), processes=6)
