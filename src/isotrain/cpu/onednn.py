"""Large fp32 matmuls through oneDNN, on the CPUs where it is twice as fast as MKL.

MKL keeps to AVX2 on AMD's processors, and oneDNN uses their AVX-512. torch sends an fp32 matmul to oneDNN only if it
is allowed to round the inputs to bf16. Without AMX, oneDNN has no kernel that does so, and computes in fp32. A new
version of either library could change that, so each operator is checked before it is overridden.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.terminal import log

# What oneDNN's kernels hold, with the capacity that `tune_allocator` gives their caches.
_KERNEL_BYTES = 90 * 2**20
# It takes milliseconds to generate the kernel for a new shape. Small matmuls and small models don't earn that back.
_MIN_MULTIPLY_ADDS, _MIN_FLOPS_PER_TOKEN = 2**22, 3e7
_MIN_QUERIES = 1024
# A relative error. fp32's own is below 1e-6 here, and inputs that were rounded to bf16 give over 1e-3.
_TOLERANCE = 1e-5
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


class MatmulTuning(NamedTuple):
    #: Passes run inside this. Meanwhile no other thread may compute, since torch's setting holds for the process.
    context: Callable[[], AbstractContextManager[None]]
    #: The memory that it takes.
    resident_bytes: int


def matmul_tuning(device_type: str, precision: str, flops_per_token: float) -> MatmulTuning | None:
    """None if torch's usual matmuls are as fast for this run."""
    suits_run = device_type == "cpu" and precision == "fp32" and flops_per_token >= _MIN_FLOPS_PER_TOKEN
    if suits_run and onednn_is_faster() and exact_operators():
        return MatmulTuning(onednn_matmuls, _KERNEL_BYTES)
    return None


def is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # only AMD has it


def onednn_is_faster() -> bool:
    features = torch.cpu.get_capabilities()
    return bool(is_amd() and features.get("avx512_bf16") and not features.get("amx_bf16"))


@contextmanager
def onednn_matmuls() -> Iterator[None]:
    with _overriding(exact_operators()):
        yield


@cache
def exact_operators() -> tuple[str, ...]:
    """The operators that still give fp32's result when they are overridden."""
    exact = []
    with torch.autocast("cpu", enabled=False):
        for name, compute in _trials().items():
            expected = compute()
            with _overriding([name]):
                error = (compute() - expected).norm() / expected.norm()
            if error <= _TOLERANCE:
                exact.append(name)
            else:
                log.debug(f"oneDNN's {name} is {error:.2g} from torch's own, so it isn't used.")
    return tuple(exact)


def _trials() -> dict[str, Callable[[], Tensor]]:
    """For each operator, a computation that calls it with inputs that are large enough to go to oneDNN."""
    generator = torch.Generator().manual_seed(0)
    left, right, bias = torch.randn(3, 192, 192, generator=generator)
    batches = torch.randn(2, 2, 192, 192, generator=generator)
    query_key_value = torch.randn(3, 1, 1, _MIN_QUERIES, 64, generator=generator)

    def attention_gradient() -> Tensor:
        with torch.enable_grad():
            inputs = query_key_value.clone().requires_grad_()
            return torch.autograd.grad(F.scaled_dot_product_attention(*inputs).square().sum(), inputs)[0]

    return {
        "mm": lambda: torch.mm(left, right),
        "mm.out": lambda: torch.mm(left, right, out=torch.empty_like(bias)),
        "addmm": lambda: torch.addmm(bias, left, right),
        "addmm.out": lambda: torch.addmm(bias, left, right, out=torch.empty_like(bias)),
        "addmm_": lambda: bias.clone().addmm_(left, right),
        "bmm": lambda: torch.bmm(*batches),
        "bmm.out": lambda: torch.bmm(*batches, out=torch.empty_like(batches[0])),
        _ATTENTION: lambda: F.scaled_dot_product_attention(*query_key_value),
        f"{_ATTENTION}_backward": attention_gradient,
    }


@contextmanager
def _overriding(operators: Sequence[str]) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in operators:
                usual = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, partial(_dispatch, name, usual), "CPU", with_keyset=True)
        yield
    finally:
        del library  # which takes its kernels with it


def _dispatch(name: str, kernel: Any, keys: Any, *args: Tensor, **kwargs: Any) -> Any:
    if not _is_large(name, args):
        return kernel.call_boxed(keys, *args, **kwargs)
    with _allowing_onednn():
        return kernel.call_boxed(keys, *args, **kwargs)


def _is_large(name: str, args: Sequence[Tensor]) -> bool:
    if name.startswith(_ATTENTION):  # it needs several kernels for each length
        return args[0].shape[-2] >= _MIN_QUERIES
    left, right = args[-2:]
    return left.numel() * right.shape[-1] >= _MIN_MULTIPLY_ADDS


@contextmanager
def _allowing_onednn() -> Iterator[None]:
    settings: Any = torch.backends.mkldnn
    before = settings.matmul.fp32_precision
    settings.matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        settings.matmul.fp32_precision = before
