"""The learning rate as a function of the step number."""

import math
from collections.abc import Callable
from fractions import Fraction

from isotrain.config.sections import Optimizer

#: From the share of the decay that has passed to the share of the rate that remains.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
}


def _in_steps(amount: float, steps: int) -> int:
    """From a count, or a share of `steps`. In floats, 7% of 100 would be rounded up to 8."""
    return int(amount) if amount >= 1 else math.ceil(Fraction(str(amount)) * steps)


def warmup_steps(settings: Optimizer, steps: int) -> int:
    return _in_steps(settings.warmup, settings.schedule_steps or steps)


def steps_before_decay(settings: Optimizer, steps: int) -> int:
    end, warmup = settings.schedule_steps or steps, warmup_steps(settings, steps)
    return max(warmup, end - _in_steps(settings.decay, end)) if settings.schedule == "wsd" else warmup


def lr_factor(settings: Optimizer, step: int, steps: int) -> float:
    """The share of the peak rate at update `step`, counted from 1. The curves are transformers' or DeepSpeed's."""
    done, end = step - 1, settings.schedule_steps or steps
    warmup, decay_start, decay_lead = warmup_steps(settings, steps), steps_before_decay(settings, steps), 0
    if settings.schedule_style == "deepspeed":
        # Its scheduler first moves after update 1. Its cosine starts at 0, and then decays a step ahead.
        if settings.schedule == "cosine":
            if done == 0:
                return 0.0
            decay_lead = 1
        done = max(0, done - 1)
        warmup = decay_start = max(2, warmup)
    if done < warmup:
        risen = done / warmup if settings.warmup_shape == "linear" else math.log(done + 1) / math.log(max(2, warmup))
        return settings.warmup_start + (1 - settings.warmup_start) * risen
    if settings.schedule == "constant" or done < decay_start:
        return 1.0
    progress = min(1, (done - decay_start + decay_lead) / (end - decay_start)) if end > decay_start else 1
    remaining = _DECAYS[settings.decay_shape if settings.schedule == "wsd" else settings.schedule](progress)
    floor = settings.final_lr / settings.lr if settings.final_lr else settings.final_share
    return floor + (1 - floor) * remaining
