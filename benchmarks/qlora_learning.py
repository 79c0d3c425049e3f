"""QLoRA on the summaries, here and in PEFT with bitsandbytes, from the same adapter: the validation loss at the end.

Each side computes its own. `speed.py --cases qlora` compares their speeds.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import MODEL, sized
from speed import write_adapter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl and validation.jsonl")
    parser.add_argument("--peers", help="the Python of the peers' environment; without it, only isotrain runs")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_adapter(scratch / "adapter")
        with (options.data / sized("validation.jsonl", "train.jsonl")).open(encoding="utf-8") as file:
            (scratch / "validation.jsonl").write_text("".join(itertools.islice(file, 64)), encoding="utf-8")
        data = {"train": str(options.data.absolute() / "train.jsonl"), "validation": str(scratch / "validation.jsonl")}
        work = {
            "model": {"name": MODEL, "quantize": "nf4", "lora": {"adapter": str(scratch / "adapter")}},
            "data": data | {"shuffle": False},
            "train": {"batch_size": 8, "steps": options.steps, "precision": "fp32"},
            "optimizer": {"lr": 5e-4, "schedule": "constant", "clip": 1.0},
            "eval": {"at_start": True, "every": options.steps},
        }
        commands = {"isotrain": [sys.executable, "-m", "isotrain", "train"]}
        if options.peers:
            commands["PEFT with bitsandbytes"] = [
                options.peers,
                str(Path(__file__).with_name("text_peer.py")),
                "trainer",
            ]
        print("| | Validation loss before | After |\n|---|--:|--:|")
        for number, (side, command) in enumerate(commands.items()):
            output = scratch / f"run{number}"
            (scratch / "work.json").write_text(json.dumps(work | {"output": str(output)}))
            subprocess.run([*command, scratch / "work.json"], check=True, stdout=sys.stderr)
            lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
            print(
                f"| {side} | " + " | ".join(f"{x['val_loss']:.4f}" for x in lines if "val_loss" in x) + " |", flush=True
            )


if __name__ == "__main__":
    main()
