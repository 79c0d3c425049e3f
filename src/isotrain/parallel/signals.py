"""Turns a signal to stop into a request that the loop answers at the end of its step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass


def stop_signals() -> list[signal.Signals]:
    """SIGHUP too, unless `nohup` has asked us to ignore it."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *hang_up]


def answer_ctrl_c() -> None:
    with suppress(OSError):  # unbuffered, since a handler may have interrupted a buffered write
        os.write(2, b"\nSaving at the end of this step. Ctrl-C again stops at once.\n")


@dataclass
class StopRequest:
    asked: bool = False
    by_ctrl_c: bool = False


@contextmanager
def stop_requests(speaks: bool) -> Iterator[StopRequest]:
    request = StopRequest()

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT:
            if request.by_ctrl_c:
                raise KeyboardInterrupt
            request.by_ctrl_c = True
            if speaks:
                answer_ctrl_c()
        request.asked = True

    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in stop_signals() if in_main_thread}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
