"""How much memory this process has needed, and how much more it could have."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from isotrain.errors import TrainingError

GPU_CONTEXT_BYTES = 2**29
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def peak_bytes(device: torch.device) -> int:
    """The peak so far: what CUDA's allocator handed out on a GPU, and resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would include the peak of the process that started this one
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def limit_gpu(device: torch.device, cap: int) -> None:
    """Going over the cap is then an error here, and not for whoever shares the GPU."""
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, (cap - GPU_CONTEXT_BYTES) / total)), device)


def free_host_bytes(processes: int = 1) -> int:
    """This process's share of the free memory, within the job's limit, if `processes` like it run on the host."""
    free = psutil.virtual_memory().available // processes
    for path in _limit_files():
        with suppress(OSError, ValueError):  # no such file, or "max"
            free = min(free, int(path.read_text()) // processes - resident_bytes())
    return free


def _limit_files() -> Iterator[Path]:
    """Of this process's cgroup and those above it: Slurm limits the job's, and a container the topmost."""
    groups = {"": Path(), "memory": Path()}  # by controller: version 2 names none
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), Path(group.lstrip("/")))
    for controller, name in [("", "memory.max"), ("memory", "memory.limit_in_bytes")]:
        for folder in (groups[controller], *groups[controller].parents):
            yield _CGROUP_ROOT / controller / folder / name


@contextmanager
def explaining_oom(micro_batch_tokens: int, compiled: bool) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
            raise
        uncompiled = " If a block failed to compile, runtime.compile=false plans for that."
        raise TrainingError(
            "out of memory. These save memory without changing what is learnt: a lower memory.cap, "
            f"a lower runtime.micro_batch_tokens (now {micro_batch_tokens}), memory.recompute=true "
            "(gradient checkpointing), memory.offload=disk, or more processes with parallel.zero=3. "
            "These change it: a lower data.max_length, or model.lora." + (uncompiled if compiled else "")
        ) from error
