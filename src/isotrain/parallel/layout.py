"""The arithmetic of a layout. It needs no torch, so an impossible one is refused before any process starts."""

import os

from isotrain.config import Parallel
from isotrain.errors import UserError


def _divisors(number: int) -> str:
    return ", ".join(str(each) for each in range(1, number + 1) if number % each == 0)


def shard_count(settings: Parallel, processes: int, per_host: int) -> int:
    """Over how many ranks the model's state is sharded. It is replicated across such groups."""
    if settings.zero == 0:
        return 1
    return per_host if settings.hybrid is True else int(settings.hybrid) or processes


def check_layout(settings: Parallel, processes: int, per_host: int) -> None:
    if settings.hybrid and settings.zero == 0:
        raise UserError("parallel.hybrid: stage 0 shards nothing; set parallel.zero to 2 or 3")
    for key, size in [("sequence", settings.sequence), ("hybrid", shard_count(settings, processes, per_host))]:
        if processes % size:
            fewer = processes // size * size
            counts = " or ".join(f"--nproc {count}" for count in (fewer, fewer + size) if count)
            raise UserError(
                f"parallel.{key}: groups of {size} don't divide {processes} process{'es' * (processes > 1)}. "
                f"What would work: parallel.{key}={_divisors(processes)} as it is, or groups of {size} with {counts}"
            )


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


def describe_layout(settings: Parallel, processes: int, per_host: int) -> str:
    if processes == 1:
        return "1 process"
    shards = shard_count(settings, processes, per_host)
    hybrid = f" in {processes // shards} replicas" if settings.zero and shards < processes else ""
    split = f" with sequence groups of {settings.sequence}" if settings.sequence > 1 else ""
    return f"{processes} processes at stage {settings.zero}{hybrid}{split}"
