"""Computes a prefix that samples share, such as a long system prompt, once for each micro-batch.

Which samples meet in a micro-batch depends on the layout. So this is only for models whose result for a token doesn't:
those without dropout, and without statistics of their experts.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from isotrain.data.examples import Group
from isotrain.lm.batch import TokenBatch, Tokens, find_sharing, pack, shared_length
from isotrain.lm.network import PackedNetwork

# A shorter prefix saves less than copying its keys and values costs.
_SHORTEST_PREFIX = 32
# What a token of a shared prefix still takes in each later sample, against a computed one: attention's copies of it.
_COST_OF_COPY = 1 / 6
_DROPOUT_SETTINGS = r"(attention_|hidden_|activation_|residual_|embedding_|layer)?drop(out)?"
#: This many examples show whether a data set has such prefixes.
EXAMPLES_TRIED = 64


@dataclass
class PrefixSharing:
    """A task and its examples hold the same one. The examples are listed before there is a model to judge."""

    is_on: bool = False


def suits_model(model: PackedNetwork) -> bool:
    """As far as can be known without weights."""
    if not model.fast or model.experts or model.mixers:
        return False
    if any(isinstance(module, nn.Dropout) and module.p for module in model.modules()):
        return False
    settings = model.network.config.get_text_config().to_dict()
    return not any(value for name, value in settings.items() if re.fullmatch(_DROPOUT_SETTINGS, name))


def suits_data(samples: Sequence[Tokens]) -> bool:
    """Whether it spares a tenth of these samples' tokens."""
    spared = sum(_prefix_length(*pair) for pair in pairwise(samples[position] for position in _sorted(samples)))
    return spared > sum(len(sample.ids) for sample in samples) / 10


def group_by_prefix(samples: Sequence[Tokens], max_tokens: float, max_samples: float) -> list[Group]:
    """In sorted order, each sample has its longest prefix in common with its neighbour."""
    groups: list[Group] = []
    for position in _sorted(samples):
        length = len(samples[position].ids)
        if groups and len(groups[-1].positions) < max_samples:
            positions, size = groups[-1]
            shared = _prefix_length(samples[positions[-1]], samples[position])
            size += length - shared + math.ceil(_COST_OF_COPY * shared)
            if shared and size <= max_tokens:
                groups[-1] = Group([*positions, position], size)
                continue
        groups.append(Group([position], length))
    return groups


def pack_sharing_prefixes(samples: Sequence[Tokens], keys: Sequence[int]) -> TokenBatch:
    """As `pack`. What a sample has in common with the one before it is computed once."""
    origins = [number if _prefix_length(*pair) else None for number, pair in enumerate(pairwise(samples))]
    return pack(samples, keys)._replace(sharing=find_sharing(samples, [None, *origins]))


def _sorted(samples: Sequence[Tokens]) -> list[int]:
    return sorted(range(len(samples)), key=lambda position: samples[position].ids.tobytes())


def _prefix_length(first: Tokens, other: Tokens) -> int:
    length = shared_length(first, other)
    return length if length >= _SHORTEST_PREFIX else 0
