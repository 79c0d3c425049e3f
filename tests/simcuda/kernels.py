"""The operators that only CUDA has, or that behave differently there."""

import warnings
from functools import partial
from itertools import pairwise

import torch

from tests.simcuda.cards import current_card
from tests.simcuda.counts import record_cudnn_plan, record_event
from tests.simcuda.native import library

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def _on_host(*tensors):
    return [torch.ops.sim.host(tensor).detach() for tensor in tensors]


def _by_sample(bounds, *tensors):
    """For each sample, its part of each tensor, as [heads, tokens, dim] in fp32."""
    for start, stop in pairwise(bounds.tolist()):
        yield [tensor[start:stop].transpose(0, 1).float() for tensor in tensors]


def _joined(samples, dtype):
    return torch.ops.sim.device(torch.cat(samples, 1).transpose(0, 1).to(dtype).contiguous())


def _repeat_heads(tensor, query):
    return tensor.repeat_interleave(len(query) // len(tensor), 0)


def _flash_weights(query, key, causal, scale, window_size_left=None, window_size_right=None):
    positions = torch.arange(query.shape[1])
    distance = positions[:, None] - positions
    hidden = distance < 0 if causal else torch.zeros_like(distance, dtype=torch.bool)
    if window_size_left is not None and window_size_left >= 0:
        hidden |= distance > window_size_left
    if window_size_right is not None and window_size_right >= 0:
        hidden |= -distance > window_size_right
    return (query @ _repeat_heads(key, query).mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)


def _flash_forward(q, k, v, bounds, key_bounds, longest, longest_key, p, causal, debug=False, *, scale=None, **options):
    """Variable-length FlashAttention, with the checks that the real one makes."""
    assert current_card().major >= 8, "FlashAttention only supports Ampere GPUs or newer."
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16) and bounds.dtype == torch.int32
    assert all(x.is_cuda for x in (q, k, v, bounds, key_bounds)) and all(x.stride(-1) == 1 for x in (q, k, v))
    assert q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    [bounds] = _on_host(bounds)
    assert bounds[-1] == len(q) and bounds.diff().max() <= longest
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    window = {name: size for name, size in options.items() if name.startswith("window_size")}
    outputs = [
        _flash_weights(query, key, causal, scale, **window) @ _repeat_heads(value, query)
        for query, key, value in _by_sample(bounds, *_on_host(q, k, v))
    ]
    log_sum_exp = q.new_zeros(q.shape[1], len(q), dtype=torch.float32)
    return _joined(outputs, q.dtype), log_sum_exp, q.new_empty(0), q.new_empty(0), q.new_empty(0)


def _flash_backward(grad, q, k, v, out, lse, bounds, _, longest, longest_key, p, causal, *state, scale=None, **window):
    assert grad.dtype == q.dtype
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    query_grads, key_grads, value_grads = [], [], []
    for output_grad, query, key, value in _by_sample(*_on_host(bounds, grad, q, k, v)):
        weights = _flash_weights(query, key, causal, scale, **window)
        weights_grad = output_grad @ _repeat_heads(value, query).mT
        scores_grad = weights * (weights_grad - (weights_grad * weights).sum(-1, keepdim=True)) * scale
        query_grads.append(scores_grad @ _repeat_heads(key, query))
        key_grads.append((scores_grad.mT @ query).unflatten(0, (len(key), -1)).sum(1))
        value_grads.append((weights.mT @ output_grad).unflatten(0, (len(key), -1)).sum(1))
    return tuple(_joined(grads, q.dtype) for grads in (query_grads, key_grads, value_grads))


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One kernel, as on a GPU."""
    uses_cudnn = torch.backends.cuda.cudnn_sdp_enabled() and current_card().major >= 9 and query.dtype != torch.float32
    if uses_cudnn and type(query) is torch.Tensor:  # and not one of the compiler's or the forecast's
        record_cudnn_plan((tuple(query.shape), tuple(key.shape), attn_mask is not None))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    fused = not dropout_p and query.ndim == 4 and query.numel() and query.shape[-1] == value.shape[-1]
    if not fused or (attn_mask is not None and attn_mask.requires_grad):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return aten._scaled_dot_product_attention_math(*arguments, scale=scale, enable_gqa=enable_gqa)[0]
    inputs = [x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value)]
    return aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[
        0
    ]


def _histc(values, bins=100, min=0, max=0):
    """A CPU counts only floats; experts count integers."""
    return torch.ops.sim.device(_on_host(values)[0].double().histc(bins, min, max).to(values.dtype))


def _addmm_in_another_type(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    """One kernel on a GPU, which reads the 16-bit matrices as they are."""
    left, right = (torch.ops.sim.device(each.to(out_dtype)) for each in _on_host(left, right))
    return torch.addmm(total, left, right, beta=beta, alpha=alpha, out=out)


def _softmax(operator, x, dim, half_to_float):
    """A CPU can't read fp16 and write fp32."""
    [x] = _on_host(x)
    return torch.ops.sim.device(operator(x.float() if half_to_float else x, dim, False))


