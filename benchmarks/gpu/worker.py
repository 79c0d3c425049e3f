"""One process of the GPU benchmark. It imports its libraries, and touches the GPU only once it has read a line."""

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path

from benchmarks.gpu.cases import get_case

INPUTS, OURS = "inputs", "isotrain"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("case", "size", "role"):
        parser.add_argument(name)
    parser.add_argument("inputs", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    case, role = get_case(options.case, options.size), options.role

    if role == INPUTS:
        from benchmarks.gpu.inputs import write_inputs

        work = partial(write_inputs, case, options.inputs)
    elif role == OURS:
        from benchmarks.gpu.ours import time_isotrain

        profiles = options.profile and options.size != "warm-up"
        work = partial(time_isotrain, case, options.inputs, options.output / "run", options.overrides, profiles)
    else:
        from benchmarks.gpu.peers import time_trainer, time_video_loop

        trainer = partial(time_trainer, case, options.inputs, options.output / "run", liger="Liger" in role)
        work = partial(time_video_loop, case, case.peers[role]) if case.clip else partial(trainer, case.peers[role])

    if sys.stdin.readline():
        for result in work() or []:
            with (options.output / "results.jsonl").open("a") as file:
                print(json.dumps(result), file=file)
    sys.stdout.flush()
    os._exit(0)  # an orderly exit would take seconds


if __name__ == "__main__":
    main()
