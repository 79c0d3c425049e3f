"""From gradients to new weights: loss scaling, clipping, AdamW and the moving average, on this rank's shards."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from isotrain.config import Optimizer
from isotrain.engine.engine import Engine
from isotrain.engine.patterns import matching
from isotrain.engine.schedule import rate_factor
from isotrain.errors import TrainingError, UserError
from isotrain.parallel.sharding import local

MAX_BAD_STEPS = 5
_FIRST_LOSS_SCALE, _LOSS_SCALE_GROWS_AFTER = 2.0**14, 1000
_NORM_PIECE = 2**18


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


class Updater:
    def __init__(self, engine: Engine, steps: int) -> None:
        config = engine.config
        self.settings, self.steps, self._mesh = config.optimizer, steps, engine.mesh
        self.trained = {name: p for name, p in engine.model.named_parameters() if p.requires_grad}
        self._groups = _parameter_groups(engine.model, self.settings)
        self._scales_loss, self._decay = config.train.precision == "fp16", config.train.ema
        self.counters = Counters(_FIRST_LOSS_SCALE if self._scales_loss else 1.0)
        # Sharded as their parameters are.
        self.exp_avg = {name: torch.zeros_like(p) for name, p in self.trained.items()}
        self.exp_avg_sq = {name: torch.zeros_like(p) for name, p in self.trained.items()}
        self.average = {} if self._decay is None else {name: p.detach().clone() for name, p in self.trained.items()}

    def gradient_norm(self) -> float:
        """Of the whole model, without the loss scale. The same on every rank, so they all skip the same steps."""
        for parameter in self.trained.values():
            if parameter.grad is None:  # or whether AdamW moves it would depend on who used it
                parameter.grad = torch.zeros_like(parameter)
        squares = squared_norm(self._gradient(name) for name in self.trained)
        # Summed over all ranks, which counts each shard once for every replica.
        return math.sqrt(self._mesh.world.sum(squares).item() / self._mesh.replicas) / self.counters.loss_scale

    def update(self, step: int, loss: float) -> dict[str, Any]:
        """Apply and clear the gradients, unless they or the loss are not finite. Returns the step's metrics."""
        scale, factor = self.counters.loss_scale, rate_factor(self.settings, step, self.steps)
        norm = self.gradient_norm()
        finite = math.isfinite(loss) and math.isfinite(norm)
        if finite:
            self._step(factor, scale * (max(1.0, (norm + 1e-6) / self.settings.clip) if self.settings.clip else 1.0))
        for parameter in self.trained.values():
            parameter.grad = None
        self._count(finite, overflow=math.isfinite(loss) and scale > 1)
        metrics: dict[str, Any] = {"grad_norm": norm, "lr": self.settings.lr * factor}
        return metrics | ({"loss_scale": scale} if self._scales_loss else {}) | ({} if finite else {"skipped": True})

    def _gradient(self, name: str) -> Tensor:
        gradient = self.trained[name].grad
        assert gradient is not None
        return local(gradient)

    def _step(self, rate_factor: float, divisor: float) -> None:
        for (peak_rate, decay), members in self._groups.items():
            names = [name for name in members if local(self.trained[name]).numel()]
            if not names:
                continue
            weights = [local(self.trained[name]) for name in names]
            device = weights[0].device
            adamw(
                weights,
                [self._gradient(name) for name in names],
                [local(self.exp_avg[name]) for name in names],
                [local(self.exp_avg_sq[name]) for name in names],
                [],
                list(torch.full((len(names),), self.counters.updates, dtype=torch.float32, device=device)),
                fused=True,
                # The kernel divides as it reads, which saves unscaling and clipping their pass over the gradients.
                grad_scale=torch.full((), divisor, dtype=torch.float32, device=device),
                amsgrad=False,
                beta1=self.settings.betas[0],
                beta2=self.settings.betas[1],
                lr=peak_rate * rate_factor,
                weight_decay=decay,
                eps=self.settings.eps,
                maximize=False,
            )
            if self._decay is not None:
                torch._foreach_lerp_([local(self.average[name]) for name in names], weights, 1 - self._decay)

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
                f"Those steps changed no weight. Lower optimizer.lr, or {advice}."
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
        for name in self.average:
            weight, average = local(self.trained[name]), local(self.average[name])
            live = weight.clone()
            weight.copy_(average)
            average.copy_(live)


def _parameter_groups(model: nn.Module, settings: Optimizer) -> dict[tuple[float, float], list[str]]:
    """Names by rate and decay. A parameter takes each of the two from the first group that matches it and sets it."""
    rules = []
    for number, group in enumerate(settings.groups):
        key = f"optimizer.groups.{number}.match"
        members = matching(model, group.match, key)
        if not any(parameter.requires_grad for parameter in members):
            raise UserError(f"{key}: {group.match!r} matches only frozen parameters")
        rules.append((group, members))
    groups: dict[tuple[float, float], list[str]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            own = [group for group, members in rules if parameter in members]
            lr = next((group.lr for group in own if group.lr is not None), settings.lr)
            decay = next((group.weight_decay for group in own if group.weight_decay is not None), settings.weight_decay)
            groups.setdefault((lr, decay), []).append(name)
    return groups
