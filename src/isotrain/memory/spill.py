"""Tensors that live in a mapped file. They are always valid: giving their pages back changes memory, never a value."""

import ctypes
import math
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from isotrain.errors import UserError
from isotrain.terminal import log

ALIGNMENT = 64
# The page cache holds a file in pieces of up to this size, and maps them whole.
_HUGE_PAGE = 2**21
_SWEEP_SECONDS = 0.005

_mappings: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()
_reader = ThreadPoolExecutor(1, thread_name_prefix="isotrain-read-ahead")


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


class Arena:
    """Tensors side by side in one mapping. Its pages cost nothing until they are used."""

    def __init__(self, mapping: mmap.mmap) -> None:
        self._mapping, self._used = mapping, 0
        with suppress(OSError, AttributeError):  # where the system has huge pages, they fault 8 times as fast
            self._mapping.madvise(mmap.MADV_HUGEPAGE)

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new tensor of zeros in the next free bytes."""
        count = math.prod(shape)
        if count == 0:
            return torch.empty(shape, dtype=dtype)
        tensor = torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=self._used)
        self._used += _round_up(tensor.nbytes, ALIGNMENT)
        return tensor.view(shape)


def arena_in_memory(sizes: Iterable[int]) -> Arena:
    """With room for tensors of these sizes in bytes."""
    return Arena(mmap.mmap(-1, _room(sizes), mmap.MAP_PRIVATE))


class _PinnedMapping(mmap.mmap):
    address: int | None = None
    device = 0

    def __del__(self) -> None:
        if self.address is not None and not sys.is_finalizing():
            torch.cuda.synchronize(self.device)  # a copy may still be on its way
            torch.cuda.cudart().cudaHostUnregister(self.address)


def pinned_arena(sizes: Iterable[int]) -> Arena:
    """For asynchronous copies to and from a GPU. torch's own allocator would round each tensor up to a power of two."""
    mapping = _PinnedMapping(-1, _room(sizes), mmap.MAP_PRIVATE)
    arena = Arena(mapping)
    address = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
    try:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(mapping), 0))
    except torch.cuda.CudaError as error:
        raise UserError(
            f"memory.offload: the system won't pin {len(mapping):,} more bytes of host memory ({error}). "
            "memory.offload=disk needs none."
        ) from None
    mapping.address, mapping.device = address, torch.cuda.current_device()
    return arena


def _room(sizes: Iterable[int]) -> int:
    return 1 + sum(each + ALIGNMENT for each in sizes)


class Region(Arena):
    """A range of the file, whose tensors are used together."""

    def __init__(self, spill: "Spill", offset: int, size: int) -> None:
        super().__init__(mmap.mmap(spill.file.fileno(), size, offset=offset))
        self._spill, self._offset = spill, offset
        _mappings.add(self._mapping)

    def release(self) -> None:
        """The pages leave this process. The system writes them out, and keeps them for as long as it has room."""
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def read_ahead(self) -> None:
        """Bring the region into the page cache in a thread, so that its next use need not wait for the disk."""
        if sys.platform == "linux":
            _reader.submit(self._read)

    def _read(self) -> None:
        # Unlike the advice to read ahead, which is cut off at a few megabytes, this reads all, and copies nothing.
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            for start in range(0, self._used, 2**30):
                os.sendfile(
                    nowhere.fileno(), self._spill.file.fileno(), self._offset + start, min(2**30, self._used - start)
                )


class Spill:
    """A file without a name, so that the system removes it however the process ends. `key` names its folder."""

    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._key, self._size = folder, key, 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise UserError(f"{key}: can't write in {folder}: {error.strerror}") from None
        weakref.finalize(self, self.file.close)

    def region(self, sizes: Iterable[int]) -> Region:
        """With room for tensors of these sizes in bytes."""
        size = _round_up(_room(sizes), _HUGE_PAGE)
        try:
            if sys.platform == "linux":  # reserved now: on a full disk, a write to a mapping would kill the process
                os.posix_fallocate(self.file.fileno(), self._size, size)
            else:
                self.file.truncate(self._size + size)
        except OSError as error:
            raise UserError(
                f"{self._key}: {self._folder} has no room for {size:,} more bytes ({error.strerror})"
            ) from None
        self._size += size
        return Region(self, self._size - size, size)


def release_all() -> None:
    for mapping in list(_mappings):
        mapping.madvise(mmap.MADV_DONTNEED)


@contextmanager
def releasing_pages() -> Iterator[None]:
    """For library code that goes through many tensors, such as a save: a thread releases their pages as it reads."""
    done, mappings = threading.Event(), list(_mappings)

    def sweep() -> None:
        while mappings and not done.wait(_SWEEP_SECONDS):
            for mapping in mappings:
                mapping.madvise(mmap.MADV_DONTNEED)

    thread = threading.Thread(target=sweep, name="isotrain-sweep", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        release_all()


def warn_if_in_memory(folder: Path, key: str) -> None:
    place = folder.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if place.is_relative_to(each.mountpoint)]
    if mounts and (kind := max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype) in ("tmpfs", "ramfs"):
        log.warning(f"{key}: {folder} is on {kind}, which is itself memory, so offloading there frees none.")


class MappedFiles:
    """The files that are mapped now, such as those that pretrained weights are views of."""

    def __init__(self) -> None:
        lines = Path("/proc/self/maps").read_bytes().splitlines() if sys.platform == "linux" else []
        self._spans = [[int(end, 16) for end in line.split()[0].split(b"-")] for line in lines if b" /" in line]

    def forget(self, tensor: Tensor) -> None:
        """The tensor has been copied, and won't be read again. If it is a view of a file, its pages can go."""
        if not tensor.is_cpu or not tensor.is_contiguous() or type(tensor) not in (Tensor, torch.nn.Parameter):
            return
        start = _round_up(tensor.data_ptr(), mmap.PAGESIZE)
        end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end and any(low <= start and end <= high for low, high in self._spans):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
