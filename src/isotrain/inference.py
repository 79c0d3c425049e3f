"""What the engine offers to code that runs the model without gradients, such as generation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from isotrain.data.examples import Draw, Examples
from isotrain.parallel.world import World


class Measure(Protocol):
    def __call__(self, function: Callable[[Any], Tensor], examples: Examples, draws: Sequence[Draw]) -> Tensor:
        """[draws, ...] on every rank's CPU. `function` gives those values for a batch, and runs without gradients.

        The ranks share the batches among them.
        """


class Progress(NamedTuple):
    #: The steps that are done, and those of the whole run.
    step: int = 0
    steps: int = 1
    epoch: float = 0.0


def _nothing_to_gather(_: nn.Module) -> AbstractContextManager[bool]:
    return nullcontext(True)


@dataclass(frozen=True)
class Inference:
    """The defaults are those of a model that no engine runs."""

    world: World = field(default_factory=World)
    micro_batch_tokens: int = 1024
    progress: Progress = field(default_factory=Progress)
    measure: Measure | None = None
    #: Keeps the sharded weights of a part of the model gathered for a while, if they fit. It yields whether a forward
    #: pass is then free of collectives, so that ranks may make different numbers of them.
    keeping_weights: Callable[[nn.Module], AbstractContextManager[bool]] = _nothing_to_gather

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Inference | None] = ContextVar("inference", default=None)


def current_inference() -> Inference:
    return _current.get() or Inference()
