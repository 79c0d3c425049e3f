"""Where a run starts: at step 1, after its own last checkpoint, or after that of the run that it branches from."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from isotrain.checkpoints.format import Checkpoint
from isotrain.checkpoints.resume import Earlier, find_trunk, with_earlier_choices
from isotrain.checkpoints.same_run import check_branch, check_same_run
from isotrain.commands.job import Job, OwnTask, open_job, with_commits
from isotrain.config.sections import TaskConfig
from isotrain.errors import UserError
from isotrain.parallel.gpus import local_device
from isotrain.parallel.world import World
from isotrain.run.best import is_out_of_patience
from isotrain.run.record import new_summary
from isotrain.tasks.user_code import source_digest
from isotrain.terminal import log


@dataclass(frozen=True)
class Start:
    job: Job
    #: This run's last attempt, or the run that it branches from.
    earlier: Earlier | None = None
    is_branch: bool = False
    #: Those in which a branch has other data.
    changed_splits: Collection[str] = ()

    @property
    def checkpoint(self) -> Checkpoint | None:
        return None if self.earlier is None else self.earlier.checkpoint

    @property
    def is_finished(self) -> bool:
        earlier = self.earlier
        if earlier is None or not earlier.finished or earlier.summary["steps"] != self.job.data.steps:
            return False
        # A run that has stopped early goes on if it is given more patience.
        has_more_to_do = earlier.checkpoint is not None and earlier.summary["step"] < self.job.data.steps
        return not has_more_to_do or is_out_of_patience(self.job.config.eval, earlier.summary)

    def check_checkpoint_is_still_there(self) -> None:
        """The run that this one branches from may still be training, and removing its older checkpoints."""
        if self.is_branch and self.checkpoint is not None and not self.checkpoint.path.is_dir():
            raise UserError(
                f"train.branch_from: {self.checkpoint.path} was removed while this run was starting. "
                "Name a newer one, or a copy"
            )

    def summary(self) -> dict[str, Any]:
        """Of the steps so far."""
        checkpoint, data, summary = self.checkpoint, self.job.data, new_summary()
        if checkpoint is not None:
            then = checkpoint.state["summary"]
            if self.is_branch:  # the totals go on, but nothing that tells of the other run's folder
                summary = {key: then[key] for key in [*summary, "sources"] if key in then}
                summary |= {"best_step": None, "branched_at": checkpoint.step}
            else:
                restarts = [*then.get("resumed_at", []), checkpoint.step]
                summary = then | {"checkpoint_step": checkpoint.step, "resumed_at": restarts}
        if checkpoint is None or self.is_branch:
            summary["started"] = self.job.task.first_day
        has_new_data = "train" in self.changed_splits
        if has_new_data:
            summary.pop("sources", None)
        if data.training.mixture and "sources" not in summary:
            summary["sources"] = data.unused_sources()
            for step in [] if has_new_data else range(1, summary["step"] + 1):  # a release that didn't count made them
                data.count_sources(step, summary["sources"])
        return summary


def find_start(original: TaskConfig, config: TaskConfig, task: OwnTask, world: World, earlier: Earlier | None) -> Start:
    """Or an error, if the output folder holds another run."""
    if earlier is not None:
        job = _reopen_job(original, config, task, world, earlier)
        check_same_run(with_commits(job.config, job.task.hub_commits), job.data, earlier)
        start = Start(job, earlier)
        if start.is_finished or start.checkpoint is not None:
            return start
        first = "step 1" if config.train.branch_from is None else "train.branch_from"
        log.warning(f"An earlier attempt stopped before its first checkpoint; starting again from {first}.")
        if config.train.branch_from is None:
            return start
    trunk = find_trunk(config, world)
    if trunk is None:
        return Start(open_job(original, world, task, config))
    job = _reopen_job(original, config, task, world, trunk)
    changed_splits = check_branch(with_commits(job.config, job.task.hub_commits), job.data, trunk)
    if "train" in changed_splits:
        job = replace(job, data=job.data.with_order(None))
    return Start(job, trunk, is_branch=True, changed_splits=changed_splits)


def _reopen_job(original: TaskConfig, config: TaskConfig, task: OwnTask, world: World, earlier: Earlier) -> Job:
    """As the earlier attempt had it."""
    then = earlier.config.shared
    config = with_commits(config, then.model.commits | config.model.commits)  # the hub's branches may have moved since
    job = open_job(original, world, task, config, earlier.first_day)
    if earlier.checkpoint is not None:
        job.task.resume_notes(earlier.checkpoint.state["task"] or {})
    job = replace(job, data=job.data.with_order(earlier.has_listed_order))
    if job.config.task != config.task:  # it is named after the caller's class, which may have had another name
        job = replace(job, config=job.config.replace(task=then.task))
    job = replace(job, config=with_earlier_choices(job.config, earlier, local_device(config.runtime).type))
    if not earlier.finished and earlier.summary.get("task_source") not in (None, source_digest(config.task)):
        log.warning(
            f"task: the file of {config.task} has changed since the run was saved. It goes on with the new code."
        )
    return job
