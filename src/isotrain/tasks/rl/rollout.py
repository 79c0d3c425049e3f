"""The replies that one or more steps train on, and the examples that they make."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from isotrain.data.examples import Draw, Examples
from isotrain.lm import TokenBatch, Tokens, pack_groups
from isotrain.randomness.keys import derive
from isotrain.randomness.masks import token_keys
from isotrain.tasks.rl.config import RLMethod
from isotrain.tasks.rl.groups import Group, cut_into_pieces, piece_tokens


@dataclass
class Rollout:
    """All tensors are on the CPU. Tokens lie end to end, group by group."""

    prompt_ids: Tensor
    prompt_lengths: Tensor  # [groups]
    #: [groups, replies]
    lengths: Tensor
    truncated: Tensor
    advantages: Tensor
    loss_weights: Tensor
    #: [reply tokens]: the ids as they were sampled, and their log-probabilities by the sampler.
    ids: Tensor
    sampled_logprobs: Tensor
    #: The same by the training pass before the first update, and by the reference; where they are needed.
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None

    @classmethod
    def of(cls, groups: Sequence[Group]) -> Self:
        """Without advantages yet."""
        replies = [reply for group in groups for reply in group.replies]
        lengths = torch.tensor([len(reply.ids) for reply in replies]).view(len(groups), -1)
        return cls(
            prompt_ids=torch.from_numpy(np.concatenate([group.question.ids for group in groups])),
            prompt_lengths=torch.tensor([len(group.question.ids) for group in groups]),
            lengths=lengths,
            truncated=torch.tensor([reply.truncated for reply in replies]).view_as(lengths),
            advantages=torch.zeros_like(lengths, dtype=torch.float64),
            loss_weights=torch.zeros_like(lengths, dtype=torch.float64),
            ids=torch.from_numpy(np.concatenate([reply.ids for reply in replies])),
            sampled_logprobs=torch.from_numpy(np.concatenate([reply.logprobs for reply in replies])),
        )

    def state_dict(self) -> dict[str, Tensor]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        return cls(**{each.name: state[each.name] for each in fields(cls) if each.name in state})

    def sum_per_reply(self, values: Tensor) -> Tensor:
        sums = [each.sum(dtype=torch.float64) for each in values.split(self.lengths.flatten().tolist())]
        return torch.stack(sums).view_as(self.lengths)


class RolloutBatch(NamedTuple):
    tokens: TokenBatch
    #: [replies]
    advantages: Tensor
    weights: Tensor
    #: [targets]: each one's reply in the batch, and its log-probabilities as `Rollout` has them.
    owners: Tensor
    sampled_logprobs: Tensor
    old_logprobs: Tensor | None
    reference_logprobs: Tensor | None
    #: The count of each example's targets.
    target_counts: list[int]


class RolloutExamples(Examples):
    """An example is a piece of a group: a prompt, which is computed once, with some of its replies."""

    def __init__(self, rollout: Rollout, wanted: NDArray[np.bool_], one_by_one: bool, dropout_key: int) -> None:
        """`wanted` is [groups, replies]."""
        self._rollout, self._dropout_key = rollout, dropout_key
        self._prompts = np.split(rollout.prompt_ids.numpy(), rollout.prompt_lengths.cumsum(0)[:-1].tolist())
        self._lengths: NDArray[np.int64] = rollout.lengths.numpy()
        self._starts = self._lengths.cumsum().reshape(self._lengths.shape) - self._lengths
        self._pieces: list[tuple[int, NDArray[np.intp]]] = []
        for group, prompt in enumerate(self._prompts):
            replies = np.flatnonzero(wanted[group])
            for piece in cut_into_pieces(len(prompt), self._lengths[group, replies].tolist(), one_by_one):
                self._pieces.append((group, replies[piece]))
        self.target_count = int(self._lengths[wanted].sum())

    def __len__(self) -> int:
        return len(self._pieces)

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(
            self._rollout.ids.numpy().tobytes() + self._rollout.advantages.numpy().tobytes()
        )

    def size(self, draw: Draw) -> int:
        """Each reply has its own copy of the prompt's last token, which predicts its first."""
        group, replies = self._pieces[draw.index]
        return len(self._prompts[group]) - 1 + len(replies) + int(self.weight(draw))

    def weight(self, draw: Draw) -> float:
        group, replies = self._pieces[draw.index]
        return float(self._lengths[group, replies].sum())

    def token_places(self, draws: Sequence[Draw]) -> Tensor:
        """Where these examples' targets lie among the rollout's tokens."""
        spans = [(self._starts[reply], self._lengths[reply]) for reply in self._replies(draws)]
        return torch.from_numpy(np.concatenate([np.arange(start, start + length) for start, length in spans]))

    def _replies(self, draws: Sequence[Draw]) -> list[tuple[int, int]]:
        pieces = [self._pieces[draw.index] for draw in draws]
        return [(group, int(reply)) for group, replies in pieces for reply in replies]

    def _sample(self, group: int, reply: int) -> Tokens:
        prompt, start = self._prompts[group], self._starts[group, reply]
        ids = np.concatenate([prompt, self._rollout.ids[start : start + self._lengths[group, reply]].numpy()])
        return Tokens(ids, np.arange(len(ids)) >= len(prompt))

    def _dropout_keys(self, group: int, reply: int) -> Tensor:
        """By the group and the reply, so that they don't depend on how a group is cut."""
        of_prompt = token_keys(derive(self._dropout_key, group), len(self._prompts[group]) - 1)
        of_reply = token_keys(derive(self._dropout_key, group, reply), int(self._lengths[group, reply]) + 1)
        return torch.cat([of_prompt, of_reply])

    def batch(self, draws: Sequence[Draw]) -> RolloutBatch:
        rollout, replies, places = self._rollout, self._replies(draws), self.token_places(draws)
        tokens = pack_groups(
            [[self._sample(*each) for each in self._replies([draw])] for draw in draws], [0] * len(draws)
        )
        by_reply = tuple(torch.tensor(replies).T)
        return RolloutBatch(
            tokens=tokens._replace(dropout_keys=torch.cat([self._dropout_keys(*each) for each in replies])),
            advantages=rollout.advantages[by_reply],
            # The loop divides by the step's targets, and the weights have their own divisor already.
            weights=rollout.loss_weights[by_reply] * self.target_count,
            owners=torch.repeat_interleave(rollout.lengths[by_reply]),
            sampled_logprobs=rollout.sampled_logprobs[places],
            old_logprobs=None if rollout.old_logprobs is None else rollout.old_logprobs[places],
            reference_logprobs=None if rollout.reference_logprobs is None else rollout.reference_logprobs[places],
            target_counts=[int(self.weight(draw)) for draw in draws],
        )


