"""`make test-gpu`: the checks and the timings on this machine's GPU, and one short file with all results."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.gpu.cases import NAMES, get_case
from benchmarks.gpu.race import Process, Race

_LIBRARIES = "isotrain", "torch", "triton", "transformers", "peft", "diffusers", "liger-kernel"
_DESCRIBE_CARD = """
import json, torch
assert torch.cuda.is_available(), "PyTorch sees no GPU"
card = torch.cuda.get_device_properties(0)
print(json.dumps({"name": card.name, "gibibytes": card.total_memory / 2**30, "count": torch.cuda.device_count()}))
"""
# The checks may take this share of the time limit.
_SHARE_OF_CHECKS = 0.5


def _parse_options():
    parser = argparse.ArgumentParser(prog="make test-gpu OPTIONS=...", description=__doc__)
    parser.add_argument("--result", type=Path, default=Path("gpu-result.txt"), help="the file to write")
    parser.add_argument("--logs", type=Path, help="a folder to keep the full logs in")
    parser.add_argument("--minutes", type=float, default=60, help="what hasn't ended by then is stopped and reported")
    parser.add_argument("--simulated", action="store_true", help="use the simulated device, and tiny sizes")
    parser.add_argument("--checks", default="", help="further arguments for pytest, or 'none'")
    parser.add_argument("--timings", nargs="*", choices=NAMES, default=NAMES, help="the cases to time")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="isotrain's settings in the timings")
    parser.add_argument("--profile", action="store_true", help="list isotrain's slowest kernels in the logs")
    return parser.parse_args()


def _versions():
    for name in _LIBRARIES:
        try:
            yield f"{name} {version(name)}"
        except PackageNotFoundError:
            yield f"no {name}"


def _describe_card(simulated):
    code = "import tests.simcuda\n" * simulated + _DESCRIBE_CARD
    answer = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if answer.returncode:
        sys.exit(answer.stderr.strip().splitlines()[-1])
    return json.loads(answer.stdout.splitlines()[-1])


def _run_checks(options, card, folder, deadline):
    """The lines of the result, and whether all passed."""
    # Each worker holds a context on the GPU.
    workers = max(2, min(len(os.sched_getaffinity(0)) * 3 // 4, int(card["gibibytes"] // 4)))
    arguments = ["-m", "pytest", "tests/gpu", "--numprocesses", workers, "--maxschedchunk=1", "--tb=short"]
    arguments += ["--durations=25", "--basetemp", folder / "pytest", "-p", "no:cacheprovider"]
    arguments += ["-p", "tests.simcuda"] * options.simulated + shlex.split(options.checks)
    outcomes = folder / "outcomes.jsonl"
    outcomes.touch()
    environment = {"GPU_TEST_OUTCOMES": str(outcomes), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    problem = Process(arguments, folder / "checks.log", **environment).finish(deadline)
    tests = [json.loads(line) for line in outcomes.read_text().splitlines()]
    counts = Counter(test["outcome"] for test in tests)
    lines = [f"Checks: {counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"]
    lines += [f"  FAILED {test['name']}: {test['message']}" for test in tests if test["outcome"] == "failed"]
    lines += [f"  {note}" for test in tests for note in test["notes"]]
    lines += [f"  pytest: {problem}"] if problem and (not counts["failed"] or "limit" in problem) else []
    return lines, problem is None


def _keep_logs(folder, target):
    target.mkdir(parents=True, exist_ok=True)
    with (target / "timings.log").open("w") as file:
        for path in sorted(folder.glob("*/*/log")) + sorted(folder.glob("*/*/results.jsonl")):
            print(f"==== {path.relative_to(folder)}\n{path.read_text(errors='replace')}", file=file)
        for path in sorted(folder.glob("*/*/run/train.log")):
            print(f"==== {path.relative_to(folder)}\n{path.read_text(errors='replace')}", file=file)
    for path in folder.glob("checks.log"):
        shutil.copy(path, target)


def main():
    started, options = time.monotonic(), _parse_options()
    deadline, checks_deadline = (started + 60 * options.minutes * share for share in (1, _SHARE_OF_CHECKS))
    os.environ["HF_HUB_OFFLINE"] = "1"
    card = _describe_card(options.simulated)
    options.result.write_text("")

    def report(*lines):
        """At once, so that a run that is killed leaves what it had found."""
        with options.result.open("a") as file:
            for line in lines:
                print(line, file=file)
                print(line, flush=True)

    report(f"{card['count']} x {card['name']}, {card['gibibytes']:.0f} GiB; {len(os.sched_getaffinity(0))} CPU cores")
    report(f"Python {sys.version.split()[0]}, {', '.join(_versions())}")
    if options.simulated:
        report("This is no GPU: the times and sizes below mean nothing.")
    elif card["count"] == 1:
        report("With one GPU, two ranks share it over gloo, and NCCL between ranks is not tested.")
    names = [name for name in options.timings if get_case(name, "full").gibibytes <= card["gibibytes"]]
    report(*(f"{name} is not timed: it needs a larger GPU." for name in options.timings if name not in names))

    with tempfile.TemporaryDirectory(prefix="isotrain-gpu-") as scratch:
        folder, passed, extras = Path(scratch), True, options.set + ["--profile"] * options.profile
        os.environ["ISOTRAIN_CACHE"] = str(folder / "cache")
        with closing(Race(names, folder, options.simulated, extras)) as race, ThreadPoolExecutor(1) as thread:
            has_room = card["gibibytes"] > 70 and not options.simulated  # for everything at once
            preparing = thread.submit(race.prepare, checks_deadline, warm_up=True) if has_room else None
            if options.checks != "none":
                lines, passed = _run_checks(options, card, folder, checks_deadline)
                report(*lines)
            if preparing is None:
                race.prepare(deadline, warm_up=False)
            else:
                preparing.result()
            report(f"The timings start after {time.monotonic() - started:.0f} s.")
            for line in race.run(card["name"], deadline):
                report(line)
        if options.logs:
            _keep_logs(folder, options.logs)
    passed = passed and not race.failed
    report(f"{'PASS' if passed else 'FAIL'}, in {time.monotonic() - started:.0f} s")
    print(f"All of this is in {options.result}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
