"""`plan`'s forecast against the peak of the whole command, measured from outside; and whether that peak grows."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import MODEL, T5, TINY, measure, output_of

from isotrain.config.sections import bytes_of

ISOTRAIN = [sys.executable, "-m", "isotrain"]


def cases(data: Path, wan: Path) -> dict[str, dict[str, str]]:
    """The allowances for code and for the allocator were set on the first group alone."""
    text = f"task=text data.train={data}/text/summaries/train.jsonl"
    smol, gpt2 = f"{text} model.name={MODEL} train.batch_size=4", f"{text} model.name=gpt2 train.batch_size=3"
    speech = f"task=speech model.name={MODEL} model.encoder=openai/whisper-tiny train.batch_size=4"
    speech += f" data.train={data}/speech/sentences/test.jsonl"
    clips = f"data.train={data}/video/clips eval.samples=0"
    video = f"task=video model.text_encoder={T5} {clips}"
    stdit = f"{video} model.name=STDiT3-S/2 train.batch_size=4 data.buckets=[{{size:32,frames:4}}]"
    dit = f"{video} model.name=DiT-B/4 train.batch_size=4 data.buckets=[{{size:32,frames:4}}]"
    small = "task=text model.type=llama model.overrides={hidden_size:256,intermediate_size:688,num_hidden_layers:4"
    small += ",num_attention_heads:4} data.train={random_tokens:128,rows:100000} train.steps=2"
    qlora = f"{smol} model.lora.rank=8 model.quantize=nf4"
    experts = "task=text model.type=qwen3_moe model.overrides={hidden_size:512,moe_intermediate_size:384,num_experts:32"
    experts += ",num_experts_per_tok:4,num_hidden_layers:6,num_attention_heads:8,vocab_size:8000}"
    experts += " data.train.random_tokens=256 train.batch_size=8"
    return {
        "calibration": {
            "SmolLM2": smol,
            "SmolLM2, 1.5 GiB": f"{smol} memory.cap=1.5GiB",
            "SmolLM2, 2 processes, stage 3": f"{smol} parallel.zero=3 --nproc 2",
            "gpt2, 2 processes, stage 2": f"{gpt2} --nproc 2",
        },
        "check": {
            "SmolLM2, LoRA": f"{smol} model.lora.rank=8",
            "SmolLM2, recomputed, EMA": f"{smol} memory.recompute=true train.ema=0.9",
            "gpt2": gpt2,
            "gpt2, all on disk": f"{gpt2} memory.offload=disk",
            "SmolLM2, LoRA, 2 processes, stage 2": f"{smol} model.lora.rank=8 --nproc 2",
            "gpt2, 4 processes, stage 3, sequence 2": f"{gpt2} parallel={{zero:3,sequence:2}} --nproc 4",
            "gpt2, 3 processes, 1.6 GiB": f"{gpt2} parallel.zero=3 memory.cap=1.6GiB --nproc 3",
            "speech": speech,
            "speech, encoder and LoRA trained": f"{speech} model.unfreeze=[encoder] model.lora.rank=8",
            "speech, 1.2 GiB": f"{speech} memory.cap=1.2GiB",
            "STDiT3-S/2": stdit,
            "Whisper": f"{speech} model.encoder=null model.name=openai/whisper-tiny",
            "Wan, a small random one": f"task=video model.name={wan} {clips} data.buckets=[{{size:64,frames:9}}]",
            "DiT-B/4, recomputed": f"{dit} memory.recompute=true",
            "DiT-B/4, 1.2 GiB": f"{dit} memory.cap=1.2GiB",
        },
        "large": {
            "SmolLM2, QLoRA": qlora,
            "SmolLM2, QLoRA, 2 processes, stage 3": f"{qlora} parallel.zero=3 --nproc 2",
            "SmolLM2, tensor group of 3": f"{smol} parallel.tensor=3 --nproc 3",
            "A mixture of 120M": experts,
            "The same, expert group of 4": f"{experts} parallel.experts=4 --nproc 4",
            "The same, groups of 2 and 2": f"{experts} parallel={{zero:3,experts:2,tensor:2}} --nproc 4",
        },
        "growth": {
            "batch 16, 2 steps": f"{small} train.batch_size=16 data.validation={{random_tokens:128,rows:16}}",
            "batch 160": f"{small} train.batch_size=160 data.validation={{random_tokens:128,rows:16}}",
            "1,600 to validate": f"{small} train.batch_size=16 data.validation={{random_tokens:128,rows:1600}}",
            "60 steps": f"{small} train.batch_size=16 train.steps=60 data.validation={{random_tokens:128,rows:16}}",
        },
    }


def compare(name: str, settings: str) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        print("train: {steps: 12}", file=file, flush=True)  # the heap and the kernel caches take some steps to fill
        arguments = [file.name, *(each.replace(":", ": ") for each in settings.split())]
        facts = json.loads(output_of([*ISOTRAIN, "plan", *arguments, "--json"]))
        peak = measure(lambda folder: [*ISOTRAIN, "train", *arguments, f"output={folder}"]).peak_bytes
    cap = bytes_of(next((each.partition("=")[2] for each in arguments if each.startswith("memory.cap")), None))
    error = facts["peak_bytes"] / peak - 1
    print(f"| {name} | {facts['peak_bytes'] / 2**30:.2f} | {peak / 2**30:.2f} | {error:+.1%} |", flush=True)
    return abs(error) <= 0.1 and peak <= (cap or peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with text/summaries, speech/sentences and video/clips")
    parser.add_argument("--only", nargs="+", help="groups, or settings by name")
    options = parser.parse_args()
    wan = tempfile.TemporaryDirectory()
    sizes = "num_attention_heads=6, attention_head_dim=64, ffn_dim=1500, num_layers=8"
    saving = f"from tests.footage import save_wan; save_wan({wan.name!r}, {sizes})"
    subprocess.run([sys.executable, "-c", saving], cwd=Path(__file__).parents[1], check=True, capture_output=True)
    print("| | Forecast, GiB | Measured, GiB | Error |\n|---|--:|--:|--:|")
    good = [
        compare(name, settings)
        for group, members in cases(options.data.absolute(), Path(wan.name)).items()
        for name, settings in members.items()
        if not options.only or {group, name} & set(options.only)
    ]
    if not all(good) and not TINY:
        sys.exit("A forecast is more than a tenth off, or a run exceeded its cap")


if __name__ == "__main__":
    main()
