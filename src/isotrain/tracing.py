"""Tells a pass that the memory forecast is running it, on tensors that have shapes and no values."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# No ContextVar: compiled code reads this, and would end its graph at one.
_planned_device: str | None = None


@contextmanager
def tracing_for(device_type: str) -> Iterator[None]:
    global _planned_device
    _planned_device = device_type
    try:
        yield
    finally:
        _planned_device = None


def is_tracing() -> bool:
    return _planned_device is not None


def stands_in_for_gpu(device: torch.device) -> bool:
    """Whether tensors on this CPU stand for those of a GPU that isn't here. They then take a recent GPU's kernels."""
    return _planned_device == "cuda" and device.type == "cpu"


def planned_device_type(device: torch.device) -> str:
    return _planned_device or device.type
