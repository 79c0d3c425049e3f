"""Batched generation, against stock transformers."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, TopKLogitsWarper, TopPLogitsWarper

from isotrain import cpu
from isotrain.inference import current_inference
from isotrain.lm.generation import Prompt, Sampling, generate_replies, has_cached_decoder
from isotrain.lm.generation.decoder import Decoder
from isotrain.lm.generation.kv_cache import KVCache
from isotrain.lm.generation.memory import cache_elements_per_token, cached_tokens
from isotrain.lm.generation.sampling import choose, key_words
from isotrain.lm.vocabulary import stop_tokens
from tests.families import CAUSAL_TYPES, WHOLE_TYPES, save_tiny
from tests.running import configure, engine_of, task_of
from tests.tiny import FAMILIES, PLAIN_FAMILIES

STOPS = list(range(0, 280, 9))


def make_prompts(replies=1, lengths=(9, 1, 17, 4, 9), limit=14):
    rng = np.random.default_rng(0)
    return [
        Prompt(rng.integers(2, 250, length).tolist(), range(100 * n, 100 * n + replies), [limit - n] * replies)
        for n, length in enumerate(lengths)
    ]


def ready_engine(folder, base, *overrides):
    task = task_of(configure(folder, base, *overrides))
    task.examples("train")
    engine = engine_of(task)
    engine.prove(will_train=False)
    engine.model.network.generation_config.eos_token_id = STOPS
    return engine


def generate(engine, prompts, sampling, micro_batch_tokens=1024):
    with engine.inference(), replace(current_inference(), micro_batch_tokens=micro_batch_tokens).active():
        return generate_replies(engine.model, prompts, sampling)


def stock_logprobs(stock, prompt, reply, temperature):
    ids = torch.tensor([[*prompt.ids, *reply.ids]])
    with torch.no_grad():
        logits = stock(input_ids=ids, use_cache=False).logits[0, len(prompt.ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def assert_greedy_matches_stock(engine, stock):
    prompts = make_prompts()
    for prompt, [reply] in zip(prompts, generate(engine, prompts, Sampling(0.0)), strict=True):
        ids = torch.tensor([prompt.ids])
        options = {"max_new_tokens": prompt.max_new_tokens[0], "eos_token_id": STOPS, "forced_eos_token_id": None}
        expected = stock.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        assert reply.ids.tolist() == expected[0, len(prompt.ids) :].tolist()
        assert reply.truncated == (reply.ids[-1] not in STOPS)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5_text", "gpt_oss", "deepseek_v3"])
def test_greedy_tokens_and_sampled_probabilities_are_the_stock_ones(family, tiny, tmp_path):
    base = tiny(family) if family in FAMILIES else save_tiny(family, tmp_path / "base")
    engine = ready_engine(tmp_path, base)
    stock = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    assert_greedy_matches_stock(engine, stock)
    with engine.inference():
        assert has_cached_decoder(engine.model) == (family not in PLAIN_FAMILIES)

    prompts = make_prompts(replies=3, lengths=(9, 2, 17))
    for prompt, replies in zip(prompts, generate(engine, prompts, Sampling(0.7)), strict=True):
        for reply in replies:
            expected = stock_logprobs(stock, prompt, reply, 0.7)
            assert reply.logprobs == pytest.approx(expected[range(len(expected)), reply.ids].numpy(), abs=1e-4)
            assert reply.entropies == pytest.approx(-(expected.exp() * expected).sum(-1).numpy(), abs=1e-4)


@pytest.mark.slow
def test_every_model_type_gives_the_stock_greedy_tokens(tmp_path):
    faults, counts = {}, Counter()
    # Moshi's stock `generate` keeps only a window of keys, and so differs from its own forward pass. Ours doesn't.
    for model_type in sorted({*CAUSAL_TYPES, *WHOLE_TYPES} - {"moshi"}):
        (folder := tmp_path / model_type).mkdir()
        try:
            base = save_tiny(model_type, folder / "base", model_type in WHOLE_TYPES)
            auto_class = AutoModelForImageTextToText if model_type in WHOLE_TYPES else AutoModelForCausalLM
            stock = auto_class.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
            for prompt in make_prompts():
                ids = torch.tensor([prompt.ids])
                stock.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=14)
            engine = ready_engine(folder, base)
        except Exception:  # it can't be tiny, can't generate, or is refused
            continue
        try:
            assert_greedy_matches_stock(engine, stock)
        except Exception as error:
            faults[model_type] = repr(error)[:200]
        with engine.inference():
            counts["cached" if has_cached_decoder(engine.model) else "fast" if engine.model.fast else "plain"] += 1
    print(counts)
    assert not faults
    assert counts["cached"] > 10 * counts["fast"] and counts["cached"] > 100


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, top_k=20), Sampling(1.3, top_k=90, top_p=0.8)])
def test_tokens_follow_the_distribution_over_replies_and_over_positions(sampling):
    logits = 1.5 * torch.randn(1, 131, generator=torch.Generator().manual_seed(0))
    warped = TopKLogitsWarper(sampling.top_k or 131)(None, logits / sampling.temperature)
    probabilities = TopPLogitsWarper(sampling.top_p)(None, warped).softmax(-1)[0].double()
    # Neighbouring keys and positions are the hardest case for a hash.
    keys, many = key_words(range(300)), logits.expand(300, -1)
    tokens = torch.stack([choose(many, sampling, keys, torch.tensor([position])).token for position in range(300)])

    def assert_fits(counts, probabilities):
        """Pearson's test, at four standard deviations."""
        expected = probabilities * counts.sum()
        assert not counts[expected == 0].any()
        enough = expected > 5
        freedom = int(enough.sum()) - 1
        assert abs(((counts - expected).square() / expected)[enough].sum() - freedom) < 4 * (2 * freedom) ** 0.5

    assert_fits(tokens.flatten().bincount(minlength=131), probabilities)
    for first, second in [(tokens[::2], tokens[1::2]), (tokens[:, ::2], tokens[:, 1::2])]:
        pairs = (first * 131 + second).flatten().bincount(minlength=131**2)
        assert_fits(pairs, probabilities.outer(probabilities).flatten())


