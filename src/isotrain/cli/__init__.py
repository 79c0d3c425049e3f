"""The command line. torch is imported only once a command has checked its config."""

import io
import sys


def main() -> None:
    from isotrain.cli.app import app
    from isotrain.errors import TrainingError, UserError
    from isotrain.memory.allocator import tune_allocator

    tune_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale must not cost the user a result
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="isotrain")
    except (UserError, TrainingError) as error:
        from isotrain.terminal import say

        say(f"error: {error}", "red")
        sys.exit(2 if isinstance(error, UserError) else 1)
