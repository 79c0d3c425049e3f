"""Evaluates a model on all of its validation sets: for the training loop, and for `eval`."""

from collections.abc import Mapping
from typing import NamedTuple

from isotrain.commands.output_metrics import OutputMetrics
from isotrain.data.examples import Examples
from isotrain.engine.engine import Engine
from isotrain.run.evaluation import Evaluation, joined_metrics
from isotrain.task import Attachment, Sample


class SetResult(NamedTuple):
    metrics: dict[str, float]
    #: The generated output for each row, if `eval.metrics` has asked for those.
    outputs: Attachment | None


class Validation:
    def __init__(self, engine: Engine, sets: Mapping[str, Examples], output_metrics: OutputMetrics) -> None:
        self._engine, self.sets, self._output_metrics = engine, sets, output_metrics

    def of_set(self, name: str, limit: int | None = None) -> SetResult:
        metrics = self._engine.evaluate(self.sets[name], limit)
        judged = self._output_metrics.judge(self._engine, name, limit)
        if judged is None:
            return SetResult(metrics, None)
        for metric, value in judged.metrics.items():
            is_taken = f"val_{metric}" in metrics
            metrics[f"val_output_{metric}" if is_taken else f"val_{metric}"] = value
        return SetResult(metrics, Attachment(".jsonl", judged.write))

    def metric_names(self, limit: int | None) -> set[str]:
        """From so many examples of each set."""
        by_set = {}
        for name, examples in self.sets.items():
            by_set[name] = self.of_set(name, limit).metrics
            self._engine.task.predictions(examples)  # which the task then forgets
        return joined_metrics(by_set).keys() - {"val_samples"}

    def evaluate(self, training: Examples) -> Evaluation:
        """Without validation data, the samples are made of the training data."""
        by_set, samples = {}, list[Sample]()
        for name, examples in (self.sets or {"": training}).items():
            if self.sets:
                by_set[name], outputs = self.of_set(name)
                samples += [] if outputs is None else [{"outputs": outputs} | _label(name)]
            with self._engine.inference():
                samples += [
                    _label(name) | dict(each) for each in self._engine.task.samples(self._engine.model, examples)
                ]
        return Evaluation(joined_metrics(by_set), samples)


def _label(set_name: str) -> dict[str, str | Attachment]:
    return {"set": set_name} if set_name else {}
