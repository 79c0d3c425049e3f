"""Decides whether a command is the same run as the one that its output folder holds."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from isotrain.checkpoints.format import folder_name
from isotrain.checkpoints.resume import Earlier
from isotrain.config.fields import Setting, Trait, flattened, setting_for, settings_of, value_at
from isotrain.config.sections import Optimizer, TaskConfig
from isotrain.data.run_data import RunData
from isotrain.errors import UserError
from isotrain.hub.location import hub_references, split_revision
from isotrain.optim.schedule import lr_factor, steps_before_decay, warmup_steps
from isotrain.run.folder import STABLE_STEPS
from isotrain.terminal import log

# What a branch may change, beside its length and its data.
_OF_A_BRANCH = ["train.branch_from", "optimizer.schedule", "optimizer.schedule_steps", "optimizer.decay"]
_OF_A_BRANCH += ["optimizer.decay_shape", "optimizer.final_lr", "optimizer.final_share"]


def check_same_run(config: TaskConfig, data: RunData, earlier: Earlier) -> None:
    steps = data.steps
    changes = [
        *_changed_settings(config, earlier),
        *_changed_commits(config, earlier),
        *_changed_data(data, earlier).values(),
    ]
    old_steps, checkpoint = earlier.summary["steps"], earlier.checkpoint
    is_only_longer = checkpoint is not None and steps > old_steps and not changes
    if is_only_longer and config.checkpoint.extend:
        log.warning(f"Extending the run from {old_steps} to {steps} steps. {_schedule_change(config, steps, earlier)}")
        return
    may_extend = config.checkpoint.extend and steps > old_steps
    if steps != old_steps and not (may_extend and changes):
        changes.append(f"train.steps was {old_steps}, and is {steps}")
    if not changes:
        return
    ways = []
    if is_only_longer:
        ways.append(f"To extend it, add checkpoint.extend=true. {_schedule_change(config, steps, earlier)}")
    if value_at(config.model_dump(), "data.date") and not value_at(earlier.config.tree, "data.date"):
        ways.append(
            "The chat template prints the date. To resume, set data.date to the day the data was first prepared."
        )
    if any(change.startswith(("data.train was", "data.validation was")) and "hash" in change for change in changes):
        ways.append("If the data's files are the same, a later isotrain may read them otherwise; preview shows how.")
    ways.append("To start afresh, choose another output.")
    if checkpoint is not None:
        ways.append(f"To start there from this run's weights, also add model.start_from={checkpoint.path}")
    raise UserError(f"output: {config.output} holds another run: {'; '.join(changes)}.\n" + "\n".join(ways))


def check_branch(config: TaskConfig, data: RunData, trunk: Earlier) -> Collection[str]:
    """Returns the splits in which it has other data."""
    step, name = trunk.summary["step"], config.train.branch_from
    if changes := [*_changed_settings(config, trunk, _OF_A_BRANCH), *_changed_commits(config, trunk)]:
        raise UserError(
            "train.branch_from: a branch may change only the length, the decay and the data, "
            f"but {'; '.join(changes)}. To take only the weights, use model.start_from"
        )
    if data.steps <= step:
        raise UserError(
            f"train.branch_from: {name} is of step {step:,}, and this run ends at step {data.steps:,}. "
            "The length counts from the start of that run, so raise it"
        )
    other_data = _changed_data(data, trunk)
    for change in other_data.values():
        log.warning(f"The branch has other data: {change}.")
    before = _rate(trunk.config.shared.optimizer, trunk, step, trunk.summary["steps"])
    if before != (now := _rate(config.optimizer, trunk, step, data.steps)):
        log.warning(f"The learning rate jumps: step {step:,} had {before:.3g}, and this schedule has {now:.3g} there.")
    return other_data.keys()


def _changed_settings(config: TaskConfig, earlier: Earlier, allowed: Collection[str] = ()) -> Iterator[str]:
    settings, same_models = settings_of(type(config)), _keys_of_same_hub_models(config, earlier)
    then, now = dict(flattened(earlier.config.tree)), dict(flattened(config.model_dump(mode="json")))
    for key in then | now:
        setting = setting_for(key, settings)
        # Older runs have also recorded the defaults of other tasks' settings.
        if setting is None or Trait.MAY_CHANGE_ON_RESUME in setting.traits or key in [*same_models, *allowed]:
            continue
        old, new = then.get(key), now.get(key)
        is_new_setting = key not in then and key == setting.key and new == setting.field.default
        if old != new and not is_new_setting and not _has_only_moved(setting, old, new):
            yield f"{key} was {old!r}, and is {new!r}"


def _has_only_moved(setting: Setting, old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(one == other or _has_only_moved(setting, one, other) for one, other in zip(old, new, strict=True))
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return _has_only_moved(setting, list(old.values()), [new[key] for key in old])
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    if setting.key == "task" or (Trait.PATH in setting.traits and ".py:" in old):  # FILE.py:name
        old_file, _, old_class = old.rpartition(":")
        return old_class == new.rpartition(":")[2] and not os.path.exists(old_file)  # noqa: PTH110
    if Trait.PATH not in setting.traits or not Path(old).is_absolute() or os.path.exists(old):  # noqa: PTH110
        return False
    # Frozen weights are still checked. Or it is gone, like a checkpoint that was started from.
    return os.path.isdir(new) or Path(new).name == Path(old).name  # noqa: PTH112 (the Path forms raise on long text)


def _keys_of_same_hub_models(config: TaskConfig, earlier: Earlier) -> list[str]:
    """The keys that name the same commit as before, perhaps by another revision."""
    old_commits, new_commits = earlier.config.shared.model.commits, config.model.commits
    new_references, keys = hub_references(config.model_dump(), type(config)), []
    for key, old in hub_references(earlier.config.tree, type(config)).items():
        new = new_references.get(key)
        if new is None or split_revision(old)[0] != split_revision(new)[0]:
            continue
        # A run that recorded no commit may be pinned afterwards. Its data and frozen weights are still checked.
        was_unpinned = old not in old_commits and "@" not in old
        if was_unpinned or (old in old_commits and old_commits[old] == new_commits.get(new)):
            keys += [key, "model.revision"] if key == "model.name" else [key]
    return keys


def _changed_commits(config: TaskConfig, earlier: Earlier) -> Iterator[str]:
    for name, commit in earlier.config.shared.model.commits.items():
        if config.model.commits.get(name, commit) != commit:
            yield f"model.commits had {name} at {commit}, and has it at {config.model.commits[name]}"


def _changed_data(data: RunData, earlier: Earlier) -> dict[str, str]:
    then = earlier.summary["data"]
    may_be_same = [split for split, each in data.splits.items() if (then.get(split) or {}).get("examples") == len(each)]
    now = data.identity(as_first_release=may_be_same if earlier.predates_computed_order else ())
    changed = [split for split in now | then if then.get(split) != now.get(split)]
    return {each: f"data.{each} was {_describe(then.get(each))}, and is {_describe(now.get(each))}" for each in changed}


def _describe(content: Mapping[str, Any] | None) -> str:
    return "absent" if content is None else f"{content['examples']:,} examples with the hash {content['digest'][:12]!r}"


def _rate(settings: Optimizer, earlier: Earlier, step: int, steps: int) -> float:
    return settings.lr * lr_factor(settings.replace(warmup=earlier.warmup_steps), step, steps)


def _schedule_change(config: TaskConfig, steps: int, earlier: Earlier) -> str:
    settings, step, old_steps = config.optimizer, earlier.summary["step"], earlier.summary["steps"]
    pinned = settings.replace(warmup=earlier.warmup_steps)
    stable_until = steps_before_decay(pinned, old_steps)
    if (
        settings.schedule == "constant"
        or settings.schedule_steps
        or (settings.schedule == "wsd" and step <= stable_until)
    ):
        but = (
            f", but for its warm-up of {pinned.warmup} steps" if pinned.warmup != warmup_steps(settings, steps) else ""
        )
        return f"No rate so far depends on the length, so it becomes the very run that was this long at first{but}."
    last, following = _rate(settings, earlier, step, old_steps), _rate(settings, earlier, step + 1, steps)
    jump = f"the rate goes from {last:.3g} at step {step} to {following:.3g} at the next"
    if settings.schedule != "wsd":
        return (
            f"The {settings.schedule} schedule stretches over the new length: {jump}, so it differs from a run that "
            "was this long from the start."
        )
    kept = [each for each in earlier.summary.get(STABLE_STEPS, []) if each <= step]
    stable = Path(config.output, "checkpoints", folder_name(kept[0])) if kept else config.train.branch_from
    advice = f" To go on from before the decay, add output=NEW train.branch_from={stable}" if stable else ""
    return f"Its decay has begun, so {jump}.{advice}"
