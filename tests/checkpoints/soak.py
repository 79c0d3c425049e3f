"""Kills a run, hangs up on it, closes its output and fills its disk, again and again at random moments. It must end
bit-identical to an unbroken one.

python -m tests.checkpoints.soak [FAULTS]
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import isotrain
from tests.disks import fill, may_mount, mount_disk
from tests.ranks import Ranks, wait_until
from tests.running import assert_same_run, configure, steps_done
from tests.tiny import DROPOUT, make_rows, save_model

# What shows in the run folder during each phase.
PHASES = {"saving": "checkpoints/*.partial", "rotation": "checkpoints/*.removing", "export": "model/.export.*"}
MOMENTS = [*PHASES, "a step", "start-up"]


def train_into_pipe(config, pipe):
    for descriptor in (1, 2):
        with suppress(OSError):  # it has no reader any more
            os.dup2(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), descriptor)
    # Rotation takes microseconds on so small a model; this gives a fault the time to land inside it.
    unlink = os.unlink
    os.unlink = lambda *arguments, **options: time.sleep(0.003) or unlink(*arguments, **options)
    isotrain.train(config)


def train_to_end(config):
    with Ranks(2, isotrain.train, config) as ranks:
        outcomes = ranks.outcomes(timeout=3600)
    assert all(isinstance(summary, dict) for summary in outcomes), outcomes


class Attempt:
    """One start of the run on two ranks. Each fault checks what it must, and must not, lead to."""

    def __init__(self, ranks, run, reader, rng):
        self.ranks, self.run, self.reader, self.rng = ranks, run, reader, rng
        self.logged = self.log_size()

    def log_size(self):
        return (self.run / "train.log").stat().st_size if (self.run / "train.log").exists() else 0

    def phase(self):
        with suppress(FileNotFoundError):
            return next((name for name, pattern in PHASES.items() if any(self.run.glob(pattern))), None)

    def wait_for_steps(self, count):
        """Or for the run's end."""
        wait_until(lambda: self.log_size() > self.logged or not self.ranks.alive())
        target = steps_done(self.run) + count
        wait_until(lambda: steps_done(self.run) >= target or not self.ranks.alive())

    def reach(self, moment):
        """Returns the moment that it really is."""
        if moment != "start-up":
            self.wait_for_steps(self.rng.randint(1, 3))
        if moment in PHASES:
            target = steps_done(self.run) + 6  # not every evaluation finds a new best model
            wait_until(lambda: self.phase() == moment or steps_done(self.run) > target, pause=0)
        time.sleep(self.rng.uniform(0, {"start-up": 1.0, "a step": 0.1}.get(moment, 0.008)))
        assert self.ranks.alive(), f"the run ended before the faults did: {self.ranks.outcomes()}"
        return moment if moment == "start-up" else self.phase() or "a step"

    def send(self, number):
        deadline = time.monotonic() + 60
        every = self.ranks.processes
        for process in self.rng.choice([every, every[:1], every[1:]]):
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)
        wait_until(lambda: not self.ranks.alive() or time.monotonic() > deadline)
        # The other rank notices by itself, unless it is still waiting to form a group. Then a launcher ends it.
        for stack in self.ranks.stacks():
            assert "_new_process_group_helper" in stack, stack

    def kill(self):
        self.send(signal.SIGKILL)

    def hang_up(self):
        is_training = self.log_size() > self.logged
        self.send(signal.SIGHUP)
        if is_training:
            assert all(isinstance(outcome, isotrain.Stopped) for outcome in self.ranks.outcomes())
            assert (self.run / f"checkpoints/step-{steps_done(self.run):08}").is_dir()

    def close_output(self):
        self.reader.close()
        self.wait_for_steps(4)
        assert self.ranks.alive(), self.ranks.outcomes()

    def fill_disk(self):
        """The run goes on, or ends with a message."""
        filler = fill(self.run.parent)
        time.sleep(self.rng.choice([0.01, 0.05, 0.5]))
        filler.unlink()
        self.wait_for_steps(2)
        for outcome in [] if self.ranks.alive() else self.ranks.outcomes():
            assert isinstance(outcome, isotrain.TrainingError | isotrain.UserError), outcome
            assert " room" in str(outcome), outcome


def soak(folder, faults, disk):
    """`disk` is a small one of our own, or None."""
    rng, hit = random.Random(faults), Counter()
    model = str(save_model("gpt2", folder / "model", **DROPOUT["gpt2"]))
    # It validates on its own rows, so there is a new best model to export all along.
    settings = f"train={{steps: {40 + 6 * faults}, batch_size: 5, ema: 0.9, precision: fp32}}", "parallel.zero=3"
    settings += "eval.every=3", "checkpoint.every=2", "data.shuffle=true", "optimizer.schedule=constant"
    unbroken, config = (configure(folder / name, model, *settings, validation=make_rows(7)) for name in "ab")
    config.output = str((disk or folder) / "run")
    train_to_end(unbroken)
    os.mkfifo(pipe := folder / "pipe")
    kinds = [Attempt.kill, Attempt.hang_up, Attempt.close_output] + [Attempt.fill_disk] * bool(disk)
    for fault, moment in islice(zip(cycle(kinds), cycle(MOMENTS)), faults):
        with (
            os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader,
            Ranks(2, train_into_pipe, config, pipe) as ranks,
        ):
            attempt = Attempt(ranks, Path(config.output), reader, rng)
            hit.update([fault.__name__, attempt.reach(moment)])
            fault(attempt)
    train_to_end(config)
    assert_same_run(config.output, unbroken.output)
    return hit


def main(faults):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ISOTRAIN_CACHE"] = f"{scratch}/cache"
        disk = mount_disk(Path(scratch, "disk"), "100m") if may_mount() else None
        try:
            print(json.dumps(soak(Path(scratch), faults, disk)))
        finally:
            if disk:
                subprocess.run(["umount", "--lazy", disk], check=True)


if __name__ == "__main__":
    from tests.checkpoints.soak import main  # under the name that the ranks import it by

    main(int(sys.argv[1]) if sys.argv[1:] else 200)
