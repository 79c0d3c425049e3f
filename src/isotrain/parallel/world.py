"""The processes of a run, and the small things that they tell each other. One process alone needs no group."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from isotrain.config.sections import TaskConfig
from isotrain.errors import TrainingError, UserError
from isotrain.parallel.gpus import uses_gpu
from isotrain.parallel.layout import check_layout, under_torchrun

T = TypeVar("T")

# For waits on work that may take any time, such as tokenising or exporting. A dead rank still ends them at once.
_LONG_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    #: A gloo group of all ranks, with a very long timeout.
    cpu_group: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place, on the device."""
        if self.size > 1:
            with record_function("communication"):
                dist.all_reduce(tensor)
        return tensor

    def all_equal(self, number: int) -> bool:
        largest, negated_smallest = self.all_reduce_max(number, -number)
        return largest == -negated_smallest

    def all_reduce_max(self, *values: int) -> list[int]:
        """The largest of each value over all ranks."""
        tensor = torch.tensor(values, dtype=torch.int64)
        if self.size > 1:
            with record_function("communication"):
                dist.all_reduce(tensor, dist.ReduceOp.MAX, self.cpu_group)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.cpu_group)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank does `work` and gets all the results. An error of ours on one rank is raised on all."""
        if self.size == 1:
            return [work()]
        outcome: T | Exception
        try:
            outcome = work()
        except (UserError, TrainingError) as error:
            outcome = error
        results = []
        for each in self.gather(outcome):
            if isinstance(each, Exception):
                raise each
            results.append(each)
        return results

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 does `work`, for as long as it takes, and all get the result."""
        result: Any = self.each(lambda: work() if self.is_main else None)[0]
        return result

    def first_on_each_host(self, work: Callable[[], T]) -> T:
        """Every rank's own result of `work`. A host's first rank goes first, so that the others find it cached."""
        results: list[T] = []
        self.each(lambda: results.append(work()) if self.local_rank == 0 else None)
        self.each(lambda: None if results else results.append(work()))
        return results[0]

    def all_arrive(self, seconds: float) -> bool:
        """Whether every rank calls this in time. If not, the group is of no more use."""
        if self.size == 1:
            return True
        try:
            return dist.barrier(self.cpu_group, async_op=True).wait(timedelta(seconds=seconds))
        except RuntimeError:
            return False

    def for_another_thread(self) -> "World":
        """The same ranks on a group of their own: two threads can't share one."""
        cpu_group = _cpu_group(dist.group.WORLD, "background") if self.size > 1 else None
        return World(self.rank, self.size, self.local_rank, self.local_size, cpu_group)


@cache
def job_store() -> Any:
    """torchrun's key-value store. It outlives restarts, so each attempt has keys of its own."""
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(minutes=30)))
    return dist.PrefixStore(f"isotrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


@cache
def _cpu_group(default_group: object, purpose: str) -> Any:
    return dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT)


def _claim_gpu(local_rank: int) -> torch.device:
    """Some launchers show each process all of a host's GPUs, and others show it only its own."""
    advice = "start no more processes, or set runtime.device=cpu"
    if (gpus := torch.cuda.device_count()) > 1:
        if local_rank >= gpus:
            raise UserError(f"this host has {gpus} GPUs; {advice}")
        return torch.device("cuda", local_rank)
    # Under cgroups each process knows its GPU as number 0, and MIG slices may have the UUID of their card.
    uuid = getattr(torch.cuda.get_device_properties(0), "uuid", None)
    identity = f"{socket.gethostname()}/{os.environ.get('CUDA_VISIBLE_DEVICES')}/{uuid}"
    if job_store().add(f"gpu/{identity}", 1) > 1:
        raise UserError(f"several processes on this host see the same single GPU; {advice}")
    return torch.device("cuda", 0)


def join_world(config: TaskConfig) -> World:
    """The ranks that torchrun started, those of a process group that the caller made, or this process alone."""
    if not dist.is_initialized() and under_torchrun():
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        gpu = None
        if uses_gpu(config.runtime):
            gpu = _claim_gpu(int(os.environ.get("LOCAL_RANK", rank)))
            torch.cuda.set_device(gpu)
        # Ranks finish their imports at different times, and that is no collective's fault.
        job_store().set(f"arrived/{rank}", "")
        job_store().wait([f"arrived/{other}" for other in range(size)])
        timeout = timedelta(seconds=config.parallel.timeout)
        backend = "nccl" if gpu else "gloo"
        dist.init_process_group(backend, store=job_store(), rank=rank, world_size=size, timeout=timeout, device_id=gpu)
    world = World()
    if dist.is_initialized() and (size := dist.get_world_size()) > 1:
        rank, local_size = dist.get_rank(), int(os.environ.get("LOCAL_WORLD_SIZE", size))
        local_rank = int(os.environ.get("LOCAL_RANK", rank % local_size))
        world = World(rank, size, local_rank, local_size, _cpu_group(dist.group.WORLD, "control"))
    per_host = sorted(set(world.gather(world.local_size)))
    if config.parallel.hybrid is True and len(per_host) > 1:
        raise UserError(f"parallel.hybrid: the hosts run different numbers of processes ({per_host}); give a number")
    check_layout(config.parallel, world.size, world.local_size)
    return world
