"""Muon against AdamW, each at its best of a few learning rates: the steps and the time to the same validation loss.

The rate is constant after its warm-up, so that a run's curve at any step is that of a run which stops there.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

from measure import sized

import isotrain

RATES = {"adamw": sized([5e-4, 1e-3, 2e-3, 4e-3], [1e-3]), "muon": sized([2e-3, 4e-3, 8e-3, 1.6e-2], [1e-3])}


def curve(text: Path, name: str, rate: float, steps: int) -> list[tuple[int, float, float]]:
    """At each evaluation: the step, the seconds of training so far, and the validation loss."""
    with tempfile.TemporaryDirectory() as output:
        settings = [
            f"output={output}",
            f"data={{train: {text.absolute()}, max_length: 128, holdout: 0.02}}",
            f"train={{steps: {steps}, batch_size: 16, precision: fp32}}",
            f"optimizer={{name: {name}, lr: {rate}, schedule: constant, warmup: 20}}",
            "optimizer.weight_decay=0.1",
            "optimizer.betas=[0.9, 0.95]",
            f"eval={{every: {sized(20, 1)}}}",
            "checkpoint.enabled=false",
            "runtime.compile=false",
        ]
        isotrain.train(isotrain.load_config("pretrain-tiny", settings))
        points, seconds = [], 0.0
        for line in map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines()):
            seconds += line.get("seconds", 0)
            if "val_loss" in line:
                points.append((line["step"], seconds, line["val_loss"]))
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=sized(300, 2))
    options = parser.parse_args()
    logging.disable(logging.INFO)
    curves = {(name, rate): curve(options.text, name, rate, options.steps) for name in RATES for rate in RATES[name]}
    lowest = {key: min(loss for *_, loss in points) for key, points in curves.items()}
    target = max(min(lowest[name, rate] for rate in rates) for name, rates in RATES.items())
    print(f"| Optimizer | Learning rate | Lowest validation loss | Steps to {target:.3f} | Seconds |")
    print("|---|--:|--:|--:|--:|")
    for (name, rate), points in curves.items():
        reached = next((f"{step} | {seconds:.0f}" for step, seconds, loss in points if loss <= target), "never | ")
        print(f"| {name} | {rate:g} | {lowest[name, rate]:.3f} | {reached} |")


if __name__ == "__main__":
    main()
