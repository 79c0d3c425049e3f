"""All that the next step depends on, as one value."""

import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from isotrain.checkpoints.format import MANIFEST, Checkpoint
from isotrain.data.cache import cache_folder
from isotrain.engine.engine import Engine
from isotrain.engine.update import Counters, Updater
from isotrain.errors import UserError
from isotrain.memory.spill import sweeping
from isotrain.parallel.files import share_folder
from isotrain.parallel.sharding import local
from isotrain.parallel.world import World
from isotrain.terminal import log

_WEIGHTS, _AVERAGE = "weights/", "ema/"


@dataclass
class State:
    """The place in the data and every random draw follow from the step, so they need no saving."""

    engine: Engine
    updater: Updater
    #: The step, the best validation so far, the totals, and the identity of the data and the frozen weights.
    summary: dict[str, Any]
    #: Frozen weights that came from another run, which may not be there to ask again.
    inherited: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        # Now: after an error in a pass, a sharded model may hold gathered parameters in their place.
        self._parameters = dict(self.engine.model.named_parameters())
        persistent = self.engine.model.state_dict().keys()
        self._buffers = [name for name, _ in self.engine.model.named_buffers() if name in persistent]

    def buffers(self) -> dict[str, Tensor]:
        return {name: self.engine.model.get_buffer(name) for name in self._buffers}

    def tensors(self) -> dict[str, Tensor]:
        updater, fresh = self.updater, not self.engine.config.model.pretrained
        updater.wait_for_state()
        weights: dict[str, Tensor] = {
            name: p for name, p in self._parameters.items() if p.requires_grad or fresh or name in self.inherited
        }
        weights |= self.buffers()
        parts = {_WEIGHTS: weights, "exp_avg/": updater.exp_avg, "exp_avg_sq/": updater.exp_avg_sq}
        parts[_AVERAGE] = updater.average
        return {prefix + name: tensor.detach() for prefix, part in parts.items() for name, tensor in part.items()}

    def scalars(self) -> dict[str, Any]:
        return {
            "config": self.engine.config.model_dump(mode="json"),
            "summary": self.summary,
            "counters": asdict(self.updater.counters),
            "task": self.engine.task.notes(),
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        check_frozen_weights(self.engine, checkpoint)
        self.inherited = set(_weight_names(checkpoint))
        before = self._unexported_sums(checkpoint)
        _load(checkpoint, self.tensors(), self.engine.world)
        if (name := self._first_changed(before)) is not None:
            log.warning(f"The export holds only the adapter, and will lack {name} as model.start_from gave it.")
        self.updater.counters = Counters(**checkpoint.state["counters"])

    def start_from(self, checkpoint: Checkpoint) -> None:
        """Another run's weights, and nothing else of it."""
        before = self._unexported_sums(checkpoint)
        load_weights(self.engine, checkpoint, average=False)
        if (name := self._first_changed(before)) is not None:
            raise UserError(
                f"model.start_from: {checkpoint.path} changes {name}, but this run would export only its adapter. "
                "Export that run, and set model.name to the result."
            )
        self.inherited = set(_weight_names(checkpoint))
        self.updater.reset_average()

    def _unexported_sums(self, checkpoint: Checkpoint) -> dict[str, float]:
        """Of the frozen weights that the checkpoint has, and that an export leaves to the base model."""
        names = set(_weight_names(checkpoint)) - set(self.engine.task.exported_names(self.engine.model))
        frozen = [name for name, p in self._parameters.items() if name in names and not p.requires_grad]
        return self._sums(frozen if self.engine.config.model.lora is not None else [])

    def _sums(self, names: Iterable[str]) -> dict[str, float]:
        with sweeping():
            return {name: local(self._parameters[name]).sum(dtype=torch.float32).item() for name in names}

    def _first_changed(self, before: Mapping[str, float]) -> str | None:
        changed = [name for name, total in self._sums(before).items() if total != before[name]]
        return min(chain.from_iterable(self.engine.world.gather(changed)), default=None)


def check_frozen_weights(engine: Engine, checkpoint: Checkpoint) -> None:
    then, now = checkpoint.state["summary"]["frozen_weights"], engine.frozen_identity
    if checkpoint.config.model.pretrained and then != now:
        raise UserError(
            f"model.name: the frozen weights of {engine.config.model.name} are not those that {checkpoint.path} was "
            f"trained with (their checksum was {then[:12]}, and is {now[:12]})"
        )


def has_average(checkpoint: Checkpoint) -> bool:
    return any(name.startswith(_AVERAGE) for name in checkpoint.shapes)


def load_weights(engine: Engine, checkpoint: Checkpoint, average: bool) -> None:
    """Put a checkpoint's live weights into the model, or their moving average where it has one."""
    own, targets = engine.model.state_dict(), {}
    for name in _weight_names(checkpoint):
        if name not in own:
            raise UserError(f"{checkpoint.path} holds {name}, which this model lacks; export it, and set model.name")
        averaged = average and _AVERAGE + name in checkpoint.shapes
        targets[(_AVERAGE if averaged else _WEIGHTS) + name] = own[name]
    _load(checkpoint, targets, engine.world)


def _weight_names(checkpoint: Checkpoint) -> list[str]:
    return [name.removeprefix(_WEIGHTS) for name in checkpoint.shapes if name.startswith(_WEIGHTS)]


def _load(checkpoint: Checkpoint, targets: Mapping[str, Tensor], world: World) -> None:
    with _within_reach(checkpoint, world) as reachable, sweeping():
        reachable.load(dict(targets), world.patient)


@contextmanager
def _within_reach(checkpoint: Checkpoint, world: World) -> Iterator[Checkpoint]:
    """A host that can't see rank 0's checkpoint borrows a copy."""
    manifest = checkpoint.path / MANIFEST
    original, name = world.on_main(lambda: (manifest.read_bytes(), f"borrowed-{uuid.uuid4().hex}"))
    sees = manifest.is_file() and manifest.read_bytes() == original
    borrowed = cache_folder() / name
    try:
        share_folder(world, checkpoint.path if sees else borrowed)
        yield checkpoint if sees else replace(checkpoint, path=borrowed)
        world.gather(None)
    finally:
        shutil.rmtree(borrowed, ignore_errors=True)
