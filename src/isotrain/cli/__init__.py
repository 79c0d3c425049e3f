"""The command line. torch is imported only once a command has checked its config."""

import io
import os
import sys
import time

from isotrain.errors import TrainingError, UserError
from isotrain.platforms import check_platform


def main() -> None:
    try:
        check_platform()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)
    from isotrain.cli.app import app
    from isotrain.memory.allocator import tune_allocator

    tune_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale must not cost the user a result
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="isotrain")
    except (UserError, TrainingError) as error:
        from isotrain.terminal import report

        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)  # a bad config fails alike on every rank; the first one says so, and torchrun ends the rest
        sys.exit(report(error))
