"""Muon (Jordan and others, 2024): each matrix moves along its momentum, made nearly orthogonal."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from isotrain.optim.rules import Update, UpdateRule
from isotrain.parallel.matrices import matrices_at_once
from isotrain.parallel.shards import local_tensor
from isotrain.weights.experts import expert_matrices, is_fused_experts

_COEFFICIENTS, _ITERATIONS, _EPSILON = (3.4445, -4.7750, 2.0315), 5, 1e-7
# The copies of a stack that exist at once: the shards, the whole, two iterates and two Gram matrices.
_SCRATCH_COPIES = 6


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz on a stack, in fp32. In bf16, another layout's rounding would move the result by 2%."""
    a, b, c = _COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=_EPSILON)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def hidden_matrices(blocks: Iterable[nn.Module]) -> set[nn.Parameter]:
    """The parameters that Muon updates: no embedding, output layer, bias, norm or convolution."""
    found = set()
    for module in (module for block in blocks for module in block.modules()):
        for name, parameter in module.named_parameters(recurse=False):
            if is_fused_experts(module):
                is_matrix = name in expert_matrices(module)
            else:
                is_matrix = name == "weight" and parameter.ndim == 2 and not _has_independent_rows(module)
            if is_matrix:
                found.add(parameter)
    return found


def _has_independent_rows(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or type(module).__name__.endswith("Norm")


@dataclass(frozen=True)
class Muon(UpdateRule):
    """As `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, so that it can share AdamW's learning rate."""

    momentum: float

    state_names = ("momentum",)
    elementwise = False

    def scratch_bytes(self, shape: torch.Size) -> int:
        return _SCRATCH_COPIES * 4 * matrices_at_once(shape) * shape[-2] * shape[-1]

    def step(self, update: Update) -> None:
        weights, directions, averages = (
            list(map(local_tensor, each)) for each in (update.weights, update.gradients, update.state["momentum"])
        )
        torch._foreach_lerp_(averages, directions, 1 - self.momentum)
        torch._foreach_lerp_(directions, averages, self.momentum)  # Nesterov's step, in the gradients' own memory
        torch._foreach_mul_(weights, 1 - update.lr * update.weight_decay)

        by_shape: dict[torch.Size, list[int]] = {}
        for number, weight in enumerate(update.weights):
            by_shape.setdefault(weight.shape, []).append(number)
        for shape, numbers in by_shape.items():
            rate = update.lr * 0.2 * math.sqrt(max(shape[-2:]))
            if len(shape) == 3:
                for number in numbers:
                    _step_experts(weights[number], directions[number], rate, update.matrices.device)
                continue
            size = update.matrices.round_size(shape)
            for start in range(0, len(numbers), size):
                some = numbers[start : start + size]
                steps = update.matrices.map(orthogonalize, torch.stack([directions[n] for n in some]), shape)
                torch._foreach_add_([weights[n] for n in some], list(steps), alpha=-rate)


def _step_experts(weights: Tensor, directions: Tensor, rate: float, device: torch.device | None) -> None:
    """Each expert is a matrix of its own. Shards end between experts, so no rank needs another's."""
    size = matrices_at_once(weights.shape)
    for start in range(0, len(weights), size):
        steps = orthogonalize(directions[start : start + size].to(device))
        weights[start : start + size].add_(steps.to(weights.device), alpha=-rate)