def test_a_models_first_two_tokens_follow_its_distribution(tiny, tmp_path):
    base, count = tiny("llama"), 4000
    engine, stock = ready_engine(tmp_path, base), AutoModelForCausalLM.from_pretrained(base)
    engine.model.network.generation_config.eos_token_id = None
    [replies] = generate(engine, [Prompt([5, 6, 7], range(count), [2] * count)], Sampling(0.5), 2**15)
    every = torch.tensor([[5, 6, 7, token] for token in range(stock.config.vocab_size)])
    with torch.no_grad():
        first, second = (stock(every).logits[:, -2:] / 0.5).softmax(-1).unbind(1)
    for position, probabilities in enumerate([first[0], first[0] @ second]):
        counts = torch.tensor([int(reply.ids[position]) for reply in replies]).bincount(minlength=len(probabilities))
        expected = count * probabilities
        terms = ((counts - expected).square() / expected)[expected > 5]
        assert len(terms) > 30 and abs(terms.sum() - len(terms)) < 4 * (2 * len(terms)) ** 0.5


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_a_reply_depends_on_neither_its_batch_nor_the_path(family, tiny, tmp_path):
    engine, prompts = ready_engine(tmp_path, tiny(family)), make_prompts(replies=5)
    sampling = Sampling(0.9, top_k=200, top_p=0.95)

    def tokens(groups):
        return [[reply.ids.tolist() for reply in replies] for replies in groups]

    expected = tokens(generate(engine, prompts, sampling))
    assert len({len(reply) for replies in expected for reply in replies}) > 5
    assert tokens(generate(engine, prompts, sampling, micro_batch_tokens=17)) == expected
    assert tokens(generate(engine, prompts[::-1], sampling)) == expected[::-1]
    with engine.model.stock_path():
        assert tokens(generate(engine, prompts, sampling)) == expected


def test_a_prompt_is_computed_once_and_an_ended_reply_not_at_all(tiny, tmp_path):
    engine, prompts, computed = ready_engine(tmp_path, tiny("llama")), make_prompts(replies=4), []
    generate(engine, prompts[:1], Sampling())  # the probe
    embedding = engine.model.network.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel())):
        groups = generate(engine, prompts, Sampling())
    replies = [reply for group in groups for reply in group]
    assert sum(computed) == sum(len(prompt.ids) for prompt in prompts) + sum(len(reply.ids) - 1 for reply in replies)
    assert len({int(reply.ids[-1]) for reply in replies if not reply.truncated}) > 5
    assert not any(np.isin(reply.ids[:-1], stop_tokens(engine.model.network)).any() for reply in replies)


@pytest.mark.parametrize("fast", [True, False])
def test_the_models_generation_config_has_no_say(fast, tiny, tmp_path):
    engine, prompts = ready_engine(tmp_path, tiny("llama"), f"runtime.fast_path={fast}"), make_prompts(replies=3)
    before = generate(engine, prompts, Sampling())
    own = {"do_sample": True, "top_k": 2, "min_new_tokens": 9, "repetition_penalty": 3.0, "temperature": 0.1}
    engine.model.network.generation_config.update(**own)
    np.testing.assert_equal(generate(engine, prompts, Sampling()), before)
    assert engine.model.network.generation_config.top_k == 2


def test_the_probe_catches_a_cache_that_is_wrong(tiny, tmp_path, caplog):
    engine = ready_engine(tmp_path, tiny("llama"))
    visit = KVCache.visit

    def swapping(cache, query, key, value, *others):
        return visit(cache, query, value, key, *others)

    with mock.patch.object(KVCache, "visit", swapping):
        assert_greedy_matches_stock(engine, AutoModelForCausalLM.from_pretrained(tiny("llama")))
    with engine.inference():
        assert not has_cached_decoder(engine.model)


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "deepseek_v3"])
def test_the_forecast_knows_the_size_of_the_cache(family, tiny, tmp_path):
    engine = ready_engine(tmp_path, tiny(family) if family in FAMILIES else save_tiny(family, tmp_path / "base"))
    prompts = make_prompts(replies=3)
    with engine.inference():
        decoder = Decoder(engine.model, prompts, Sampling(), STOPS, may_replay=False)
        decoder.run(1024)
    assert decoder.cache.nbytes == 4 * cached_tokens(prompts) * cache_elements_per_token(engine.model.network.config)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 12), (7, 12), (7, 13), (65, 12)])
def test_linear_layers_that_are_tuned_for_few_rows_give_the_same(rows, outputs, monkeypatch):
    monkeypatch.setattr("isotrain.cpu.few_rows.is_amd", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    network, x = (
        torch.nn.Sequential(torch.nn.Linear(5, outputs), torch.nn.Linear(outputs, 6, bias=False)),
        torch.randn(1, rows, 5),
    )
    with cpu.few_row_matmuls(network, x.device), mock.patch.object(torch, "bmm", wraps=torch.bmm) as bmm:
        tuned = network(x)
    torch.testing.assert_close(tuned, network(x))
    assert bmm.called == (rows < 65) and "forward" not in vars(network[0])
