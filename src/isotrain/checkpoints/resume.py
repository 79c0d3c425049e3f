"""Finds where a run left off, and what it had chosen."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.checkpoints.format import Checkpoint, Damaged, open_checkpoint, published, remove_checkpoint, set_aside
from isotrain.config.fields import value_at
from isotrain.config.recorded import RecordedConfig
from isotrain.config.sections import TaskConfig, bytes_of
from isotrain.engine.plan import MemoryChoice, Tier
from isotrain.errors import UserError
from isotrain.parallel.world import World
from isotrain.run.folder import RunFolder
from isotrain.terminal import log


@dataclass(frozen=True)
class Earlier:
    """What a run folder holds of an earlier attempt."""

    config: RecordedConfig
    summary: dict[str, Any]
    checkpoint: Checkpoint | None
    finished: bool
    #: The day that its data was prepared for, if that is known.
    first_day: str | None

    @property
    def predates_computed_order(self) -> bool:
        """Such a run lists each epoch's order, and knows text by the first release's hash."""
        return "order" not in self.summary

    @property
    def has_listed_order(self) -> bool:
        return self.summary.get("order", "listed") == "listed"

    @property
    def warmup_steps(self) -> int:
        """A share of the run is one of the length that it started with."""
        return self.summary.get("warmup_steps", self.config.shared.optimizer.warmup)


def find_trunk(config: TaskConfig, world: World) -> Earlier | None:
    """The run of `train.branch_from`, as it was at that checkpoint."""
    if config.train.branch_from is None:
        return None
    try:
        checkpoint = locate(Path(config.train.branch_from), world=world)
    except UserError as error:
        raise UserError(f"train.branch_from: {error}") from None
    if checkpoint.path != Path(config.train.branch_from):  # a run's newest would be another one after a restart
        raise UserError(f"train.branch_from: name one of that run's checkpoints, such as {checkpoint.path}")
    day = value_at(checkpoint.config.tree, "data.date")
    return Earlier(checkpoint.config, checkpoint.state["summary"], checkpoint, finished=False, first_day=day)


def find_earlier(folder: RunFolder, world: World) -> Earlier | None:
    """Every rank calls this."""
    checkpoint = _newest_whole(folder, world)
    return world.on_main(lambda: _describe_earlier(folder, checkpoint))


def _describe_earlier(folder: RunFolder, checkpoint: Checkpoint | None) -> Earlier | None:
    last = folder.own_summary() or {}
    finished = last.get("status") == "finished" and folder.has_model()
    if checkpoint is not None:
        # If the model is not known to be the final one, it is written again.
        finished = finished and checkpoint.step == last["step"] and folder.model_step() == last.get("model_step")
        config = checkpoint.config
        return Earlier(config, checkpoint.state["summary"], checkpoint, finished, _first_day(config, folder))
    step = last.get("checkpoint_step")
    if step and not finished:
        raise UserError(
            f"{folder.checkpoints} held a checkpoint of step {step}, and holds none now. "
            "Put it back; to start afresh, choose another output."
        )
    if not folder.metrics.is_file() and not folder.has_model():
        return None
    if not folder.config.is_file():
        raise UserError(f"output: {folder.path} holds another run, whose config.yaml is gone; choose another output")
    config = folder.read_config()
    return Earlier(config, last, None, finished, _first_day(config, folder))


def _first_day(config: RecordedConfig, folder: RunFolder) -> str | None:
    return value_at(config.tree, "data.date") or folder.first_day()


def _tidy_and_list(folder: Path) -> list[Path]:
    """The newest first."""
    for path in folder.glob("step-*.removing"):
        remove_checkpoint(path)
    for path in folder.glob("step-*.partial"):
        log.warning(f"{path} was never finished. It is set aside as {set_aside(path, 'unfinished').name}.")
    return list(reversed(published(folder).values()))


def _set_damaged_aside(damaged: dict[Path, Damaged]) -> None:
    for bad, reason in damaged.items():
        log.warning(f"{reason}. That checkpoint is set aside as {set_aside(bad, 'damaged').name}.")


def _newest_whole(folder: RunFolder, world: World) -> Checkpoint | None:
    world.on_main(folder.own_summary)  # which refuses a later format, before anything is touched
    damaged: dict[Path, Damaged] = {}
    for path in world.on_main(lambda: _tidy_and_list(folder.checkpoints)):
        try:
            checkpoint = open_checkpoint(path, world)
        except Damaged as problem:
            damaged[path] = problem
            continue
        world.on_main(lambda: _set_damaged_aside(damaged))
        return checkpoint
    if damaged:  # they stay in place: the cause may pass, and the next attempt must not start afresh either
        raise UserError(
            f"no checkpoint is whole: {'; '.join(map(str, damaged.values()))}. To start afresh, choose another output."
        )
    return None


def with_earlier_choices(config: TaskConfig, earlier: Earlier, device_type: str) -> TaskConfig:
    """What `auto` chose stays chosen. On another device or under another cap, compilation is decided anew."""
    then = earlier.config.shared
    if config.train.precision == "auto":
        config = config.replace(train=config.train.replace(precision=then.train.precision))
    if config.eval.every is None:
        config = config.replace(eval=config.eval.replace(every=then.eval.every))
    if config.runtime.compile == "auto" and _has_same_memory(config, then, device_type):
        config = config.replace(runtime=config.runtime.replace(compile=then.runtime.compile))
    return config


def earlier_memory_choice(
    config: TaskConfig, earlier: Earlier, device_type: str, processes: int
) -> MemoryChoice | None:
    """To be kept if it still fits. None on another device, layout or cap."""
    then = earlier.config.shared
    has_same_layout = config.parallel.replace(timeout=then.parallel.timeout) == then.parallel
    if not (
        has_same_layout and processes == earlier.summary["processes"] and _has_same_memory(config, then, device_type)
    ):
        return None
    tier, parts = then.memory.offload, then.memory.offload_parts
    offload: tuple[Tier, int] = ("none", 0) if tier == "auto" or isinstance(parts, str) else (tier, parts)
    return MemoryChoice(int(then.runtime.micro_batch_tokens), int(then.memory.recompute), *offload)


def _has_same_memory(config: TaskConfig, then: TaskConfig, device_type: str) -> bool:
    return device_type == then.runtime.device and bytes_of(config.memory.cap) == bytes_of(then.memory.cap)


def locate(path: Path, which: str = "last", world: World | None = None) -> Checkpoint:
    """The checkpoint at `path`, or the one of the run there that `which` names: last, best or a step."""
    world = world or World()
    return open_checkpoint(world.on_main(lambda: _named_folder(path, which)), world)


def _named_folder(path: Path, which: str) -> Path:
    if not (path / "checkpoints").is_dir():
        if not path.is_dir():
            raise UserError(f"{path}: no such checkpoint or run folder")
        return path
    kept = published(path / "checkpoints")
    step = int(which) if which.isdecimal() else None
    if which in ("last", "best"):
        step = max(kept, default=None)
    if which == "best":
        step = RunFolder(path).read_summary()["best_step"] or step
    if step is None or step not in kept:
        raise UserError(f"{path} has no checkpoint {which!r}; it keeps the steps {', '.join(map(str, kept)) or 'none'}")
    return kept[step]
