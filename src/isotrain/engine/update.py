"""From gradients to new weights: loss scaling, clipping, AdamW and the moving average."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.config import Config, Optimizer
from isotrain.engine.patterns import matching
from isotrain.engine.schedule import rate_factor
from isotrain.errors import TrainingError, UserError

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
    pieces = [piece.square().sum() for tensor in tensors for piece in tensor.reshape(-1).split(_NORM_PIECE)]
    return torch.stack(pieces).double().sum()


@dataclass
class Stability:
    """What the run remembers of non-finite steps. Only fp16 has a loss scale other than 1."""

    loss_scale: float
    good_steps: int = 0
    bad_steps: int = 0
    skipped_steps: int = 0


class Updater:
    def __init__(self, model: nn.Module, config: Config, steps: int) -> None:
        self.settings, self.steps = config.optimizer, steps
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.optimizer = torch.optim.AdamW(
            _parameter_groups(model, self.settings),
            betas=(self.settings.betas[0], self.settings.betas[1]),
            eps=self.settings.eps,
            fused=True,
        )
        self._scales_loss = config.train.precision == "fp16"
        self.stability = Stability(_FIRST_LOSS_SCALE if self._scales_loss else 1.0)
        self._decay = config.train.ema
        self.average = {} if self._decay is None else {name: p.detach().clone() for name, p in self.trained.items()}

    @torch.no_grad()
    def update(self, step: int, loss: float) -> dict[str, Any]:
        """Apply and clear the gradients, unless they or the loss are not finite. Returns the step's metrics."""
        scale, factor = self.stability.loss_scale, rate_factor(self.settings, step, self.steps)
        for parameter in self.trained.values():
            if parameter.grad is None:  # or whether AdamW moves it would depend on who used it
                parameter.grad = torch.zeros_like(parameter)
        squares = squared_norm(p.grad for p in self.trained.values() if p.grad is not None)
        norm = math.sqrt(squares.item()) / scale
        finite = math.isfinite(loss) and math.isfinite(norm)
        if finite:
            excess = max(1.0, (norm + 1e-6) / self.settings.clip) if self.settings.clip else 1.0
            self._step(factor, torch.tensor(scale * excess, dtype=torch.float32, device=squares.device))
        self.optimizer.zero_grad()
        self._remember(finite, overflow=math.isfinite(loss) and scale > 1)
        metrics: dict[str, Any] = {"grad_norm": norm, "lr": self.settings.lr * factor}
        return metrics | ({"loss_scale": scale} if self._scales_loss else {}) | ({} if finite else {"skipped": True})

    def _step(self, rate_factor: float, divisor: Tensor) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor
        # GradScaler's seam: the fused kernel divides by this as it reads, which saves a pass over the gradients.
        self.optimizer.grad_scale = divisor  # type: ignore[attr-defined]
        self.optimizer.step()
        if self._decay is not None:
            torch._foreach_lerp_(list(self.average.values()), list(self.trained.values()), 1 - self._decay)

    def _remember(self, finite: bool, overflow: bool) -> None:
        state = self.stability
        if finite:
            state.good_steps, state.bad_steps = state.good_steps + 1, 0
            if self._scales_loss and state.good_steps % _LOSS_SCALE_GROWS_AFTER == 0:
                state.loss_scale *= 2
            return
        state.good_steps, state.skipped_steps = 0, state.skipped_steps + 1
        if overflow:  # the ordinary search for a loss scale, not a fault
            state.loss_scale /= 2
        else:
            state.bad_steps += 1

    def stop_if_diverged(self, step: int) -> None:
        if self.stability.bad_steps >= MAX_BAD_STEPS:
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

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self.average.items():
            live = self.trained[name].clone()
            self.trained[name].copy_(average)
            average.copy_(live)


def _parameter_groups(model: nn.Module, settings: Optimizer) -> list[dict[str, Any]]:
    """A parameter takes its rate, and its decay, each from the first group that matches it and sets that."""
    rules = []
    for number, group in enumerate(settings.groups):
        key = f"optimizer.groups.{number}.match"
        members = matching(model, group.match, key)
        if not any(parameter.requires_grad for parameter in members):
            raise UserError(f"{key}: {group.match!r} matches only frozen parameters")
        rules.append((group, members))
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            own = [group for group, members in rules if parameter in members]
            lr = next((group.lr for group in own if group.lr is not None), settings.lr)
            decay = next((group.weight_decay for group in own if group.weight_decay is not None), settings.weight_decay)
            groups.setdefault((lr, decay), []).append(parameter)
    return [{"params": members, "peak_lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()]
