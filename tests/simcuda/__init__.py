"""A simulated CUDA device that computes real values on the CPU. Import it before torch, or give pytest
`-p tests.simcuda`.

CUDA's autocast rules, FSDP2, DTensor, checkpoints and torch's own `varlen_attn` run on it as they are. Mixed devices, a
CPU generator, freed storage and a CPU tensor in an NCCL group raise, as on a GPU. It counts kernel launches, waits,
copies and memory (`counting`), and can pose as several cards (`use_card`).

It can't show races between streams, real NCCL, Triton, the limits and rounding of real kernels, fragmentation, or any
speed, and it allows a CPU scalar in any operation. A pass here is not a run on a GPU.
"""

from tests.simcuda import native  # isort: skip  # it has to be loaded before torch
from tests.simcuda import kernels, runtime
from tests.simcuda.cards import use_card
from tests.simcuda.counts import counting, record_event

__all__ = ["counting", "use_card"]

native.install(record_event)
runtime.install()
kernels.install()
