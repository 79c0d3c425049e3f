"""Each GPU kernel against plain torch on a CPU, in fp64 where it can be."""

from contextlib import nullcontext
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel

from isotrain.kernels import nf4
from isotrain.kernels.grouped_matmul import grouped_matmul
from isotrain.lm import attention_kernels, head
from isotrain.lm.packing import AttentionOptions, Packing
from isotrain.lm.padded_attention import padded_attention
from isotrain.randomness.keys import seeded
from isotrain.randomness.masks import drop, token_keys
from isotrain.tasks.speech.spec_augment import MaskingWithoutWaits
from tests.sounds import NOISY, save_encoder

LENGTHS = [1, 257, 64, 5, 130, 63]


def error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


def plain_attention(query, key, value, rows, window, options):
    outputs = []
    for q, k, v, own_rows in zip(*(x.split(LENGTHS) for x in (query, key, value, rows)), strict=True):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * options.scale
        if options.softcap:
            scores = torch.tanh(scores / options.softcap) * options.softcap
        sees = torch.ones(len(q), len(q), dtype=torch.bool).tril().triu(1 - (window or len(q)))
        weights = scores.masked_fill(~sees, -torch.inf).softmax(-1)
        if options.dropout:
            weights = drop(weights, options.dropout, options.site, own_rows, first_head=options.first_head)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(outputs)


TRITON = attention_kernels.triton_attention


@pytest.mark.parametrize(
    ("kernel", "dtype", "dim", "window", "softcap", "dropout"),
    [
        (attention_kernels.flash_attention, torch.bfloat16, 64, None, None, 0.0),
        (attention_kernels.flash_attention, torch.float16, 24, 70, None, 0.0),
        (padded_attention, torch.float32, 12, 70, 2.0, 0.2),
        (padded_attention, torch.float32, 16, None, None, 0.0),
        (padded_attention, torch.float16, 64, 70, None, 0.0),
        (attention_kernels.per_sample_attention, torch.float16, 64, None, None, 0.0),
        pytest.param(TRITON, torch.bfloat16, 64, None, None, 0.2, marks=pytest.mark.triton),
        pytest.param(TRITON, torch.float16, 72, 70, 2.0, 0.2, marks=pytest.mark.triton),
        pytest.param(TRITON, torch.bfloat16, 256, 3, 2.0, 0.0, marks=pytest.mark.triton),
    ],
)
def test_attention(kernel, dtype, dim, window, softcap, dropout, card):
    card("T4" if kernel is padded_attention else "H100")
    torch.manual_seed(0)
    *inputs, output_grad = (torch.randn(sum(LENGTHS), heads, dim).to(dtype) for heads in (6, 2, 2, 6))
    rows, bounds = token_keys(5, sum(LENGTHS)), torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32)
    options = AttentionOptions(0.8 * dim**-0.5, softcap, dropout, site=11, first_head=3)

    exact = [x.double().requires_grad_() for x in inputs]
    expected = plain_attention(*exact, rows, window, options)
    expected.backward(output_grad.double())
    on_gpu = [x.cuda().requires_grad_() for x in inputs]
    output = kernel(*on_gpu, Packing(LENGTHS, bounds.cuda(), rows.cuda(), window=window), options)
    output.backward(output_grad.cuda())

    errors = [error(output, expected), *(error(x.grad, y.grad) for x, y in zip(on_gpu, exact, strict=True))]
    assert max(errors) < max(1e-6, 2 * torch.finfo(dtype).eps), errors


