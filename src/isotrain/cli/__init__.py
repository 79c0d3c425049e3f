"""The command line. torch is imported only once a command has checked its config."""

import io
import os
import sys
import time

from isotrain.errors import TrainingError, UserError
from isotrain.output import fill_closed_descriptors, forgiving_output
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
    fill_closed_descriptors()
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale must not cost the user a result
        sys.stdout.reconfigure(errors="backslashreplace")
    with forgiving_output("stderr"):  # messages may be lost; results on standard output may not
        try:
            app(prog_name="isotrain")
        except (UserError, TrainingError) as error:
            from isotrain.terminal import report

            if os.environ.get("LOCAL_RANK", "0") != "0":
                time.sleep(10)  # a bad config fails alike on every rank; the first says so, and torchrun ends the rest
            sys.exit(report(error))
