"""Allocator settings that spare a training step most of its page faults. The user's own settings always win."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc hands blocks above the first back to the kernel when they are freed, and free heap above the second.
_MALLOC = [
    (_M_MMAP_THRESHOLD, 32 * 2**20, "mmap_threshold"),
    (_M_TRIM_THRESHOLD, 2**31 - 1, "trim_threshold"),
]


def tune_allocator() -> None:
    """Call before torch is imported: it reads its variables once."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    if platform.libc_ver()[0] == "glibc":
        for option, value, name in _MALLOC:
            if f"MALLOC_{name.upper()}_" not in os.environ and name not in os.environ.get("GLIBC_TUNABLES", ""):
                ctypes.CDLL(None).mallopt(option, value)
