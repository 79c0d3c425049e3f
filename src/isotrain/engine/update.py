"""One optimizer step on this rank's shards: unscale, clip, apply each parameter's update rule, and average."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from isotrain.config.sections import TaskConfig
from isotrain.engine.engine import Engine, StepSums
from isotrain.engine.paging import Chunk, Entry, Group, Pager
from isotrain.errors import TrainingError
from isotrain.optim import ema
from isotrain.optim.clipping import clipping_divisor, squared_norm
from isotrain.optim.groups import hyperparameters_by_name
from isotrain.optim.loss_scale import LossScaler
from isotrain.optim.rules import Update, UpdateRule
from isotrain.optim.schedule import lr_factor
from isotrain.parallel.matrices import MatrixSharing
from isotrain.parallel.shards import WHOLE, replica_count
from isotrain.task import update_rules

MAX_BAD_STEPS = 5


def state_names(rule: UpdateRule, config: TaskConfig) -> tuple[str, ...]:
    """The optimizer state of a parameter with this rule. Each is an fp32 tensor of the parameter's shape."""
    return rule.state_names if config.train.ema is None else (*rule.state_names, ema.STATE_NAME)


class StepResult(NamedTuple):
    #: The loss, the gradient norm, the learning rate, and what else the optimizer has to say.
    metrics: dict[str, Any]
    #: The module's other sums.
    sums: dict[str, float]


