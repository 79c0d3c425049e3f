"""Finds where a run left off, and decides whether this command is the same run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.checkpoints.format import Checkpoint, Damaged, open_checkpoint, published, remove_checkpoint, set_aside
from isotrain.config import Config, Model, bytes_of, flattened
from isotrain.engine.schedule import rate_factor
from isotrain.errors import UserError
from isotrain.hub import hub_references, split_revision
from isotrain.memory.forecast import Choice, Tier
from isotrain.run.folder import RunFolder
from isotrain.terminal import log

_WHAT = {"task", "seed", "model", "data", "train", "optimizer"}
# The data is compared by content and the length in steps.
_NOT_BY_VALUE = (
    *("data.train", "data.validation", "data.folder", "data.max_broken", "data.max_bad_rows", "data.columns"),
    *("data.encoding", "data.date"),
    *("train.steps", "train.epochs", "model.trust_remote_code", "model.commits"),
)
_FOLDERS = (
    *("model.name", "model.tokenizer", "model.lora.adapter", "model.start_from"),
    *("model.encoder", "model.projector_weights", "model.compressor.name", "model.text_encoder"),
)


@dataclass(frozen=True)
class Earlier:
    """What a run folder holds of an earlier attempt."""

    config: Config
    summary: dict[str, Any]
    checkpoint: Checkpoint | None
    finished: bool


def find_earlier(folder: RunFolder) -> Earlier | None:
    last = folder.own_summary() or {}
    finished = last.get("status") == "finished" and folder.has_model()
    if (checkpoint := _newest_whole(folder.checkpoints)) is not None:
        # If the model is not known to be the final one, it is written again.
        finished = finished and checkpoint.step == last["step"] and folder.model_step() == last.get("model_step")
        return Earlier(checkpoint.config, checkpoint.state["summary"], checkpoint, finished)
    if (step := last.get("checkpoint_step")) and not finished:
        raise UserError(
            f"{folder.checkpoints} held a checkpoint of step {step}, and holds none now. "
            "Put it back; to start afresh, choose another output."
        )
    if not folder.metrics.is_file() and not folder.has_model():
        return None
    if not folder.config.is_file():
        raise UserError(f"output: {folder.path} holds another run, whose config.yaml is gone; choose another output")
    return Earlier(folder.read_config([]), last, None, finished)


def _newest_whole(folder: Path) -> Checkpoint | None:
    for path in folder.glob("step-*.removing"):
        remove_checkpoint(path)
    for path in folder.glob("step-*.partial"):
        log.warning(f"{path} was never finished. It is set aside as {set_aside(path, 'unfinished').name}.")
    damaged: dict[Path, Damaged] = {}
    for path in reversed(published(folder).values()):
        try:
            checkpoint = open_checkpoint(path)
        except Damaged as problem:
            damaged[path] = problem
            continue
        for bad, reason in damaged.items():
            log.warning(f"{reason}. That checkpoint is set aside as {set_aside(bad, 'damaged').name}.")
        return checkpoint
    if damaged:  # they stay in place: the cause may pass, and the next attempt must not start afresh either
        raise UserError(
            f"no checkpoint is whole: {'; '.join(map(str, damaged.values()))}. To start afresh, choose another output."
        )
    return None


def reuse_choices(config: Config, earlier: Earlier, device: str, processes: int) -> Choice | None:
    """What `auto` chose stays chosen. On another device, layout or cap it chooses anew, except for the precision.

    The choices that cost memory are returned, to be kept if they still fit.
    """
    then = earlier.config
    if config.train.precision == "auto":
        config.train.precision = then.train.precision
    config.eval.every = config.eval.every or then.eval.every
    if (device, bytes_of(config.memory.cap)) != (then.runtime.device, bytes_of(then.memory.cap)):
        return None
    if config.runtime.compile == "auto":
        config.runtime.compile = then.runtime.compile
    layouts = [each.parallel.model_dump(exclude={"timeout"}) for each in (config, then)]
    if layouts[0] != layouts[1] or processes != earlier.summary["processes"]:
        return None
    tier, parts = then.memory.offload, then.memory.offload_parts
    moved: tuple[Tier, int] = ("none", 0) if tier == "auto" or isinstance(parts, str) else (tier, parts)
    return Choice(int(then.runtime.micro_batch_tokens), int(then.memory.recompute), *moved)


def check_same_run(config: Config, steps: int, data: Mapping[str, Any], earlier: Earlier) -> None:
    then, now = (dict(flattened(each.model_dump(include=_WHAT))) for each in (earlier.config, config))
    for key in _same_hub_models(earlier.config.model, config.model):
        now[key] = then[key]
    changes = [
        f"{key} was {then.get(key)!r}, and is {now.get(key)!r}"
        for key in then | now
        if then.get(key) != now.get(key) and not _excused(key, then.get(key), now.get(key))
    ]
    for name, commit in earlier.config.model.commits.items():
        if config.model.commits.get(name, commit) != commit:
            changes.append(f"model.commits had {name} at {commit}, and has it at {config.model.commits[name]}")
    for split, content in data.items():
        if (old := earlier.summary["data"][split]) != content:
            changes.append(f"data.{split} was {_describe(old)}, and is {_describe(content)}")
    old_steps, checkpoint = earlier.summary["steps"], earlier.checkpoint
    longer = checkpoint is not None and steps > old_steps and not changes
    if longer and config.checkpoint.extend:
        log.warning(f"Extending the run from {old_steps} to {steps} steps. {_schedule_change(config, steps, earlier)}")
        return
    if steps != old_steps:
        changes.append(f"train.steps was {old_steps}, and is {steps}")
    if not changes:
        return
    ways = [f"To extend it, add checkpoint.extend=true. {_schedule_change(config, steps, earlier)}"] if longer else []
    if config.data.date and not earlier.config.data.date:
        ways += ["The chat template prints the date. To resume, set data.date to the day the data was first prepared."]
    ways += ["To start afresh, choose another output."]
    ways += (
        [f"To start there from this run's weights, also add model.start_from={checkpoint.path}"] if checkpoint else []
    )
    raise UserError(f"output: {config.output} holds another run: {'; '.join(changes)}.\n" + "\n".join(ways))


def _same_hub_models(then: Model, now: Model) -> list[str]:
    """The keys that name the same commit as before, perhaps by another revision."""
    keys, references = [], hub_references(now)
    for key, old in hub_references(then).items():
        if (new := references.get(key)) is None or split_revision(old)[0] != split_revision(new)[0]:
            continue
        # A run that recorded no commit may be pinned afterwards. Its data and frozen weights are still checked.
        unrecorded = old not in then.commits and "@" not in old
        if unrecorded or (old in then.commits and then.commits[old] == now.commits.get(new)):
            keys += [key, "model.revision"] if key == "model.name" else [key]
    return keys


def _excused(key: str, old: Any, new: Any) -> bool:
    if key in _FOLDERS and old and new and Path(old).is_absolute() and not Path(old).exists():
        # It has moved, and frozen weights are still checked; or it is gone, like a checkpoint that was started from.
        return Path(new).is_dir() or Path(new).name == Path(old).name
    return any(key == name or key.startswith(f"{name}.") for name in _NOT_BY_VALUE)


def _describe(content: Mapping[str, Any] | None) -> str:
    return "absent" if content is None else f"{content['examples']:,} examples with the hash {content['digest'][:12]!r}"


def _schedule_change(config: Config, steps: int, earlier: Earlier) -> str:
    settings, step = config.optimizer, earlier.summary["step"]
    if settings.schedule == "constant" or settings.schedule_steps:
        return "The rate doesn't depend on the length, so it becomes the very run that was this long from the start."
    last = settings.lr * rate_factor(settings, step, earlier.summary["steps"])
    following = settings.lr * rate_factor(settings, step + 1, steps)
    return (
        f"The {settings.schedule} schedule stretches over the new length: the rate goes from {last:.3g} at step {step} "
        f"to {following:.3g} at the next, so it differs from a run that was this long from the start."
    )


def locate(path: Path, which: str = "last") -> Checkpoint:
    """The checkpoint at `path`, or the one of the run there that `which` names: last, best or a step."""
    if not (path / "checkpoints").is_dir():
        if not path.is_dir():
            raise UserError(f"{path}: no such checkpoint or run folder")
        return open_checkpoint(path)
    kept = published(path / "checkpoints")
    step = int(which) if which.isdecimal() else max(kept, default=None) if which in ("last", "best") else None
    if which == "best":
        step = RunFolder(path).read_summary()["best_step"] or step
    if step is None or step not in kept:
        raise UserError(f"{path} has no checkpoint {which!r}; it keeps the steps {', '.join(map(str, kept)) or 'none'}")
    return open_checkpoint(kept[step])
