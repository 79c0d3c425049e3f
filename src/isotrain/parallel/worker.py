"""A command's life as one rank of many. The first rank to fail reports, once, and all of them stop."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from isotrain.errors import TrainingError, UserError, brief
from isotrain.output import exit_at_once
from isotrain.parallel.world import job_store
from isotrain.platforms import die_with_parent
from isotrain.terminal import report

_FAILURES, _STATUS = "failures", "exit status"
_SECONDS_TO_UNWIND = 3


def run_as_rank(command: Callable[[], int | None]) -> NoReturn:
    die_with_parent()  # torchrun puts its workers in sessions of their own, where they would outlive it
    store = job_store()
    threading.Thread(target=_leave_when_another_fails, args=(store,), daemon=True).start()
    try:
        status = command() or 0
    except BaseException as error:
        for number in (signal.SIGTERM, signal.SIGINT):  # another rank's exit must not cut the message off
            signal.signal(number, signal.SIG_IGN)
        exit_at_once(_report_once(store, error))
    if dist.is_initialized():
        with suppress(RuntimeError):
            dist.barrier()  # a rank that left early would look to the others like one that failed
    exit_at_once(status)


def _leave_when_another_fails(store: Any) -> None:
    """A rank that waits in NCCL, or works alone for long, would not notice by itself, least of all on another host."""
    with suppress(dist.DistError):
        while not store.check([_STATUS]):
            time.sleep(1)
        status = int(store.get(_STATUS))
        time.sleep(_SECONDS_TO_UNWIND)
        exit_at_once(status)


def _report_once(store: Any, error: BaseException) -> int:
    with suppress(dist.DistError):  # without the store, better twice than never
        if store.add(_FAILURES, 1) > 1:
            store.wait([_STATUS], timedelta(seconds=10))
            return int(store.get(_STATUS))
    rank, status = os.environ["RANK"], 1
    if isinstance(error, UserError | TrainingError):
        status = report(error)
    elif isinstance(error, KeyboardInterrupt):
        status = 128 + signal.SIGINT
    elif isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error)):
        report(TrainingError(f"rank {rank} lost touch with another, or waited past parallel.timeout ({brief(error)})"))
    else:
        print(f"Rank {rank} failed:\n{''.join(traceback.format_exception(error))}", file=sys.stderr, flush=True)
    with suppress(dist.DistError):
        store.set(_STATUS, str(status))
    return status
