"""The learning rate as a function of the step number."""

import math

from isotrain.config import Optimizer


def rate_factor(settings: Optimizer, step: int, steps: int) -> float:
    """The share of the peak rate at update `step`, counted from 1. The curves are those of transformers."""
    done = step - 1
    if done < settings.warmup:
        return done / settings.warmup
    if settings.schedule == "constant":
        return 1.0
    progress = (done - settings.warmup) / (steps - settings.warmup)
    remaining = 1 - progress if settings.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    floor = settings.final_lr / settings.lr if settings.lr else 0.0
    return floor + (1 - floor) * remaining
