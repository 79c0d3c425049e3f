"""`plan --gpu`, at real sizes. Its time is in `benchmarks/large_models.py`."""

import pytest
import yaml

import isotrain
from isotrain.commands.plan import plan

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 2**17}
QWEN_32B = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "num_attention_heads": 40}
QWEN_32B |= {"num_key_value_heads": 8, "vocab_size": 152064}


def job(model_type, sizes, tokens, batch_size, *overrides):
    tree = {"model": {"type": model_type, "overrides": sizes}, "train": {"batch_size": batch_size, "steps": 50}}
    return isotrain.load_config(
        tree, [f"data={{train: {{random_tokens: {tokens}}}, max_length: {tokens}}}", *overrides]
    )


def test_long_samples_get_a_layout_that_splits_them_and_that_fits_when_it_is_given():
    report = plan(job("llama", LLAMA_8B, 2**17, 2), processes=16, gpu="H100")
    facts, text = report.facts, str(report)
    chosen, estimates = facts["config"]["parallel"], facts["estimates"]
    assert facts["fits"] and chosen.get("sequence", 1) * chosen.get("tensor", 1) >= 8  # or half the GPUs would idle
    assert yaml.safe_load(text.partition("the config:")[2].partition("\n\n")[0]) == facts["config"]
    assert estimates["tokens_per_second"] * estimates["seconds"] == pytest.approx(50 * 2**18)
    assert estimates["gpu_hours"] == pytest.approx(16 * estimates["seconds"] / 3600)
    assert 0.1 < estimates["tokens_per_second"] * (6 * 8e9 + 12 * 32 * 4096 * 2**16) / (16 * 989e12) < 0.5
    assert {"parallel": {"zero": 0}, "fits": False, "tokens_per_second": None}.items() <= facts["layouts"][-1].items()
    assert "not measured" in text and "doesn't fit  parallel.zero=0" in text

    given = job("llama", LLAMA_8B, 2**17, 2, f"parallel={chosen}", "runtime.device=cuda", "memory.cap=79GiB")
    assert isotrain.plan(given, processes=16)["fits"]


def test_settings_that_the_config_gives_are_kept():
    sizes = LLAMA_8B | {"num_hidden_layers": 2, "num_local_experts": 8}
    facts = isotrain.plan(job("mixtral", sizes, 512, 64, "parallel={experts: 4, tensor: 1}"), processes=8, gpu="a100")
    for settings in [facts["config"]["parallel"], *(each["parallel"] for each in facts["layouts"])]:
        assert settings["experts"] == 4 and "tensor" not in settings


@pytest.mark.slow
def test_a_32b_qlora_fits_24_gib_without_offload():
    settings = "model.lora={}", "runtime.device=cuda", "memory={cap: 24GiB, offload: none}"
    quantised = isotrain.plan(job("qwen2", QWEN_32B, 1024, 16, *settings, "model.quantize=nf4"))
    assert quantised["fits"] and quantised["parameters"] > 32e9
    assert not isotrain.plan(job("qwen2", QWEN_32B, 1024, 16, *settings))["fits"]


def test_an_unknown_card_is_refused(call):
    status, _, error = call("plan", "demo", "--gpu", "h10")
    assert status == 2 and "--gpu: unknown card 'h10'" in error and "a100" in error
