"""Preparing 100,000 and 1,000,000 rows: the time and memory beyond those of one row, and a second start."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import MODEL, sized


def preview(data: Path) -> tuple[float, int]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "isotrain", "preview", "demo", f"model.name={MODEL}", f"data={{train: {data}}}"]
    environment = os.environ | {"ISOTRAIN_CACHE": str(data.with_name("cache"))}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def main() -> None:
    rng, words = random.Random(0), Path(__file__).parents[1].joinpath("README.md").read_text().split()
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in sized([1, 100_000, 1_000_000], [1, 100]):
            with (data := Path(scratch, f"{count}.jsonl")).open("w") as file:
                for _ in range(count):
                    prompt, completion = (" ".join(rng.choices(words, k=rng.randint(n, 3 * n))) for n in (10, 3))
                    print(json.dumps({"prompt": prompt + "\n", "completion": completion}), file=file)
            found[count] = *preview(data), preview(data)[0]
    start, base, _ = found.pop(1)
    print("| Rows | First start, s | GiB beyond the imports | Second start, s |\n|--:|--:|--:|--:|")
    for count, (seconds, peak, again) in found.items():
        print(f"| {count:,} | {seconds - start:.1f} | {(peak - base) / 2**30:.2f} | {again - start:.1f} |")
    print(f"Each is net of the {start:.1f} s and {base / 2**30:.2f} GiB that one row takes.")


if __name__ == "__main__":
    main()
