"""`generate` in batches against one input at a time: the same model, the same inputs, and the same outputs."""

import argparse
import json
import tempfile
import time
from itertools import islice
from pathlib import Path

from measure import MODEL, sized

import isotrain


def write_work(task: str, data: Path, count: int) -> tuple[dict, list]:
    """A config to train for one step, and the inputs."""
    table = data / {"text": "text/summaries/train.jsonl", "speech": "speech/sentences/train.jsonl"}[task]
    rows = [json.loads(line) for line in islice(table.read_text().splitlines(), count)]
    config = {"task": task, "model": {"name": MODEL}, "data": {"train": str(table)}}
    if task == "speech":
        config["model"] = {"name": "openai/whisper-tiny"}
        return config, [table.parent / row["source"] for row in rows]
    return config, [row["prompt"].partition("\n")[0] + "\nABSTRACT:" for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with text/summaries and speech/sentences")
    parser.add_argument("--tasks", nargs="+", choices=["text", "speech"], default=["text", "speech"])
    parser.add_argument("--inputs", type=int, default=sized(64, 3))
    parser.add_argument("--max-new-tokens", type=int, default=32)
    options = parser.parse_args()
    print("| Task | One at a time, s | In batches, s | Ratio | Equal outputs |\n|---|--:|--:|--:|--:|")
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as scratch:
            config, inputs = write_work(task, options.data.absolute(), options.inputs)
            unchanged = {
                "train": {"steps": 1, "batch_size": 1},
                "optimizer": {"lr": 0},
                "checkpoint": {"enabled": False},
            }
            isotrain.train(config | unchanged | {"output": f"{scratch}/run"})
            model, limit = isotrain.load_model(f"{scratch}/run"), {"max_new_tokens": options.max_new_tokens}
            model(inputs[0], **limit)
            started = time.perf_counter()
            alone = [model(each, **limit) for each in inputs]
            halfway = time.perf_counter()
            together = model(inputs, **limit)
            slow, fast = halfway - started, time.perf_counter() - halfway
        equal = sum(a == b for a, b in zip(alone, together, strict=True))
        print(f"| {task} | {slow:.1f} | {fast:.1f} | {slow / fast:.1f} | {equal} of {len(inputs)} |", flush=True)


if __name__ == "__main__":
    main()
