"""Standard output and error that may fail without ending a run: a closed terminal, a broken pipe, a full disk."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NoReturn, TextIO


class _Forgiving:
    """Each write is tried, since a full disk may get room again."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):  # the latter if it is closed
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def forgiving_output(*names: Literal["stdout", "stderr"]) -> Iterator[None]:
    streams = {name: stream for name in names if (stream := getattr(sys, name)) is not None}
    for name, stream in streams.items():
        setattr(sys, name, _Forgiving(stream))
    try:
        yield
    finally:
        for name, stream in streams.items():
            setattr(sys, name, stream)
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and then change the exit status
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            except ValueError:
                pass


def fill_closed_descriptors() -> None:
    """Or a file of ours would get the number of standard error, and with it the messages of compiled libraries."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def exit_at_once(status: int) -> NoReturn:
    """Without Python's teardown, which waits for threads, and can hang in a process group that has lost a member."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            _Forgiving(stream).flush()
    os._exit(status)
