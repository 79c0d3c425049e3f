"""An estimate of a step's time. It ranks the ways to run, and with a named card it gives `plan` its figures."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from isotrain.engine.plan import Tier
from isotrain.parallel.sharding import ShardingRules
from isotrain.planner.cards import Card
from isotrain.planner.skeleton import UnitBytes
from isotrain.planner.workload import Workload
from isotrain.weights.experts import is_fused_experts

# The share of a card's peak that compiled blocks are assumed to reach, and the factors for other cases.
_UTILISATION, _UNCOMPILED, _WITH_EXPERTS, _IN_FP32 = 0.45, 0.75, 0.6, 0.1
# A micro-batch reads the weights and adds to the gradients. A faster card could train on more tokens in that time.
_OVERHEAD_TOKENS_PER_TERAFLOP = 0.6
# The share of a link's rate that a collective gets, and of the shorter of FSDP's traffic and the computing that the
# longer one doesn't hide.
_LINK_UTILISATION, _NOT_OVERLAPPED = 0.7, 0.2


class Speeds(NamedTuple):
    flops: float
    #: The fixed cost of a micro-batch, in tokens.
    overhead_tokens: int
    offload_bytes_per_second: dict[Tier, float]
    #: In bytes per second, for each rank.
    within_host: float = math.inf
    between_hosts: float = math.inf


#: For a device that we know no more of.
TYPICAL_SPEEDS = {
    "cpu": Speeds(1e11, 60, {"none": math.inf, "cpu": math.inf, "disk": 1e9}),
    "cuda": Speeds(3e14, 600, {"none": math.inf, "cpu": 2e10, "disk": 1.5e9}, 2e11, 2e10),
}


class ModelShape(NamedTuple):
    """What the traffic of activations follows from."""

    width: int
    #: Summed over the layers: how many experts a token goes to.
    expert_choices: int

    @classmethod
    def of(cls, blocks: Sequence[nn.Module]) -> "ModelShape":
        floats = [p for block in blocks[:1] for p in block.parameters() if p.is_floating_point()]
        sizes = Counter(size for parameter in floats for size in parameter.shape if size > 128)
        experts = [module for block in blocks for module in block.modules() if is_fused_experts(module)]
        choices = sum(getattr(module.config, "num_experts_per_tok", None) or 2 for module in experts)
        return cls(max(sizes, key=sizes.__getitem__, default=128), choices)


def card_speeds(card: Card, precision: str, shape: ModelShape, compiled: bool) -> Speeds:
    factors = [(_UNCOMPILED, not compiled), (_WITH_EXPERTS, shape.expert_choices > 0), (_IN_FP32, precision == "fp32")]
    share = _UTILISATION * math.prod(factor for factor, applies in factors if applies)
    return TYPICAL_SPEEDS["cuda"]._replace(
        flops=card.teraflops * 1e12 * share,
        overhead_tokens=round(_OVERHEAD_TOKENS_PER_TERAFLOP * card.teraflops),
        within_host=card.within_host * 1e9 * _LINK_UTILISATION,
        between_hosts=card.between_hosts * 1e9 * _LINK_UTILISATION,
    )


class Traffic(NamedTuple):
    """In bytes for a rank, over all units."""

    blocks: int
    gathering: int
    reducing: int
    gradients: int

    @classmethod
    def of(cls, units: Sequence[UnitBytes]) -> "Traffic":
        reducing = sum(max(0, unit.whole_gradients - unit.gradients) for unit in units)
        return cls(
            len(units) - 1, sum(unit.received for unit in units), reducing, sum(unit.gradients for unit in units)
        )


class StepTimer(NamedTuple):
    speeds: Speeds
    shape: ModelShape
    per_host: int
    flops_per_token: float
    compiled_on_gpu: bool

    def pass_seconds(self, rules: ShardingRules, traffic: Traffic, recompute: int, workload: Workload) -> float:
        """A step's forward and backward passes on its busiest rank, with their collectives."""
        # A recomputed block runs its forward pass twice, and isn't compiled.
        recomputed_share = recompute / max(1, traffic.blocks)
        slowdown = 1 + recomputed_share * (1 if self.compiled_on_gpu else 1 / 3)
        tokens = workload.tokens / rules.layout.tensor + workload.micro_batches * self.speeds.overhead_tokens
        computing = self.flops_per_token * tokens * slowdown / self.speeds.flops
        computing += (2 + recomputed_share) * self._exchange_seconds(rules, traffic.blocks, workload.tokens)
        sharding = self._sharding_seconds(rules, traffic, workload.micro_batches)
        return max(computing, sharding) + _NOT_OVERLAPPED * min(computing, sharding)

    def _rate(self, size: int, stride: int, is_ring: bool) -> float:
        """For ranks that lie `stride` apart. A ring enters a host once, over the links of all its members."""
        if size * stride <= self.per_host:
            return self.speeds.within_host
        members = max(1, self.per_host // stride) if is_ring else 1
        return min(self.speeds.within_host, members * self.speeds.between_hosts)

    def _exchange_seconds(self, rules: ShardingRules, blocks: int, tokens: float) -> float:
        """What one pass waits for activations."""
        layout, states = rules.layout, tokens * self.shape.width * rules.compute_dtype.itemsize

        def seconds(size_in_bytes: float, ranks: int, stride: int, is_ring: bool) -> float:
            return size_in_bytes * (1 - 1 / ranks) / self._rate(ranks, stride, is_ring)

        # A block has two all-reduces, which each move the states twice. A sequence group sends queries, keys, values
        # and outputs. Rows go to their experts and back.
        return (
            seconds(4 * blocks * states, layout.tensor, 1, is_ring=True)
            + seconds(3 * blocks * states / layout.tensor, layout.sequence, layout.tensor, is_ring=False)
            + seconds(2 * self.shape.expert_choices * states / layout.tensor, layout.experts, 1, is_ring=False)
        )

    def _sharding_seconds(self, rules: ShardingRules, traffic: Traffic, micro_batches: int) -> float:
        layout = rules.layout
        gathers = 2 * micro_batches if rules.frees_gathered_block(offloaded=False) else 1
        within_copy = gathers * traffic.gathering + micro_batches * traffic.reducing
        stride = max(layout.tensor, layout.experts)
        seconds = within_copy / self._rate(max(1, layout.shards // stride), stride, is_ring=True)
        copies = layout.processes // layout.shards
        between_copies = 2 * traffic.gradients * (1 - 1 / copies)
        return seconds + between_copies / self._rate(copies, max(stride, layout.shards), is_ring=True)
