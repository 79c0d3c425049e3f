"""Large fp32 matrix products by oneDNN, on the CPUs where it is twice as fast as torch's usual library.

MKL keeps to AVX2 on AMD's processors, and oneDNN uses their AVX-512. torch hands it fp32 products only together with
leave to round them to bf16, which it has no kernel for without AMX. `onednn_is_faster` checks that it doesn't.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

#: What oneDNN's kernels hold, with the capacity that `tune_allocator` gives their caches.
KERNEL_BYTES = 90 * 2**20
# It takes milliseconds to generate the kernel for a new shape. Small products and small models don't earn that back.
_LEAST_MULTIPLICATIONS, _LEAST_FLOPS_PER_TOKEN = 2**22, 3e7
_LEAST_QUERIES = 1024
_PRODUCTS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_", "bmm", "bmm.out")
_ATTENTIONS = ("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")


@contextmanager
def _allowing_onednn() -> Iterator[None]:
    settings: Any = torch.backends.mkldnn
    before, settings.matmul.fp32_precision = settings.matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.matmul.fp32_precision = before


@cache
def onednn_is_faster() -> bool:
    has = torch.cpu.get_capabilities()
    if not (has.get("sse4a") and has.get("avx512_bf16")) or has.get("amx_bf16"):  # only AMD has SSE4a
        return False
    fine, identity = 1 + torch.arange(256.0 * 256).view(256, 256) * 2**-23, torch.eye(256)
    with _allowing_onednn():
        return torch.equal(fine @ identity, fine) and torch.equal(identity @ fine, fine)


def wants_onednn(device: str, precision: str, flops_per_token: float) -> bool:
    return (device, precision) == ("cpu", "fp32") and flops_per_token >= _LEAST_FLOPS_PER_TOKEN and onednn_is_faster()


def _is_large(name: str, args: Sequence[Tensor]) -> bool:
    if name in _ATTENTIONS:  # it needs several kernels for each length
        return args[0].shape[-2] >= _LEAST_QUERIES
    return args[-2].numel() * args[-1].shape[-1] >= _LEAST_MULTIPLICATIONS


def _call(name: str, kernel: Any, keys: Any, *args: Tensor, **kwargs: Any) -> Any:
    if not _is_large(name, args):
        return kernel.call_boxed(keys, *args, **kwargs)
    with _allowing_onednn():
        return kernel.call_boxed(keys, *args, **kwargs)


@contextmanager
def products_by_onednn() -> Iterator[None]:
    """torch's setting holds for the whole process, so another thread that computes meanwhile would round by chance."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in _PRODUCTS + _ATTENTIONS:
                usual = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, partial(_call, name, usual), "CPU", with_keyset=True)
        yield
    finally:
        del library  # which takes its kernels with it
