"""Layers that hold a frozen weight in NF4.

A weight `name` becomes the parameters `name_codes` and `name_scales`. Both are bytes, so FSDP shards, gathers and
offloads them as any others, and no mixed precision rounds the scales.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isotrain.kernels import nf4
from isotrain.kernels.fused import autocast_dtype
from isotrain.kernels.fusing import is_plain_lora, lora_forward
from isotrain.weights.deferred import read_part, read_pieces
from isotrain.weights.experts import RUNNER, expert_matrices
from isotrain.weights.units import Unit

_FORMATS, _KEEPS_FLOATS = "nf4_formats", "keeps_floats"
# Modules whose linear layers stay floats. A router's rounding would change which experts a token gets.
_UNQUANTIZED_PARTS = ("router", "lora_A", "lora_B")


class Format(NamedTuple):
    #: Of the weight before it was split among ranks, and of one of this rank's matrices.
    whole_shape: tuple[int, ...]
    shape: tuple[int, int]
    block: int


def formats(module: nn.Module) -> dict[str, Format]:
    """Of the module's own quantised weights, by name."""
    return getattr(module, _FORMATS, {})


def quantized_weights(model: nn.Module) -> Iterator[tuple[nn.Module, Format]]:
    return ((module, each) for module in model.modules() for each in formats(module).values())


def parameter_count(model: nn.Module) -> int:
    """As if nothing were quantised."""
    count = sum(parameter.numel() for parameter in model.parameters())
    for module in model.modules():
        for name, each in formats(module).items():
            count += math.prod(each.whole_shape) - sum(part.numel() for part in _stored(module, name))
    return count


def keep_floats(module: nn.Module) -> None:
    setattr(module, _KEEPS_FLOATS, True)


def is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # GPT-2's linear layer, whose weight is transposed


def quantizable(block: Unit) -> list[tuple[str, str]]:
    """The frozen matrices of a block's linear layers and experts: the name of each one's module, and its own."""
    found = []
    for path, module in block.items():
        parent, gate, _ = f"{path}.".rpartition(".gate.")
        is_router = bool(gate) and f"{parent}.experts" in block
        if is_router or getattr(module, _KEEPS_FLOATS, False) or set(path.split(".")) & set(_UNQUANTIZED_PARTS):
            continue
        names: Sequence[str] = ()
        if hasattr(module, RUNNER):
            names = expert_matrices(module)
        elif type(module) is nn.Linear or is_conv1d(module):
            names = ["weight"]
        found += [(path, name) for name in names if not module.get_parameter(name).requires_grad]
    return found


def quantize_weight(module: nn.Module, name: str, part: Sequence[slice], device: torch.device) -> None:
    """Keep this `part` of the weight, with the codes that it has in the whole. Each expert is a matrix of its own."""
    weight = module.get_parameter(name)
    if is_conv1d(module):
        weight, part = nn.Parameter(weight.detach().T, requires_grad=False), part[::-1]
    *stack, height, width = (len(range(size)[own]) for size, own in zip(weight.shape, part, strict=True))
    if stack:
        numbers = range(len(weight))[part[0]]
        codes, scales, block = _quantized_experts(weight, numbers, device)
    else:
        codes, scales, block = _quantized(read_part(weight, [slice(None)]), part, device)
    delattr(module, name)
    for stored, tensor in zip(stored_names(name), (codes, scales.view(torch.uint8)), strict=True):
        module.register_parameter(stored, nn.Parameter(tensor, requires_grad=False))
    setattr(module, _FORMATS, formats(module) | {name: Format(tuple(weight.shape), (height, width), block)})
    if not stack:
        module.__class__ = QuantizedLinear
        vars(module).update(out_features=weight.shape[0], in_features=weight.shape[1])


def _quantized(matrix: Tensor, part: Sequence[slice], device: torch.device) -> nf4.Quantized:
    if matrix.is_meta:
        return nf4.empty_submatrix(matrix.shape, *part)
    whole = nf4.quantize(matrix, device)
    return whole if matrix[*part].shape == matrix.shape else nf4.submatrix(whole, matrix.shape, *part)


def _quantized_experts(weight: Tensor, numbers: range, device: torch.device) -> nf4.Quantized:
    sizes = nf4.empty_submatrix(weight.shape[1:], slice(None), slice(None))
    codes, scales = (each.new_empty(len(numbers), len(each), device=device) for each in (sizes.codes, sizes.scales))
    if not weight.is_meta:
        for rows, matrices in read_pieces(weight, [slice(numbers.start, numbers.stop)]):
            for row, matrix in enumerate(matrices, rows.start):
                codes[row], scales[row], _ = nf4.quantize(matrix, device)
    return nf4.Quantized(codes, scales)


def stored_names(name: str) -> tuple[str, str]:
    return f"{name}_codes", f"{name}_scales"


def _stored(module: nn.Module, name: str) -> tuple[Tensor, Tensor]:
    codes, scales = stored_names(name)
    return getattr(module, codes), getattr(module, scales)


def dequantized(module: nn.Module, name: str) -> Tensor:
    """In fp32."""
    (codes, scales), own = _stored(module, name), formats(module)[name]
    return nf4.dequantize(codes, scales.view(torch.float32), own.block, own.shape, torch.float32)


def quantized_matmul(
    module: nn.Module, name: str, rows: Tensor, transposed: bool, ends: Tensor | None = None
) -> Tensor:
    """In the type of `rows`. With `ends`, each expert's rows meet its own matrix."""
    own = formats(module)[name]
    return nf4.matmul(rows, *_stored(module, name), ends, own.block, list(own.shape), transposed)


class QuantizedLinear(nn.Linear):
    """A linear layer turns into this, and so keeps its hooks and its place in an adapter."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For a model that reads the matrix itself."""
        return dequantized(self, "weight")

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        output = quantized_matmul(self, "weight", x.reshape(-1, x.shape[-1]).to(autocast_dtype(x)), transposed=True)
        if bias is not None:
            output = output + bias.to(output.dtype)
        return output if x.ndim == 2 else output.view(*x.shape[:-1], output.shape[-1])

    def forward(self, input: Tensor) -> Tensor:
        return self.linear(input, self.bias)


def fuse_adapter(layer: Any) -> None:
    """Around a quantised layer. PEFT's own forward pass would make three more tensors of the output's size."""
    if is_plain_lora(layer) and "forward" not in vars(layer):
        layer.forward = partial(lora_forward, layer)
