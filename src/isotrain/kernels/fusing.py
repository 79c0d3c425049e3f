"""Gives the layers of a stock model the forward passes in `fused`, for as long as it is on its fast path.

transformers has a copy of these layers in each model's file, and some copies differ. A norm or
an MLP is replaced if its code is Llama's, and a rotary embedding if it gives our result.
"""

import dis
import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.kernels import fused

Forward = Callable[..., Any]

_ROTARY = "apply_rotary_pos_emb"


class FusedForward:
    """Stands in for one layer's `forward`."""

    def __init__(self, layer: nn.Module, forward: Forward, is_on: Callable[[], bool]) -> None:
        self._layer, self._forward, self._is_on = layer, forward, is_on

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._forward if self._is_on() else type(self._layer).forward
        return forward(self._layer, *args, **kwargs)


def fuse_layers(model: nn.Module, is_on: Callable[[], bool]) -> None:
    """A layer that already has a `forward` of its own, such as one that is split among ranks, keeps it."""
    for layer in model.modules():
        if "forward" not in vars(layer) and (forward := _fused_forward(layer)) is not None:
            layer.forward = FusedForward(layer, forward, is_on)


def unfuse_layers(block: nn.Module) -> None:
    """For a block that is to be compiled."""
    for layer in block.modules():
        if isinstance(vars(layer).get("forward"), FusedForward):
            del vars(layer)["forward"]


def is_plain_lora(layer: Any) -> bool:
    """Whether this is PEFT's layer with one adapter, and no variant such as DoRA."""
    if not hasattr(layer, "lora_A") or getattr(layer, "lora_variant", None) or hasattr(layer, "parameter_name"):
        return False
    return list(layer.lora_A) == ["default"] and layer.lora_B["default"].bias is None


def _fused_forward(layer: Any) -> Forward | None:
    kind: Any = type(layer)
    if kind is nn.Linear:
        return _linear
    if kind is nn.Embedding and layer.max_norm is None and not layer.sparse and not layer.scale_grad_by_freq:
        return _embedding
    if is_plain_lora(layer) and type(layer.base_layer) is nn.Linear:
        return lora_forward
    return _fused_forward_of_class(kind)


@cache
def _fused_forward_of_class(kind: type[nn.Module]) -> Forward | None:
    from transformers.activations import GELUTanh, NewGELUActivation
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    if kind in (GELUTanh, NewGELUActivation):
        return _tanh_gelu
    if _has_same_code(kind.forward, LlamaRMSNorm.forward):
        return _rms_norm
    if _has_same_code(kind.forward, LlamaMLP.forward):
        return _gated_mlp
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, FunctionType) or _ROTARY not in forward.__code__.co_names:
        return None
    stock = forward.__globals__.get(_ROTARY)
    if not _is_usual_rotation(stock):
        return None
    # The model's own code, which finds our function under the name of its own. Other models are not affected.
    names = forward.__globals__ | {_ROTARY: partial(_rotary_embeddings, stock)}
    rebound = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    rebound.__kwdefaults__ = forward.__kwdefaults__
    return rebound


def _is_usual_rotation(stock: Any) -> bool:
    values = torch.randn(4, 1, 2, 3, 8, generator=torch.Generator().manual_seed(0), device="cpu")
    query, key, cos, sin = values[0], values[1], values[2, :, 0], values[3, :, 0]
    try:
        pairs = zip(stock(query, key, cos, sin), _rotary_embeddings(stock, query, key, cos, sin), strict=True)
        return all(torch.allclose(expected, ours, atol=1e-5) for expected, ours in pairs)
    except (TypeError, ValueError, RuntimeError, IndexError):  # it takes other arguments
        return False


def _has_same_code(function: object, other: object) -> bool:
    if not isinstance(function, FunctionType) or not isinstance(other, FunctionType):
        return False
    if function.__code__.co_names != other.__code__.co_names or function.__defaults__ != other.__defaults__:
        return False
    own, others = ([(each.opname, each.argval) for each in dis.get_instructions(f)] for f in (function, other))
    return own == others


def _is_trained(layer: Any) -> bool:
    return layer.weight.requires_grad and torch.is_grad_enabled()


def _has_hooks(*layers: Any) -> bool:
    """A user's hook has to fire, so such a layer is called and not bypassed."""
    return any(
        each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks
        for each in layers
    )


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    if not _is_trained(layer) or not input.numel():
        return nn.Linear.forward(layer, input)
    return fused.linear(input, layer.weight, layer.bias)


def _embedding(layer: nn.Embedding, input: Tensor) -> Tensor:
    if not _is_trained(layer):
        return nn.Embedding.forward(layer, input)
    return fused.embedding(input, layer.weight, layer.padding_idx)


def lora_forward(layer: Any, x: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged or _has_hooks(layer.lora_A["default"], layer.lora_B["default"]):
        return type(layer).forward(layer, x)
    dropped = layer.lora_dropout["default"](x)
    rows = x.reshape(-1, x.shape[-1]).to(fused.autocast_dtype(x))
    adapted_rows = rows if dropped is x else dropped.reshape(rows.shape)
    first, second = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    output = fused.add_low_rank(layer.base_layer(rows), adapted_rows, first, second, layer.scaling["default"])
    return output.view(*x.shape[:-1], len(second))


def _gated_mlp(layer: Any, x: Tensor) -> Tensor:
    is_silu = type(layer.act_fn).__name__ in ("SiLU", "SiLUActivation") and not _has_hooks(layer.act_fn)
    if not is_silu or not torch.is_grad_enabled() or not x.numel():
        return type(layer).forward(layer, x)
    gate, up, down = layer.gate_proj(x), layer.up_proj(x), layer.down_proj
    is_plain = type(down) is nn.Linear and isinstance(down.forward, FusedForward) and not _has_hooks(down)
    if is_plain and _is_trained(down) and down.bias is None:
        return fused.swiglu(gate, up, down.weight)
    return down(fused.swiglu(gate, up))


def _tanh_gelu(_: nn.Module, input: Tensor) -> Tensor:
    return fused.tanh_gelu(input)


def _rms_norm(layer: Any, hidden_states: Tensor) -> Tensor:
    if layer.weight.shape != hidden_states.shape[-1:]:
        return type(layer).forward(layer, hidden_states)
    return fused.rms_norm(hidden_states, layer.weight, layer.variance_epsilon)


def _rotary_embeddings(stock: Any, *args: Tensor, **options: Any) -> Any:
    if len(args) != 4 or options:
        return stock(*args, **options)
    query, key, cos, sin = args
    rotates_all_channels = cos.shape[-1] == query.shape[-1] == key.shape[-1]
    if not rotates_all_channels or cos.ndim != 3 or cos.requires_grad:
        return stock(*args)
    return fused.rotate(query, cos[:, None], sin[:, None]), fused.rotate(key, cos[:, None], sin[:, None])
