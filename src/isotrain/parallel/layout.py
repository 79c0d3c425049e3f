"""The arithmetic of a layout. It needs no torch, so an impossible one is refused before any process starts."""

import math
import os
from dataclasses import dataclass
from typing import Literal

from isotrain.config.sections import Parallel
from isotrain.errors import UserError

#: An axis along which ranks compute with different parts of a weight. FSDP's shards, in contrast, are gathered for use.
SplitAxis = Literal["tensor", "experts"]


@dataclass(frozen=True)
class Layout:
    """The ranks as grids with named axes, and one rank's place in them. Along a last axis, ranks are neighbours.

    Samples lie on (data, sequence, tensor). Weights lie on (replicate, shard), with `tensor` or `experts` as a third
    axis where they are split. Gradients are summed over all ranks, so the grids are independent: 6 ranks can shard in
    pairs, and split samples in threes.
    """

    processes: int = 1
    #: How many ranks share one copy of the model's state.
    shards: int = 1
    sequence: int = 1
    stage: int = 0
    rank: int = 0
    tensor: int = 1
    experts: int = 1

    @classmethod
    def of(cls, settings: Parallel, processes: int, per_host: int, rank: int = 0) -> "Layout":
        if processes == 1:
            return cls()
        shards = _shard_count(settings, processes, per_host)
        return cls(processes, shards, settings.sequence, settings.zero, rank, settings.tensor, settings.experts)

    def weight_axes(self, split: SplitAxis | None = None) -> dict[str, int]:
        """The ranks that split a weight count towards `shards`, and FSDP shards each part over the rest."""
        if split is None:
            return {"replicate": self.processes // self.shards, "shard": self.shards}
        degree = self.tensor if split == "tensor" else self.experts
        sharing = math.lcm(self.shards, degree)
        return {"replicate": self.processes // sharing, "shard": sharing // degree, split: degree}

    @property
    def split_axes(self) -> list[SplitAxis]:
        degrees: dict[SplitAxis, int] = {"tensor": self.tensor, "experts": self.experts}
        return [axis for axis, degree in degrees.items() if degree > 1]

    @property
    def sample_axes(self) -> dict[str, int]:
        return {"data": self.data, "sequence": self.sequence, "tensor": self.tensor}

    @property
    def data(self) -> int:
        """How many groups of ranks get different samples."""
        return self.processes // (self.sequence * self.tensor)

    def coordinates(self, grid: dict[str, int]) -> dict[str, int]:
        """This rank's position along each of the grid's axes."""
        rest, coordinates = self.rank, {}
        for name, size in reversed(grid.items()):
            rest, coordinates[name] = divmod(rest, size)
        return coordinates

    def __str__(self) -> str:
        if self.processes == 1:
            return "1 process"
        text = f"{self.processes} processes at stage {self.stage}"
        if self.stage and self.shards < self.processes:
            text += f" in {self.processes // self.shards} replicas"
        sizes = {"sequence": self.sequence, "tensor": self.tensor, "expert": self.experts}
        if groups := [f"{name} groups of {size}" for name, size in sizes.items() if size > 1]:
            text += f" with {' and '.join(groups)}"
        return text


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _shard_count(settings: Parallel, processes: int, per_host: int) -> int:
    """Over how many ranks the model's state is sharded. It is replicated across such groups."""
    if settings.zero == 0:
        return 1
    if settings.hybrid is True:
        return per_host
    return settings.hybrid or processes


def check_layout(settings: Parallel, processes: int, per_host: int) -> None:
    if settings.hybrid and settings.zero == 0:
        raise UserError("parallel.hybrid: ZeRO stage 0 shards nothing; set parallel.zero to 2 or 3")
    sizes = {"sequence": settings.sequence, "tensor": settings.tensor, "experts": settings.experts}
    for key, size in (sizes | {"hybrid": _shard_count(settings, processes, per_host)}).items():
        if processes % size:
            fewer = processes // size * size
            counts = " or ".join(f"--nproc {count}" for count in (fewer, fewer + size) if count)
            noun = "process" if processes == 1 else "processes"
            raise UserError(
                f"parallel.{key}: groups of {size} don't divide {processes} {noun}. What would work: "
                f"parallel.{key}={', '.join(map(str, divisors(processes)))} as it is, or groups of {size} with {counts}"
            )
    if processes % (together := settings.sequence * settings.tensor):
        raise UserError(
            f"parallel.tensor: with parallel.sequence, {together} ranks share each sample, which doesn't divide "
            f"{processes} processes. What would work: "
            f"parallel.tensor={', '.join(map(str, divisors(processes // settings.sequence)))} as it is, "
            f"or both with --nproc {math.lcm(processes, together)}"
        )


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ
