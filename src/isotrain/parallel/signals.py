"""Turns a signal to stop into a request that the loop answers at the end of its step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
CTRL_C_NOTICE = b"\nSaving at the end of this step. Ctrl-C again stops at once.\n"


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
                os.write(2, CTRL_C_NOTICE)  # a handler may have interrupted a buffered write
        request.asked = True

    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in STOP_SIGNALS if in_main_thread}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
