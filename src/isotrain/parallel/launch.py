"""`--nproc`: starts torchrun's agent on this machine, and turns what became of its workers into an exit status."""

import logging
import os
import signal
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress

import psutil
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from isotrain.errors import Stopped, UserError
from isotrain.parallel.signals import answer_ctrl_c, stop_signals
from isotrain.terminal import say


def launch(processes: int, arguments: Sequence[str]) -> int:
    """Run `python -m isotrain` with these arguments on each rank."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // processes)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    os.environ["ISOTRAIN_LAUNCHED"] = "1"
    logging.disable(logging.ERROR)  # the rank that failed has said why; the agent would only bury that
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        # We pass the other signals on ourselves: the agent would give the ranks only 30 s to save.
        signals_to_handle="SIGQUIT",
    )
    received = _pass_signals_on()
    try:
        elastic_launch(config, sys.executable)("-m", "isotrain", *arguments)
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        return _status({rank: failure.exitcode for rank, failure in error.failures.items()}, stopped=bool(received))
    finally:
        _signal_children(signal.SIGKILL, recursive=True)
    return 0


def _signal_children(number: int, recursive: bool = False) -> int:
    children = psutil.Process().children(recursive)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.send_signal(number)
    return len(children)


def _pass_signals_on() -> list[int]:
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            _signal_children(signal.SIGKILL, recursive=True)
            os._exit(128 + signal.SIGINT)
        received.append(number)
        if not _signal_children(signal.SIGTERM):
            os._exit(Stopped.status)
        if number == signal.SIGINT:
            answer_ctrl_c()

    for number in stop_signals():
        signal.signal(number, handle)
    return received


def _status(codes: dict[int, int], stopped: bool) -> int:
    # The agent sends SIGTERM to the ranks that are left, so that signal explains nothing.
    for rank, code in codes.items():
        if code < 0 and -code != signal.SIGTERM:
            hint = "; the system does that when memory runs out" if -code == signal.SIGKILL else ""
            say(f"error: rank {rank} was killed by {signal.Signals(-code).name}{hint}", "red")
            return 1
    own = [code for code in codes.values() if code > 0]
    if not own and not stopped:
        say("A rank got SIGTERM before training had begun.", "yellow")
    return UserError.status if UserError.status in own else own[0] if own else Stopped.status
