"""SmolVLM-256M beside TRL's SFTTrainer at its best settings, in fp32. Run nothing else meanwhile.

Both sides train the language model, with the tower frozen. A run's time is that of its steps, and on our side also of
encoding the pictures into an empty cache. The two sides run in turns.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from measure import LOSS_TOLERANCE, ONEDNN, OUR_ALLOCATOR, TINY, Result, measure, spread
from parts import write_parts

from isotrain.cpu.onednn import onednn_is_faster

MODEL = f"{TINY}/vision" if TINY else "HuggingFaceTB/SmolVLM-256M-Instruct"
BATCH_SIZE, EPOCHS = 4, 3


def run(table: Path, steps: int, program: list[str], environment: dict[str, str] | None = None) -> Result:
    def command(folder: Path) -> list[str]:
        work = {
            "task": "vision",
            "output": str(folder),
            "model": {"name": MODEL, "processor": {"do_image_splitting": False}},
            "data": {"train": str(table), "shuffle": False},
            "train": {"batch_size": BATCH_SIZE, "steps": steps, "precision": "fp32"},
            "optimizer": {"lr": 1e-5, "schedule": "constant", "clip": 1.0},
            "checkpoint": {"enabled": False},
        }
        (folder / "work.json").write_text(json.dumps(work))
        return [*program, str(folder / "work.json")]

    with tempfile.TemporaryDirectory() as cache:
        return measure(command, {"ISOTRAIN_CACHE": cache, **(environment or {})})


def seconds(result: Result, steps: int) -> float:
    encoding = re.findall(r"has encoded \d+ items in ([\d.]+) s", result.output)
    return sum(map(float, encoding)) + sum(step["seconds"] for step in result.steps[:steps])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of the peers' environment; without it, only isotrain runs")
    parser.add_argument("--micro", type=int, nargs="+", default=[1, 2, 4], help="the peer's sizes to search")
    parser.add_argument("--steps", type=int, default=4, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tuning = OUR_ALLOCATOR | ({ONEDNN: "1"} if onednn_is_faster() else {})
    with tempfile.TemporaryDirectory() as scratch:
        table, steps = write_parts(Path(scratch, "parts"), BATCH_SIZE * options.steps, seed=0), EPOCHS * options.steps

        isotrain = [sys.executable, "-m", "isotrain", "train"]
        if options.peers is None:
            print(f"{EPOCHS} epochs take {seconds(run(table, steps, isotrain), steps):.1f} s")
            return

        def peer(micro: int, steps: int) -> Result:
            program = [options.peers, str(Path(__file__).with_name("vision_peer.py")), "--micro", str(micro)]
            return run(table, steps, program, tuning)

        def searched(micro: int) -> float:
            taken = peer(micro, 2).steps[-1]["seconds"]
            print(f"--micro {micro}: {taken:.1f} s a step", file=sys.stderr)
            return taken

        best = min(options.micro, key=searched) if len(options.micro) > 1 else options.micro[0]
        rounds = [(run(table, steps, isotrain), peer(best, steps)) for _ in range(options.rounds)]
    ours, theirs = rounds[0]
    gap = max(abs(one["loss"] - other["loss"]) for one, other in zip(ours.steps, theirs.steps, strict=True))
    print(f"TRL's best micro-batch is {best}. The losses differ by up to {gap:.0e}.")
    print("| Epochs | isotrain, s | TRL, s | Ratio |\n|--:|--:|--:|--:|")
    for epochs in (1, EPOCHS):
        times = [[seconds(side, epochs * options.steps) for side in sides] for sides in rounds]
        own, other = (spread(list(column), ".1f") for column in zip(*times, strict=True))
        print(f"| {epochs} | {own} | {other} | {spread([peer / one for one, peer in times], '.2f')} |")
    if gap > LOSS_TOLERANCE:
        sys.exit("The losses differ, so the speeds can't be compared.")


if __name__ == "__main__":
    main()
