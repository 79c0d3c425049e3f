"""Linear layers for decoding, where each takes only a few rows.

On AMD's processors, MKL shares such a product badly among its threads. A batch of products, with a part of the weight
for each thread, is 1.1 to 1.6 times as fast. The result is the same up to rounding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.cpu.onednn import is_amd
from isotrain.kernels.fusing import FusedForward

_MOST_ROWS = 64


@contextmanager
def few_row_matmuls(network: nn.Module, device: torch.device) -> Iterator[None]:
    suits = device.type == "cpu" and is_amd() and torch.get_num_threads() > 1 and not torch.is_autocast_enabled("cpu")
    linears = [each for each in network.modules() if type(each) is nn.Linear] if suits else []
    own_forwards = {layer: vars(layer).get("forward") for layer in linears}
    replaced = {layer: own for layer, own in own_forwards.items() if own is None or isinstance(own, FusedForward)}
    for layer in replaced:
        vars(layer)["forward"] = partial(_linear, layer)
    try:
        yield
    finally:
        for layer, own in replaced.items():
            del vars(layer)["forward"]
            if own is not None:
                vars(layer)["forward"] = own


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    parts = torch.get_num_threads()
    if not 0 < len(rows) <= _MOST_ROWS or len(layer.weight) % parts:
        return F.linear(x, layer.weight, layer.bias)
    product = torch.bmm(rows.expand(parts, -1, -1), layer.weight.unflatten(0, (parts, -1)).mT)
    joined = product.transpose(0, 1).reshape(*x.shape[:-1], -1)
    return joined if layer.bias is None else joined + layer.bias
