"""A transformer's common layers, with fewer kernels and less memory traffic than autograd gives their usual formulas.

They are for code that isn't compiled: the compiler does better with the usual formulas.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakIdKeyDictionary

from isotrain.kernels.accumulation import add_matmul, may_accumulate
from isotrain.tracing import stands_in_for_gpu

# GELU's tanh approximation is x * sigmoid(x * (a + b * x²)).
_GELU_A = 2 * math.sqrt(2 / math.pi)
_GELU_B = 0.044715 * _GELU_A

# For each input of a linear layer that is still alive: its version, and its copy in 16 bits.
_casts = WeakIdKeyDictionary()


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The type that a matmul with `x` computes in."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a weight that is trained. Layers with the same input, such as query, key and value, share one cast of it."""
    rows = x.reshape(-1, x.shape[-1])
    output = _Linear.apply(rows, _shared_cast(x, autocast_dtype(x)).reshape(rows.shape), weight, bias)
    return output.view(*x.shape[:-1], len(weight))


def _shared_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x.detach()
    version, cast = _casts.get(x, (None, None))
    if version != x._version or cast.dtype != dtype:
        cast = x.detach().to(dtype)
        _casts[x] = x._version, cast
    return cast


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, cast_rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        cast_weight = weight.to(cast_rows.dtype)
        ctx.save_for_backward(cast_rows, cast_weight)
        ctx.weight, ctx.input_dtype = weight, rows.dtype
        return F.linear(cast_rows, cast_weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, cast_weight), weight = ctx.saved_tensors, ctx.weight
        needs_rows, _, _, needs_bias = ctx.needs_input_grad
        rows_grad = weight_grad = None
        if needs_rows:
            rows_grad = rows.new_empty(rows.shape, dtype=ctx.input_dtype)
            add_matmul(rows_grad, grad, cast_weight, first=True)
        if may_accumulate(weight) and weight.grad is not None:
            add_matmul(weight.grad, grad.T, rows, first=False)
        else:
            weight_grad = weight.new_empty(weight.shape)
            add_matmul(weight_grad, grad.T, rows, first=True)
        return rows_grad, None, weight_grad, grad.sum(0, dtype=torch.float32) if needs_bias else None


def add_low_rank(output: Tensor, rows: Tensor, first: Tensor, second: Tensor, scale: float) -> Tensor:
    """LoRA, in place: `output += scale * rows @ first.T @ second.T`."""
    # Each narrow matrix lies with its short side first. Autograd's matmuls follow that, and are then twice as fast.
    narrow = (first @ rows.T).T
    return output.addmm_(narrow.to(output.dtype), second.T.contiguous().to(output.dtype), alpha=scale)


def embedding(ids: Tensor, weight: Tensor, padding_index: int | None) -> Tensor:
    """Its backward pass touches only the rows of `ids`, if the weight has a gradient already."""
    return _Embedding.apply(ids, weight, padding_index)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_index: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding_index = weight, padding_index
        return F.embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids,), weight = ctx.saved_tensors, ctx.weight
        if ctx.padding_index is not None:
            grad = grad.masked_fill((ids == ctx.padding_index)[..., None], 0)
        is_in_place = may_accumulate(weight) and weight.grad is not None
        total = weight.grad if is_in_place else weight.new_zeros(weight.shape, dtype=torch.float32)
        total.index_add_(0, ids.flatten(), grad.reshape(-1, grad.shape[-1]).float())
        return None, None if is_in_place else total, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over the last dimension, computed in fp32."""
    dtype = torch.promote_types(x.dtype, weight.dtype)
    if x.is_cuda:
        return F.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), eps).to(dtype)
    return _RmsNorm.apply(x, weight, eps).to(dtype)


class _RmsNorm(torch.autograd.Function):
    """torch has a fused kernel only for GPUs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        squares = x.float().square()
        inverse_rms = squares.mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        return torch.mul(x, inverse_rms, out=squares).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        normed = x * inverse_rms
        products = grad * normed
        weight_grad = products.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[1] else None
        along_normed = (products @ weight.float())[..., None]
        x_grad = torch.mul(grad, weight, out=products).addcmul_(normed, along_normed, value=-1 / len(weight))
        return x_grad.mul_(inverse_rms), weight_grad, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embeddings that pair channel i with channel i + dim / 2. The result has the type of `x`."""
    return _Rotate.apply(x, cos, sin)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first_sin, second_sin = sin.chunk(2, -1)
        return _rotated(x, cos, first_sin, second_sin, sign=-1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        first_sin, second_sin = sin.chunk(2, -1)
        return _rotated(grad, cos, second_sin, first_sin, sign=1), None, None


def _rotated(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, sign: int) -> Tensor:
    scaled = x * cos
    output = scaled if scaled.dtype == x.dtype else torch.empty_like(x)
    (first, second), scaled_halves, output_halves = (each.chunk(2, -1) for each in (x, scaled, output))
    torch.addcmul(scaled_halves[0], second, first_sin, value=sign, out=output_halves[0])
    torch.addcmul(scaled_halves[1], first, second_sin, value=-sign, out=output_halves[1])
    return output


def tanh_gelu(x: Tensor) -> Tensor:
    """On a CPU, a sigmoid takes a third of the time of a tanh."""
    is_on_cpu = x.is_cpu and not stands_in_for_gpu(x.device)
    if is_on_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling():
        return _TanhGelu.apply(x)
    return F.gelu(x, approximate="tanh")


class _TanhGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _gelu_gate(x).mul_(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        gate = _gelu_gate(x)
        slope = torch.addcmul(x.new_full((), _GELU_A), x, x, value=3 * _GELU_B).mul_(x)
        slope.addcmul_(slope, gate, value=-1)
        return gate.addcmul_(gate, slope).mul_(grad)


def _gelu_gate(x: Tensor) -> Tensor:
    return torch.addcmul(x.new_full((), _GELU_A), x, x, value=_GELU_B).mul_(x).sigmoid_()