class LargestExamples(RolloutExamples):
    """For the memory forecast, in two buckets. Long replies give a step the most tokens. Short ones put the most
    copies of prompts into a micro-batch, since attention has one for each reply."""

    def __init__(self, prompt_length: int, prompts: int, method: RLMethod, one_by_one: bool) -> None:
        limit, per_piece = method.max_new_tokens, piece_tokens(prompt_length)
        # Pieces of whole groups, where the limit allows those, and as many as hold the step's tokens.
        long = limit if limit > per_piece else max(1, min(limit, per_piece // method.group))
        by_group = [long] * (prompts * math.ceil(limit / long)) + [1] * (prompts if long > 1 else 0)
        lengths = torch.tensor(by_group)[:, None].repeat(1, method.group)
        rollout = _made_up_rollout(prompt_length, lengths, has_reference=bool(method.beta))
        super().__init__(rollout, np.ones(lengths.shape, bool), one_by_one, dropout_key=0)

    def bucket(self, draw: Draw) -> int:
        group, _ = self._pieces[draw.index]
        return int(self._lengths[group, 0])


def _made_up_rollout(prompt_length: int, lengths: Tensor, has_reference: bool) -> Rollout:
    ones, zeros = torch.ones_like(lengths, dtype=torch.float64), torch.zeros(int(lengths.sum()))
    return Rollout(
        prompt_ids=torch.zeros(len(lengths) * prompt_length, dtype=torch.int32),
        prompt_lengths=torch.full((len(lengths),), prompt_length),
        lengths=lengths,
        truncated=ones.bool(),
        advantages=ones,
        loss_weights=ones,
        ids=zeros.int(),
        sampled_logprobs=zeros,
        old_logprobs=zeros,
        reference_logprobs=zeros if has_reference else None,
    )
