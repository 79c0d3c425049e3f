"""Which of two evaluations is the better one, and when there has been no better one for too long."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from isotrain.config.sections import Eval

#: In the summary: how many evaluations have come after the best one.
SINCE_BEST = "evaluations_since_best"


def is_out_of_patience(settings: Eval, summary: Mapping[str, Any]) -> bool:
    return settings.patience is not None and summary.get(SINCE_BEST, 0) >= settings.patience


class BestMetric(NamedTuple):
    name: str
    greater_is_better: bool

    def improves(self, metrics: Mapping[str, float | None], best: Mapping[str, float | None] | None) -> bool:
        """A tie keeps the earlier model. A value that is absent or NaN is never an improvement."""
        return self._score(metrics) > self._score(best or {})

    def _score(self, metrics: Mapping[str, float | None]) -> float:
        value = metrics.get(self.name)
        if value is None or math.isnan(value):
            return -math.inf
        return value if self.greater_is_better else -value
