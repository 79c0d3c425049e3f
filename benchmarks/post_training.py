"""DPO and the reward model beside TRL at its best settings, in fp32. Run nothing else meanwhile.

A run's time is that of all its steps, and of its reference's pass over the same pairs. The two sides run in turns.
"""

import argparse
import itertools
import json
import random
import re
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import ONEDNN, OUR_ALLOCATOR, TINY, Result, measure, sized, spread

from isotrain.cpu.onednn import onednn_is_faster

MODEL = f"{TINY}/language" if TINY else "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, SEARCH_STEPS = 4, 1
# The loss is a difference of sums over hundreds of tokens, and AdamW magnifies their rounding.
LOSS_TOLERANCE = 1e-3
SIDES = ("chosen", "rejected")
PEER_SETTINGS = {
    "preference": ["--micro 1 --precompute", "--micro 2 --precompute", "--micro 4 --precompute", "--micro 1"],
    "reward": ["--micro 1", "--micro 2", "--micro 4"],
}


def write_data(source: Path, count: int, folder: Path) -> None:
    """As plain texts in the model's chat format, so that both sides have the very same tokens and targets."""
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    with source.open(encoding="utf-8") as file:
        rows = list(map(json.loads, file))

    def prompt(messages: list[dict]) -> str:
        if not tokenizer.chat_template:
            return messages[-1]["content"]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    pairs = [
        {"prompt": prompt(row["prompt"])} | {side: row[side][0]["content"].strip() for side in SIDES} for row in rows
    ]
    words = itertools.cycle(" ".join(pair["chosen"] for pair in pairs).split())

    def text(tokens: int) -> str:
        taken = ""
        while len(tokenizer(taken)["input_ids"]) < tokens:
            taken += f" {next(words)}"
        return taken

    def long_prompt() -> dict[str, str]:
        chosen, rejected = (rng.randint(sized(80, 2), sized(120, 4)) for _ in SIDES)
        return {"prompt": text(4 * (chosen + rejected) // 2), "chosen": text(chosen), "rejected": text(rejected)}

    for name, written in {"pairs": pairs[:count], "long": [long_prompt() for _ in range(count)]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in written))


def write_reward_model(folder: Path) -> None:
    """Both sides start from the same head."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

    set_seed(0)
    AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def run(work: dict, steps: int, program: list[str], environment: dict[str, str] | None = None) -> Result:
    def command(folder: Path) -> list[str]:
        train = {"batch_size": BATCH_SIZE, "steps": steps, "precision": "fp32"}
        (folder / "work.json").write_text(json.dumps(work | {"train": train, "output": str(folder)}))
        return [*program, str(folder / "work.json")]

    with tempfile.TemporaryDirectory() as cache:  # so that the reference's results are never known
        return measure(command, {"ISOTRAIN_CACHE": cache, **(environment or {})})


def seconds(result: Result) -> float:
    reference = re.findall(r"The reference scored \d+ examples in ([\d.]+) s", result.output)
    return sum(map(float, reference)) + sum(step["seconds"] for step in result.steps)


def compare(work: dict, options: argparse.Namespace) -> list[str]:
    """The cells of its row."""
    isotrain = [sys.executable, "-m", "isotrain", "train"]
    if options.ours_only:
        return [f"{seconds(run(work, options.steps, isotrain)):.1f}"]
    tuning = OUR_ALLOCATOR | ({ONEDNN: "1"} if onednn_is_faster() else {})

    def peer(settings: str, steps: int) -> Result:
        program = [options.peers, str(Path(__file__).with_name("pairs_peer.py")), *settings.split()]
        return run(work, steps, program, tuning)

    def searched(settings: str) -> float:
        taken = seconds(peer(settings, SEARCH_STEPS))
        print(f"{settings}: {taken:.1f} s", file=sys.stderr)
        return taken

    candidates = options.settings or PEER_SETTINGS[work["task"]]
    best = min(candidates, key=searched) if len(candidates) > 1 else candidates[0]
    rounds = [(run(work, options.steps, isotrain), peer(best, options.steps)) for _ in range(options.rounds)]
    ours, theirs = rounds[0]
    gap = max(abs(one["loss"] - other["loss"]) for one, other in zip(ours.steps, theirs.steps, strict=True))
    if gap > LOSS_TOLERANCE:
        sys.exit(f"{best} is {gap:.0e} from isotrain's losses, so the speeds can't be compared")
    own = median(seconds(one) for one, _ in rounds)
    ratios = spread([seconds(other) / seconds(one) for one, other in rounds], ".2f")
    peaks = ", ".join(f"{each.peak_bytes / 2**30:.1f}" for each in (ours, theirs))
    return [f"{own:.1f}", best, ratios, peaks, f"{gap:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="pairs whose prompt, chosen and rejected are lists of messages")
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--ours-only", action="store_true")
    parser.add_argument("--cases", nargs="+", choices=["dpo", "dpo-long-prompts", "reward"])
    parser.add_argument("--settings", nargs="+", help="the peer settings to search, in place of the usual ones")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    if not (options.peers or options.ours_only):
        parser.error("give --peers, or --ours-only")
    print("| Case | Seconds | TRL's best | Ratio | GiB, ours and TRL's | Loss gap |")
    print("|---|--:|---|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_data(options.data, BATCH_SIZE * max(options.steps, SEARCH_STEPS), Path(scratch))
        write_reward_model(Path(scratch, "reward"))
        cases = {
            "dpo": ("preference", MODEL, "pairs"),
            "dpo-long-prompts": ("preference", MODEL, "long"),
            "reward": ("reward", f"{scratch}/reward", "pairs"),
        }
        for name in options.cases or cases:
            task, model, data = cases[name]
            work = {
                "task": task,
                "model": {"name": model},
                "data": {"train": f"{scratch}/{data}.jsonl", "shuffle": False, "max_length": 2048},
                "optimizer": {"lr": 1e-6, "schedule": "constant", "clip": 1.0},
                "checkpoint": {"enabled": False},
                "eval": {"samples": 0},
            }
            print(f"| {name} | {' | '.join(compare(work, options))} |", flush=True)


if __name__ == "__main__":
    main()
