"""What the user sees. Messages and progress go to standard error, results to standard output."""

import logging
import re
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from isotrain.errors import Stopped, TrainingError, UserError

T = TypeVar("T")

log = logging.getLogger("isotrain")
messages = Console(stderr=True, markup=False, emoji=False, highlight=False)
results = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

SECONDS_BETWEEN_LINES = 10
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that users' text can't steer the terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shows_bars() -> bool:
    """On a terminal, unless this is a rank that keeps quiet."""
    return messages.is_terminal and log.isEnabledFor(logging.INFO)


def say(text: str, style: str | None = None) -> None:
    messages.print(printable(text), style=style, soft_wrap=True)


def report(error: UserError | TrainingError) -> int:
    """Show the message, on whichever rank this is, and return the exit status."""
    stopped = isinstance(error, Stopped)
    say(str(error) if stopped else f"error: {error}", "yellow" if stopped else "red")
    return error.status


def counted(items: Iterable[T], description: str) -> Generator[T, None, None]:
    """Show a running count while `items` are consumed, if there is a terminal."""
    count = TextColumn("{task.description} {task.completed:,}", markup=False)
    columns = BarColumn(), count, TimeElapsedColumn()
    with Progress(*columns, console=messages, transient=True, disable=not shows_bars()) as progress:
        yield from progress.track(items, description=description)


def with_progress(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """A bar on a terminal. Without one, a line now and then."""
    count = TextColumn("{task.description} {task.completed:,} of {task.total:,}", markup=False)
    columns, last_line = (BarColumn(), count, TimeElapsedColumn()), time.monotonic()
    with Progress(*columns, console=messages, transient=True, disable=not shows_bars(), redirect_stdout=False) as bar:
        for done, item in enumerate(bar.track(items, total, description=description), start=1):
            yield item
            if not messages.is_terminal and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                log.info(f"{description} {done:,} of {total:,}")
                last_line = time.monotonic()


@contextmanager
def working(description: str) -> Iterator[None]:
    """Show a phase that has nothing to count, if there is a terminal. The log gets its duration."""
    started, columns = time.monotonic(), (BarColumn(), TextColumn(description, markup=False), TimeElapsedColumn())
    with Progress(*columns, console=messages, transient=True, disable=not shows_bars(), refresh_per_second=4) as bar:
        bar.add_task(description, total=None)
        yield
    log.debug(f"{description} took {time.monotonic() - started:.2f} s")
