"""From the rewards of a whole rollout to each reply's advantage, and to its weight in the loss.

Arrays are [groups, replies]. A reward of NaN is none: it is left out of the statistics, and its advantage is 0.
"""

import numpy as np
from numpy.typing import NDArray

from isotrain.tasks.rl.config import RLMethod
from isotrain.tasks.rl.rewards import are_equal

Floats = NDArray[np.float64]

_ADDED_TO_STD = 1e-4


def advantages(rewards: Floats, method: RLMethod) -> Floats:
    known = np.ma.masked_invalid(rewards)
    centred = known - known.mean(1, keepdims=True)
    if method.name == "rloo":  # a reward less the mean of the others
        counts = known.count(1, keepdims=True)
        centred = centred * counts / np.maximum(counts - 1, 1)
    elif method.scale_rewards != "none":
        spread = known.std(1, ddof=1, keepdims=True) if method.scale_rewards == "group" else known.std(ddof=1)
        centred = centred / (spread + _ADDED_TO_STD)
    # The mean of equal numbers may be off by its last bit.
    return np.where(are_equal(rewards)[:, None], 0.0, np.ma.filled(centred, 0.0))


def loss_weights(lengths: NDArray[np.int64], counts: NDArray[np.bool_], method: RLMethod) -> Floats:
    """The factor of each token's loss, or for RLOO of the reply's. It is 0 where a reply `counts` for nothing."""
    if method.name == "rloo":
        return counts / lengths.size
    if method.loss_type == "grpo":
        return counts / (lengths * lengths.size)
    if method.loss_type == "dr_grpo":
        return counts / (method.max_new_tokens * lengths.size)
    return counts / max(1, lengths[counts].sum())
