"""`chat`: a conversation in the terminal, with replies that appear as they are written."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from isotrain.commands.generate import opened_generator
from isotrain.commands.trained import Trained
from isotrain.data.rows import BadRow
from isotrain.errors import UserError
from isotrain.lm.task import LanguageTask
from isotrain.terminal import printable, say

_CLEAR, _EXIT = "/clear", "/exit"


def chat(trained: Trained, options: Mapping[str, Any]) -> None:
    with opened_generator(trained) as generator:
        task = generator.task
        if not isinstance(task, LanguageTask) or not generator.accepts("stream"):
            raise UserError(f"{task.describe()} can't hold a conversation; use isotrain generate")
        task.check_has_chat_template()
        say(f"Type a message. {_CLEAR} starts a new conversation, Ctrl+C cuts a reply off, and {_EXIT} or Ctrl+D ends.")
        messages: list[dict[str, str]] = []
        for line in _typed_lines():
            if line.strip() == _EXIT:
                return
            if line.strip() == _CLEAR:
                messages = []
                continue
            asked, pieces = [*messages, {"role": "user", "content": line}], list[str]()

            def show(piece: str, pieces: list[str] = pieces) -> None:
                pieces.append(piece)
                print(printable(piece), end="", flush=True)

            try:
                with suppress(KeyboardInterrupt):
                    generator(asked, stream=show, **options)
            except BadRow as problem:
                say(f"error: {problem}. {_CLEAR} starts a new conversation.", "red")
                continue
            print(flush=True)
            messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _typed_lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        import readline  # noqa: F401 (it gives `input` line editing and a history)
    with suppress(EOFError):
        while True:
            if (line := input("> " if is_terminal else "")).strip():
                yield line
