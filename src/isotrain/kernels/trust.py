"""A kernel is used only after it has given the right values on this GPU. Otherwise its caller takes a slower path."""

import logging
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from isotrain.errors import brief
from isotrain.terminal import log

_problems: dict[Hashable, str | None] = {}
_reported: set[str] = set()
#: The warning for each kernel that has failed in this process.
failures: dict[str, str] = {}


def has_ampere_features() -> bool:
    """FlashAttention, bf16 and Triton's matrix instructions all need compute capability 8."""
    return torch.cuda.get_device_capability()[0] >= 8


def passes(name: str, check: Callable[..., None], *arguments: Hashable) -> bool:
    """Whether `check(*arguments)` raises nothing on the current GPU. It runs once, and a failure is warned of once."""
    key = torch.cuda.get_device_name(), check, arguments
    if key not in _problems:
        # A new thread is free of the caller's autocast, no_grad, keyed dropout and fake tensors.
        with ThreadPoolExecutor(1) as thread:
            _problems[key] = thread.submit(_problem, torch.cuda.current_device(), check, *arguments).result()
    problem = _problems[key]
    if problem is not None:
        failures[name] = f"The GPU kernel for {name} doesn't work here ({problem}). A slower path takes its place."
        if name not in _reported and log.isEnabledFor(logging.WARNING):
            _reported.add(name)
            log.warning(failures[name])
    return problem is None


def _problem(device: int, check: Callable[..., None], *arguments: Hashable) -> str | None:
    try:
        with torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
            check(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing compiler, an unsupported shape and a wrong result each fail in their own way
        return f"{type(error).__name__}: {brief(error)}"
    return None


def sample_values(*shape: int, seed: int = 0) -> Tensor:
    """Normal values on the GPU, drawn without touching a global generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).cuda()


def require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error = ((actual.float() - expected).norm() / expected.norm()).item()
    if not error <= tolerance:
        raise ArithmeticError(f"its result is off by {error:.2g}, where {tolerance:.2g} is allowed")
