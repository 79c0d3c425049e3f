"""Computes a reference model's values for the examples that a run will use, on all ranks."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isotrain.caching import content_key
from isotrain.data.examples import Draw, Examples
from isotrain.data.order import Order
from isotrain.data.reference_cache import ReferenceCache
from isotrain.engine.engine import Engine
from isotrain.errors import TrainingError, UserError
from isotrain.reference import NeedsReference, ReferencedExamples
from isotrain.task import Task
from isotrain.terminal import counted, log
from isotrain.versions import library_versions

_EXAMPLES_PER_ROUND = 64  # for each rank
_SECONDS_BETWEEN_SAVES = 30


class ReferencePass:
    """For a task without a reference, it has nothing to do."""

    def __init__(self, task: Task, splits: Mapping[str, Examples], uses_cache: bool = True) -> None:
        self._task, self._uses_cache = task, uses_cache
        #: By names such as `train/0`.
        self._examples: dict[str, ReferencedExamples] = {}
        for split, examples in splits.items() if isinstance(task, NeedsReference) else []:
            assert isinstance(task, NeedsReference)
            for number, each in enumerate(task.referenced_examples(examples)):
                each.reference.fill_(torch.nan)
                self._examples[f"{split}/{number}"] = each
        self._wanted = {name: torch.ones(len(each), dtype=torch.bool) for name, each in self._examples.items()}
        self._first_step: Sequence[Draw] = ()
        self._computed, self._seconds = 0, 0.0

    @property
    def values(self) -> dict[str, Tensor]:
        return {name: examples.reference for name, examples in self._examples.items()}

    def summary(self) -> dict[str, Any] | None:
        """None if it has had nothing to do."""
        if not self._computed:
            return None
        assert isinstance(self._task, NeedsReference)
        return {"examples": self._computed, "seconds": self._seconds, "checksum": self._task.reference_checksum}

    def resume(self, summary: Mapping[str, Any] | None) -> None:
        if isinstance(self._task, NeedsReference) and summary is not None:
            self._task.reference_checksum = summary["checksum"]

    def limit_training(self, order: Order, steps: int, shown: int = 0) -> None:
        """To the examples that these steps draw, and the first ones, which may be `shown` as samples."""
        names = [name for name in self._examples if name.startswith("train/")]
        if not names:
            return
        self._first_step = order.draws(1)
        wanted = {*range(min(shown, order.count))}
        for step in range(1, steps + 1):
            wanted.update(draw.index for draw in order.draws(step))
            if len(wanted) == order.count:
                return
        mask = torch.zeros(order.count, dtype=torch.bool).index_fill_(0, torch.tensor(list(wanted)), True)
        self._wanted |= dict.fromkeys(names, mask)

    def _missing(self, name: str) -> list[int]:
        return (self._wanted[name] & self._examples[name].reference.isnan().any(1)).nonzero()[:, 0].tolist()

    @property
    def is_needed(self) -> bool:
        return any(map(self._missing, self._examples))

    def run(self, engine: Engine) -> None:
        """`engine` holds the reference. Every rank calls this."""
        if not self.is_needed:
            return
        started, identity = time.perf_counter(), self._checked_identity(engine) if self._uses_cache else None
        for name, examples in self._examples.items():
            if name.startswith("train/"):
                # In the very micro-batches of step 1, and never from the cache: they then round as that step will.
                unknown = examples.reference[[draw.index for draw in self._first_step]].isnan().any()
                self._compute(engine, examples, self._first_step if unknown else [])
            cache = None if identity is None else ReferenceCache(content_key(identity, examples.digest))
            self._fill(engine, name, cache)
        self._seconds = time.perf_counter() - started
        used = sum(int(wanted.sum()) for wanted in self._wanted.values())
        known = max(0, used - self._computed)
        log.info(
            f"The reference scored {self._computed:,} examples in {self._seconds:.1f} s; {known:,} more were reused."
        )

    def _checked_identity(self, engine: Engine) -> str:
        """All that decides the values, beside the examples. The weights must be those that the run has had so far."""
        task, model, plan = self._task, engine.model, engine.plan
        assert isinstance(task, NeedsReference) and isinstance(engine.task, NeedsReference)
        saved = {name for name, _ in model.named_parameters() if task.affects_reference(name)} - engine.unsaved_names
        checksum = content_key(engine.frozen_identity, engine.checksum(saved))
        if task.reference_checksum not in (None, checksum):
            raise UserError(
                "the reference model's weights are not those that the run compared with. Restore the files that "
                "method.reference, or else model.name, model.lora.adapter and model.start_from, had when it started"
            )
        task.reference_checksum = checksum
        others = {name for name, _ in model.named_buffers()}
        if engine.config.model.start_from is not None:  # which may have replaced frozen weights
            others |= engine.unsaved_names
        how = plan.precision, plan.device_type, library_versions()
        return content_key(checksum, engine.checksum(others), engine.task.reference_identity(model), how)

    def _fill(self, engine: Engine, name: str, cache: ReferenceCache | None) -> None:
        world, examples = engine.world, self._examples[name]
        values = examples.reference
        if cache is not None and (known := world.on_main(cache.read)) is not None:
            values.copy_(torch.where(values.isnan(), known, values))
        missing, count, saved_at = self._missing(name), _EXAMPLES_PER_ROUND * world.size, time.monotonic()
        for start in counted(range(0, len(missing), count), "The reference is scoring the examples, round"):
            self._compute(engine, examples, [Draw(index, 0) for index in missing[start : start + count]])
            if cache is not None and world.is_main and time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                cache.add(values)
                saved_at = time.monotonic()
        if cache is not None:
            world.on_main(partial(cache.add, values))

    def _compute(self, engine: Engine, examples: ReferencedExamples, draws: Sequence[Draw]) -> None:
        assert isinstance(engine.task, NeedsReference)
        if not draws:
            return
        values = engine.measure(partial(engine.task.reference_values, engine.model), examples, draws)
        if not values.isfinite().all():
            raise TrainingError(f"The reference model's results are not finite in {engine.plan.precision}.")
        examples.reference[[draw.index for draw in draws]] = values
        self._computed += len(draws)
