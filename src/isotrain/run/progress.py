"""A progress bar on a terminal, and plain lines without one."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, Progress, TextColumn

from isotrain.terminal import SECONDS_BETWEEN_LINES, log, messages, shows_bars

_STEPS_AVERAGED = 20


class StepProgress:
    def __init__(self, done: int, steps: int) -> None:
        self._steps = steps
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_STEPS_AVERAGED)
        self._last_line = -float("inf")
        columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=messages, disable=not shows_bars())
        self._task = self._bar.add_task(f"step {done}/{steps}", total=steps, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._recent.append(metrics)
        seconds, tokens, flops = (sum(each[name] for each in self._recent) for name in ("seconds", "tokens", "flops"))
        left = timedelta(seconds=round((self._steps - step) * seconds / len(self._recent)))
        reward = f"  reward {metrics['reward']:.4f}" if "reward" in metrics else ""
        line = (
            f"step {step}/{self._steps}  loss {metrics['loss']:.4f}{reward}  "
            f"{seconds / len(self._recent):.3g} s/step  "
            f"{tokens / seconds:,.0f} tokens/s  "
            f"{flops / seconds / 1e12:.3g} TFLOP/s  {metrics['peak_bytes'] / 2**30:.1f} GiB  {left} left"
        )
        self._bar.update(self._task, completed=step, description=line)
        if step == self._steps or time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.log(logging.DEBUG if messages.is_terminal else logging.INFO, line)
