"""Searches the layouts of a number of GPUs for the fastest one that fits.

Tracing each would take minutes. So one trace is scaled to them all, and only the best is traced again.
"""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from isotrain.config.sections import Parallel, TaskConfig
from isotrain.errors import UserError
from isotrain.parallel.layout import Layout, check_layout, divisors
from isotrain.planner.estimates import Estimate, Forecast
from isotrain.planner.search import Planner
from isotrain.planner.skeleton import Skeleton
from isotrain.planner.trace import BytesPair, Footprint
from isotrain.planner.workload import Workload

# The share of a block's activations that lies outside attention and the MLP, and that each tensor rank has whole.
_WHOLE_SHARE = 0.4
# What the output layer's chunk of logits takes on a GPU.
_LOGITS_BYTES = 2**30
# The estimates aren't finer than this, so a layout has to gain as much for each thing that it adds.
_COST_OF_A_FEATURE = 0.02
# The most layouts whose memory settings are searched with success, and that are traced.
_FITTED, _MOST_TRACED = 200, 3
RUNNERS_UP = 4
# The next layout is traced too, if the trace of one makes its step this much longer than the scaled one did.
_CLOSE_ENOUGH = 1.25


class Candidate(NamedTuple):
    parallel: Parallel
    layout: Layout
    #: Without offload, unless it has been traced. If nothing fits, that of the smallest choice.
    estimate: Estimate
    fits: bool

    @property
    def merit(self) -> tuple[bool, float]:
        """Lower is better."""
        if not self.fits:
            return True, self.estimate.peak_bytes
        return False, self.estimate.step_seconds * _handicap(self.layout)


def _handicap(layout: Layout) -> float:
    features = len(layout.split_axes) + (layout.sequence > 1) + (1 < layout.shards < layout.processes) / 2
    return 1 + _COST_OF_A_FEATURE * features


class Search(NamedTuple):
    #: Of the best layout, which is in the planner's config.
    planner: Planner
    forecast: Forecast
    #: The best first.
    others: Sequence[Candidate] = ()
    layout_count: int = 1


def search_layouts(
    config: TaskConfig, fixed: Collection[str], processes: int, make_planner: Callable[[TaskConfig, float], Planner]
) -> Search:
    """The settings of `parallel` that are `fixed` stay as the config has them."""
    plain = config.parallel.replace(tensor=1, experts=1)
    base = make_planner(config.replace(parallel=plain), math.inf)
    if processes == 1:
        return Search(base, base.forecast())
    screening = _Screening(base, config.parallel, fixed)
    candidates, traced = screening.candidates(), dict[Layout, tuple[Planner, Forecast]]()
    for number, scaled in enumerate(candidates[: _MOST_TRACED if candidates[0].fits else 1]):
        most_tokens = 1.5 * scaled.estimate.choice.micro_batch_tokens if scaled.fits else math.inf  # one size larger
        planner = base
        if scaled.parallel != plain:
            planner = make_planner(config.replace(parallel=scaled.parallel), most_tokens)
        forecast = planner.forecast()
        traced[scaled.layout] = planner, forecast
        candidates[number] = scaled._replace(estimate=forecast.estimate, fits=forecast.fits)
        if forecast.fits and forecast.estimate.step_seconds < _CLOSE_ENOUGH * scaled.estimate.step_seconds:
            break
    best = min(candidates[: len(traced)], key=lambda each: each.merit)
    others = sorted((each for each in candidates if each is not best), key=lambda each: each.merit)
    return Search(*traced[best.layout], others, len(screening.layouts))


