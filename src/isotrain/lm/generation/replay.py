"""Runs the work of one token again and again. On a GPU that becomes a CUDA graph, since the host takes several times
as long to launch a token's kernels as the GPU takes to run them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from isotrain.errors import brief

# With this many rows or fewer, a token's time is that of reading the weights, so fewer rows would save none.
_ROWS_FOR_FREE = 64


class Replay:
    def __init__(self) -> None:
        self._graph: torch.cuda.CUDAGraph | None = None
        self._runs = 0
        #: Why a capture has failed. The work then runs without a graph.
        self.failure: str | None = None

    def run(self, work: Callable[[], None], may_capture: bool) -> None:
        """The first run with new shapes prepares all that can't be captured, such as a kernel's compilation."""
        if self._graph is None and self._runs and may_capture and self.failure is None:
            self._capture(work)
        (work if self._graph is None else self._graph.replay)()
        self._runs += 1

    def forget(self) -> None:
        """The work's tensors have been replaced."""
        self._graph, self._runs = None, 0

    def is_worth_keeping(self, alive: int, rows: int) -> bool:
        """A new graph costs as much as several tokens, so it is made only once half of many rows have ended."""
        return self._graph is not None and alive > 0 and (rows <= _ROWS_FOR_FREE or 2 * alive > rows)

    def _capture(self, work: Callable[[], None]) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                torch.cuda.stream(torch.cuda.current_stream()),  # a capture that fails wouldn't go back to it
                # This also frees the memory of earlier graphs. The thread that saves may go on using the GPU.
                torch.cuda.graph(graph, capture_error_mode="thread_local"),
                _refusing_waits(),
            ):
                work()
            self._graph = graph
        except RuntimeError as error:
            self.failure = brief(error)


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
