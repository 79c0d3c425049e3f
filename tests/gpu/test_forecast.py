"""The forecast of what tensors take, against the allocator's peak. The timings compare all of it, at real sizes."""

import gc

import pytest
import torch

import isotrain
from isotrain.engine.update import Updater
from tests.gpu.jobs import CARDS
from tests.ranks import SIMULATED
from tests.running import start

WIDTH, TOKENS = (64, 128) if SIMULATED else (512, 512)
LLAMA = f"hidden_size: {WIDTH}, intermediate_size: {3 * WIDTH}, num_attention_heads: 8, num_key_value_heads: 2"
MODELS = {
    "llama": [f"model={{type: llama, overrides: {{{LLAMA}, num_hidden_layers: 8, vocab_size: 1000}}}}"],
    "gpt2": [f"model={{type: gpt2, overrides: {{n_embd: {WIDTH}, n_head: 8, n_layer: 8, vocab_size: 1001}}}}"],
}
MODELS["lora"] = [*MODELS["llama"], "model.lora.rank=4"]
MODELS["qlora"] = [*MODELS["lora"], "model.quantize=nf4"]


@pytest.mark.parametrize(
    ("model", "gpu", "setting"),
    [
        ("llama", "H100", "runtime.compile=true"),
        ("llama", "H100", "runtime.compile=false"),
        ("llama", "T4", "memory.recompute=5"),
        ("lora", "H100", "runtime.compile=false"),
        ("qlora", "H100", "runtime.compile=false"),
        ("gpt2", "H100", "runtime.compile=false"),
    ],
)
def test_the_forecast_is_within_a_tenth(model, gpu, setting, card, record_property):
    card(gpu)
    work = f"data.train.random_tokens={TOKENS}", "train.steps=1", "train.batch_size=16", f"train.precision={CARDS[gpu]}"
    config = isotrain.load_config({}, [*MODELS[model], *work, setting])
    parts = isotrain.plan(config)["breakdown"]
    forecast = parts["weights"] + parts["gradients"] + parts["optimizer"] + parts["activations"]

    gc.collect()
    before = torch.cuda.memory_allocated()
    engine, step = start(config)
    updater = Updater(engine, 2)
    for number in (1, 2):  # the first one compiles
        torch.cuda.reset_peak_memory_stats()
        updater.update(number, engine.backward(step, 1.0))
    peak = torch.cuda.max_memory_allocated() - before
    record_property("note", f"Forecast for {model}, {CARDS[gpu]}, {setting}: {forecast / peak - 1:+.1%}")
    assert forecast == pytest.approx(peak, rel=0.1)
