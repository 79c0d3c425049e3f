"""`prepare`: fills the cache, and trains nothing. Of the weights, only frozen encoders' are loaded."""

import os
from typing import Any

import torch

from isotrain.caching import cache_folder
from isotrain.commands.data import prepare_data
from isotrain.commands.job import OwnTask, checked, logging_for, open_job
from isotrain.config.sections import TaskConfig
from isotrain.parallel.world import join_world
from isotrain.terminal import log


def prepare(original: TaskConfig, task: OwnTask = None) -> dict[str, Any]:
    config = checked(original).without_layout()
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        config = config.replace(runtime=config.runtime.replace(device="cpu"))
    world = join_world(config)
    with logging_for(config.task, quiet=not world.is_main):
        data = open_job(original, world, task, config).data
        prepare_data(data, world)
        log.info(f"The data for {data.steps:,} steps is ready. The cache is {cache_folder()}")
    splits = {split: {"examples": len(each), "rows": each.rows.summary()} for split, each in data.splits.items()}
    return {"steps": data.steps, **splits}
