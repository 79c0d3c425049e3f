"""Pairs as examples, and their batch. A pair is never split, and its prompt is computed once."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain.caching import content_key
from isotrain.data.cache import Entry
from isotrain.data.examples import Draw, Needs, RowCounts
from isotrain.data.parts import Part
from isotrain.data.reading import Reading
from isotrain.lm.batch import TokenBatch, pack_groups
from isotrain.lm.reward_model import scored_index
from isotrain.lm.token_cache import JoinedEntries, cached_tokens
from isotrain.lm.tokenizing import RowTokenizer
from isotrain.reference import ReferencedExamples
from isotrain.tasks.pairs import tokenizing
from isotrain.tasks.pairs.schemas import PairSchema
from isotrain.tasks.pairs.tokenizing import Pair

_ENCODING_VERSION = 1  # raise it when the same input should give other pairs


class PairBatch(NamedTuple):
    """In [pairs, 2], the first column is for the chosen side and the second for the rejected one."""

    tokens: TokenBatch
    in_reply: Tensor  # [targets]: false for those of a prompt
    slots: Tensor  # [samples]: where each lies in [pairs, 2], flattened
    reply_lengths: Tensor  # [pairs, 2]: 0 for an absent side
    reference: Tensor  # [pairs, 2]: the reference model's log-probability of each reply
    margins: Tensor  # [pairs]
    #: For each sample, the index in `tokens.ids` that a reward model scores.
    scored: list[int]

    def by_side(self, values: Tensor) -> Tensor:
        """From [samples] to [pairs, 2], with 0 for an absent side."""
        return values.new_zeros(self.reply_lengths.numel()).index_copy(0, self.slots, values).view(-1, 2)


class PairExamples(ReferencedExamples):
    """A subclass writes `pair`, and gives the lengths of the sides, of the replies, and of what the sides share."""

    #: Whether the chosen side's prompt is among the targets too.
    learns_prompt = False
    #: Whether the weight of an example is its count of replies, and not 1.
    counts_replies = False
    #: A reward model scores a sample's last token that isn't this one.
    padding_token: int | None = None

    def __init__(self, lengths: NDArray[np.int32], reply_lengths: NDArray[np.int32], shared: NDArray[np.int32]) -> None:
        self.lengths, self.reply_lengths, self.sizes = lengths, reply_lengths, lengths.sum(1) - shared
        self.reference = torch.full((len(lengths), 2), torch.nan, dtype=torch.float64)

    @abstractmethod
    def pair(self, index: int) -> Pair: ...

    def __len__(self) -> int:
        return len(self.lengths)

    def size(self, draw: Draw) -> int:
        return int(self.sizes[draw.index])

    def weight(self, draw: Draw) -> float:
        return float(np.count_nonzero(self.lengths[draw.index])) if self.counts_replies else 1.0

    def batch(self, draws: Sequence[Draw]) -> PairBatch:
        indices = [draw.index for draw in draws]
        pairs = list(map(self.pair, indices))
        groups = [pair.sides for pair in pairs]
        sides = [side for group in groups for side in group]
        if self.learns_prompt:
            for group in groups:
                group[0] = group[0]._replace(targets=np.arange(len(group[0].ids)) > 0)
        tokens = pack_groups(groups, [draw.key for draw in draws])
        in_reply = np.concatenate([side.targets for side in sides])[tokens.host_predictors + 1]
        last = [scored_index(side.ids, self.padding_token) for side in sides]
        return PairBatch(
            tokens=tokens,
            in_reply=torch.from_numpy(in_reply),
            slots=torch.from_numpy(np.flatnonzero(self.lengths[indices])),
            reply_lengths=torch.from_numpy(self.reply_lengths[indices]),
            reference=self.reference[indices],
            margins=torch.tensor([pair.margin for pair in pairs], dtype=torch.float64),
            scored=(tokens.bounds[:-1].numpy() + last).tolist(),
        )


class CachedPairs(PairExamples):
    """Those of one source or of several, one after another."""

    def __init__(
        self,
        reading: Reading,
        sources: Sequence[Mapping[Part, PairSchema]],
        row_tokenizer: RowTokenizer,
        reads_margin: bool,
    ) -> None:
        entries = [_cached(reading, schemas, row_tokenizer, reads_margin) for schemas in sources]
        self._joined = JoinedEntries(entries, reading.weights)
        self.mixture = self._joined.mixture
        lengths, reply_lengths = (
            np.stack([self._joined.column(f"{side}_{name}") for side in ("chosen", "rejected")], axis=1)
            for name in ("length", "targets")
        )
        super().__init__(lengths, reply_lengths, self._joined.column("shared_length"))

    @property
    def rows(self) -> RowCounts:
        return self._joined.rows

    @property
    def digest(self) -> str:
        return content_key([entry.digest for entry in self._joined.entries])

    def pair(self, index: int) -> Pair:
        source, row = self._joined.locate(index)
        entry = self._joined.entries[source]
        pair = tokenizing.read_pair(entry.table, row)
        entry.release()
        return pair

    def fingerprints(self) -> Iterator[int]:
        return self._joined.fingerprints()

    def needs(self) -> Needs:
        return self._joined.needs()


def _cached(
    reading: Reading, schemas: Mapping[Part, PairSchema], row_tokenizer: RowTokenizer, reads_margin: bool
) -> Entry:
    parts = list(schemas)
    kind = schemas[parts[0]].kind

    def prepare(counts: RowCounts) -> Iterator[pa.RecordBatch]:
        texts = reading.parsed(
            parts,
            lambda row, part: tokenizing.mark(row_tokenizer, kind, schemas[part].apply(row, reads_margin)),
            counts,
        )
        pairs = tokenizing.encode(row_tokenizer, kind, texts, counts)
        while group := list(islice(pairs, 1024)):
            yield tokenizing.record_batch(group)

    recipe = ["pairs", _ENCODING_VERSION, reads_margin, [schema.is_labelled for schema in schemas.values()]]
    return cached_tokens(reading, parts, row_tokenizer, tokenizing.SCHEMA, prepare, recipe)
