"""What a cap costs: SmolLM2-135M within 3 and 1.5 GiB, also with the offloaded pages thrown out of the page cache."""

import argparse
import contextlib
import os
import sys
import time
from pathlib import Path

from measure import run_isotrain


def evict(pid: int) -> None:
    """The offload file has no name, so it is reached through the process. Pages in use stay, as they would anyway."""
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            if str(link.readlink()).endswith("(deleted)") and link.stat().st_size > 2**20:
                with link.open("rb") as file:
                    os.fdatasync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                break
    time.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--caps", type=float, nargs="+", default=[3, 1.5], help="in GiB")
    options = parser.parse_args()
    print("| Cap, GiB | What auto chose | tokens/s | Share | Peak, GiB | Read from disk, GiB a step |")
    print("|---|---|--:|--:|--:|--:|")
    free = run_isotrain(options.data, options.steps)
    print(f"| none | {free.choice} | {free.rate():.0f} | | {free.peak_bytes / 2**30:.2f} | |", flush=True)
    for cap in options.caps:
        for meanwhile in (None, evict):
            result = run_isotrain(options.data, options.steps, f"memory.cap={cap}GiB", meanwhile=meanwhile)
            speed = f"{result.rate():.0f} | {result.rate() / free.rate():.0%}"
            sizes = f"{result.peak_bytes / 2**30:.2f} | {result.read_bytes / options.steps / 2**30:.1f}"
            print(f"| {cap}{', evicted' * bool(meanwhile)} | {result.choice} | {speed} | {sizes} |", flush=True)
            if result.loss_gap(free) > 1e-4 or result.peak_bytes > cap * 2**30:
                sys.exit(f"The losses differ by {result.loss_gap(free):.0e}, or the cap was exceeded")


if __name__ == "__main__":
    main()
