"""SmolLM2-135M on 2 processes: isotrain's defaults against DeepSpeed's best settings, at the same stage."""

import argparse
import os
from pathlib import Path

from measure import run_isotrain, run_peer
from text_speed import HEADER, SEARCH_STEPS, row

SETTINGS = {
    0: ["--micro 1", "--micro 2"],
    2: ["--micro 1", "--micro 2", '--micro 2 --zero-options {"reduce_bucket_size":2e7,"contiguous_gradients":false}'],
    3: ["--micro 1", "--micro 2"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with prompt and label")
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3], choices=SETTINGS)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-search", action="store_true", help="take each stage's last setting, the best so far")
    options = parser.parse_args()
    torchrun = [options.peers, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2))}

    print(HEADER)
    for stage in options.stages:
        layout = [f"parallel.zero={stage}", "--nproc", "2"]
        ours, theirs, searched = [run_isotrain(options.data, options.steps, *layout)], [], {}
        candidates = [f"deepspeed --zero {stage} {each}" for each in SETTINGS[stage]]
        for settings in [] if options.no_search else candidates:
            result = run_peer(torchrun, options.data, SEARCH_STEPS, settings, environment)
            searched[settings] = row(settings, [result], ours[0])
        best = max(searched, key=searched.get, default=candidates[-1])
        for number in range(options.rounds):
            ours += [run_isotrain(options.data, options.steps, *layout)] if number else []
            theirs.append(run_peer(torchrun, options.data, options.steps, best, environment))
        peer, speed = row(f"**best**: {best}", theirs, ours[0]), row(f"**isotrain**, stage {stage}", ours, ours[0])
        print(f"| ratio at stage {stage} | {speed / peer:.2f} | | |", flush=True)


if __name__ == "__main__":
    main()
