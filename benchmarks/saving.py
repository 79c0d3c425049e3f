"""How long a checkpoint of SmolLM2-135M holds up training, beside transformers Trainer; its memory; and resuming.

Steps are short and all alike, so that whatever a save costs the steps that it overlaps shows too.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from measure import MODEL, output_of

STEPS, EVERY, LENGTH = 19, 4, 384
FIRST_SAVE = 8  # the cycle before it has no save, and gives the pace


def isotrain_run(folder: str) -> None:
    from isotrain.memory.allocator import tune_allocator

    tune_allocator()
    import isotrain
    from isotrain.checkpoints.saver import Saver
    from isotrain.loop import Loop

    times, train, save = [], Loop.train, Saver.save

    def timed(self, step):
        begun = time.time()
        train(self, step)
        times.append((begun, time.time(), peak()))
        if step == STEPS:
            finish(times)

    def save_later(self, **options):
        if self.state.summary["step"] >= FIRST_SAVE:
            save(self, **options)

    Loop.train, Saver.save = timed, save_later
    settings = {"model": {"name": MODEL}, "data": {"train": {"random_tokens": LENGTH}}, "checkpoint": {"every": EVERY}}
    isotrain.train(settings | {"output": folder, "train": {"batch_size": 1, "steps": STEPS, "precision": "fp32"}})


def trainer_run(folder: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    times, begun = [], []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            begun.append(time.time())

        def on_step_end(self, args, state, control, **_):
            times.append((begun[-1], time.time(), peak()))
            control.should_save &= state.global_step >= FIRST_SAVE
            if state.global_step == STEPS:
                finish(times)

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(model.config.vocab_size, (STEPS, LENGTH))]
    settings = {"per_device_train_batch_size": 1, "max_steps": STEPS, "save_steps": EVERY, "save_total_limit": 2}
    arguments = TrainingArguments(folder, optim="adamw_torch_fused", report_to="none", disable_tqdm=True, **settings)
    resumes = any(Path(folder).glob("checkpoint-*"))
    Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train(resume_from_checkpoint=resumes or None)


def peak() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def finish(times: list) -> None:
    print("\n" + json.dumps(times), flush=True)
    os._exit(0)


def run(name: str, folder: str) -> tuple[float, list]:
    os.sync()
    started = time.time()
    output = output_of([sys.executable, __file__, name, folder])
    times = json.loads(output.splitlines()[-1])
    return times[0][0] - started, times


def main() -> None:
    print("| | stall, s | all that a save costs, s | extra GiB | to step 1, s | to the first resumed step, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in ("trainer", "isotrain"):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            fresh, times = run(name, folder)
            resumed, _ = run(name, folder)
        gaps = [after[0] - before[1] for before, after in pairwise(times)]
        periods = [after[1] - before[1] for before, after in pairwise(times)]  # entry i ends with step i + 2
        saves, pace = range(FIRST_SAVE - 1, STEPS - 1, EVERY), statistics.median(periods[1 : FIRST_SAVE - 1])
        stall = statistics.median(gaps[index] for index in saves)
        cost = statistics.median(sum(period - pace for period in periods[index : index + EVERY]) for index in saves)
        extra = (times[-1][2] - times[FIRST_SAVE - 1][2]) / 2**30
        print(f"| {name} | {stall:.2f} | {cost:.1f} | {extra:.1f} | {fresh:.1f} | {resumed:.1f} |", flush=True)


if __name__ == "__main__":
    {"trainer": trainer_run, "isotrain": isotrain_run}[sys.argv[1]](sys.argv[2]) if sys.argv[1:] else main()
