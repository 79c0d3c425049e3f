"""From gradients to new weights: loss scaling, clipping, AdamW and the moving average, on this rank's shards."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.profiler import record_function

from isotrain.config import Optimizer
from isotrain.engine.engine import Engine
from isotrain.engine.offload import Part
from isotrain.engine.patterns import matching
from isotrain.engine.schedule import rate_factor
from isotrain.errors import TrainingError, UserError
from isotrain.parallel.sharding import local

MAX_BAD_STEPS = 5
_FIRST_LOSS_SCALE, _LOSS_SCALE_GROWS_AFTER = 2.0**14, 1000
_NORM_PIECE, _STRETCH = 2**18, 2**22


def squared_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The sum of squares, in float64. On a CPU, torch's own fp32 norm is 1e-3 off for a tensor of an embedding's size.

    `sum` adds pairwise and keeps the digits, and pieces that fit the cache spare the memory traffic of the squares.
    """
    tensors = list(tensors)
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float64)).square().sum()
    pieces = [piece.square().sum() for tensor in tensors for piece in tensor.flatten().split(_NORM_PIECE)]
    return torch.stack(pieces).double().sum()


@dataclass
class Counters:
    """The scalars that the next update depends on. Only fp16 has a loss scale other than 1."""

    loss_scale: float
    updates: int = 0
    good_steps: int = 0
    bad_steps: int = 0


class _Stretch(NamedTuple):
    """Flat pieces of this rank's shards that are updated together."""

    peak_rate: float
    decay: float
    weights: list[Tensor]
    gradients: list[Tensor]
    exp_avg: list[Tensor]
    exp_avg_sq: list[Tensor]
    average: list[Tensor]


