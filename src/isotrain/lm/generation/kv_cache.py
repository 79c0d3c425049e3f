"""The keys and values of a batch that is being decoded. A prompt's are kept once, for all of its replies.

transformers' caches hold a prompt once for each reply, and are copied whole at each token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain.lm.generation.cached_attention import CachedLayer, Rows, attend
from isotrain.lm.packing import AttentionOptions


@dataclass(frozen=True)
class _Prefill:
    """For each token of the prompts that are passing through the model: its prompt, and its position there."""

    prompts: Tensor
    positions: Tensor


class KVCache:
    """Each row is one unfinished reply. Layers are told apart by the order of their calls."""

    def __init__(
        self, prompt_lengths: Sequence[int], owners: NDArray[np.intp], max_new_tokens: int, device: torch.device
    ) -> None:
        """`owners` has the number of each reply's prompt."""
        self._prompt_lengths, self._max_new_tokens, self._device = list(prompt_lengths), max_new_tokens, device
        self._layers: list[CachedLayer] = []
        self._calls = 0
        self._prefill: _Prefill | None = None
        lengths = torch.tensor(self._prompt_lengths).to(device, non_blocking=True)
        self.rows = Rows(owners, lengths, position=torch.zeros(1, dtype=torch.long, device=device))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self._layers for tensor in layer)

    def start_prefill(self, prompts: range, positions: Tensor) -> None:
        lengths = [self._prompt_lengths[prompt] for prompt in prompts]
        owners = torch.from_numpy(np.repeat(prompts, lengths)).to(self._device, non_blocking=True)
        self._calls, self._prefill = 0, _Prefill(owners, positions)

    def start_token(self) -> None:
        self._calls, self._prefill = 0, None

    def visit(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, options: AttentionOptions
    ) -> Tensor | None:
        """Keeps a layer's new keys and values, [tokens, heads, dim]. Unless they are a prompt's, it also attends."""
        if self._calls == len(self._layers):
            self._layers.append(self._allocate(key, value))
        layer = self._layers[self._calls]
        self._calls += 1
        if self._prefill is not None:
            layer.prompt_keys[self._prefill.prompts, :, self._prefill.positions] = key
            layer.prompt_values[self._prefill.prompts, :, self._prefill.positions] = value
            return None
        layer.reply_keys[: len(key)].index_copy_(2, self.rows.position, key[:, :, None])
        layer.reply_values[: len(key)].index_copy_(2, self.rows.position, value[:, :, None])
        return attend(query, layer, self.rows, window, options)

    def _allocate(self, key: Tensor, value: Tensor) -> CachedLayer:
        prompts, longest = len(self._prompt_lengths), max(self._prompt_lengths)
        of_prompts = (x.new_zeros(prompts, x.shape[1], longest, x.shape[2]) for x in (key, value))
        of_replies = (x.new_empty(len(self.rows), x.shape[1], self._max_new_tokens, x.shape[2]) for x in (key, value))
        return CachedLayer(*of_prompts, *of_replies)

    def keep(self, alive: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Drops the other rows, and returns the old number of each new row. Only the last rows move, into the gaps."""
        count, written = int(alive.sum()), self.rows.written
        gaps, moved = np.flatnonzero(~alive[:count]), count + np.flatnonzero(alive[count:])
        if len(gaps) and written:
            targets, sources = (torch.from_numpy(each).to(self._device, non_blocking=True) for each in (gaps, moved))
            for layer in self._layers:
                for tensor in (layer.reply_keys, layer.reply_values):
                    tensor[targets, :, :written] = tensor[sources, :, :written]
        order = np.arange(count)
        order[gaps] = moved
        self.rows = Rows(self.rows.host_owners[order], self.rows.prompt_lengths, self.rows.position, written)
        return order


def chunks_of_prompts(lengths: Sequence[int], max_tokens: int) -> list[range]:
    """Runs of prompts with up to `max_tokens` in all, or single ones."""
    starts, totals = [0], list(accumulate(lengths, initial=0))
    for number in range(1, len(lengths)):
        if totals[number + 1] - totals[starts[-1]] > max_tokens:
            starts.append(number)
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(lengths)], strict=True)]
