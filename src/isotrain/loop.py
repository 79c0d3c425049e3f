"""The one training loop. Every rank runs it alike."""

import time
from dataclasses import dataclass

from isotrain.checkpoints.saver import Saver
from isotrain.checkpoints.state import State
from isotrain.data.run_data import RunData
from isotrain.engine.exporting import gathered_export
from isotrain.inference import Progress
from isotrain.memory.usage import peak_bytes
from isotrain.parallel.signals import StopRequest
from isotrain.run.best import BestMetric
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

    def __post_init__(self) -> None:
        self.engine, self.updater = self.state.engine, self.state.updater

    def run(self, stop: StopRequest) -> None:
        """Until the last step, or until any rank is asked to stop."""
        config, steps, world = self.engine.config, self.data.steps, self.engine.world
        if config.eval.at_start and self.record.step == 0:
            self.evaluate(0)
        if UNEVALUATED in self.record.summary:
            self.evaluate(self.record.step)
        first = self.record.step + 1
        for step in range(first, steps + 1):
            with self.profiler.step(step):
                self.train(step)
            if step == first:
                self.engine.report_fallbacks()
            if UNEVALUATED in self.record.summary:
                self.evaluate(step)
            stopping, overdue, failed = world.all_reduce_max(stop.asked, self.saver.overdue(), self.saver.has_failed())
            if failed:
                self.saver.wait()  # which raises the error
            is_last, is_kept = (
                step == steps,
                step in (self.record.best_step, *self.record.summary.get(STABLE_STEPS, ())),
            )
            if stopping or overdue or is_last or is_kept or _due(step, config.checkpoint.every):
                self.saver.save(last=bool(stopping) or is_last)
            if stopping and not is_last:
                return
        if self.record.best_step is not None and not world.on_main(self.record.folder.has_model):
            log.warning(f"The best model, of step {self.record.best_step}, was deleted. The last one takes its place.")
            self.record.summary["best_step"] = None
        if self.record.best_step is None:
            with self.updater.averaged():
                self.export(steps)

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
        engine, validation = self.engine, self.data.validation
        engine.progress = Progress(*self.data.progress(step))
        with self.updater.averaged():
            metrics = engine.evaluate(validation) if validation else {}
            with engine.inference():
                samples = engine.task.samples(engine.model, validation or self.data.training)
                self.record.evaluation(step, metrics, samples)
            if metrics and self.best_metric.name not in metrics:
                log.warning(f"best_by: there is no metric {self.best_metric.name!r}, so no model counts as the best.")
            if step > 0 and self.best_metric.improves(metrics, self.record.best):
                self.export(step)
                self.record.new_best(step, metrics)
        self.record.summary.pop(UNEVALUATED, None)
        self.state.mark_consistent()
        if step < self.data.steps:  # the end of the run writes it anyway
            self.record.refresh_report()

    def export(self, step: int) -> None:
        engine, folder = self.engine, self.record.folder
        with working("Writing the model"), gathered_export(engine, self.state.config, scratch=folder.path) as write:
            engine.world.on_main(lambda: folder.replace_model(step, write))
        self.record.summary["model_step"] = step


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
