"""Generation on a GPU: its kernel, its CUDA graphs, and how seldom the host waits."""

from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from isotrain.lm.generation import Sampling
from isotrain.lm.generation.decoder import TOKENS_BETWEEN_CHECKS
from isotrain.lm.generation.replay import Replay
from tests.families import save_tiny
from tests.lm.test_generation import generate, make_prompts, ready_engine, stock_logprobs
from tests.ranks import SIMULATED


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_in_fp32_a_gpu_samples_the_tokens_of_a_cpu(family, tiny, tmp_path):
    prompts, tokens = make_prompts(replies=3, limit=40), []
    for device in ("cpu", "cuda"):
        engine = ready_engine(tmp_path, tiny(family), f"runtime.device={device}")
        groups = generate(engine, prompts, Sampling(0.8, top_p=0.9))
        tokens.append([reply.ids.tolist() for replies in groups for reply in replies])
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize(("family", "precision"), [("gemma2", "bf16"), ("gpt2", "fp16"), ("gpt_oss", "bf16")])
def test_in_16_bits_the_probabilities_are_near_the_stock_ones(family, precision, tiny, tmp_path, card):
    card("H100")
    base = save_tiny(family, tmp_path / "base", num_experts_per_tok=4) if family == "gpt_oss" else tiny(family)
    engine = ready_engine(tmp_path, base, "runtime.device=cuda", f"train.precision={precision}")
    engine.model.network.generation_config.eos_token_id = list(range(0, 280, 30))
    stock = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    prompts, errors, lengths = (
        make_prompts(2 if SIMULATED else 40, lengths=(70, 1, 9), limit=20 if SIMULATED else 55),
        [],
        [],
    )
    for prompt, replies in zip(prompts, generate(engine, prompts, Sampling(0.7)), strict=True):
        for reply in replies:
            expected = stock_logprobs(stock, prompt, reply, 0.7)
            errors.append(reply.logprobs - expected[range(len(expected)), reply.ids].numpy())
            lengths.append(len(reply.ids))
    assert max(lengths) > TOKENS_BETWEEN_CHECKS
    assert np.abs(np.concatenate(errors)).mean() < 4 * torch.finfo(engine.plan.dtype).eps


@pytest.mark.triton
def test_a_cuda_graph_writes_what_the_kernels_write_one_by_one(tiny, tmp_path):
    engine = ready_engine(tmp_path, tiny("mistral"), "runtime.device=cuda", "train.precision=bf16")
    engine.model.network.generation_config.eos_token_id = None
    prompts, replays = make_prompts(replies=3, lengths=(30,), limit=60), []
    replay = torch.cuda.CUDAGraph.replay
    generate(engine, prompts, Sampling())  # the probes
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph))):
        with_graph = generate(engine, prompts, Sampling())
    with mock.patch.object(Replay, "_capture"):
        np.testing.assert_equal(generate(engine, prompts, Sampling()), with_graph)
    assert len(replays) == 58

    reserved = []
    for _ in range(20):
        generate(engine, prompts, Sampling())
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1]


@pytest.mark.simulated
def test_the_host_does_not_wait_at_every_token(tiny, tmp_path):
    from tests.simcuda import counting

    engine = ready_engine(tmp_path, tiny("llama"), "runtime.device=cuda", "train.precision=bf16")
    engine.model.network.generation_config.eos_token_id = None
    waits = []
    for limit in (2, 2, 2 + 2 * TOKENS_BETWEEN_CHECKS):  # the first call has the probe
        with counting() as counts:
            generate(engine, make_prompts(replies=2, lengths=(5,), limit=limit), Sampling(top_k=9, top_p=0.9))
        waits.append(len(counts.waits))
    assert waits[2] - waits[1] == 2