class Updater:
    def __init__(self, engine: Engine, steps: int) -> None:
        config = engine.config
        self.settings, self.steps, self._mesh = config.optimizer, steps, engine.mesh
        self._offload, self._device = engine.offload, engine.device
        self.trained = {name: p for name, p in engine.model.named_parameters() if p.requires_grad}
        self._scales_loss, self._decay = config.train.precision == "fp16", config.train.ema
        self.counters = Counters(_FIRST_LOSS_SCALE if self._scales_loss else 1.0)
        #: True while weights or optimizer state are partly changed. It stays so if an error interrupts that.
        self.is_changing = False
        #: The last step that this process has made.
        self.last_step: int | None = None
        # Sharded as their parameters are.
        self.exp_avg: dict[str, Tensor] = {}
        self.exp_avg_sq: dict[str, Tensor] = {}
        self.average: dict[str, Tensor] = {}
        engine.allocate_gradients()
        self._allocate(engine.trained_by_unit())
        # By the unit, if its state is offloaded, and by rate and decay.
        self._groups: dict[int | None, dict[tuple[float, float], list[str]]] = {}
        for name, rates in _rates_and_decays(engine.model, self.settings).items():
            unit = self._offload.unit_of(name)
            key = unit if self._offload.moves(unit, "optimizer") else None
            self._groups.setdefault(key, {}).setdefault(rates, []).append(name)
        self.reset_average()

    def _allocate(self, units: dict[int, dict[str, nn.Parameter]]) -> None:
        states = [self.exp_avg, self.exp_avg_sq] + [self.average] * (self._decay is not None)
        for unit, trained in units.items():
            made = iter(self._offload.zeros_like(unit, "optimizer", list(trained.values()) * len(states)))
            for state in states:
                state.update({name: next(made) for name in trained})

    def _stretches(self, *parts: Part) -> Iterator[_Stretch]:
        """All that is in its place comes at once. What is offloaded comes a little at a time, and then goes back, while
        these `parts` of the next unit are read."""
        for unit, following in pairwise([*self._groups, None]):
            if following is not None:
                self._offload.read_ahead(following, parts)
            for stretch in self._stretches_by_unit[unit]:
                yield stretch
                if unit is not None:
                    self._offload.release(unit)

    @cached_property
    def _stretches_by_unit(self) -> dict[int | None, list[_Stretch]]:
        """Made once: thousands of views take the host as long as a small model's step takes a GPU."""
        found: dict[int | None, list[_Stretch]] = {unit: [] for unit in self._groups}
        for unit, groups in self._groups.items():
            for (peak_rate, decay), names in groups.items():
                for rows in _gathered([self._flat(name) for name in names], None if unit is None else _STRETCH):
                    weights, gradients, exp_avg, exp_avg_sq, *optional = map(list, zip(*rows, strict=True))
                    average = optional[0] if optional else []
                    found[unit].append(_Stretch(peak_rate, decay, weights, gradients, exp_avg, exp_avg_sq, average))
        return found

    def _flat(self, name: str) -> list[Tensor]:
        parameter = self.trained[name]
        assert parameter.grad is not None
        states = [state[name] for state in (self.exp_avg, self.exp_avg_sq, self.average) if state]
        return [local(tensor).view(-1) for tensor in (parameter, parameter.grad, *states)]

    def reset_average(self) -> None:
        for stretch in self._stretches("weights") if self.average else []:
            for average, weight in zip(stretch.average, stretch.weights, strict=True):
                average.copy_(weight)

    def gradient_norm(self) -> float:
        """Of the whole model, without the loss scale. The same on every rank, so they all skip the same steps."""
        return self._norm(self._summed_squares().item())

    def _summed_squares(self) -> Tensor:
        """Over all ranks, which counts each shard once for every replica."""
        squares = torch.zeros((), dtype=torch.float64, device=self._device)
        for stretch in self._stretches("gradients"):
            squares += squared_norm(stretch.gradients)
        return self._mesh.world.sum(squares)

    def _norm(self, summed_squares: float) -> float:
        return math.sqrt(summed_squares / self._mesh.replicas) / self.counters.loss_scale

    @record_function("optimizer")
    def update(self, step: int, mean_loss: Tensor) -> dict[str, Any]:
        """Apply and clear the gradients, unless they or the loss are not finite. Returns the step's metrics."""
        scale, factor = self.counters.loss_scale, rate_factor(self.settings, step, self.steps)
        # The step's one wait for the device. While a GPU then updates, the host logs and starts on the next step.
        loss, squares = torch.stack([mean_loss, self._summed_squares()]).tolist()
        norm = self._norm(squares)
        finite = math.isfinite(loss) and math.isfinite(norm)
        divisor = scale * (max(1.0, (norm + 1e-6) / self.settings.clip) if self.settings.clip else 1.0)
        self.is_changing = True
        for stretch in self._stretches("weights", "gradients", "optimizer"):
            if finite:
                self._step(stretch, factor, divisor)
            torch._foreach_zero_(stretch.gradients)
        self._count(finite, overflow=math.isfinite(loss) and scale > 1)
        self.is_changing, self.last_step = False, step
        metrics: dict[str, Any] = {"loss": loss, "grad_norm": norm, "lr": self.settings.lr * factor}
        return metrics | ({"loss_scale": scale} if self._scales_loss else {}) | ({} if finite else {"skipped": True})

    def wait_for_state(self) -> None:
        """Before the host reads offloaded state, which may still be on its way back from the GPU."""
        if self._offload.pinned:
            torch.cuda.synchronize(self._device)

    def _step(self, stretch: _Stretch, rate_factor: float, divisor: float) -> None:
        """Where the weights are. State that is elsewhere goes there and back."""
        device, states = stretch.weights[0].device, (stretch.exp_avg, stretch.exp_avg_sq, stretch.average)
        exp_avg, exp_avg_sq, average = staged = [[x.to(device, non_blocking=True) for x in each] for each in states]
        adamw(
            stretch.weights,
            stretch.gradients,
            exp_avg,
            exp_avg_sq,
            [],
            list(torch.full((len(exp_avg),), self.counters.updates, dtype=torch.float32, device=device)),
            fused=True,
            # The kernel divides as it reads, which saves unscaling and clipping their pass over the gradients.
            grad_scale=torch.full((), divisor, dtype=torch.float32, device=device),
            amsgrad=False,
            beta1=self.settings.betas[0],
            beta2=self.settings.betas[1],
            lr=stretch.peak_rate * rate_factor,
            weight_decay=stretch.decay,
            eps=self.settings.eps,
            maximize=False,
        )
        if self._decay is not None:
            torch._foreach_lerp_(average, stretch.weights, 1 - self._decay)
        for home, copy in zip(chain(*states), chain(*staged), strict=True):
            if home is not copy:
                home.copy_(copy, non_blocking=self._offload.pinned)

    def _count(self, finite: bool, overflow: bool) -> None:
        state = self.counters
        if finite:
            state.updates, state.good_steps, state.bad_steps = state.updates + 1, state.good_steps + 1, 0
            if self._scales_loss and state.good_steps % _LOSS_SCALE_GROWS_AFTER == 0:
                state.loss_scale *= 2
            return
        state.good_steps = 0
        if overflow:  # the ordinary search for a loss scale, not a fault
            state.loss_scale /= 2
        else:
            state.bad_steps += 1

    def stop_if_diverged(self, step: int) -> None:
        if self.counters.bad_steps >= MAX_BAD_STEPS:
            advice = "use train.precision bf16 or fp32" if self._scales_loss else "check the data"
            raise TrainingError(
                f"stopped at step {step}: the loss or the gradient was not finite {MAX_BAD_STEPS} times in a row. "
                f"Those steps changed no weight. Lower optimizer.lr, or {advice}. That makes a new run: give it "
                "output=NEW, and model.start_from=CHECKPOINT if it is to start from this one's weights."
            )

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Let the model hold the moving average for a while, if there is one."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        self.is_changing = True
        for stretch in self._stretches("weights") if self.average else []:
            for weight, average in zip(stretch.weights, stretch.average, strict=True):
                live = weight.clone()
                weight.copy_(average)
                average.copy_(live)
        self.is_changing = False


def _gathered(rows: list[list[Tensor]], most: int | None) -> Iterator[list[Sequence[Tensor]]]:
    """Rows of equally long vectors, cut and grouped so that no group has more than `most` elements in a column."""
    group: list[Sequence[Tensor]] = []
    room = most or math.inf
    for row in (row for row in rows if len(row[0])):
        for piece in zip(*(x.split(most) for x in row), strict=True) if most else [row]:
            if most and len(piece[0]) > room:
                yield group
                group, room = [], most
            group.append(piece)
            room -= len(piece[0])
    if group:
        yield group


def _rates_and_decays(model: nn.Module, settings: Optimizer) -> dict[str, tuple[float, float]]:
    """A parameter takes each of the two from the first group that matches it and sets it."""
    rules = []
    for number, group in enumerate(settings.groups):
        key = f"optimizer.groups.{number}.match"
        members = matching(model, group.match, key)
        if not any(parameter.requires_grad for parameter in members):
            raise UserError(f"{key}: {group.match!r} matches only frozen parameters")
        rules.append((group, members))
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            own = [group for group, members in rules if parameter in members]
            lr = next((group.lr for group in own if group.lr is not None), settings.lr)
            decay = next((group.weight_decay for group in own if group.weight_decay is not None), settings.weight_decay)
            found[name] = lr, decay
    return found
