"""Builds `device.cpp` with g++ on first use, and loads it."""

import ctypes
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


def _build():
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    source = Path(__file__).with_name("device.cpp")
    checksum = zlib.crc32(source.read_bytes() + bytes(torch_folder))
    built = Path.home() / ".cache/isotrain-simcuda" / f"torch-{importlib.metadata.version('torch')}-{checksum:x}.so"
    built.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            partial, libraries = built.with_suffix(".partial"), torch_folder / "lib"
            compiling = ["-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-I{torch_folder}/include"]
            linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10"]
            subprocess.run(["g++", source, *compiling, *linking, "-o", partial], check=True)
            partial.rename(built)
    return built


@contextmanager
def _without_warnings():
    """torch's C++ side warns of each thing that we replace."""
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


assert "torch" not in sys.modules, "import tests.simcuda before torch"
library = ctypes.CDLL(str(_build()))
for name in ("launches", "allocated_bytes", "peak_bytes", "pinned_bytes", "peak_pinned_bytes"):
    getattr(library, f"sim_{name}").restype = ctypes.c_int64
library.sim_resize.argtypes = library.sim_host_register.argtypes = ctypes.c_void_p, ctypes.c_size_t
library.sim_host_unregister.argtypes = (ctypes.c_void_p,)
with _without_warnings():
    importlib.import_module("torch")


def install(record_event):
    library.callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(
        lambda kind, size: record_event(kind.decode(), size)
    )
    with _without_warnings():
        library.sim_install(library.callback)
