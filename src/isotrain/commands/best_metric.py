"""Chooses the metric by which a run keeps its best model."""

from isotrain.checkpoints.state import State
from isotrain.commands.job import Job
from isotrain.commands.validation import Validation
from isotrain.config.sections import Eval
from isotrain.errors import UserError, suggest
from isotrain.run.best import BestMetric
from isotrain.task import Task
from isotrain.tasks.user_code import names_a_file
from isotrain.terminal import log


def choose_best_metric(job: Job, state: State, validation: Validation) -> BestMetric:
    """The metrics that the config names are tried now, on one example, and not after hours of training."""
    settings, name = job.config.eval, job.config.eval.best_by or job.task.best_by
    for key in ("best_by", "greater_is_better", "patience"):
        if not validation.sets and getattr(settings, key) is not None:
            raise UserError(f"eval.{key}: the run has no validation data to choose a best model on")
    known = validation.metric_names(limit=1) if settings.best_by is not None or settings.metrics else set()
    if settings.best_by is not None and name not in known and any(map(names_a_file, settings.metrics)):
        known = validation.metric_names(limit=None)  # a user's function may give some metrics only for some rows
    if settings.best_by is not None and name not in known:
        hint, names = suggest(name, known) or ".", ", ".join(sorted(known))
        raise UserError(f"eval.best_by: there is no metric {name!r}{hint} The metrics are {names}")

    metric = BestMetric(name, _greater_is_better(name, settings, job.task))
    if validation.sets and metric != (Task.best_by, False):
        log.info(f"The best model is the one with the {'highest' if metric.greater_is_better else 'lowest'} {name}.")
    if state.summary["best_step"] is not None and state.summary.get("best_by", metric._asdict()) != metric._asdict():
        log.warning("The best model is now chosen differently. Of the earlier ones, only the best so far counts.")
    state.summary["best_by"] = metric._asdict()
    return metric


def _greater_is_better(name: str, settings: Eval, task: Task) -> bool:
    if settings.greater_is_better is not None:
        return settings.greater_is_better
    if name == task.best_by and task.greater_is_better is not None:
        return task.greater_is_better
    if name.endswith(task.low_metric_endings):
        return False
    if name.endswith(task.high_metric_endings):
        return True
    if name == task.best_by:
        return False
    raise UserError(f"eval.greater_is_better: required; true if {name} should be high, and false if it should be low")
