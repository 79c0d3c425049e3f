"""What a run tells of itself as it goes: metrics, samples, progress, the summary and the report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from isotrain.config.sections import TaskConfig
from isotrain.errors import TrainingError, brief
from isotrain.run.best import SINCE_BEST
from isotrain.run.folder import RunFolder
from isotrain.run.lines import STEP_FIELDS, Line
from isotrain.run.progress import StepProgress
from isotrain.run.report import Run, render
from isotrain.run.trackers import TrackerSet
from isotrain.task import Sample
from isotrain.terminal import log

#: It gets each line of `metrics.jsonl`, and returns True to stop the run.
Callback = Callable[[Line], object]


def describe_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.6g}" for name, value in metrics.items() if value is not None)


def describe_sample(sample: Mapping[str, str]) -> str:
    """Labelled lines. A long value shows its two ends; `samples.jsonl` has all of it."""
    shortened = {name: text if len(text) <= 400 else f"{text[:190]} ... {text[-190:]}" for name, text in sample.items()}
    return "\n".join(f"{name:>11}: " + text.strip().replace("\n", "\n" + " " * 13) for name, text in shortened.items())


def new_summary() -> dict[str, Any]:
    return {"status": "running", "step": 0, "best_step": None, "tokens": 0, "seconds": 0.0, "skipped_steps": 0}


class Record:
    def __init__(
        self,
        config: TaskConfig,
        folder: RunFolder,
        progress: StepProgress,
        summary: dict[str, Any],
        callback: Callback | None = None,
    ) -> None:
        self._config, self.folder, self._progress, self.summary = config, folder, progress, summary
        self._trackers, self._callback = TrackerSet(config, folder, self.step), callback
        self._lines_for_callback: list[Line] = []
        #: Whether the callback has stopped the run.
        self.has_callback, self.is_called_off = callback is not None, False

    @property
    def step(self) -> int:
        return self.summary["step"]

    @property
    def best_step(self) -> int | None:
        return self.summary["best_step"]

    @property
    def best(self) -> Mapping[str, float] | None:
        """The validation metrics of the best model so far."""
        return None if self.best_step is None else self.summary["best"]

    def update(self, step: int, metrics: Mapping[str, Any], task_metrics: Mapping[str, float]) -> None:
        """A metric of the task's that has one of our own names gets `train_` before it."""
        renamed = {f"train_{name}" if name in STEP_FIELDS else name: value for name, value in task_metrics.items()}
        self._scalars(step, {**metrics, **renamed})
        self.summary |= {"step": step, "loss": metrics["loss"], "peak_bytes": metrics["peak_bytes"]}
        for name in ("tokens", "seconds"):
            self.summary[name] += metrics[name]
        if metrics.get("skipped"):
            self.summary["skipped_steps"] += 1
            values = {name: metrics[name] for name in ("loss", "grad_norm", "loss_scale") if name in metrics}
            log.warning(f"step {step} was not finite and changed no weight: {describe_metrics(values)}")
        self._progress.show(step, {**metrics, **renamed})

    def evaluation(self, step: int, metrics: Mapping[str, float], samples: Sequence[Sample]) -> None:
        when = f"After step {step}" if step else "Before training"
        if metrics:
            self._scalars(step, metrics)
            self.summary |= {"before": dict(metrics)} if step == 0 else {}
        if metrics or samples:
            log.info(f"{when}: {describe_metrics(metrics)}")
        lines = []
        for number, sample in enumerate(samples, start=1):
            texts = {
                name: value if isinstance(value, str) else self.folder.attach(step, f"{name}-{number}", value)
                for name, value in sample.items()
            }
            self.folder.append(self.folder.samples, {"step": step, **texts})
            log.info(describe_sample(texts) + "\n")
            lines.append(texts)
        self._trackers.samples(step, lines)

    def _scalars(self, step: int, metrics: Mapping[str, Any]) -> None:
        self.folder.append(self.folder.metrics, {"step": step, **metrics})
        self._trackers.scalars(step, metrics)
        if self._callback is not None and self.folder.writes:
            self._lines_for_callback.append({"step": step, **metrics})

    def call_back(self) -> bool:
        """With the lines that are new. Returns whether the run is to stop."""
        assert self._callback is not None
        lines, self._lines_for_callback = self._lines_for_callback, []
        try:
            answers = list(map(self._callback, lines))
        except Exception as error:  # one of ours reaches the other ranks, so that they save a checkpoint together
            raise TrainingError(f"The callback failed: {type(error).__name__}: {brief(error)}") from error
        return any(answer is True or answer is np.True_ for answer in answers)

    def refresh_report(self) -> None:
        if self.folder.writes:
            with self.folder.optional(self.folder.report):
                self.folder.write_report(render([Run(self.folder, self._config.model_dump(mode="json"), self.summary)]))

    def new_best(self, step: int, metrics: Mapping[str, float]) -> None:
        self.summary |= {"best_step": step, "best": dict(metrics), SINCE_BEST: 0}
        self.folder.write_summary(self.summary)

    def close(self, status: str) -> None:
        self.summary["status"] = status
        self._trackers.close(failed=status == "failed")
        self.folder.sync_lines()
        self.folder.write_summary(self.summary)
        if status == "finished":
            self.folder.reserved_bytes = 0
        self.refresh_report()
