"""Kills a run again and again at random moments, and checks that it ends bit-identical to an unbroken one.

python -m tests.checkpoints.soak [KILLS]
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import isotrain
from tests.ranks import Ranks, on_ranks, wait_until
from tests.running import assert_same_run, configure, steps_done
from tests.tiny import DROPOUT, make_rows, save_model

# What shows in the run folder during each phase.
PHASES = {"saving": "checkpoints/*.partial", "rotation": "checkpoints/*.removing", "export": ".model.p*"}


def train_with_slow_deletes(config):
    """Rotation takes microseconds on so small a model; this gives a kill the time to land inside it."""
    unlink = os.unlink
    os.unlink = lambda *arguments, **options: time.sleep(0.003) or unlink(*arguments, **options)
    isotrain.train(config)


def soak(folder, kills, seed=0):
    rng, hit = random.Random(seed), Counter()
    model = str(save_model("gpt2", folder / "model", **DROPOUT["gpt2"]))
    # It validates on its own rows, so there is a new best model to export all along.
    settings = f"train={{steps: {12 * kills}, batch_size: 5, ema: 0.9, precision: fp32}}", "parallel.zero=3"
    settings += "eval.every=3", "checkpoint.every=2", "data.shuffle=true", "optimizer.schedule=constant"
    unbroken, config = (configure(folder / name, model, *settings, validation=make_rows(7)) for name in "ab")
    on_ranks(2, isotrain.train, unbroken)
    run = Path(config.output)

    def phases():
        return [name for name, pattern in PHASES.items() if any(run.glob(pattern))]

    for number in range(kills):
        aim, log = [*PHASES, "a step", "start-up"][number % 5], run / "train.log"
        logged = log.stat().st_size if log.exists() else 0
        with Ranks(2, train_with_slow_deletes, config) as ranks:
            if aim != "start-up":
                wait_until(lambda: log.exists() and log.stat().st_size > logged)  # noqa: B023
                target = steps_done(run) + rng.randint(1, 4)
                wait_until(lambda: steps_done(run) >= target)  # noqa: B023
            if aim in PHASES:
                wait_until(lambda: aim in phases() or not ranks.alive(), pause=0)  # noqa: B023
            time.sleep(rng.uniform(0, {"start-up": 1.0, "a step": 0.1}.get(aim, 0.008)))
            assert ranks.alive(), "the run ended before the kills did"
            for process in rng.choice([ranks.processes, ranks.processes[:1], ranks.processes[1:]]):
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            hit.update((phases() if aim != "start-up" else []) or [aim if aim not in PHASES else "a step"])
            wait_until(lambda: not ranks.alive(), timeout=30)  # the survivor notices by itself
    on_ranks(2, isotrain.train, config)
    assert_same_run(config.output, unbroken.output)
    return hit


if __name__ == "__main__":
    from tests.checkpoints.soak import soak  # under the name that the ranks import it by

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ISOTRAIN_CACHE"] = f"{scratch}/cache"
        print("Bit-identical after kills during:", dict(soak(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 50)))
