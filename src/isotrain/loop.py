"""The one training loop."""

import math
import time
from dataclasses import dataclass

from isotrain.data.examples import Examples
from isotrain.data.order import Order
from isotrain.engine.engine import Engine
from isotrain.engine.update import Updater
from isotrain.memory.usage import peak_bytes
from isotrain.run.record import Record


@dataclass
class Loop:
    engine: Engine
    updater: Updater
    record: Record
    order: Order
    training: Examples
    validation: Examples | None

    def run(self) -> None:
        settings, steps = self.engine.config.eval, self.updater.steps
        if settings.at_start:
            self.evaluate(0)
        for step in range(1, steps + 1):
            self.train(step)
            if step == steps or (settings.every and step % settings.every == 0):
                self.evaluate(step)
        if self.record.best_step is None:
            self.export(steps)

    def train(self, step: int) -> None:
        started = time.perf_counter()
        work = self.engine.cutter.plan(self.training, self.order.draws(step))
        loss = self.engine.backward(work, self.updater.stability.loss_scale)
        metrics = {"loss": loss, **self.updater.update(step, loss), "samples": len(work.sizes)}
        metrics |= {"tokens": sum(work.sizes), "seconds": time.perf_counter() - started}
        metrics |= {"flops": self.engine.task.flops(self.engine.model, work.sizes, work.weight)}
        self.record.update(step, metrics | {"peak_bytes": peak_bytes(self.engine.device)})
        self.updater.stop_if_diverged(step)

    def evaluate(self, step: int) -> None:
        task, model = self.engine.task, self.engine.model
        with self.updater.averaged():
            metrics = self.engine.evaluate(self.validation) if self.validation else {}
            with self.engine.inference():
                samples = task.samples(model, self.validation or self.training)
        self.record.evaluation(step, metrics, samples)
        if step > 0 and (score := metrics.get(task.best_by, math.inf)) < self.record.best_score:
            self.export(step)
            self.record.new_best(step, score, metrics)

    def export(self, step: int) -> None:
        with self.updater.averaged(), self.record.folder.replacing_model() as folder:
            self.engine.task.export(self.engine.model, self.engine.whole_weights(), folder)
        self.record.summary["model_step"] = step
