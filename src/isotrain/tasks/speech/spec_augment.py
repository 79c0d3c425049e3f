"""Lets transformers' SpecAugment run without waiting for the GPU, which it would do several times for each clip."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class MaskingWithoutWaits(TorchFunctionMode):
    """The same values, with masks that are copied asynchronously, and applied without counting their entries."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and kwargs.get("device") is not None:
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"], non_blocking=True)
        if func is Tensor.to and args[0].is_cpu and isinstance(args[-1], torch.device):  # WavLM's relative positions
            # Megabytes, which the driver copies asynchronously only from pinned memory.
            source = args[0].pin_memory() if args[-1].type == "cuda" and type(args[0]) is Tensor else args[0]
            return func(source, *args[1:], **kwargs | {"non_blocking": True})
        if func is Tensor.__setitem__ and _fills_by_mask(*args):
            target, mask, value = args
            mask = mask.reshape(*mask.shape, *[1] * (target.ndim - mask.ndim))
            target.copy_(torch.where(mask, value, target))
            return None
        return func(*args, **kwargs)


def _fills_by_mask(target: Tensor, index: Any, value: Any) -> bool:
    """Whether every entry that a mask selects gets the same value."""
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and getattr(value, "ndim", 0) <= target.ndim - index.ndim
