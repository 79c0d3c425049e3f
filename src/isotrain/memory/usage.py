"""How much memory this process has needed."""

import resource
import sys
from pathlib import Path

import torch


def peak_bytes(device: torch.device) -> int:
    """The peak so far: what CUDA's allocator handed out on a GPU, and resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would include the peak of the process that started this one
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
