"""Runs the work of one token again and again. On a GPU that becomes a CUDA graph, since the host takes several times
as long to launch a token's kernels as the GPU takes to run them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from isotrain.errors import brief
from isotrain.terminal import log

# With this many rows or fewer, a token's time is that of reading the weights, so fewer rows would save none.
_ROWS_FOR_FREE = 64


class Replay:
    def __init__(self, work: Callable[[], None]) -> None:
        self._work, self._runs = work, 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._is_impossible = False

    def run(self, may_capture: bool) -> None:
        """The first run with new shapes prepares all that can't be captured, such as a kernel's compilation."""
        if self._graph is None and self._runs and may_capture and not self._is_impossible:
            self._capture()
        (self._work if self._graph is None else self._graph.replay)()
        self._runs += 1

    def forget(self) -> None:
        """The work's tensors have been replaced."""
        self._graph, self._runs = None, 0

    def is_worth_keeping(self, alive: int, rows: int) -> bool:
        """A new graph costs as much as several tokens, so it is made only once half of many rows have ended."""
        return self._graph is not None and alive > 0 and (rows <= _ROWS_FOR_FREE or 2 * alive > rows)

    def _capture(self) -> None:
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream), _refusing_waits():
                # Other threads, such as the one that saves, may go on using the GPU.
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self._work()
                finally:
                    graph.capture_end()
            self._graph = graph
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._is_impossible = True
            log.debug(f"Decoding without a CUDA graph: {brief(error)}")
        torch.cuda.current_stream().wait_stream(stream)


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A model that waits for the GPU then raises before it does so, which leaves the capture fit to be ended."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
