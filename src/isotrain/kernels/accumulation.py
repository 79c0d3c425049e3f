"""Adds a weight's gradient straight to the sum of the earlier micro-batches, without a buffer of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from isotrain.kernels import operators, trust
from isotrain.tracing import stands_in_for_gpu

# No ContextVar: a GPU's backward pass runs in another thread.
_is_accumulating = False


@contextmanager
def accumulating_in_place() -> Iterator[None]:
    """Around `loss.backward()`. Elsewhere, as in `torch.autograd.grad`, gradients are returned to autograd."""
    global _is_accumulating
    outer, _is_accumulating = _is_accumulating, True
    try:
        yield
    finally:
        _is_accumulating = outer


def may_accumulate(weight: Tensor) -> bool:
    """Whether a backward pass may write to `weight.grad` itself."""
    return _is_accumulating and isinstance(weight, nn.Parameter) and weight.dtype == torch.float32


def add_matmul(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """Add `left @ right` to `total`, which is uninitialised before the `first`."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif left.dtype == torch.bfloat16 and total.dtype == torch.float32 and _adds_into_fp32(left.device):
        operators.add_matmul_(total, left, right, first)
    else:
        (total.copy_ if first else total.add_)(left @ right)


def _adds_into_fp32(device: torch.device) -> bool:
    suits = device.type == "cuda" and trust.has_ampere_features()
    return stands_in_for_gpu(device) or (suits and trust.passes("matmuls into fp32", _check_add_matmul))


def _check_add_matmul() -> None:
    left, right = trust.sample_values(24, 40).bfloat16().T, trust.sample_values(24, 16, seed=1).bfloat16()
    total = torch.full((40, 16), torch.nan, device=left.device)
    for first in (True, False):
        operators.add_matmul_(total, left, right, first)
    trust.require_close(total, 2 * left.float() @ right.float(), 1e-5)
