"""Linear layers for decoding, where each takes only a few rows.

On AMD's processors, MKL is up to twice as fast at these with the weight as the left operand. The result is the same
up to rounding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.cpu.onednn import is_amd

_MOST_ROWS = 64


@contextmanager
def few_row_matmuls(network: nn.Module, device: torch.device) -> Iterator[None]:
    suits = device.type == "cpu" and is_amd() and not torch.is_autocast_enabled("cpu")
    layers = (
        [each for each in network.modules() if type(each) is nn.Linear and "forward" not in vars(each)] if suits else []
    )
    for layer in layers:
        vars(layer)["forward"] = partial(_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    if not 0 < len(rows) <= _MOST_ROWS:
        return F.linear(x, layer.weight, layer.bias)
    # A single row would go to a kernel that is slower than the one for two.
    product = (layer.weight @ (rows.repeat(2, 1) if len(rows) == 1 else rows).T).T[: len(rows)].contiguous()
    return (product if layer.bias is None else product.add_(layer.bias)).view(*x.shape[:-1], -1)
