"""OPT-1.3B from fresh weights within 3 GiB: steps, a save, a kill, a resume and an export. It needs 65 GB of disk."""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measure import sized
from safetensors import safe_open

CAP = 3 * 2**30
SMALL = "model.overrides={hidden_size: 24, word_embed_proj_dim: 24, ffn_dim: 48, num_hidden_layers: 2, vocab_size: 300}"


def run(name: str, command: list[str], kill_when: Callable[[], bool] | None = None) -> None:
    started, process = time.perf_counter(), subprocess.Popen(command)
    while kill_when and not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if kill_when():
            os.kill(process.pid, signal.SIGKILL)
        time.sleep(sized(0.5, 0.01))
    _, status, usage = os.wait4(process.pid, 0)
    print(f"{name}: {usage.ru_maxrss / 2**20:.2f} GiB at the peak, {time.perf_counter() - started:.0f} s", flush=True)
    if status != (signal.SIGKILL if kill_when else 0) or usage.ru_maxrss * 1024 > CAP:
        sys.exit("It failed, or exceeded the cap")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256, help="of the one sample in a step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        metrics, command = Path(scratch, "metrics.jsonl"), [sys.executable, "-m", "isotrain", "train", "opt-benchmark"]
        command += [f"output={scratch}", f"memory.cap={CAP}", f"data.train.random_tokens={options.tokens}"]
        command += ["train={batch_size: 1, steps: 4}", "checkpoint={every: 2, keep: 1}"]
        command += sized([], [SMALL, "train.steps=40"])

        def steps() -> list[dict]:
            return [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []

        run("Three steps and a save, then killed", command, lambda: len(steps()) >= 3)
        before = steps()
        run("Resumed for two steps, saved and exported", command)
        assert [step["loss"] for step in steps()[: len(before)]] == [step["loss"] for step in before]
        shapes = []
        for path in Path(scratch, "model").glob("*.safetensors"):
            with safe_open(path, "numpy") as file:
                shapes += [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
        seconds = ", ".join(f"{step['seconds']:.0f}" for step in steps())
        print(f"Step 3 repeated exactly. The steps took {seconds} s; {sum(map(math.prod, shapes)):,} weights exported")


if __name__ == "__main__":
    main()