class Updater:
    def __init__(self, engine: Engine, steps: int, warmup_steps: int | None = None) -> None:
        """A run that has been extended gives the `warmup_steps` that it started with."""
        config = engine.config
        self._engine, self._settings, self._ema_decay = engine, config.optimizer, config.train.ema
        if warmup_steps is not None:
            self._settings = self._settings.replace(warmup=warmup_steps)
        self.steps, self.scaler = steps, LossScaler(enabled=engine.plan.precision == "fp16")
        self.trained = {name: p for name, p in engine.model.named_parameters() if p.requires_grad}
        #: True while weights or optimizer state are partly changed. It stays so if an error interrupts that.
        self.is_changing = False
        #: The last step that this process has made.
        self.last_step: int | None = None

        groups, rules = {}, update_rules(engine.task, config, engine.model)
        for name, hyperparameters in hyperparameters_by_name(engine.model, config.optimizer).items():
            rule, replicas = rules[name], replica_count(self.trained[name], engine.world.size)
            split = WHOLE if rule.elementwise else engine.splits.get(name, WHOLE)
            groups[name] = Group(rule, hyperparameters, replicas, split)
        engine.allocate_gradients()
        #: By the parameter's name, and then by the state's. Each is sharded as its parameter is.
        self.state = self._allocate_state(groups)
        entries = {name: self._entry(name, parameter) for name, parameter in self.trained.items()}
        self._pager = Pager(engine.offload, groups, entries)
        self.reset_average()

    def _allocate_state(self, groups: dict[str, Group]) -> dict[str, dict[str, Tensor]]:
        state: dict[str, dict[str, Tensor]] = {name: {} for name in self.trained}
        for unit, trained in self._engine.trained_by_unit().items():
            wanted = [(name, each) for name in trained for each in state_names(groups[name].rule, self._engine.config)]
            zeros = self._engine.offload.zeros_like(unit, "optimizer", [trained[name] for name, _ in wanted])
            for (name, state_name), tensor in zip(wanted, zeros, strict=True):
                state[name][state_name] = tensor
        return state

    def _entry(self, name: str, parameter: nn.Parameter) -> Entry:
        assert parameter.grad is not None
        return Entry(parameter.detach(), parameter.grad, self.state[name])

    def gradient_norm(self) -> float:
        """Of the whole model, without the loss scale. The same on every rank, so they all skip the same steps."""
        return math.sqrt(self._summed_squares().item()) / self.scaler.scale

    def _summed_squares(self) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self._engine.device)
        for chunk in self._pager.chunks("gradients"):
            squares, replicas = squared_norm(chunk.local.gradients), chunk.group.replicas
            total += squares if replicas == 1 else squares / replicas
        return self._engine.world.all_reduce_sum(total)  # over all ranks, which counts each replica

    @record_function("optimizer")
    def update(self, step: int, sums: StepSums) -> StepResult:
        """Apply and clear the gradients. If they or the loss are not finite, only clear them."""
        # The step's one wait for the device. While a GPU then updates, the host logs and starts on the next step.
        *values, squares = torch.stack([*sums.totals.values(), *sums.metrics.values(), self._summed_squares()]).tolist()
        totals = dict(zip(sums.totals, values, strict=False))
        tallied = dict(zip(sums.metrics, values[len(totals) :], strict=True))
        scale, factor = self.scaler.scale, lr_factor(self._settings, step, self.steps)
        loss, norm = totals.pop("loss") / sums.weight, math.sqrt(squares) / scale
        is_finite = math.isfinite(loss) and math.isfinite(norm)

        self.is_changing = True
        for chunk in self._pager.chunks("weights", "gradients", "optimizer"):
            if is_finite:
                self._update_chunk(chunk, factor, divisor=scale * clipping_divisor(norm, self._settings.clip))
            torch._foreach_zero_(chunk.local.gradients)
        if is_finite:
            self.scaler.count_update()
        else:
            self.scaler.count_skipped_step(loss_is_finite=math.isfinite(loss))
        self.is_changing, self.last_step = False, step

        metrics: dict[str, Any] = {"loss": loss, "grad_norm": norm, "lr": self._settings.lr * factor, **tallied}
        if self.scaler.enabled:
            metrics["loss_scale"] = scale
        if not is_finite:
            metrics["skipped"] = True
        return StepResult(metrics, totals)

    def _update_chunk(self, chunk: Chunk, factor: float, divisor: float) -> None:
        rule, (peak_lr, weight_decay) = chunk.group.rule, chunk.group.hyperparameters
        if not rule.divides_gradients:
            torch._foreach_div_(chunk.local.gradients, divisor)
            divisor = 1.0
        with self._pager.state_beside_weights(chunk) as staged, torch.no_grad():
            update = Update(
                weights=staged.weights,
                gradients=staged.gradients,
                state=staged.state,
                lr=peak_lr * factor,
                weight_decay=weight_decay,
                updates_done=self.scaler.counters.updates,
                gradient_divisor=divisor,
                matrices=MatrixSharing(self._engine.layout, chunk.group.split, self._engine.device),
            )
            rule.step(update)
            if self._ema_decay is not None:
                local = staged.local
                ema.update(local.state[ema.STATE_NAME], local.weights, self._ema_decay)

    def wait_for_state(self) -> None:
        """Call this before the host reads offloaded state, which may still be on its way back from the GPU."""
        if self._engine.offload.rules.pinned:
            torch.cuda.synchronize(self._engine.device)

    def stop_if_diverged(self, step: int) -> None:
        if self.scaler.counters.bad_steps >= MAX_BAD_STEPS:
            advice = "use train.precision bf16 or fp32" if self.scaler.enabled else "check the data"
            raise TrainingError(
                f"stopped at step {step}: the loss or the gradient was not finite {MAX_BAD_STEPS} times in a row. "
                f"Those steps changed no weight. Lower optimizer.lr, or {advice}. That makes a new run: give it "
                "output=NEW, and model.start_from=CHECKPOINT if it is to start from this one's weights."
            )

    def reset_average(self) -> None:
        for averages, weights in self._averages_and_weights():
            ema.start(averages, weights)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Let the model hold the moving average for a while, if there is one."""
        self._swap_average()
        try:
            yield
        finally:
            self._swap_average()

    def _swap_average(self) -> None:
        self.is_changing = True
        for averages, weights in self._averages_and_weights():
            ema.swap(averages, weights)
        self.is_changing = False

    def _averages_and_weights(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        if self._ema_decay is not None:
            for chunk in self._pager.chunks("weights"):
                local = chunk.local
                yield local.state[ema.STATE_NAME], local.weights
