"""What generation is asked for, and what it gives back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Prompt(NamedTuple):
    ids: Sequence[int] | NDArray[np.int32]
    #: One entry for each reply: the key that seeds its tokens, and the most tokens that it may have.
    keys: Sequence[int]
    max_new_tokens: Sequence[int]
    #: [positions, width], in the place of the first tokens' own. Only the cached decoder takes them.
    embeddings: Tensor | None = None

    @property
    def longest(self) -> int:
        """Its length with its longest reply."""
        return len(self.ids) + max(self.max_new_tokens)

    def with_replies(self, some: slice) -> "Prompt":
        return self._replace(keys=self.keys[some], max_new_tokens=self.max_new_tokens[some])


class Reply(NamedTuple):
    #: With the stop token, if it has reached one.
    ids: NDArray[np.int32]
    #: For each token. Both are of the whole distribution at the temperature, before top-k and top-p.
    logprobs: NDArray[np.float32]
    entropies: NDArray[np.float32]
    #: It has reached its `max_new_tokens`, and no stop token.
    truncated: bool

    @property
    def without_stop(self) -> list[int]:
        return (self.ids if self.truncated else self.ids[:-1]).tolist()


def cut_replies(
    ids: Tensor, logprobs: Tensor, entropies: Tensor, limits: Sequence[int], stops: Sequence[int]
) -> list[Reply]:
    """From [replies, positions], where whatever follows a reply's end means nothing."""
    replies = []
    columns = ids.int().cpu().numpy(), logprobs.cpu().numpy(), entropies.cpu().numpy()
    for own_ids, own_logprobs, own_entropies, limit in zip(*columns, limits, strict=True):
        stopped_at = np.flatnonzero(np.isin(own_ids[:limit], stops))
        end = stopped_at[0] + 1 if len(stopped_at) else limit
        kept = own_ids[:end].copy(), own_logprobs[:end].copy(), own_entropies[:end].copy()
        replies.append(Reply(*kept, truncated=not len(stopped_at)))
    return replies
