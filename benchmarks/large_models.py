"""What NF4, tensor groups and expert groups leave of a model's matrices on a rank, and how long `plan` takes.

Memory is the growth of the resident set, mapped files included, while a random model in bf16 is loaded.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from measure import TINY, output_of, sized
from sharded_memory import measure, reset_peak, resident

RANKS = sized(4, 2)
# Llama 3.2 3B's blocks, and 12 of Qwen3-30B-A3B's with half of their experts.
DENSE = {"hidden_size": sized(3072, 64), "intermediate_size": sized(8192, 64), "num_hidden_layers": sized(28, 1)}
DENSE |= {"num_attention_heads": sized(24, 2), "num_key_value_heads": sized(8, 2)}
SPARSE = {"hidden_size": sized(2048, 64), "moe_intermediate_size": sized(768, 64), "num_hidden_layers": sized(12, 1)}
SPARSE |= {"num_experts": sized(64, 8), "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}


def llama(width: int, inner: int, layers: int, heads: int) -> dict:
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    more = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "max_position_embeddings": 2**17}
    return {"type": "llama", "overrides": sizes | more}


QWEN3_30B = SPARSE | {"num_hidden_layers": 48, "num_experts": 128, "num_attention_heads": 32, "head_dim": 128}
QWEN_32B = llama(5120, 27648, 64, 40)["overrides"] | {"vocab_size": 152064}
CLUSTER = ["--gpu", "h100", "--nproc", "64"]
#: The model, the tokens of a sample, the batch size, and the arguments.
PLANS = {
    "A Llama of 70B": (llama(8192, 28672, 80, 64), 4096, 512, CLUSTER),
    "A mixture of 30B": ({"type": "qwen3_moe", "overrides": QWEN3_30B}, 4096, 512, CLUSTER),
    "A Llama of 8B at 128k tokens": (llama(4096, 14336, 32, 32), 2**17, 16, CLUSTER),
    "QLoRA of 32B on 24 GiB": (
        {"type": "qwen2", "overrides": QWEN_32B, "lora": {}, "quantize": "nf4"},
        1024,
        16,
        ["runtime.device=cuda", "memory.cap=24GiB", "memory.offload=none"],
    ),
}


def save_random(model_type: str, sizes: dict, folder: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        config = AutoConfig.for_model(model_type, vocab_size=512, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.view(-1, parameter.shape[-1]).copy_(torch.randn(parameter.shape[-1]))
    model.save_pretrained(folder)


def rank_main(overrides: list[str]) -> None:
    from isotrain import load_config
    from isotrain.commands.job import open_job
    from isotrain.engine.engine import Engine
    from isotrain.engine.plan import Plan
    from isotrain.parallel.world import join_world

    work = "data.train.random_tokens=8", "train.precision=bf16", "runtime.device=cpu", "parallel.zero=0"
    config = load_config({}, [*work, "model.lora={rank: 1, targets: [q_proj]}", *overrides])
    world = join_world(config)
    job = open_job(config, world)

    def load() -> Engine:
        return Engine(job.task, job.config, Plan.without_forecast(config, world), world)

    parameters = job.task.skeleton().named_parameters()
    matrices = sum(2 * p.numel() for name, p in parameters if "_proj" in name and "lora" not in name)
    load()  # imports and first calls take memory that is no weight's
    before = reset_peak_without_garbage()
    engine = load()
    found = {"held": resident("VmRSS") - before, "loading": resident("VmHWM") - before, "matrices": matrices}
    del engine
    worst = dict(zip(found, world.all_reduce_max(*found.values()), strict=True))
    if world.is_main:
        print(json.dumps(worst), flush=True)
    world.gather(None)
    os._exit(0)


def reset_peak_without_garbage() -> int:
    from isotrain.commands.reference import free_unused_models

    free_unused_models()
    return reset_peak()


def report_memory(scratch: Path) -> None:
    print("| | Matrices in bf16, MiB | A rank holds | Its peak while loading |\n|---|--:|--:|--:|")
    models = {"llama": (DENSE, "tensor"), "qwen3_moe": (SPARSE, "experts")}
    for model_type, (sizes, axis) in models.items():
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            save_random(model_type, sizes, folder)
            for processes, setting in [(1, "model.quantize=nf4"), (RANKS, f"parallel.{axis}={RANKS}")]:
                found = measure(processes, f"model.name={folder}", setting, script=__file__)
                shares = " | ".join(f"{found[name] / found['matrices']:.1%}" for name in ("held", "loading"))
                print(f"| {model_type}, `{setting}` | {found['matrices']:,.0f} | {shares} |", flush=True)


def report_plans(scratch: Path) -> None:
    print("| | Seconds | Peak, GiB | It chose |\n|---|--:|--:|---|")
    for number, (name, (model, tokens, batch_size, arguments)) in enumerate(list(PLANS.items())[: 1 if TINY else None]):
        data = {"train": {"random_tokens": tokens, "rows": 100_000}, "max_length": tokens}
        config = {"model": model, "data": data, "train": {"batch_size": batch_size, "steps": 1000}}
        (scratch / "job.yaml").write_text(json.dumps(config))
        command = [sys.executable, "-m", "isotrain", "plan", str(scratch / "job.yaml"), *arguments, "--json"]
        started = time.perf_counter()
        facts = json.loads(output_of(command, {"ISOTRAIN_CACHE": str(scratch / f"cache{number}")}))
        seconds = time.perf_counter() - started
        print(f"| {name} | {seconds:.1f} | {facts['peak_bytes'] / 2**30:.1f} | {facts['layout']} |", flush=True)


def main() -> None:
    reports = {"memory": report_memory, "plan": report_plans}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=reports)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        for name, report in reports.items():
            if only in (None, name):
                report(Path(scratch))


if __name__ == "__main__":
    rank_main(sys.argv[1:]) if "RANK" in os.environ else main()
