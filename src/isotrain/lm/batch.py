"""Token sequences, and the packed batch in which they lie end to end without padding."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from isotrain.randomness.keys import derive
from isotrain.randomness.masks import token_keys


class Tokens(NamedTuple):
    """`targets[i]` says that token i is to be predicted, never the first. The last answer starts at `answer_start`."""

    ids: NDArray[np.int32]
    targets: NDArray[np.bool_]
    answer_start: int = 0


class Sharing(NamedTuple):
    """For samples that begin alike, such as replies to one prompt: the fast path computes that beginning once."""

    computed: Tensor  # the indices in the batch's `ids` that the network runs on
    rows: Tensor  # [tokens]: for each, which of those stands for it
    host_rows: NDArray[np.intp]
    copied: NDArray[np.intp]  # [samples]: how many of its first tokens each takes from another


class TokenBatch(NamedTuple):
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sample
    dropout_keys: Tensor  # [tokens]
    predictors: Tensor  # [targets], the indices in `ids` that are followed by a target
    labels: Tensor  # [targets]
    bounds: Tensor  # [samples + 1], where each sample starts, and the last one ends
    lengths: list[int]
    host_predictors: NDArray[np.intp]  # `predictors` again: reading them from a GPU would wait for it
    sharing: Sharing | None = None

    def sum_per_sample(self, values: Tensor) -> Tensor:
        """From [targets, ...] to [samples, ...], such as from tokens' log-probabilities to those of whole replies."""
        owners = torch.bucketize(self.predictors, self.bounds[1:].long(), right=True)
        sums = values.new_zeros(len(self.lengths), *values.shape[1:], dtype=torch.float64)
        return sums.index_add(0, owners, values.double()).to(values.dtype if values.is_floating_point() else torch.long)

    def at(self, indices: Sequence[int] | NDArray[np.intp]) -> "TokenBatch":
        """With these ascending indices of `ids` in the place of `predictors`. Its `labels` then mean nothing."""
        host = np.asarray(indices, dtype=np.intp)
        if (np.diff(host) <= 0).any():
            raise ValueError("the indices of hidden states must be ascending")
        predictors = torch.from_numpy(host).to(self.ids.device, non_blocking=True)
        keeps_order = self.sharing is not None and (np.diff(self.sharing.host_rows[host]) > 0).all()
        return self._replace(predictors=predictors, host_predictors=host, sharing=self.sharing if keeps_order else None)

    def computed(self) -> "TokenBatch":
        """The tokens that the fast path runs on. `lengths` and `bounds` stay those of the whole samples."""
        if self.sharing is None:
            return self
        computed, rows, host_rows, _ = self.sharing
        return self._replace(
            ids=self.ids[computed],
            positions=self.positions[computed],
            dropout_keys=self.dropout_keys[computed],
            predictors=rows[self.predictors],
            host_predictors=host_rows[self.host_predictors],
        )

    def targets_within(self, tokens: slice) -> slice:
        """The targets that this range of tokens predicts. Labels are shifted already, so none is lost at a cut."""
        first, end = self.host_predictors.searchsorted([tokens.start, tokens.stop]).tolist()
        return slice(first, end)

    def samples(self) -> Iterator[tuple[slice, slice]]:
        """For each sample, the range of its tokens and that of its targets."""
        for start, stop in pairwise(accumulate(self.lengths, initial=0)):
            yield slice(start, stop), self.targets_within(slice(start, stop))

    def cut_at(self, indices: Sequence[int]) -> "TokenBatch":
        """With a new sample from each of these indices of `ids`. The token before it still predicts the token there."""
        bounds = sorted({*accumulate(self.lengths, initial=0), *indices})
        lengths = np.diff(bounds)
        positions = torch.from_numpy(np.arange(bounds[-1]) - np.repeat(bounds[:-1], lengths))
        return self._replace(
            positions=positions, bounds=torch.tensor(bounds, dtype=torch.int32), lengths=lengths.tolist(), sharing=None
        )

    def padded_to(self, tokens: int) -> "TokenBatch":
        """With one more sample, which has no targets, if it has fewer tokens than this."""
        if self.sharing is not None and len(self.sharing.computed) < tokens:
            return self._replace(sharing=None).padded_to(tokens)
        missing = tokens - len(self.ids)
        if missing <= 0:
            return self
        return self._replace(
            ids=F.pad(self.ids, (0, missing)),
            positions=F.pad(self.positions, (0, missing)),
            dropout_keys=F.pad(self.dropout_keys, (0, missing)),
            bounds=F.pad(self.bounds, (0, 1), value=tokens),
            lengths=[*self.lengths, missing],
        )


def pack(samples: Sequence[Tokens], keys: Sequence[int]) -> TokenBatch:
    """`keys` seed each sample's dropout. Take them from the draws."""
    lengths = [len(sample.ids) for sample in samples]
    ids = torch.from_numpy(np.concatenate([sample.ids for sample in samples]).astype(np.int64))
    if any(sample.targets[0] for sample in samples):
        raise ValueError("a sample's first token can't be a target, since nothing comes before it")
    targets = np.flatnonzero(np.concatenate([sample.targets for sample in samples]))
    return TokenBatch(
        ids=ids,
        positions=torch.cat([torch.arange(length) for length in lengths]),
        dropout_keys=torch.cat([token_keys(key, length) for key, length in zip(keys, lengths, strict=True)]),
        predictors=torch.from_numpy(targets - 1),
        labels=ids[torch.from_numpy(targets)],
        bounds=torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32),
        lengths=lengths,
        host_predictors=targets - 1,
    )


def shared_length(first: Tokens, other: Tokens) -> int:
    """How many of its first tokens `other` takes from `first`. A token that predicts a target is always its own."""
    own_from = int(other.targets.argmax()) - 1 if other.targets.any() else len(other.ids) - 1
    limit = min(own_from, len(first.ids))
    differences = np.flatnonzero(first.ids[:limit] != other.ids[:limit])
    return int(differences[0]) if len(differences) else limit


def pack_groups(groups: Sequence[Sequence[Tokens]], keys: Sequence[int]) -> TokenBatch:
    """As `pack`, with one key for each group. What a sample has in common with its group's first is computed once."""
    sample_keys = [
        derive(key, n) if n else key for key, group in zip(keys, groups, strict=True) for n in range(len(group))
    ]
    samples = [sample for group in groups for sample in group]
    batch = pack(samples, sample_keys)
    origins: list[int | None] = []
    for group in groups:
        origins += [None] + [len(origins)] * (len(group) - 1)
    sharing = find_sharing(samples, origins)
    if sharing is None:
        return batch
    # The plain path computes each sample whole, and has to find the same dropout masks in what they share.
    return batch._replace(dropout_keys=batch.dropout_keys[sharing.computed][sharing.rows], sharing=sharing)


def find_sharing(samples: Sequence[Tokens], origins: Sequence[int | None]) -> Sharing | None:
    """`origins` names, for each sample, an earlier one to take its beginning from. None if nothing is shared."""
    starts = list(accumulate((len(sample.ids) for sample in samples), initial=0))
    sources, copied = np.arange(starts[-1]), []
    for sample, origin, start in zip(samples, origins, starts, strict=False):
        copied.append(0 if origin is None else shared_length(samples[origin], sample))
        if origin is not None:
            sources[start : start + copied[-1]] = sources[starts[origin] : starts[origin] + copied[-1]]
    if not any(copied):
        return None
    computed, rows = np.unique(sources, return_inverse=True)
    return Sharing(torch.from_numpy(computed), torch.from_numpy(rows), rows, np.array(copied))
