"""Finds a run's reference model, and has it score the examples. It never shares memory with the model that trains."""

import gc
from dataclasses import replace
from pathlib import Path

import torch

from isotrain.checkpoints.resume import locate
from isotrain.checkpoints.state import load_weights
from isotrain.commands.job import Job
from isotrain.commands.starting import choose_plan, start_engine
from isotrain.config.sections import TaskConfig
from isotrain.engine.engine import Engine
from isotrain.engine.reference_pass import ReferencePass
from isotrain.memory.allocator import trim_heap
from isotrain.parallel.world import World
from isotrain.reference import NeedsReference
from isotrain.task import Task


def reference_pass_for(job: Job, steps: int, uses_cache: bool = True) -> ReferencePass:
    references = ReferencePass(job.task, job.data.splits, uses_cache)
    references.limit_training(job.data.order, steps, shown=job.config.eval.samples or 0)
    return references


def separate_reference(task: Task, config: TaskConfig) -> tuple[Task, TaskConfig] | None:
    """If the reference is another model than the starting one. Settings that count the model's parts are left out."""
    other = task.reference_task() if isinstance(task, NeedsReference) else None
    if other is None:
        return None
    return other, config.replace(
        model=config.model.replace(freeze=[], start_from=None),
        memory=config.memory.replace(recompute=False, offload_parts="auto"),
        runtime=config.runtime.replace(compile=False),
    )


def reference_job(job: Job) -> Job | None:
    separate = separate_reference(job.task, job.config)
    return None if separate is None else replace(job, task=separate[0], config=separate[1])


def score_with_separate_reference(job: Job, references: ReferencePass, world: World) -> None:
    """It gets a plan of its own, within the same cap, and is gone before the model is loaded."""
    other = reference_job(job)
    if other is not None and references.is_needed:
        references.run(start_engine(other, choose_plan(other, world), world))
        free_unused_models()


def load_starting_weights(engine: Engine) -> None:
    origin = engine.config.model.start_from
    if origin is not None:
        load_weights(engine, locate(Path(origin), world=engine.world), average=False)


def free_unused_models() -> None:
    gc.collect()  # a module and its hooks refer to each other
    trim_heap()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
