"""How every frozen encoder runs: in plain fp32, on a stream of its own, and in batches on a GPU."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from isotrain.config import Config, bytes_of
from isotrain.parallel.world import uses_gpu

# More than this makes an fp32 encoder no faster.
_BATCH_BYTES = 2 * 2**30
_SHARE_OF_CAP = 1 / 8


class EncoderDevice:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream: Any = None

    def place(self, network: nn.Module) -> Any:
        network = network.to(self.device, torch.float32).eval()
        if self.device.type == "cuda":
            # cuDNN would round convolutions to TF32, and features would depend on when they were made. The setting
            # is the whole process's, and encoders may run beside training, so it is never turned back on.
            torch.backends.cudnn.allow_tf32 = False
            self._stream = self._stream or torch.cuda.Stream(self.device)
            self._stream.wait_stream(torch.cuda.current_stream(self.device))  # for the weights
        return network

    @contextmanager
    def running(self) -> Iterator[None]:
        """Copy inputs and results inside this too: a copy waits for all the work on its stream."""
        stream = nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        with stream, torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield


def batch_bytes(config: Config) -> int:
    """The memory for the activations of a batch. A CPU gets none: there, a batch would change a result's last bits."""
    if not uses_gpu(config):
        return 0
    cap = bytes_of(config.memory.cap)
    return _BATCH_BYTES if cap is None else min(_BATCH_BYTES, int(cap * _SHARE_OF_CAP))


def batches(kinds: Sequence[Hashable], costs: Sequence[int], budget: int) -> list[list[int]]:
    """Positions in groups of one kind. Each member counts as much as the group's largest, to which it may be padded.

    A group stays within `budget`, unless it is a single item.
    """
    groups: list[list[int]] = []
    open_groups: dict[Hashable, list[int]] = {}
    for position in sorted(range(len(costs)), key=lambda position: -costs[position]):
        group = open_groups.get(kinds[position])
        if group is None or not budget or (len(group) + 1) * costs[group[0]] > budget:
            group = open_groups[kinds[position]] = []
            groups.append(group)
        group.append(position)
    return groups
