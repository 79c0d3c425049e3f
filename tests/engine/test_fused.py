"""The fused layers against autograd on the usual formulas, in fp64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from isotrain import cpu
from isotrain.cpu import attention
from isotrain.kernels import fused
from isotrain.kernels.accumulation import accumulating_in_place
from isotrain.kernels.fusing import FusedForward
from tests.running import configure, start

IDS = torch.tensor([[3, 0, 3, 6, 1]])
COS, SIN = torch.randn(2, 1, 5, 6, generator=torch.Generator().manual_seed(0))


def usual_attention(query, key, value):
    sees = torch.ones(len(key), len(key), dtype=torch.bool).tril()[-len(query) :]
    query, key, value = (x.transpose(0, 1) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, sees, enable_gqa=True).transpose(0, 1)


#: Ours, the usual formula, and the shapes of their inputs.
LAYERS = {
    "linear": (fused.linear, F.linear, [(2, 5, 7), (3, 7), (3,)]),
    "embedding": (lambda w: fused.embedding(IDS, w, 0), lambda w: F.embedding(IDS, w, 0), [(9, 4)]),
    "rms_norm": (lambda x, w: fused.rms_norm(x, w, 0.1), lambda x, w: F.rms_norm(x, [7], w, 0.1), [(2, 5, 7), (7,)]),
    "gelu": (lambda x: fused.tanh_gelu(6 * x), lambda x: F.gelu(6 * x, approximate="tanh"), [(50, 7)]),
    "swiglu": (fused.swiglu, lambda gate, up: F.silu(gate) * up, [(2, 5, 7), (2, 5, 7)]),
    "gated_mlp": (fused.swiglu, lambda gate, up, w: F.silu(gate) * up @ w.T, [(2, 5, 7), (2, 5, 7), (3, 7)]),
    "rotary": (
        lambda x: fused.rotate(x, COS[:, None], SIN[:, None]),
        lambda x: apply_rotary_pos_emb(x, x, COS.double(), SIN.double())[0],
        [(1, 3, 5, 6)],
    ),
    "lora": (
        lambda y, x, a, b: fused.add_low_rank(y.clone(), x, a, b, 0.7),
        lambda y, x, a, b: y + 0.7 * x @ a.T @ b.T,
        [(5, 9), (5, 7), (2, 7), (9, 2)],
    ),
}


def assert_same_as_usual(ours, usual, shapes):
    torch.manual_seed(0)
    inputs = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    expected = usual(*exact)
    output_grad = torch.randn_like(expected)
    expected_grads = torch.autograd.grad(expected, exact, output_grad)

    def assert_close(actual, wanted):
        assert (actual - wanted).norm() <= 2e-6 * wanted.norm()

    assert_close(ours(*inputs), expected)
    for _ in range(2):  # the first makes the gradients, and the second adds to them
        with accumulating_in_place():
            ours(*inputs).backward(output_grad.float())
    returned = torch.autograd.grad(ours(*inputs), inputs, output_grad.float())
    for x, own, wanted in zip(inputs, returned, expected_grads, strict=True):
        assert_close(x.grad, 2 * wanted)
        assert_close(own, wanted)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients(name):
    assert_same_as_usual(*LAYERS[name])


@pytest.mark.parametrize("tiling", [(96, 1), (128, 32)])
@pytest.mark.parametrize(("queries", "longest_kept"), [(205, 1024), (205, 100), (37, 1024)])
def test_attention_in_blocks(queries, longest_kept, tiling, monkeypatch):
    monkeypatch.setattr(attention, "_tiling", lambda: tiling)
    monkeypatch.setattr(attention, "LONGEST_WITH_KEPT_WEIGHTS", longest_kept)
    shapes = [(queries, 6, 5), (205, 2, 5), (205, 2, 3)]
    assert_same_as_usual(lambda *inputs: cpu.causal_attention(*inputs, None), usual_attention, shapes)


def test_recomputation_skips_a_blocks_last_matmul():
    x, weight = (torch.nn.Parameter(torch.ones(shape)) for shape in [(4, 6), (5, 6)])
    for last in (lambda: fused.linear(x.sin(), weight, None), lambda: fused.swiglu(x.sin(), x, weight)):
        with mock.patch.object(torch, "mm", wraps=torch.mm) as forward_matmul:
            checkpoint(last, use_reentrant=False).sum().backward()
        assert forward_matmul.call_count == 1


def test_a_shared_cast_is_not_used_after_its_input_has_changed():
    x, weight = torch.ones(2, 3), torch.nn.Parameter(torch.ones(1, 3))
    with torch.autocast("cpu", torch.bfloat16):
        assert [fused.linear(x, weight, None).sum(), fused.linear(x.mul_(2), weight, None).sum()] == [6, 12]


@pytest.mark.parametrize(
    ("family", "norm", "rotary"), [("qwen3", True, True), ("gemma2", False, True), ("cohere", False, False)]
)
def test_only_layers_that_are_llamas_are_replaced(family, norm, rotary, tiny, tmp_path):
    engine, _ = start(configure(tmp_path, tiny(family)))
    block = engine.model.network.model.layers[0]
    assert engine.model.fast
    assert isinstance(block.input_layernorm.forward, FusedForward) == norm
    assert isinstance(block.self_attn.forward, FusedForward) == rotary


@pytest.mark.parametrize(
    ("name", "overrides"), [("down_proj", []), ("act_fn", []), ("up_proj.lora_A.default", ["model.lora={}"])]
)
def test_a_users_hook_fires(name, overrides, tiny, tmp_path):
    engine, work = start(configure(tmp_path, tiny(), *overrides))
    calls = []
    engine.model.network.model.layers[0].mlp.get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    engine.backward(work, 1.0)
    assert len(calls) == len(work.micro_batches)
