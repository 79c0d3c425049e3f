"""Token sequences, and how they lie end to end in a batch with no padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from isotrain.parallel.sequence import SequenceGroup
from isotrain.randomness.masks import token_rows


class Tokens(NamedTuple):
    """`targets[i]` says that token i is to be predicted, never the first. The last answer starts at `answer`."""

    ids: NDArray[np.int32]
    targets: NDArray[np.bool_]
    answer: int


class TokenBatch(NamedTuple):
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sample
    rows: Tensor  # [tokens], the keys of dropout
    predictors: Tensor  # [targets], the places in `ids` that are followed by a target
    labels: Tensor  # [targets]
    bounds: Tensor  # [samples + 1]
    lengths: list[int]
    host_predictors: NDArray[np.intp]  # `predictors` again: reading them from a GPU would wait for it
    itemised: bool = False  # asks for each target's loss beside the sums


def pack(samples: Sequence[Tokens], keys: Sequence[int]) -> TokenBatch:
    lengths = [len(sample.ids) for sample in samples]
    ids = torch.from_numpy(np.concatenate([sample.ids for sample in samples]).astype(np.int64))
    targets = np.flatnonzero(np.concatenate([sample.targets for sample in samples]))
    return TokenBatch(
        ids=ids,
        positions=torch.cat([torch.arange(length) for length in lengths]),
        rows=torch.cat([token_rows(key, length) for key, length in zip(keys, lengths, strict=True)]),
        predictors=torch.from_numpy(targets - 1),
        labels=ids[torch.from_numpy(targets)],
        bounds=torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32),
        lengths=lengths,
        host_predictors=targets - 1,
    )


def stretch_of(batch: TokenBatch, group: SequenceGroup) -> tuple[TokenBatch, slice, slice]:
    """The batch, this rank's stretch of its tokens, and the targets that the stretch predicts.

    Targets were shifted before the split, so none is lost at a cut. A batch with fewer tokens than the group has
    ranks gets one more sample, without targets: a model can't run on nothing.
    """
    if (missing := group.size - len(batch.ids)) > 0:
        ids, positions, rows = (F.pad(x, (0, missing)) for x in (batch.ids, batch.positions, batch.rows))
        bounds, lengths = F.pad(batch.bounds, (0, 1), value=group.size), [*batch.lengths, missing]
        batch = batch._replace(ids=ids, positions=positions, rows=rows, bounds=bounds, lengths=lengths)
    own = group.own(len(batch.ids))
    first, end = batch.host_predictors.searchsorted([own.start, own.stop]).tolist()
    return batch, own, slice(first, end)
