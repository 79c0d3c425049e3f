"""Whether a run's files will fit their disks."""

from collections import Counter

from isotrain.checkpoints.format import published
from isotrain.checkpoints.saver import total_bytes
from isotrain.checkpoints.state import State
from isotrain.config.sections import TaskConfig
from isotrain.engine.exporting import exported_bytes, scratch_bytes
from isotrain.errors import UserError
from isotrain.files import free_disk, nearest_existing
from isotrain.run.folder import RunFolder


def most_checkpoints(config: TaskConfig, validates: bool) -> int:
    """On disk at once: the newest ones, one that is being written, the best one, and the last one before a decay."""
    others = [True, validates, config.optimizer.schedule == "wsd" and config.optimizer.decay > 0]
    return config.checkpoint.keep + sum(others)


def check_room(state: State, folder: RunFolder, steps_left: int, validates: bool) -> int:
    """Compare the free space with the most that the run will have on each disk at once.

    Returns how much of the run folder's own disk must stay free for the next model and checkpoint.
    """
    engine, settings = state.engine, state.engine.config.checkpoint
    model = exported_bytes(engine.task, engine.model)
    checkpoint = total_bytes(state.tensors()) if settings.enabled else 0
    present = sum(path.stat().st_size for path in folder.model.glob("*.safetensors"))
    existing = len(published(folder.checkpoints))
    count = min(existing + steps_left, most_checkpoints(engine.config, validates)) - existing
    checkpoints = max(count, min(steps_left, 1)) * checkpoint
    # A new model is written beside the old one. A sharded one passes through the run folder, a part at a time.
    scratch = scratch_bytes(engine.task, engine.model, engine.world.size)
    if scratch and nearest_existing(folder.model).stat().st_dev != nearest_existing(folder.path).stat().st_dev:
        scratch = max(scratch, model)
    needs = {
        folder.path: scratch,
        folder.model: model + max(0, model - present) if validates else model,
        folder.checkpoints: checkpoints,
    }
    disk_of = {path: nearest_existing(path).stat().st_dev for path in needs}
    totals = Counter[int]()
    for path, size in needs.items():
        totals[disk_of[path]] += size
    for path, disk in disk_of.items():
        free = free_disk(path)
        if totals[disk] > free:
            share = f" ({checkpoints:,} for checkpoints)" if disk == disk_of[folder.checkpoints] else ""
            raise UserError(
                f"output: {path} needs {totals[disk]:,} bytes{share}, but its disk has {free:,} free. "
                "Make room, choose another folder, or lower checkpoint.keep."
            )
    next_needs = [(folder.model, model), (folder.path, needs[folder.path]), (folder.checkpoints, checkpoint)]
    return sum(size for path, size in next_needs if disk_of[path] == disk_of[folder.path])