@pytest.mark.parametrize(("shape", "axis"), [((1, 301, 515), -2), ((3, 4, 9, 40), 0), ((5, 1, 1), 0), ((7,), 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dropout_has_the_masks_of_a_cpu(shape, axis, dtype):
    x = (1 + torch.rand(shape)).to(dtype)
    rows = token_keys(3, shape[axis])
    expected = drop(x, 0.5, 7, rows, axis, first_head=2)
    on_gpu = x.cuda().requires_grad_()
    output = drop(on_gpu, 0.5, 7, rows.cuda(), axis, first_head=2)
    output.backward(x.cuda())
    assert output.cpu().equal(expected) and on_gpu.grad.cpu().equal(expected)


@pytest.mark.parametrize(("bias", "logit_map"), [(False, head.LogitMap()), (True, head.LogitMap(0.5, 3.0))])
def test_the_output_layers_loss(bias, logit_map, card, monkeypatch):
    card("H100")
    vocabulary = 9003  # odd, and more than the kernel takes at once
    monkeypatch.setattr(head, "_LOGITS_PER_FUSED_CHUNK", 128 * vocabulary)
    monkeypatch.setitem(head._LOGITS_PER_CHUNK, "cuda", 128 * vocabulary)
    torch.manual_seed(0)
    exact, hidden, labels = torch.nn.Linear(40, vocabulary, bias), 4 * torch.randn(300, 40), torch.randint(9003, (300,))
    layer, on_gpu = torch.nn.Linear(40, vocabulary, bias).cuda(), hidden.cuda().requires_grad_()
    layer.load_state_dict(exact.state_dict())
    with torch.autocast("cuda", torch.bfloat16):
        loss = head.summed_loss(layer, logit_map, on_gpu, labels.cuda(), vocabulary)
    loss.backward()

    hidden = hidden.double().requires_grad_()
    expected = F.cross_entropy(logit_map(exact.double()(hidden)), labels, reduction="sum")
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)
    pairs = zip([on_gpu, *layer.parameters()], [hidden, *exact.parameters()], strict=True)
    assert max(error(x.grad, y.grad) for x, y in pairs) < 2 * torch.finfo(torch.bfloat16).eps


def test_spec_augment_masks_as_the_stock_one_does(tmp_path):
    network = AutoModel.from_pretrained(save_encoder("wavlm", tmp_path, **NOISY), use_kernels=False)
    network.config.mask_feature_min_masks, wave, results = 0, torch.randn(1, 16000).cuda(), []
    for masking in (nullcontext(), MaskingWithoutWaits()):
        network.cuda().train().zero_grad()
        with seeded(1), masking:
            output = network(wave).last_hidden_state
        output[..., 0].sum().backward()
        results.append([output, network.masked_spec_embed.grad.clone()])
    assert results[0][1].any()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nf4_has_the_codes_and_the_values_of_a_cpu(dtype):
    """Through bitsandbytes' kernel, if that is installed."""
    matrix = torch.randn(301, 77, generator=torch.Generator().manual_seed(0))
    on_cpu, on_gpu = (nf4.quantize(matrix, torch.device(name)) for name in ("cpu", "cuda"))
    assert on_gpu.codes.cpu().equal(on_cpu.codes) and on_gpu.scales.cpu().equal(on_cpu.scales)
    assert nf4.dequantize(*on_gpu, matrix.shape, dtype).cpu().equal(nf4.dequantize(*on_cpu, matrix.shape, dtype))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_a_grouped_matmul_with_an_empty_group(dtype, tolerance):
    counts, generator = [5, 0, 130, 1], torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in [(136, 24), (4, 40, 24), (136, 40)]]
    rows, matrices, grad = (x.double().requires_grad_() for x in inputs)
    expected = torch.cat([some @ matrix.T for some, matrix in zip(rows.split(counts), matrices, strict=True)])
    expected = expected, *torch.autograd.grad(expected, [rows, matrices], grad)
    rows, matrices, grad = (x.cuda().requires_grad_() for x in inputs)
    actual = grouped_matmul(rows, matrices.mT, torch.tensor(counts).cumsum(0).int().cuda())
    actual = actual, *torch.autograd.grad(actual, [rows, matrices], grad)
    assert max(map(error, actual, expected)) < tolerance
