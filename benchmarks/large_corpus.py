"""How long a run takes to its first step, and in how much memory: on a tiny corpus, and on 100 billion tokens.

The shards are sparse files. The run that is resumed has skipped to its step, and gets a line of metrics for each.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import sized

SHARDS, SHARD_TOKENS, LATE_STEP, ROUNDS = sized(1000, 2), 10**8, sized(10**6, 100), sized(3, 1)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def write_job(folder: Path, shards: int, tokens: int) -> Path:
    folder.mkdir()
    for number in range(shards):
        with (folder / f"{number}.bin").open("wb") as file:
            file.write(bytes([number % 256, 0]))
            file.truncate(2 * tokens)
    config = {
        "output": str(folder / "run"),
        "model": {"type": "llama", "overrides": SIZES},
        "data": {"train": {"tokens": "*.bin", "dtype": "uint16"}, "max_length": 256},
        "train": {"steps": 2 * LATE_STEP},
        "runtime": {"compile": False, "device": "cpu"},
    }
    (folder / "job.yaml").write_text(json.dumps(config))
    return folder / "job.yaml"


def first_step(job: Path, output: Path, after: int = 0) -> tuple[float, float]:
    """Seconds until a step beyond `after` is logged, and the peak until then in MiB. The cache is empty."""
    metrics, started = output / "metrics.jsonl", time.perf_counter()
    command = [sys.executable, "-m", "isotrain", "train", str(job), f"output={output}"]
    known = metrics.stat().st_size if after else 0
    with tempfile.TemporaryDirectory() as cache:
        process = subprocess.Popen(command, env=os.environ | {"ISOTRAIN_CACHE": cache}, stderr=subprocess.DEVNULL)
        while not (metrics.is_file() and metrics.stat().st_size > known):
            assert process.poll() is None, "the run has failed"
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        process.kill()
        process.wait()
    with metrics.open("r+b") as file:
        file.seek(known)
        line = json.loads(file.readline())
        file.truncate(known)
    assert line["step"] == after + 1
    return seconds, line["peak_bytes"] / 2**20


def stop_at_late_step(job: Path) -> None:
    import signal
    from contextlib import suppress
    from unittest import mock

    import isotrain
    from isotrain.loop import Loop
    from isotrain.run.record import new_summary

    def train_and_stop(loop: Loop, step: int, train=Loop.train) -> None:
        os.kill(os.getpid(), signal.SIGTERM)
        train(loop, step)

    skipping = mock.patch("isotrain.commands.continuing.new_summary", lambda: new_summary() | {"step": LATE_STEP - 1})
    with skipping, mock.patch.object(Loop, "train", train_and_stop), suppress(isotrain.Stopped):
        isotrain.train(str(job))
    metrics = job.with_name("run") / "metrics.jsonl"
    line = json.loads(metrics.read_text())
    with metrics.open("w") as file:
        file.writelines(json.dumps(line | {"step": step}) + "\n" for step in range(1, LATE_STEP + 1))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tiny, large = write_job(scratch / "tiny", 1, 10**5), write_job(scratch / "large", SHARDS, SHARD_TOKENS)
        stop_at_late_step(large)
        cases = {
            "100,000 tokens": lambda turn: first_step(tiny, scratch / f"tiny{turn}"),
            f"{SHARDS * SHARD_TOKENS:,} tokens": lambda turn: first_step(large, scratch / f"large{turn}"),
            f"The same, resumed after step {LATE_STEP:,}": lambda _: first_step(
                large, large.with_name("run"), LATE_STEP
            ),
        }
        rounds = [[case(turn) for case in cases.values()] for turn in range(ROUNDS)]
    print("| | To the end of the first step, s | Peak, MiB |\n|---|--:|--:|")
    for case, results in zip(cases, zip(*rounds, strict=True), strict=True):
        seconds, peak = map(statistics.median, zip(*results, strict=True))
        print(f"| {case} | {seconds:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
