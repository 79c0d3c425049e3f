"""The one training loop. Every rank runs it alike."""

import math
import time
from dataclasses import dataclass, field

from isotrain.checkpoints.saver import Saver
from isotrain.data.examples import Examples
from isotrain.data.order import Order
from isotrain.engine.engine import Engine
from isotrain.engine.update import Updater
from isotrain.memory.usage import peak_bytes
from isotrain.parallel.signals import StopRequest
from isotrain.run.folder import UNEVALUATED
from isotrain.run.profile import Profiler
from isotrain.run.record import Record
from isotrain.terminal import log, working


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
    # As they were after the last whole step.
    _buffer_versions: list[tuple[int, int]] = field(default_factory=list, init=False)

    def run(self, stop: StopRequest) -> None:
        """Until the last step, or until any rank is asked to stop."""
        config, steps = self.engine.config, self.updater.steps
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
            stopping, overdue, failed = self.engine.world.most(
                stop.asked, self.saver.overdue(), self.saver.has_failed()
            )
            if failed:
                self.saver.wait()
            if stopping or overdue or step in (steps, self.record.best_step) or _due(step, config.checkpoint.every):
                self.saver.save(last=bool(stopping) or step == steps)
            if stopping and step < steps:
                return
        if self.record.best_step is not None and not self.engine.world.on_main(self.record.folder.has_model):
            log.warning(f"The best model, of step {self.record.best_step}, was deleted. The last one takes its place.")
            self.record.summary["best_step"] = None
        if self.record.best_step is None:
            with self.updater.averaged():
                self.export(steps)

    def train(self, step: int) -> None:
        started = time.perf_counter()
        work = self.engine.plan(self.training, self.order.draws(step))
        flops = self.engine.task.flops(self.engine.model, work.sizes, work.weight)
        loss = self.engine.backward(work, self.updater.counters.loss_scale)
        metrics = {**self.updater.update(step, loss), "samples": len(work.sizes)}
        [peak] = self.engine.world.most(peak_bytes(self.engine.device))
        metrics |= {"tokens": sum(work.sizes), "seconds": time.perf_counter() - started}
        self.record.update(step, metrics | {"flops": flops, "peak_bytes": peak})
        self._buffer_versions = self._versions()
        if step == self.updater.steps or _due(step, self.engine.config.eval.every):
            self.record.summary[UNEVALUATED] = True
        self.updater.stop_if_diverged(step)

    def state_is_whole(self) -> bool:
        """After an error: whether the state is still exactly that of the last recorded step."""
        if self.updater.is_changing or self.updater.last_step != self.record.step:
            return False
        return self._versions() == self._buffer_versions  # a forward pass changes batch norm's, for example

    def _versions(self) -> list[tuple[int, int]]:
        return [(id(buffer), buffer._version) for buffer in self.saver.state.buffers().values()]

    def evaluate(self, step: int) -> None:
        task, model = self.engine.task, self.engine.model
        with self.updater.averaged():
            metrics = self.engine.evaluate(self.validation) if self.validation else {}
            with self.engine.inference():
                self.record.evaluation(step, metrics, task.samples(model, self.validation or self.training))
            if step > 0 and metrics.get(task.best_by, math.inf) < self.record.best(task.best_by):
                self.export(step)
                self.record.new_best(step, metrics)
        self.record.summary.pop(UNEVALUATED, None)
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
