"""Attention of each reply's newest token, over its prompt's keys and its own."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain.kernels import operators, trust
from isotrain.lm.packing import AttentionOptions


class CachedLayer(NamedTuple):
    """[prompts, heads, longest prompt, dim], padded on the right; and [rows, heads, max_new_tokens, dim]."""

    prompt_keys: Tensor
    prompt_values: Tensor
    reply_keys: Tensor
    reply_values: Tensor


@dataclass
class Rows:
    """The replies that are being written. All are at the same position."""

    #: [rows]: the number of each one's prompt.
    host_owners: NDArray[np.intp]
    prompt_lengths: Tensor
    #: How many tokens of each reply are in the cache, before the newest: as a tensor of one element, and on the host.
    position: Tensor
    written: int = 0
    #: Whether attention has read `written`. If so, a CUDA graph of one token would be wrong for the next.
    reads_host: bool = False
    _grids: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _masks: dict[int | None, tuple[int, Tensor]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.host_owners)

    def _to_device(self, array: NDArray[np.intp]) -> Tensor:
        return torch.from_numpy(array).to(self.position.device, non_blocking=True)

    @cached_property
    def owners(self) -> Tensor:
        return self._to_device(self.host_owners)

    def grid(self, heads: int) -> tuple[Tensor, Tensor]:
        """Indices from [rows, heads] to [prompts, heads, most replies], with row 0 in the gaps; and back again."""
        if heads not in self._grids:
            columns, counts = np.empty(len(self), np.intp), np.zeros(len(self.prompt_lengths), np.intp)
            for row, owner in enumerate(self.host_owners):
                columns[row] = counts[owner]
                counts[owner] += 1
            by_prompt = np.zeros((len(counts), heads, counts.max()), np.intp)
            by_prompt[self.host_owners, :, columns] = np.arange(len(self) * heads).reshape(-1, heads)
            by_row = np.arange(by_prompt.size).reshape(by_prompt.shape)[self.host_owners, :, columns]
            self._grids[heads] = self._to_device(by_prompt.flatten()), self._to_device(by_row.flatten())
        return self._grids[heads]

    def hidden_keys(self, longest_prompt: int, window: int | None) -> Tensor:
        """[rows, 1, 1, the prompt's keys and then the reply's]. All layers with this window share it."""
        if window not in self._masks or self._masks[window][0] != self.written:
            lengths, device = self.prompt_lengths[self.owners, None], self.position.device
            in_prompt, in_reply = (torch.arange(count, device=device) for count in (longest_prompt, self.written + 1))
            positions = torch.cat([in_prompt.expand(len(self), -1), lengths + in_reply], dim=1)
            hidden = torch.nn.functional.pad(in_prompt >= lengths, (0, len(in_reply)))
            if window is not None:
                hidden |= lengths + self.written - positions >= window
            self._masks[window] = self.written, hidden[:, None, None]
        return self._masks[window][1]


def attend(query: Tensor, layer: CachedLayer, rows: Rows, window: int | None, options: AttentionOptions) -> Tensor:
    """[rows, heads, dim]. The newest token's key and value are in the cache already."""
    heads, dim = query.shape[1:]
    suits = query.is_cuda and query.dtype != torch.float32 and dim == layer.reply_values.shape[-1] and dim <= 256
    if suits and trust.has_ampere_features():
        features = options.softcap is not None, options.sinks is not None
        if trust.passes("decoding", _check_kernel, query.dtype, heads, layer.reply_keys.shape[1], dim, *features):
            return _in_triton(query, layer, rows, window, options)
    rows.reads_host = True
    with torch.autocast(query.device.type, enabled=False):
        return _in_matmuls(query, layer, rows, window, options)


def _in_triton(query: Tensor, layer: CachedLayer, rows: Rows, window: int | None, options: AttentionOptions) -> Tensor:
    where = rows.owners, rows.prompt_lengths, rows.position
    return operators.decoding_attention(query, *layer, *where, options.sinks, window, options.scale, options.softcap)


def _in_matmuls(query: Tensor, layer: CachedLayer, rows: Rows, window: int | None, options: AttentionOptions) -> Tensor:
    """A prompt's keys are read once for all its replies. Scores are in fp32, since some models' overflow 16 bits."""
    count, key_heads, longest_prompt = len(rows), *layer.prompt_keys.shape[1:3]
    keys, values = (x[:count, :, : rows.written + 1] for x in (layer.reply_keys, layer.reply_values))
    to_prompts, to_rows = rows.grid(key_heads)

    def times_prompt(by_row: Tensor, by_prompt: Tensor) -> Tensor:
        """[rows, key heads, n, k] times [prompts, key heads, k, m]."""
        left = by_row.flatten(0, 1).index_select(0, to_prompts).view(len(by_prompt) * key_heads, -1, by_row.shape[3])
        product = torch.bmm(left, by_prompt.flatten(0, 1)).view(len(to_prompts), -1)
        return product.index_select(0, to_rows).view(*by_row.shape[:3], -1)

    queries = (query.float() * options.scale).unflatten(1, (key_heads, -1))
    scores = torch.cat([times_prompt(queries, layer.prompt_keys.float().mT), queries @ keys.float().mT], dim=-1)
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores.masked_fill_(rows.hidden_keys(longest_prompt, window), -torch.inf)
    if options.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = options.sinks.float().view(1, key_heads, -1, 1).expand(count, -1, -1, -1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    of_prompt, of_reply = weights.to(values.dtype).tensor_split([longest_prompt], dim=-1)
    return (times_prompt(of_prompt, layer.prompt_values) + of_reply @ values).flatten(1, 2)


def _check_kernel(dtype: torch.dtype, heads: int, key_heads: int, dim: int, capped: bool, has_sinks: bool) -> None:
    """Prompts and replies span several tiles, and the window ends inside a prompt."""
    shapes = [(2, key_heads, 150, dim)] * 2 + [(3, key_heads, 80, dim)] * 2
    layer = CachedLayer(*(trust.sample_values(*shape, seed=seed).to(dtype) for seed, shape in enumerate(shapes)))
    query, sinks = trust.sample_values(3, heads, dim, seed=4).to(dtype), trust.sample_values(heads, seed=5)
    rows = Rows(np.array([1, 0, 1]), torch.tensor([3, 150]).cuda(), torch.tensor([70]).cuda(), written=70)
    options = AttentionOptions(dim**-0.5, 2.0 if capped else None, sinks=sinks if has_sinks else None)
    for window in (None, 100):
        expected = _in_matmuls(query.float(), CachedLayer(*(x.float() for x in layer)), rows, window, options)
        trust.require_close(_in_triton(query, layer, rows, window, options), expected, 4 * torch.finfo(dtype).eps)
