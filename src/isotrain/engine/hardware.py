"""What `auto` means on this machine."""

import torch

from isotrain.config.fields import Auto
from isotrain.config.sections import Precision
from isotrain.errors import brief
from isotrain.terminal import log

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Enough for efficient matmuls, and on a GPU to keep it busy while the host launches kernels. More only costs memory.
_MICRO_BATCH_TOKENS = {"cpu": 2560, "cuda": 32768}
# Compiling takes about a minute. Below this work for each GPU, that is a loss.
_FLOPS_WORTH_COMPILING = 3e16


def configure_cudnn(attention: bool) -> None:
    """For the whole process. Its attention is the fastest, but takes up to a second to plan for each new shape."""
    # TF32 would round fp32 convolutions, such as a frozen encoder's. Matmuls never get it: it rounds rotary positions.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_cudnn_sdp(attention)


def usual_micro_batch_tokens(device: str, processes: int) -> int:
    # Across processes each micro-batch costs a reduction, so there is room for shares that are a little over.
    return _MICRO_BATCH_TOKENS[device] if processes == 1 else _MICRO_BATCH_TOKENS[device] * 5 // 4


def choose_precision(asked: Auto | Precision, device: torch.device) -> Precision:
    return fastest_precision(device) if asked == "auto" else asked


def fastest_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    # Without matrix units for it, bf16 is slower than fp32 on a CPU, by 9 times with AVX2.
    return "bf16" if torch.cpu.get_capabilities().get("amx_bf16") else "fp32"


def is_native(precision: str, device: torch.device) -> bool:
    """Whether the device computes in this type without emulating it."""
    fastest = fastest_precision(device)
    return precision in ("fp32", fastest) or (device.type == "cuda" and fastest == "bf16")


def warn_if_emulated(precision: str, device: torch.device) -> None:
    if device.type == "cuda" and not is_native(precision, device):
        log.warning(
            f"train.precision: the {torch.cuda.get_device_name(device)} has no {precision} units, so this is slow. "
            f"For a new run, train.precision={fastest_precision(device)} is the fastest here."
        )


def wants_compile(asked: Auto | bool, device_type: str, run_flops: float) -> bool:
    if asked != "auto":
        return asked
    # On a CPU, compiled blocks are no faster than the fused layers.
    return device_type == "cuda" and run_flops > _FLOPS_WORTH_COMPILING


def compiler_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x * 2 + 1)(torch.ones(8, device=device))
    except Exception as error:  # a missing C++ compiler, header or Triton each fail in their own way
        return brief(error)
    return None
