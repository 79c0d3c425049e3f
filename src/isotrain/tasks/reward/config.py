"""The settings of `task: reward`."""

from isotrain.config.fields import NonNegative
from isotrain.tasks.pairs.config import PairConfig
from isotrain.tasks.post_training import Method


class RewardMethod(Method):
    centering: NonNegative = 0.0
    """The coefficient of a penalty that keeps the scores around zero, like TRL's `center_rewards_coefficient`. The
    penalty is the square of the sum of a pair's two scores."""


class RewardConfig(PairConfig):
    learning_rates = (1e-5, 1e-4)

    method: RewardMethod = RewardMethod()
