"""What attention has to know about a packed batch, and about the layer that calls it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from isotrain.lm.batch import Sharing
from isotrain.parallel.sequence import SequenceGroup
from isotrain.randomness.dropout import KeyedDropout
from isotrain.randomness.masks import Site

if TYPE_CHECKING:
    from isotrain.lm.generation.kv_cache import KVCache
    from isotrain.lm.mixers import MixerStates


@dataclass
class Packing:
    lengths: list[int]
    bounds: Tensor  # [samples + 1], int32: where each sample starts, and the last one ends
    dropout_keys: Tensor  # [tokens]
    group: SequenceGroup | None = None  # if each of its ranks holds only a shard of the tokens
    window: int | None = None
    sharing: Sharing | None = None
    sees_ahead: Tensor | None = None  # [tokens]: how many later tokens each attends to
    dropout: KeyedDropout | None = field(default_factory=KeyedDropout.current)
    #: Indices and masks that the first layer makes and the others use again.
    cache: dict[Any, Any] = field(default_factory=dict)
    #: In generation: what attention and the recurrent layers keep of earlier tokens.
    kv: "KVCache | None" = None
    mixers: "MixerStates | None" = None

    @classmethod
    def of_single_tokens(cls, count: int, kv: "KVCache", mixers: "MixerStates | None") -> "Packing":
        """The newest token of each reply. Only the caches are read."""
        return cls([1] * count, torch.empty(0), torch.empty(0), kv=kv, mixers=mixers)

    def __post_init__(self) -> None:
        self.longest = max(self.lengths)  # compiled code that read the list would be compiled for each of its lengths

    @property
    def computed_tokens(self) -> int:
        return sum(self.lengths) if self.sharing is None else len(self.sharing.computed)

    @property
    def copied(self) -> list[int]:
        """For each sample, how many of its first tokens are copies. A kernel's output for those is never read."""
        return [0] * len(self.lengths) if self.sharing is None else self.sharing.copied.tolist()

    def whole_samples(self, computed: Tensor) -> Tensor:
        """From [computed tokens, ...] to [tokens, ...]: each sample gets its own copy of what it shares."""
        if self.sharing is None:
            return computed
        # The backward pass sums over the copies, and there may be hundreds: too many for 16 bits.
        exact = computed.to(torch.promote_types(computed.dtype, torch.float32)) if computed.requires_grad else computed
        return exact.index_select(0, self.sharing.rows).to(computed.dtype)

    def without_copies(self, whole: Tensor) -> Tensor:
        """The way back."""
        return whole if self.sharing is None else whole.index_select(0, self.sharing.computed)


class AttentionOptions(NamedTuple):
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    site: Site = 0
    #: The number of the first query head, where a sequence group or a tensor group has split the heads.
    first_head: int = 0
    #: [heads]: for each, a score that takes part in the softmax, and has no value.
    sinks: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether torch's fused kernels can compute it."""
        return not self.dropout and self.softcap is None and self.sinks is None


def visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """For positions in one sample, [queries, keys]."""
    sees = queries[:, None] >= keys
    return sees if window is None else sees & (queries[:, None] - window < keys)
