"""A full fine-tune of SmolLM2-135M in fp32: isotrain's defaults against each peer's best settings.

First every peer setting gets a short run. Then the fastest of all alternates with isotrain. Run nothing else meanwhile.
"""

import argparse
import statistics
import sys
from pathlib import Path

from measure import LOSS_TOLERANCE, OUR_ALLOCATOR, Result, matrix_rate, run_isotrain, run_peer

SETTINGS = [
    "trainer --micro 1",
    "trainer --micro 2",
    "trainer --micro 4",
    "trainer --micro 1 --compile",
    "trainer --micro 2 --compile",
    "trl --micro 1",
    "trl --micro 2",
    "trl --micro 4 --padding-free",
    "deepspeed --micro 1 --zero 0",
    "deepspeed --micro 2 --zero 0",
    "deepspeed --micro 2 --zero 2",
]
SEARCH_STEPS = 3
HEADER = "| | tokens/s | peak GiB | largest loss difference |\n|---|--:|--:|--:|"


def row(name: str, results: list[Result], reference: Result) -> float:
    rates, gap = [result.rate() for result in results], max(result.loss_gap(reference) for result in results)
    spread = f" ({min(rates):.0f} to {max(rates):.0f})" if len(rates) > 1 else ""
    peak = max(result.peak_bytes for result in results) / 2**30
    print(f"| {name} | {statistics.median(rates):.0f}{spread} | {peak:.1f} | {gap:.0e} |", flush=True)
    if gap > LOSS_TOLERANCE:
        sys.exit(f"{name} doesn't give isotrain's losses, so the speeds can't be compared")
    return statistics.median(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with prompt and label")
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--settings", nargs="+", default=SETTINGS, help="the peer settings to search")
    options = parser.parse_args()
    peers = [options.peers]

    print(HEADER)
    reference, searched = run_isotrain(options.data, options.steps), {}
    for settings in options.settings:
        try:
            searched[settings] = row(settings, [run_peer(peers, options.data, SEARCH_STEPS, settings)], reference)
        except RuntimeError as error:
            print(f"| {settings} | failed: {str(error).splitlines()[-1]} | | |", flush=True)
    best = max(searched, key=searched.get)

    ours, theirs, tuned, limits = [], [], [], []
    for _ in range(options.rounds):
        limits.append(matrix_rate())
        ours.append(run_isotrain(options.data, options.steps))
        theirs.append(run_peer(peers, options.data, options.steps, best))
        tuned.append(run_peer(peers, options.data, options.steps, best, OUR_ALLOCATOR))
    peer = row(f"**best peer**: {best}", theirs, reference)
    tuned_peer = row("the best peer with our allocator settings", tuned, reference)
    speed = row("**isotrain**", ours, reference)
    share = statistics.median(result.rate("flops") for result in ours) / max(limits)
    print(
        f"\nisotrain is {speed / peer:.2f} times the best peer, and {speed / tuned_peer:.2f} times with the allocator."
    )
    print(f"Its useful FLOPs are {share:.0%} of the machine's matrix rate of {max(limits) / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
