"""When a kernel or the compiler fails, the run says so and takes the next fastest path that is right."""

from pathlib import Path
from unittest import mock

import pytest
import torch

import isotrain
from isotrain.engine import compiling
from isotrain.kernels import nf4, trust
from isotrain.lm import attention_kernels
from tests import reference
from tests.parallel.test_layouts import layout
from tests.ranks import on_ranks
from tests.running import first_step, losses, own_gradients, start


def raises(*args, **kwargs):
    raise RuntimeError("no kernel image is available")


def is_wrong(*args, **kwargs):
    return 0.8 * torch.nn.attention.varlen.varlen_attn(*args, **kwargs)


def has_a_wrong_gradient(query, *args, **kwargs):
    return torch.nn.attention.varlen.varlen_attn(2 * query - query.detach(), *args, **kwargs)


def log_of(config):
    return (Path(config.output) / "train.log").read_text()


@pytest.mark.parametrize("fault", [raises, is_wrong, has_a_wrong_gradient])
def test_a_faulty_attention_kernel(fault, jobs, card):
    card("H100")
    sound, faulty = (jobs("llama", "train.precision=bf16", "train.steps=2") for _ in range(2))
    isotrain.train(sound)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trust, "_problems", {})
        patch.setattr(trust, "failures", {})
        patch.setattr(attention_kernels, "varlen_attn", fault)
        assert isotrain.train(faulty)["path"] == "fast"
    warning = "The GPU kernel for variable-length attention doesn't work here"
    assert log_of(faulty).count(warning) == 1 and warning not in log_of(sound)
    assert losses(faulty.output) == pytest.approx(losses(sound.output), rel=2e-3)


def test_a_block_that_fails_to_compile(jobs, monkeypatch):
    def failing(self, forward):
        return torch._dynamo.optimize(raises)(forward)

    monkeypatch.setattr(compiling.Compiler, "compile", failing)
    plain, asked = jobs("gpt2", "train.steps=2"), jobs("gpt2", "train.steps=2", "runtime.compile=true")
    isotrain.train(plain), isotrain.train(asked)
    assert log_of(asked).count("Training without compilation: a block failed to compile") == 1
    assert losses(asked.output) == pytest.approx(losses(plain.output), rel=1e-5)


def train_with_a_failing_compiler_on_rank_1(configs):
    def compile(self, forward):
        backend = raises if torch.distributed.get_rank() == 1 else "eager"
        return torch._dynamo.optimize(backend)(forward)

    compiling.Compiler.compile = compile
    for config in configs:
        torch._dynamo.reset()
        isotrain.train(config)


def test_a_block_that_fails_to_compile_on_one_rank(jobs):
    plain, sharded, split = (
        jobs("llama", "train.steps=2", *settings)
        for settings in ([], ["runtime.compile=true"], ["runtime.compile=true", layout(2, 2)])
    )
    isotrain.train(plain)
    on_ranks(2, train_with_a_failing_compiler_on_rank_1, [sharded, split], on_gpus=True)
    assert "On rank 1: Training without compilation" in log_of(sharded)
    for config in (sharded, split):
        assert losses(config.output) == pytest.approx(losses(plain.output), rel=1e-5)


@pytest.mark.simulated
def test_bf16_on_a_card_without_it_gets_a_warning(jobs, card):
    card("T4")
    isotrain.train(config := jobs("llama", "train.precision=bf16", "train.steps=1"))
    assert "has no bf16 units" in log_of(config) and "train.precision=fp16" in log_of(config)


def test_a_block_with_dropout_is_one_graph_for_all_lengths(jobs, card, tiny):
    """So each of its masks is part of a fused kernel. The first block has its own: its input needs no gradient."""
    card("H100")
    model = f"model.name={tiny('qwen3', num_hidden_layers=4, hidden_size=40)}"
    settings = model, "train.precision=bf16", "model.new_tokens=[]", "data.train_on_prompt=true", "train.batch_size=11"
    exact = start(jobs("lora", *settings, "train.precision=fp32"), randomise_zeros=True)
    exact[0].backward(exact[1], 1.0)
    errors, statistics = {}, torch._dynamo.utils.counters
    for compiled in (False, True):
        config = jobs("lora", *settings, f"runtime.compile={compiled}", "runtime.micro_batch_tokens=130")
        engine, work = start(config, randomise_zeros=True)
        statistics.clear()
        engine.backward(work, 1.0)
        errors[compiled] = max(reference.gradient_errors(own_gradients(engine), own_gradients(exact[0])).values())
    assert len(work.micro_batches) > 1 and not statistics["graph_break"]
    assert statistics["stats"]["unique_graphs"] == 3  # the first block, the last, and all those between
    assert errors[True] < 3 * errors[False]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_attention_is_as_accurate_as_stock_attention(name, jobs, card):
    card("H100")
    _, _, exact = first_step(jobs(name))
    errors = {}
    for fast in (True, False):
        engine, _, gradients = first_step(jobs(name, "train.precision=bf16", f"runtime.fast_path={fast}"))
        assert engine.model.fast == fast
        errors[fast] = max(reference.gradient_errors(gradients, exact).values())
    assert errors[True] < 3 * errors[False]


def test_frozen_weights_have_the_checksum_that_a_cpu_finds(jobs):
    configs = [jobs("lora", f"runtime.device={device}") for device in ("cuda", "cpu")]
    assert len({start(config)[0].frozen_identity for config in configs}) == 1


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_the_kernel_of_bitsandbytes_is_used_only_if_it_is_right(factor, monkeypatch):
    kernel = mock.Mock(side_effect=lambda *arguments: nf4._decode(*arguments) * factor)
    monkeypatch.setattr(nf4, "_has_bitsandbytes", lambda: True)
    monkeypatch.setattr(nf4, "_decode_by_bitsandbytes", kernel)
    matrix = torch.randn(5, 64)
    with mock.patch.object(trust, "_problems", {}), mock.patch.object(trust, "failures", {}):
        on_cpu, on_gpu = (
            nf4.dequantize(*nf4.quantize(matrix, torch.device(name)), matrix.shape, torch.float32)
            for name in ("cpu", "cuda")
        )
        assert on_gpu.cpu().equal(on_cpu)
        assert (kernel.call_count, len(trust.failures)) == ((2, 0) if factor == 1 else (1, 1))
