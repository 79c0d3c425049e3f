"""Chooses each reply's next token, with noise that is a hash of the reply's key and the position.

A token is the maximum of the log-probabilities plus Gumbel noise. Rounding then changes it only in a near tie of the
two best, where a walk along the cumulative sum would add up the rounding of the whole vocabulary. To hash less, a block
of the vocabulary is drawn first, and then a token in it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.randomness.masks import uniform_by_keys


@dataclass(frozen=True)
class Sampling:
    """At temperature 0, the likeliest token is taken. The model's own generation config has no say."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


class Choice(NamedTuple):
    """Each is [replies]."""

    token: Tensor
    logprob: Tensor
    entropy: Tensor


def key_words(keys: Sequence[int]) -> Tensor:
    """[replies, 2]: each key as two int32."""
    return torch.tensor([key % 2**63 for key in keys], dtype=torch.int64).view(torch.int32).view(-1, 2)


def choose(logits: Tensor, sampling: Sampling, keys: Tensor, position: Tensor) -> Choice:
    """`logits` is [replies, vocabulary] in fp32, and `keys` are from `key_words`. It never waits for a GPU."""
    shifted = logits - logits.amax(-1, keepdim=True)
    if sampling.temperature not in (0, 1):
        shifted /= sampling.temperature
    weights = shifted.clamp_(min=-1e30).exp()  # some models forbid tokens with -inf
    totals = weights.sum(-1)
    entropy = totals.log() - (weights * shifted).sum(-1) / totals
    token = draw(_truncated(weights, sampling), keys, position) if sampling.temperature else logits.argmax(-1)
    return Choice(token, shifted.gather(1, token[:, None])[:, 0] - totals.log(), entropy)


def _truncated(weights: Tensor, sampling: Sampling) -> Tensor:
    """As in transformers, top-p counts the mass that top-k has left. Tokens that tie with the last one stay."""
    if sampling.top_k is None and sampling.top_p == 1:
        return weights
    # Sorting takes several times the memory of what is sorted.
    smallest_kept = torch.cat([_smallest_kept(some, sampling) for some in weights.chunk(4)])
    return weights.masked_fill(weights < smallest_kept, 0)


def _smallest_kept(weights: Tensor, sampling: Sampling) -> Tensor:
    vocabulary = weights.shape[-1]
    largest = weights.topk(min(sampling.top_k or vocabulary, vocabulary)).values
    if sampling.top_p == 1:
        return largest.amin(-1, keepdim=True)
    running = largest.cumsum(-1, dtype=torch.float64)
    return largest.gather(1, (running < sampling.top_p * running[:, -1:]).sum(-1, keepdim=True))


def draw(weights: Tensor, keys: Tensor, position: Tensor) -> Tensor:
    """A token for each key. `weights` are probabilities up to a factor, with a row for each key or one for all."""
    rows, vocabulary = weights.shape
    size = math.isqrt(vocabulary - 1) + 1
    blocks = F.pad(weights, (0, size * size - vocabulary)).view(rows, size, size)
    # The largest weight over exponential noise is the largest log-weight plus Gumbel noise.
    noise = -uniform_by_keys(keys[:, 0], keys[:, 1], position, 2 * size).log()
    block = (blocks.sum(-1) / noise[:, :size]).argmax(-1)
    own = blocks.expand(len(keys), -1, -1).gather(1, block[:, None, None].expand(-1, 1, size))[:, 0]
    return block * size + (own / noise[:, size:]).argmax(-1)
