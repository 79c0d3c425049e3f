"""The plan: every choice about how a run is carried out, with no `auto` left. It is made once, and never changes."""

import sys
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import torch

from isotrain.config.sections import Precision, TaskConfig
from isotrain.engine import hardware
from isotrain.parallel.gpus import local_device
from isotrain.parallel.world import World

C = TypeVar("C", bound=TaskConfig)
Tier = Literal["none", "cpu", "disk"]

#: As a count of blocks or of parts.
ALL = sys.maxsize


class MemoryChoice(NamedTuple):
    """The settings that trade speed for memory."""

    micro_batch_tokens: int
    #: How many blocks use gradient checkpointing.
    recompute: int
    offload: Tier
    #: See `OffloadRules`. "optimizer" stands for all optimizer state, where the model's size isn't known yet.
    offload_parts: int | Literal["optimizer"]


@dataclass(frozen=True)
class Plan:
    device_type: Literal["cpu", "cuda"]
    precision: Precision
    memory: MemoryChoice
    compile: bool = False
    #: Steps between evaluations, beside the one at the end.
    eval_every: int | None = None
    #: Whether there is room for the copy that a checkpoint is written from while training goes on.
    saves_in_background: bool = False
    #: Beyond this resident size between two blocks, the heap gives back what it doesn't use.
    heap_limit: int | None = None
    flops_per_token: float = 0.0
    #: At stage 3: whether there is room to keep all blocks gathered while replies are generated.
    gathers_for_generation: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]

    @classmethod
    def without_forecast(cls, config: TaskConfig, world: World) -> "Plan":
        """What the config asks for, and the usual value for each `auto`. Whether that fits is not checked."""
        device, memory = local_device(config.runtime), config.memory
        tokens = config.runtime.micro_batch_tokens
        if tokens == "auto":
            tokens = hardware.usual_micro_batch_tokens(device.type, world.size)
        recompute = 0 if memory.recompute == "auto" else ALL if memory.recompute is True else int(memory.recompute)
        if memory.offload == "auto" or memory.offload == "none":
            choice = MemoryChoice(tokens, recompute, "none", 0)
        else:
            parts = ALL if memory.offload_parts == "auto" else memory.offload_parts
            choice = MemoryChoice(tokens, recompute, memory.offload, parts)
        precision = world.on_main(lambda: hardware.choose_precision(config.train.precision, device))
        return cls("cuda" if device.type == "cuda" else "cpu", precision, choice, config.runtime.compile is True)

    def written_into(self, config: C) -> C:
        """A copy of the config that asks for exactly this plan. That is what a run records."""
        choice = self.memory
        return config.replace(
            train=config.train.replace(precision=self.precision),
            eval=config.eval.replace(every=self.eval_every),
            memory=config.memory.replace(
                recompute=True if choice.recompute == ALL else choice.recompute,
                offload=choice.offload,
                offload_parts="auto" if choice.offload_parts == ALL else choice.offload_parts,
            ),
            runtime=config.runtime.replace(
                device=self.device_type, micro_batch_tokens=choice.micro_batch_tokens, compile=self.compile
            ),
        )