def _softmax_backward(operator, grad, output, dim, input_dtype):
    return torch.ops.sim.device(operator(*_on_host(grad, output), dim, grad.dtype).to(input_dtype))


def _grouped_mm(left, right, offs, bias=None, out_dtype=None):
    if left.dtype != torch.bfloat16 or current_card().major < 9:  # torch then loops over the groups on the host
        record_event("D2H blocking", offs.nbytes)
    return torch.ops.sim.device(torch._grouped_mm(*_on_host(left, right, offs), bias, out_dtype))


def _depthwise_convolution(x, weight, kernel_size, bias, stride, padding, dilation):
    x, weight, *bias = _on_host(x, weight, *([] if bias is None else [bias]))
    return torch.ops.sim.device(torch.conv2d(x, weight, *bias or [None], stride, padding, dilation, x.shape[1]))


def _rms_norm(x, shape, weight=None, eps=None):
    return aten._fused_rms_norm(x, shape, weight, eps or torch.finfo(torch.float32).eps)[0]


def _fused_rms_norm(x, shape, weight, eps):
    """A CUDA build of torch has a kernel for it and two for its backward pass. A CPU build has none."""
    x, *weight = _on_host(x, *([] if weight is None else [weight]))
    inverse = torch.rsqrt(x.float().square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps)
    output = x * inverse * (weight[0] if weight else 1)
    return torch.ops.sim.device(output.to(x.dtype).contiguous()), torch.ops.sim.device(inverse)


def _fused_rms_norm_backward(grad, x, shape, inverse, weight, wanted):
    grad, x, inverse, *weight = _on_host(grad, x, inverse, *([] if weight is None else [weight]))
    normed, scaled = x * inverse, grad.float() * (weight[0] if weight else 1)
    x_grad = (scaled - normed * (scaled * normed).mean(tuple(range(-len(shape), 0)), keepdim=True)) * inverse
    weight_grad = None
    if wanted[1]:
        library.sim_count_launch()
        weight_grad = torch.ops.sim.device((grad * normed).reshape(-1, *shape).sum(0).to(weight[0].dtype))
    return torch.ops.sim.device(x_grad.to(x.dtype).contiguous()), weight_grad


def _counted(kernel):
    def launch(*args, **kwargs):
        library.sim_count_launch()
        return kernel(*args, **kwargs)

    return launch


def install():
    with warnings.catch_warnings(action="ignore"):  # of each kernel that is replaced
        _library.impl("_flash_attention_forward", _counted(_flash_forward), "CUDA")
        _library.impl("_flash_attention_backward", _counted(_flash_backward), "CUDA")
        _library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
        for name in ("_softmax", "_log_softmax"):
            backward = f"{name}_backward_data"
            _library.impl(name, _counted(partial(_softmax, getattr(aten, name))), "CUDA")
            _library.impl(backward, _counted(partial(_softmax_backward, getattr(aten, backward))), "CUDA")
        _library.impl("_grouped_mm", _counted(_grouped_mm), "CUDA")
        _library.impl("_conv_depthwise2d", _counted(_depthwise_convolution), "CUDA")
        _library.impl("rms_norm", _rms_norm, "AutogradCUDA")
        _library.impl("_fused_rms_norm", _counted(_fused_rms_norm), "CUDA")
        _library.impl("_fused_rms_norm_backward", _counted(_fused_rms_norm_backward), "CUDA")
        _library.impl("histc", _counted(_histc), "CUDA")
        _library.impl("addmm.dtype_out", _addmm_in_another_type, "CUDA")
        _library.impl("record_stream", lambda tensor, stream: None, "CUDA")
