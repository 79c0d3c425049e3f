"""What a rank holds of SmolLM2-135M's training state at stage 3, and of one long sample's activations when it is split.

Memory is the growth of the process's resident set, mapped files included, over what it was before the phase.
"""

import json
import os
import sys
from pathlib import Path

from measure import MODEL, output_of, sized

LENGTH, RANKS = 1024, sized(4, 2)


def resident(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def rank_main(overrides: list[str]) -> None:
    import transformers.models.llama.modeling_llama  # noqa: F401 (imports are not state)

    from isotrain import load_config
    from isotrain.commands.job import open_job
    from isotrain.engine.engine import Engine
    from isotrain.engine.plan import Plan
    from isotrain.engine.update import Updater
    from isotrain.parallel.world import join_world

    work = {"model": {"name": MODEL}, "train": {"batch_size": 1, "precision": "fp32"}, "runtime": {"device": "cpu"}}
    config = load_config(work, overrides)
    world = join_world(config)
    job = open_job(config, world)
    before = reset_peak()
    engine = Engine(job.task, job.config, Plan.without_forecast(config, world), world)
    found = {"loading": resident("VmHWM") - before}
    engine.prove()
    updater, idle = Updater(engine, steps=1), reset_peak()
    engine.model.register_forward_hook(lambda *_: found.update(activations=resident("VmRSS") - idle))
    sums = engine.backward(engine.split_step(job.data.training, job.data.order.draws(1)), 1.0)
    updater.gradient_norm()
    found |= {"state": resident("VmRSS") - before}
    updater.update(1, sums)
    found |= {"peak": max(resident("VmHWM") - before, found["loading"])}
    worst = dict(zip(found, world.all_reduce_max(*found.values()), strict=True))
    if world.is_main:
        print(json.dumps(worst), flush=True)
    world.gather(None)
    os._exit(0)


def measure(processes: int, *overrides: str, script: str = __file__) -> dict[str, float]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    # Freed memory goes straight back to the system, so the resident set is what is held.
    environment = {"MALLOC_MMAP_THRESHOLD_": "65536", "GLOO_SOCKET_IFNAME": "lo"}
    output = output_of([*torchrun, script, *overrides], environment)
    return {name: size / 2**20 for name, size in json.loads(output.splitlines()[-1]).items()}


def main() -> None:
    short, long = "data.train={random_tokens: 8}", f"data.train={{random_tokens: {LENGTH}}}"
    one, sharded = measure(1, short), measure(RANKS, short, "parallel.zero=3")
    # What a forward pass holds of a tiny sample too is gathered weights and the output layer's gradient.
    groups = "parallel={zero: 3, sequence: 2}"
    whole = measure(1, long)["activations"] - one["activations"]
    split = measure(2, long, groups)["activations"] - measure(2, short, groups)["activations"]
    print("| | one process, MiB | the fullest rank, MiB | share |\n|---|--:|--:|--:|")
    for name, alone, rank in [
        (f"weights, gradients and optimizer; stage 3 on {RANKS} ranks", one["state"], sharded["state"]),
        ("the peak while loading, against that state", one["state"], sharded["loading"]),
        ("the peak of a step, with gathered weights and buffers", one["peak"], sharded["peak"]),
        (f"activations of {LENGTH} tokens; a sequence group of 2", whole, split),
    ]:
        print(f"| {name} | {alone:.0f} | {rank:.0f} | {rank / alone:.0%} |")


if __name__ == "__main__":
    rank_main(sys.argv[1:]) if "RANK" in os.environ else main()
