"""The convolutional and recurrent layers of hybrid models, on packed samples.

They carry state along a row. So each gets the samples as rows of their own, padded on the right, where a causal layer
never looks. That needs no special kernel.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from isotrain.lm.attention import PACKING_ARGUMENT, Unsupported
from isotrain.lm.packing import Packing
from isotrain.randomness.dropout import KeyedDropout

_CLASS_ENDINGS = ("GatedDeltaNet", "ShortConv")
# Their argument for the cache, by model and by version of transformers.
_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
#: What `layer_types` calls the layers that have one.
LAYER_TYPES = ("linear_attention", "conv")


class _Rows(NamedTuple):
    #: For each batch, [samples, width]: the token that each slot holds. Padding repeats a sample's last one.
    batches: list[Tensor]
    #: [tokens]: where each token lies in the batches, flattened and joined.
    slots: Tensor


class Mixer:
    """Stands in for such a layer's `forward`. The probe covers it."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.module, self.is_packed = module, False
        self._name, self._stock_forward = name, module.forward
        self._dropouts = [each for each in module.modules() if isinstance(each, nn.Dropout) and each.p]
        module.forward = self

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
        packing: Packing | None = options.pop(PACKING_ARGUMENT, None)
        if not self.is_packed:
            with self._keyed_dropout(None):
                return self._stock_forward(hidden_states, *args, **options)
        if packing is None:
            raise Unsupported("its convolutional or recurrent layers aren't told where a sample ends")
        if packing.mixers is not None:
            return packing.mixers.run(self._stock_forward, hidden_states[0], packing.lengths)[None]

        hidden, total = hidden_states[0], packing.computed_tokens
        if packing.group is not None:  # each rank computes all positions, and keeps its own
            hidden = packing.group.gather(hidden, total)
        hidden = packing.whole_samples(hidden)
        # Dropout, which LoRA may have, is keyed along one row.
        one_by_one = any(each.training for each in self._dropouts)
        if ("rows", one_by_one) not in packing.cache:
            packing.cache["rows", one_by_one] = _lay_out(packing.lengths, one_by_one, hidden.device)
        rows: _Rows = packing.cache["rows", one_by_one]
        outputs = []
        for tokens in rows.batches:
            batch = hidden.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
            with self._keyed_dropout(packing.dropout_keys[tokens[0]] if one_by_one else None):
                outputs.append(self._stock_forward(batch).flatten(0, 1))
        own = slice(None) if packing.group is None else packing.group.own(total)
        return torch.cat(outputs).index_select(0, packing.without_copies(rows.slots)[own])[None]

    @contextmanager
    def _keyed_dropout(self, keys: Tensor | None) -> Iterator[None]:
        """Each call counts its dropout sites from zero, as the one call of the plain path does."""
        dropout = KeyedDropout.current()
        if dropout is None or not self._dropouts:
            yield
            return
        with dropout.within(self._name), dropout.keyed_by(dropout.row_keys if keys is None else keys, axis=-2):
            yield


class MixerStates:
    """In generation: the layers' states, in a stock cache with a row for each prompt, and then for each reply."""

    def __init__(self, network: Any) -> None:
        self._cache = DynamicCache(config=network.config.get_text_config())

    def run(self, forward: Callable[..., Tensor], hidden: Tensor, lengths: Sequence[int]) -> Tensor:
        """[tokens, width]. Prompts are padded on the left with zeros, which leave a state empty."""
        parameters = inspect.signature(forward).parameters
        cache = {next(name for name in _CACHE_ARGUMENTS if name in parameters): self._cache}
        if max(lengths) == 1:
            return forward(hidden[:, None], **cache)[:, 0]
        batch = pad_sequence(list(hidden.split(list(lengths))), batch_first=True, padding_side="left")
        return torch.cat([row[-length:] for row, length in zip(forward(batch, **cache), lengths, strict=True)])

    def select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)


def _lay_out(lengths: Sequence[int], one_by_one: bool, device: torch.device) -> _Rows:
    """Samples of similar lengths share a batch, so less than half of it is padding."""
    groups: list[list[int]] = []
    for sample in sorted(range(len(lengths)), key=lambda sample: -lengths[sample]):
        if groups and not one_by_one and 2 * lengths[sample] > lengths[groups[-1][0]]:
            groups[-1].append(sample)
        else:
            groups.append([sample])

    starts, batches, first_slots, used = list(accumulate(lengths, initial=0)), [], {}, 0
    for group in groups:
        columns = torch.arange(lengths[group[0]])
        batches.append(torch.stack([starts[sample] + columns.clamp(max=lengths[sample] - 1) for sample in group]))
        for sample in group:
            first_slots[sample], used = used, used + len(columns)
    slots = torch.cat([first_slots[sample] + torch.arange(length) for sample, length in enumerate(lengths)])
    return _Rows([each.to(device, non_blocking=True) for each in batches], slots.to(device, non_blocking=True))


def take_mixers(network: Any) -> list[Mixer]:
    return [Mixer(name, each) for name, each in network.named_modules() if type(each).__name__.endswith(_CLASS_ENDINGS)]
