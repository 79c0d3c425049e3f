"""Tuning that only CPUs need. The rest of isotrain uses these names, and none of the modules behind them."""

from isotrain.cpu.attention import LONGEST_WITH_KEPT_WEIGHTS, causal_attention, is_faster_attention, shortest_attention
from isotrain.cpu.few_rows import few_row_matmuls
from isotrain.cpu.fsdp import tune_sharded_unit
from isotrain.cpu.onednn import matmul_tuning

__all__ = [
    "LONGEST_WITH_KEPT_WEIGHTS",
    "causal_attention",
    "few_row_matmuls",
    "is_faster_attention",
    "matmul_tuning",
    "shortest_attention",
    "tune_sharded_unit",
]
