"""The processes of a run, and the small things that they tell each other. One process alone needs no group."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from isotrain.config import Config
from isotrain.errors import TrainingError, UserError
from isotrain.parallel.layout import check_layout, under_torchrun

T = TypeVar("T")

# For waits on work that may take any time, such as tokenising or exporting. A dead rank still ends them at once.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    #: All ranks, on the host, without a timeout to speak of.
    patient: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place, on the device."""
        if self.size > 1:
            with record_function("communication"):
                dist.all_reduce(tensor)
        return tensor

    def most(self, *values: int) -> list[int]:
        """The largest of each value over all ranks."""
        tensor = torch.tensor(values, dtype=torch.int64)
        if self.size > 1:
            with record_function("communication"):
                dist.all_reduce(tensor, dist.ReduceOp.MAX, self.patient)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.patient)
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

    def for_another_thread(self) -> "World":
        """The same ranks on a group of their own: two threads can't share one."""
        patient = _patient_group(dist.group.WORLD, "background") if self.size > 1 else None
        return World(self.rank, self.size, self.local_rank, self.local_size, patient)


def uses_gpu(config: Config) -> bool:
    if config.runtime.device == "cuda" and not torch.cuda.is_available():
        raise UserError("runtime.device: cuda was asked for, but PyTorch sees no GPU")
    return config.runtime.device != "cpu" and torch.cuda.is_available()


def own_device(config: Config) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if uses_gpu(config) else torch.device("cpu")


@cache
def job_store() -> Any:
    """torchrun's key-value store. It outlives restarts, so each attempt has keys of its own."""
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(minutes=30)))
    return dist.PrefixStore(f"isotrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


@cache
def _patient_group(default_group: object, purpose: str) -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def join_world(config: Config) -> World:
    """The ranks that torchrun started, those of a process group that the caller made, or this process alone."""
    if not dist.is_initialized() and under_torchrun():
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        gpu = None
        if uses_gpu(config):
            local_rank, gpus = int(os.environ.get("LOCAL_RANK", rank)), torch.cuda.device_count()
            if local_rank >= gpus:
                raise UserError(f"this host has {gpus} GPUs; start no more processes, or set runtime.device=cpu")
            gpu = torch.device("cuda", local_rank)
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
        world = World(rank, size, local_rank, local_size, _patient_group(dist.group.WORLD, "control"))
    per_host = sorted(set(world.gather(world.local_size)))
    if config.parallel.hybrid is True and len(per_host) > 1:
        raise UserError(f"parallel.hybrid: the hosts run different numbers of processes ({per_host}); give a number")
    check_layout(config.parallel, world.size, world.local_size)
    return world
