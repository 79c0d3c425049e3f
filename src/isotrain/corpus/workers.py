"""Runs numbered pieces of work in forked processes. Reading rows holds Python's lock, so threads wouldn't do."""

import gc
import logging
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import pyarrow as pa

from isotrain.errors import TrainingError, UserError
from isotrain.memory.usage import free_host_bytes
from isotrain.platforms import die_with_parent
from isotrain.terminal import log

_WORKER_BYTES = 2**29
_TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"


def worker_count(ranks_on_host: int) -> int:
    """A rank's share of the cores, as far as there is memory. A launcher may have bound it to that share already."""
    cores = (os.cpu_count() or 1) // ranks_on_host
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, min(cores, int(free_host_bytes(ranks_on_host) // _WORKER_BYTES)))


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """In the place of showing them, also on a rank that keeps quiet."""
    warnings, level = list[str](), log.level

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            warnings.append(record.getMessage())
        return False

    log.filters.insert(0, collect)
    log.setLevel(logging.WARNING)
    try:
        yield warnings
    finally:
        log.setLevel(level)
        log.removeFilter(collect)


class Workers:
    """They inherit `work` and all that it refers to. Only numbers, results and errors are pickled."""

    def __init__(self, work: Callable[[int], Any], count: int) -> None:
        self._work, self._count = work, count
        self._processes: dict[Connection, Any] = {}

    def __enter__(self) -> "Workers":
        context, before = multiprocessing.get_context("fork"), os.environ.get(_TOKENIZER_THREADS)
        os.environ[_TOKENIZER_THREADS] = "false"  # while they fork: the workers fill the cores themselves
        try:
            for _ in range(self._count if self._count > 1 else 0):
                ours, theirs = context.Pipe()
                process = context.Process(target=self._serve, args=(theirs,), daemon=True)
                self._processes[ours] = process  # first, so that the worker closes its copy of this end too
                process.start()
                theirs.close()
        finally:
            del os.environ[_TOKENIZER_THREADS]
            os.environ.update({} if before is None else {_TOKENIZER_THREADS: before})
        return self

    def __exit__(self, *exception: object) -> None:
        for connection, process in self._processes.items():
            if process.pid is not None:
                process.kill()
                process.join()
            connection.close()

    def run(self, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Each number with its result, as they finish. Of several errors, that of the lowest number is raised."""
        if not self._processes:
            yield from ((number, self._work(number)) for number in numbers)
            return
        waiting, idle = iter(numbers), list(self._processes)
        busy: dict[Connection, int] = {}
        errors: dict[int, Exception] = {}
        while True:
            while idle and not errors and (number := next(waiting, None)) is not None:
                busy[idle[-1]] = number
                idle.pop().send(number)
            if errors and min(errors) < min(busy.values(), default=min(errors) + 1):
                raise errors[min(errors)]
            if not busy:
                return
            ready = wait(list(busy))
            for connection in [each for each in busy if each in ready]:
                number, outcome = busy.pop(connection), self._receive(connection)
                idle.append(connection)
                if isinstance(outcome, Exception):
                    errors[number] = outcome
                else:
                    yield number, outcome

    def _receive(self, connection: Connection) -> Any:
        try:
            return connection.recv()
        except (EOFError, OSError):
            raise TrainingError(
                "A process that prepares the data was killed; the system does that when memory runs out. "
                "Run the same command again; it keeps the work that is already done."
            ) from None

    def _serve(self, connection: Connection) -> None:
        die_with_parent()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
        gc.freeze()  # what was inherited stays shared, and none of it is freed here
        for inherited in self._processes:
            inherited.close()
        pa.set_cpu_count(1)
        with suppress(EOFError, OSError):
            while True:
                number = connection.recv()
                try:
                    outcome = self._work(number)
                except UserError as error:
                    outcome = error
                except Exception:
                    outcome = TrainingError(f"Preparing the data has failed:\n{traceback.format_exc().rstrip()}")
                connection.send(outcome)
