import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, os, sys
from isotrain.memory.allocator import tune_allocator
tune_allocator()
assert "torch" not in sys.modules
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t
on_heap = libc.malloc(8 * 2**20) < libc.sbrk(0)
print(os.environ["THP_MEM_ALLOC_ENABLE"], os.environ.get("PYTORCH_ALLOC_CONF"), on_heap)
"""
THEIRS = {"THP_MEM_ALLOC_ENABLE": "0", "PYTORCH_CUDA_ALLOC_CONF": "backend:native", "MALLOC_MMAP_THRESHOLD_": "65536"}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("own", "expected"), [({}, "1 expandable_segments:True True"), (THEIRS, "0 None False")])
def test_the_users_own_settings_win(own, expected):
    clean = {name: value for name, value in os.environ.items() if "ALLOC" not in name}
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], env=clean | own, text=True).strip() == expected
