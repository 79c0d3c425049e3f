"""Step time and memory over 2,000 steps of a small Llama, and its time per token at ten times the batch size."""

import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import sized
from race import Runner, race

SMALL = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2, "num_attention_heads": 4}


def runner(data: Path, batch_size: int) -> Runner:
    work = [f"model={{type: llama, overrides: {json.dumps(SMALL)}}}", f"data={{train: {data}}}", "eval={}"]
    work += [f"train={{batch_size: {batch_size}, steps: 3000}}"]
    return Runner(lambda folder: [sys.executable, "-m", "isotrain", "train", "demo", *work, f"output={folder}"])


def pace(side: Runner, steps: list[int]) -> float:
    """The median, which the steps that span a pause don't move."""
    return median(1e6 * side.steps[step]["seconds"] / side.steps[step]["tokens"] for step in steps)


def main() -> None:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        rows = ({"prompt": "a" * rng.randint(1, 200), "completion": "b" * rng.randint(1, 30)} for _ in range(8000))
        (data := Path(scratch, "rows.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
        with runner(data, 8) as old, runner(data, 8) as young, runner(data, 80) as large:
            for side, steps in [(old, sized(1800, 20)), (young, 20), (large, 2)]:
                side.run(steps)
            spans = {side: [] for side in (old, young, large)}
            for _ in range(sized(9, 1)):  # in turns, or the machine's drift would look like the run's
                for side, steps in [(old, 20), (young, 20), (large, 3)]:
                    side.run((done := len(side.steps)) + steps)
                    spans[side] += range(done + 1, len(side.steps))
            race([old], sized(2000, 40))
            print("| | µs a token | peak GiB |\n|---|--:|--:|")
            for name, side in [
                ("Up to step 200", young),
                ("Steps 1,800 to 2,000", old),
                ("Ten times the batch", large),
            ]:
                print(f"| {name} | {pace(side, spans[side]):.1f} | {side.peak_bytes() / 2**30:.3f} |")


if __name__ == "__main__":
    main()
