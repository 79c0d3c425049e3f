"""A transformer's common layers, with fewer kernels and less memory traffic than autograd gives their usual formulas.

They are for code that isn't compiled: the compiler does better with the usual formulas.

A function that ends in a matmul returns an empty output from autograd, and fills it afterwards. Gradient checkpointing
stops recomputing once all that it needs has been saved, and so skips a block's last matmul.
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

# For the latest input of a linear layer, while it is alive: its version, and its copy in 16 bits.
_casts = WeakIdKeyDictionary()


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The type that a matmul with `x` computes in."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a weight that is trained. Layers with the same input, such as query, key and value, share one cast of it."""
    rows, dtype = x.reshape(-1, x.shape[-1]), autocast_dtype(x)
    cast_rows, cast_weight = _shared_cast(x, dtype).reshape(rows.shape), weight.detach().to(dtype)
    output = _Linear.apply(rows, weight, bias, cast_rows, cast_weight)
    if bias is None:
        torch.mm(cast_rows, cast_weight.T, out=output.detach())
    else:
        torch.addmm(bias.detach().to(dtype), cast_rows, cast_weight.T, out=output.detach())
    return output if x.ndim == 2 else output.view(*x.shape[:-1], len(weight))


def _shared_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x.detach()
    version, cast = _casts.get(x, (None, None))
    if version != x._version or cast.dtype != dtype:
        cast = x.detach().to(dtype)
        _casts.clear()  # gradient checkpointing keeps a block's input alive, and mustn't keep its copy too
        _casts[x] = x._version, cast
    return cast


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, cast_rows: Tensor, cast_weight: Tensor
    ) -> Tensor:
        ctx.save_for_backward(cast_rows, cast_weight)
        ctx.weight, ctx.input_dtype = weight, rows.dtype
        return cast_rows.new_empty(len(rows), len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, cast_weight), (needs_rows, _, needs_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        rows_grad = None
        if needs_rows:
            rows_grad = rows.new_empty(rows.shape, dtype=ctx.input_dtype)
            add_matmul(rows_grad, grad, cast_weight, first=True)
        bias_grad = grad.sum(0, dtype=torch.float32) if needs_bias else None
        return rows_grad, _weight_gradient(ctx.weight, grad, rows), bias_grad, None, None


def _weight_gradient(weight: Tensor, output_grad: Tensor, rows: Tensor) -> Tensor | None:
    """None if it has been added to `weight.grad`."""
    if may_accumulate(weight) and weight.grad is not None:
        add_matmul(weight.grad, output_grad.T, rows, first=False)
        return None
    grad = weight.new_empty(weight.shape)
    add_matmul(grad, output_grad.T, rows, first=True)
    return grad


def swiglu(gate: Tensor, up: Tensor, down: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`; and through the trained weight `down`, if that is given.

    The backward pass computes the activation and the product again, so the MLP keeps two wide tensors instead of four.
    """
    samples, (gate, up) = gate.shape[:-1], (x.reshape(-1, x.shape[-1]) for x in (gate, up))
    cast_down = None if down is None else down.detach().to(gate.dtype)
    output = _SwiGlu.apply(gate, up, down, cast_down)
    if cast_down is not None:
        torch.mm(F.silu(gate.detach()).mul_(up.detach()), cast_down.T, out=output.detach())
    return output.view(*samples, output.shape[-1])


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, down: Tensor | None, cast_down: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, cast_down)
        ctx.down = down
        return F.silu(gate).mul_(up) if down is None else gate.new_empty(len(gate), len(down))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, cast_down = ctx.saved_tensors
        activation, down_grad = F.silu(gate), None
        if cast_down is not None:
            down_grad = _weight_gradient(ctx.down, grad, activation * up)
            grad = grad @ cast_down
        return torch.ops.aten.silu_backward(grad * up, gate), activation.mul_(grad), down_grad, None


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
    if stands_in_for_gpu(x.device):
        x = x.float()  # which is what a GPU keeps for the backward pass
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
