"""The one training loop. Every rank runs it alike."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from isotrain.checkpoints.saver import Saver
from isotrain.checkpoints.state import State
from isotrain.data.run_data import RunData
from isotrain.engine.exporting import gathered_export
from isotrain.hub.model_card import Results
from isotrain.inference import Progress
from isotrain.memory.usage import peak_bytes
from isotrain.parallel.signals import StopRequest
from isotrain.run.best import SINCE_BEST, BestMetric, is_out_of_patience
from isotrain.run.evaluation import Evaluate
from isotrain.run.folder import STABLE_STEPS, UNEVALUATED
from isotrain.run.profile import Profiler
from isotrain.run.record import Record
from isotrain.task import count_flops
from isotrain.terminal import log, working


@dataclass
class Loop:
    state: State
    data: RunData
    best_metric: BestMetric
    record: Record
    saver: Saver
    profiler: Profiler
    run_evaluation: Evaluate

    def __post_init__(self) -> None:
        self.engine, self.updater = self.state.engine, self.state.updater

    def run(self, stop: StopRequest) -> None:
        """Until the last step, until patience has run out, or until any rank is asked to stop."""
        config, steps, world = self.engine.config, self.data.steps, self.engine.world
        has_callback = world.on_main(lambda: self.record.has_callback)
        if config.eval.at_start and self.record.step == 0:
            self.evaluate(0)
        if UNEVALUATED in self.record.summary:
            self.evaluate(self.record.step)
        self.record.is_called_off = has_callback and world.on_main(self.record.call_back)
        first = self.record.step + 1
        for step in range(first, steps + 1):
            if self.is_finished or self.record.is_called_off:
                break
            with self.profiler.step(step):
                self.train(step)
            if step == first:
                self.engine.report_fallbacks()
            if UNEVALUATED in self.record.summary:
                self.evaluate(step)
            signalled, overdue, failed = world.all_reduce_max(stop.asked, self.saver.overdue(), self.saver.has_failed())
            called_off = has_callback and world.on_main(self.record.call_back)
            self.record.is_called_off = called_off
            if failed:
                self.saver.wait()  # which raises the error
            is_last = bool(signalled) or called_off or self.is_finished
            is_kept = step in (self.record.best_step, *self.record.summary.get(STABLE_STEPS, ()))
            if is_last or overdue or is_kept or _due(step, config.checkpoint.every):
                self.saver.save(last=is_last)
            if signalled and not called_off and not self.is_finished:
                return
        self._export_unless_best_is_there()

    @property
    def is_finished(self) -> bool:
        return self.record.step == self.data.steps or is_out_of_patience(self.engine.config.eval, self.record.summary)

    def _export_unless_best_is_there(self) -> None:
        if self.record.best_step is not None and not self.engine.world.on_main(self.record.folder.has_model):
            log.warning(f"The best model, of step {self.record.best_step}, was deleted. The last one takes its place.")
            self.record.summary["best_step"] = None
        if self.record.best_step is None:
            with self.updater.averaged():
                self.export(self.record.step)

    def train(self, step: int) -> None:
        engine, task, started = self.engine, self.engine.task, time.perf_counter()
        engine.progress = Progress(*self.data.progress(step - 1))
        work = engine.prepare_step(self.data.training, self.data.order, step)
        flops = count_flops(task, engine.model, work.sizes, work.weight)
        sums = engine.backward(work, self.updater.scaler.scale)
        metrics, other_sums = self.updater.update(step, sums)
        [peak] = engine.world.all_reduce_max(peak_bytes(engine.device))
        metrics |= {"samples": len(work.sizes), "tokens": sum(work.sizes), "seconds": time.perf_counter() - started}
        metrics |= {"flops": flops, "peak_bytes": peak}
        self.record.update(step, metrics, task.step_metrics(other_sums, sums.weight))
        if self.data.training.mixture:
            self.data.count_sources(step, self.record.summary["sources"])
        self.state.mark_consistent()
        if step == self.data.steps or _due(step, engine.plan.eval_every):
            self.record.summary[UNEVALUATED] = True
        self.updater.stop_if_diverged(step)

    def evaluate(self, step: int) -> None:
        self.engine.progress = Progress(*self.data.progress(step))
        with self.updater.averaged():
            metrics, samples = self.run_evaluation()
            with self.engine.inference():  # an attachment may decode a sample as it is written
                self.record.evaluation(step, metrics, samples)
            if metrics and self.best_metric.name not in metrics:
                log.warning(f"best_by: there is no metric {self.best_metric.name!r}, so no model counts as the best.")
            if step > 0 and self.best_metric.improves(metrics, self.record.best):
                self.export(step, metrics)
                self.record.new_best(step, metrics)
            elif step > 0 and metrics:
                self.record.summary[SINCE_BEST] = self.record.summary.get(SINCE_BEST, 0) + 1
        self.record.summary.pop(UNEVALUATED, None)
        self.state.mark_consistent()
        if not self.is_finished:  # the end of the run writes it anyway
            self.record.refresh_report()

    def export(self, step: int, metrics: Mapping[str, float] | None = None) -> None:
        engine, folder = self.engine, self.record.folder
        results = Results.of(self.record.summary, step, metrics)
        with working("Writing the model"), gathered_export(engine, self.state.config, results, folder.path) as write:
            engine.world.on_main(lambda: folder.replace_model(step, write))
        self.record.summary["model_step"] = step


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
