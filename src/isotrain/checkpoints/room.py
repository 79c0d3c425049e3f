"""Whether a run's files will fit their disks."""

from collections import Counter

from isotrain.checkpoints.format import published
from isotrain.checkpoints.saver import total_bytes
from isotrain.checkpoints.state import State
from isotrain.errors import UserError
from isotrain.files import free_disk, nearest_existing
from isotrain.run.folder import RunFolder


def check_room(state: State, folder: RunFolder, steps_left: int, validates: bool) -> int:
    """Compare the free space with the most that the run will have on each disk at once.

    Returns how much of the run folder's own disk must stay free for the next model and checkpoint.
    """
    engine, settings = state.engine, state.engine.config.checkpoint
    weights = engine.model.state_dict(keep_vars=True)
    exported = {id(weights[name]): 4 * weights[name].numel() for name in engine.task.exported_names(engine.model)}
    model, checkpoint = sum(exported.values()), total_bytes(state.tensors()) * settings.enabled
    present = sum(path.stat().st_size for path in folder.model.glob("*.safetensors"))
    existing = len(published(folder.checkpoints))
    count = min(existing + steps_left, settings.keep + validates + 1) - existing
    checkpoints = max(count, min(steps_left, 1)) * checkpoint
    # A new model is written beside the old one, and a sharded one passes through a scratch file.
    needs = {
        folder.path: model * (engine.world.size > 1),
        folder.model: model + max(0, model - present) * validates,
        folder.checkpoints: checkpoints,
    }
    disk_of = {path: nearest_existing(path).stat().st_dev for path in needs}
    totals = Counter[int]()
    for path, size in needs.items():
        totals[disk_of[path]] += size
    for path, disk in disk_of.items():
        if totals[disk] > (free := free_disk(path)):
            share = f" ({checkpoints:,} for checkpoints)" * (disk == disk_of[folder.checkpoints])
            raise UserError(
                f"output: {path} needs {totals[disk]:,} bytes{share}, but its disk has {free:,} free. "
                "Make room, choose another folder, or lower checkpoint.keep."
            )
    next_needs = [(folder.model, model), (folder.path, needs[folder.path]), (folder.checkpoints, checkpoint)]
    return sum(size for path, size in next_needs if disk_of[path] == disk_of[folder.path])
