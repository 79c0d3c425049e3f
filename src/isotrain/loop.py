"""The one training loop. Every rank runs it alike."""

import math
import time
from dataclasses import dataclass

from isotrain.checkpoints.saver import Saver
from isotrain.data.examples import Examples
from isotrain.data.order import Order
from isotrain.engine.engine import Engine
from isotrain.engine.update import Updater
from isotrain.memory.usage import peak_bytes
from isotrain.parallel.signals import StopRequest
from isotrain.run.profile import Profiler
from isotrain.run.record import Record
from isotrain.terminal import working


@dataclass
class Loop:
    engine: Engine
    updater: Updater
    record: Record
    saver: Saver
    profiler: Profiler
    order: Order
    training: Examples
    validation: Examples | None

    def run(self, stop: StopRequest) -> None:
        """Until the last step, or until any rank is asked to stop."""
        config, steps = self.engine.config, self.updater.steps
        if config.eval.at_start and self.record.step == 0:
            self.evaluate(0)
        first = self.record.step + 1
        for step in range(first, steps + 1):
            with self.profiler.step(step):
                self.train(step)
            if step == first:
                self.engine.report_fallbacks()
            if step == steps or _due(step, config.eval.every):
                self.evaluate(step)
            self.saver.poll()
            stopping, overdue = self.engine.world.most(stop.asked, self.saver.overdue())
            if stopping or overdue or step in (steps, self.record.best_step) or _due(step, config.checkpoint.every):
                self.saver.save(last=bool(stopping) or step == steps)
            if stopping and step < steps:
                return
        if self.record.best_step is None:
            with self.updater.averaged():
                self.export(steps)

    def train(self, step: int) -> None:
        started = time.perf_counter()
        work = self.engine.plan(self.training, self.order.draws(step))
        loss = self.engine.backward(work, self.updater.counters.loss_scale)
        metrics = {**self.updater.update(step, loss), "samples": len(work.sizes)}
        [peak] = self.engine.world.most(peak_bytes(self.engine.device))
        flops = self.engine.task.flops(self.engine.model, work.sizes, work.weight)
        metrics |= {"tokens": sum(work.sizes), "seconds": time.perf_counter() - started}
        self.record.update(step, metrics | {"flops": flops, "peak_bytes": peak})
        self.updater.stop_if_diverged(step)

    def evaluate(self, step: int) -> None:
        task, model = self.engine.task, self.engine.model
        with self.updater.averaged():
            metrics = self.engine.evaluate(self.validation) if self.validation else {}
            with self.engine.inference():
                self.record.evaluation(step, metrics, task.samples(model, self.validation or self.training))
            if step > 0 and metrics.get(task.best_by, math.inf) < self.record.best(task.best_by):
                self.export(step)
                self.record.new_best(step, metrics)
        if step < self.updater.steps:  # the end of the run writes it anyway
            self.record.refresh_report()

    def export(self, step: int) -> None:
        engine, folder = self.engine, self.record.folder
        with working("Writing the model"):
            weights = engine.whole_weights(scratch=folder.path)
            engine.world.on_main(lambda: folder.replace_model(step, lambda to: engine.export(weights, to)))
        self.record.summary["model_step"] = step


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