class _Screening:
    def __init__(self, base: Planner, asked: Parallel, fixed: Collection[str]) -> None:
        self._base, self._machine = base, base.machine
        task, model, processes = base.skeleton.task, base.skeleton.model, base.machine.processes
        in_host = divisors(math.gcd(processes, base.machine.per_host))
        options: dict[str, Sequence[int]] = {
            "zero": [2, 3, 0],
            "hybrid": [False, *(size for size in divisors(processes) if base.machine.per_host <= size < processes)],
            "tensor": task.split_degrees(model, "tensor", in_host),
            "experts": task.split_degrees(model, "experts", divisors(processes)),
            "sequence": task.split_degrees(model, "sequence", divisors(processes)),
        }
        self._most_head_ranks = max(task.split_degrees(model, "sequence", divisors(processes)))
        self._options = options | {key: [getattr(asked, key)] for key in options if key in fixed}
        self._asked, self._has_fixed_sequence = asked, "sequence" in fixed
        self._skeleton = self._split_skeleton()
        self._fastest = base.fastest_choice()
        self._traced = base.workload(self._fastest.micro_batch_tokens)
        self.layouts = self._layouts()
        self._units = cache(self._skeleton.unit_bytes)  # neither the stage nor the sequence group changes them
        self._shares = cache(base.meter.shares)
        self._footprints = cache(self._scaled_footprints)

    def _split_skeleton(self) -> Skeleton:
        """Which parameters are split doesn't depend on the degree, so one skeleton gives the sizes for all."""
        degrees = {axis: max(self._options[axis]) for axis in ("tensor", "experts")}
        base = self._base.skeleton
        if max(degrees.values()) == 1:
            return base
        layout = replace(base.rules.layout, sequence=1, shards=1, **degrees)
        return Skeleton(self._base.task, base.config, replace(base.rules, layout=layout))

    def _layouts(self) -> dict[Layout, Parallel]:
        machine, layouts = self._machine, dict[Layout, Parallel]()
        for values in product(*self._options.values()):
            parallel = self._asked.replace(**dict(zip(self._options, values, strict=True)))
            with suppress(UserError):
                check_layout(parallel, machine.processes, machine.per_host)
                layout = Layout.of(parallel, machine.processes, machine.per_host)
                self._skeleton.check_shards(layout)
                layouts.setdefault(layout, parallel)
        return {layout: parallel for layout, parallel in layouts.items() if self._is_sensible(layout)}

    def candidates(self) -> list[Candidate]:
        """The best first. A layout that would be slow even with memory to spare isn't fitted, unless it is plain."""
        layouts, found = self.layouts, list[Candidate]()
        planners = {layout: self._planner(layout) for layout in layouts}
        at_best = {
            layout: planner.memory.step_seconds(self._fastest, planner.workload(self._fastest.micro_batch_tokens))
            * _handicap(layout)
            for layout, planner in planners.items()
        }
        for layout in sorted(layouts, key=at_best.__getitem__):
            merits = [each.merit[1] for each in found if each.fits]
            is_hopeless = len(merits) >= _FITTED or sum(merit < at_best[layout] for merit in merits) > RUNNERS_UP
            if not is_hopeless or _handicap(layout) == 1:
                found.append(Candidate(layouts[layout], layout, *planners[layout].without_offload()))
        return sorted(found, key=lambda each: each.merit)

    def _is_sensible(self, layout: Layout) -> bool:
        """Ranks beyond the number of heads would idle in attention."""
        return (
            self._has_fixed_sequence or layout.sequence == 1 or layout.sequence * layout.tensor <= self._most_head_ranks
        )

    def _planner(self, layout: Layout) -> Planner:
        planner, rules = copy.copy(self._base), replace(self._base.memory.sharding, layout=layout)
        planner.layout, planner.workload = layout, cache(partial(self._workload, layout))
        planner.memory = replace(
            planner.memory,
            sharding=rules,
            units=self._units(replace(rules, layout=replace(layout, sequence=1, stage=0))),
        )
        return planner

    def _workload(self, layout: Layout, micro_batch_tokens: int) -> Workload:
        shares = self._shares(micro_batch_tokens, layout.data, layout.sequence)
        base = self._base.layout
        traced = self._shares(self._fastest.micro_batch_tokens, base.data, base.sequence)
        footprints = self._footprints(shares.largest / traced.largest, layout.tensor)
        return self._traced._replace(
            training=footprints, validation=[], micro_batches=shares.micro_batches, tokens=shares.tokens
        )

    def _scaled_footprints(self, factor: float, tensor: int) -> list[Footprint]:
        """For `factor` times as many tokens. Weights' gradients and the chunk of logits don't grow with them."""
        *blocks, root = self._base.memory.units
        block_gradients = max((block.whole_gradients for block in blocks), default=0)
        in_blocks = factor * (_WHOLE_SHARE + (1 - _WHOLE_SHARE) / tensor)

        def scaled(size: BytesPair, constant: float, by: float) -> BytesPair:
            constant = min(constant, size.sum())
            return np.array([0.0, constant + (size.sum() - constant) * by])

        return [
            replace(
                each,
                saved={name: size * in_blocks for name, size in each.saved.items()},
                outputs={name: size * factor for name, size in each.outputs.items()},
                in_block=scaled(each.in_block, block_gradients + root.whole_gradients, in_blocks),
                after_blocks_forward=scaled(each.after_blocks_forward, root.whole_gradients + _LOGITS_BYTES, factor),
                after_blocks_backward=scaled(each.after_blocks_backward, root.whole_gradients, factor),
            )
            for each in self._traced.training
        ]
