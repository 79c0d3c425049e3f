"""Runs in the peers' environment: bitsandbytes' own results, for the tests to compare with."""

import sys
from pathlib import Path

import torch
from bitsandbytes import functional
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def quantize(source, target):
    results = {}
    for name, matrix in load_file(source).items():
        codes, state = functional.quantize_4bit(matrix, quant_type="nf4")
        results |= {f"{name}/codes": codes.flatten(), f"{name}/scales": state.absmax}
    save_file(results, target)


def check_our_call_of_its_kernel():
    """On a CPU, the same function has a kernel of its own."""
    sys.path.append(str(Path(__file__).parents[2] / "src"))
    from isotrain.kernels import nf4

    quantized = nf4.quantize(torch.randn(37, 64), torch.device("cpu"))
    assert nf4._decode_by_bitsandbytes(*quantized, torch.float32).equal(nf4._decode(*quantized, torch.float32))


def load(folder, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )


def save_quantized(source, target, nested):
    """With the logits that it gives. In training mode, which keeps it from repacking its weights for the CPU."""
    model = load(
        source, bnb_4bit_use_double_quant=nested == "True", llm_int8_skip_modules=["lm_head", "o_proj"]
    ).train()
    model.save_pretrained(target)
    AutoTokenizer.from_pretrained(source).save_pretrained(target)
    torch.save(model(torch.arange(2, 30)[None]).logits.detach(), Path(target, "logits.pt"))


def adapted_logits(base, adapter, target):
    torch.save(
        PeftModel.from_pretrained(load(base), adapter).train()(torch.arange(2, 30)[None]).logits.detach(), target
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
