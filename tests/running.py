"""Ways to run isotrain from a test."""

import json
import subprocess
import sys
from pathlib import Path

import isotrain
from isotrain.data.order import Order
from isotrain.engine.engine import Engine
from isotrain.tasks import builtin_task
from tests.tiny import make_rows, write_jsonl


def configure(folder, model, *overrides, rows=None, validation=None):
    """An fp32 config on unshuffled rows, with its data and output under `folder`."""
    folder.mkdir(exist_ok=True)
    data = {"train": write_jsonl(folder / "train.jsonl", make_rows(7) if rows is None else rows), "shuffle": False}
    if validation is not None:
        data["validation"] = write_jsonl(folder / "validation.jsonl", validation)
    tree = {"output": str(folder / "run"), "model": {"name": model}, "data": data, "train": {"precision": "fp32"}}
    return isotrain.load_config(tree, overrides)


def start(config):
    """An engine that is ready for step 1, and that step's work."""
    task = builtin_task(config)
    examples = task.examples("train")
    engine = Engine(task, config)
    engine.prepare_training(run_flops=0)
    order = Order(len(examples), config.train.batch_size, config.seed, config.data.shuffle)
    return engine, engine.cutter.plan(examples, order.draws(1))


def own_gradients(engine):
    return {name: p.grad.cpu() for name, p in engine.model.network.named_parameters() if p.requires_grad}


def first_step(config):
    """The engine, and the loss and gradients of step 1."""
    engine, work = start(config)
    return engine, engine.backward(work, 1.0), own_gradients(engine)


def lines(run, having="loss", file="metrics.jsonl"):
    every = map(json.loads, (Path(run) / file).read_text().splitlines())
    return [line for line in every if having in line]


def losses(run):
    return [line["loss"] for line in lines(run)]


def command(*arguments, timeout=600, **options):
    arguments = [sys.executable, "-m", "isotrain", *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=timeout, **options)
