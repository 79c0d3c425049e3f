"""`plan` for Wan 2.1 at 480p and 81 frames, from its configs alone."""

import json
import tempfile
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel
from measure import sized
from transformers import ByT5Tokenizer, UMT5Config

import isotrain
from isotrain.commands.plan import plan
from isotrain.data.video import write_video

SIZES = sized({"1.3B": (30, 12, 8960), "14B": (40, 40, 13824)}, {"tiny": (1, 2, 64)})
MACHINES = {"1 of 24 GiB": (1, "memory.cap=24GiB"), "8 of 80 GiB": (8, "memory.cap=80GiB")}


def write_configs(folder: Path, layers: int, heads: int, mlp: int) -> None:
    with torch.device("meta"):
        AutoencoderKLWan().save_config(folder / "vae")
        WanTransformer3DModel(num_layers=layers, num_attention_heads=heads, ffn_dim=mlp).save_config(
            folder / "transformer"
        )
    umt5_xxl = UMT5Config(vocab_size=256384, d_model=4096, d_ff=10240, num_layers=24, num_heads=64)
    umt5_xxl.save_pretrained(folder / "text_encoder")
    ByT5Tokenizer().save_pretrained(folder / "tokenizer")
    UniPCMultistepScheduler(flow_shift=3.0).save_config(folder / "scheduler")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "WanPipeline"}))


def main() -> None:
    print("| Model | Trained | GPUs | Peak, GiB | What auto chose |\n|---|---|---|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        write_video(Path(scratch, "a.mp4"), torch.zeros(3, 81, 480, 832, dtype=torch.uint8), 16)
        (table := Path(scratch, "clips.csv")).write_text("path,text\n" + "a.mp4,a dark room\n" * 8)
        work = [f"data={{train: {table}, buckets: [{{size: 832x480, frames: 81}}]}}", "runtime.device=cuda"]
        for size, shape in SIZES.items():
            write_configs(folder := Path(scratch, size), *shape)
            for trained, lora in [("LoRA", []), ("all", ["model.lora=null"])]:
                for machine, (gpus, cap) in MACHINES.items():
                    settings = [
                        f"model.name={folder}",
                        *work,
                        *lora,
                        cap,
                        "parallel.zero=3",
                        f"train.batch_size={gpus}",
                    ]
                    facts = plan(isotrain.load_config("wan-lora", settings), gpus).facts
                    choice = facts["description"].partition("tokens, ")[2] if facts["fits"] else "It doesn't fit."
                    print(
                        f"| {size} | {trained} | {machine} | {facts['peak_bytes'] / 2**30:.1f} | {choice} |", flush=True
                    )


if __name__ == "__main__":
    main()
