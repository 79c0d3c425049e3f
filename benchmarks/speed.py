"""isotrain's defaults against each peer's best settings, in fp32. Run nothing else meanwhile.

For each case, every peer setting gets a short run. The fastest then takes turns with isotrain, and has one more short
run with isotrain's allocator settings and matrix library. All are configured for 200 steps, and timed from the third.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean, median

from measure import LOSS_TOLERANCE, MODEL, ONEDNN, OUR_ALLOCATOR, T5, sized
from race import ON_GPU, Runner, race

from isotrain.cpu.onednn import onednn_is_faster

WARM_UP = 2
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


@dataclass(frozen=True)
class Case:
    #: The config, which the peers read too.
    work: dict
    peers: list[str]
    launch: list[str] = field(default_factory=list)
    has_dropout: bool = False


def cases(data: Path, scratch: Path) -> dict[str, Case]:
    def work(model: dict, source: object, batch_size: int = 8, task: str = "text", **settings: object) -> dict:
        return {
            "task": task,
            "model": model,
            "data": {"train": str(data / source) if isinstance(source, str) else source, "shuffle": False, **settings},
            "train": {"batch_size": sized(batch_size, 2), "steps": 200, "precision": "fp32"},
            "optimizer": {"lr": 1e-4, "schedule": "constant", "clip": 1.0},
        }

    def micro(peer: str, *sizes: int) -> list[str]:
        return [f"{peer} --micro {size}" for size in sizes]

    smol, summaries = {"name": MODEL}, "text/summaries/train.jsonl"
    trainer = [*micro("trainer", 1, 2, 4), *micro("trainer --compile", 1, 2), *micro("trainer --compile-blocks", 1, 2)]
    trl = [*micro("trl", 1, 2), "trl --padding-free --micro 4"]
    adapter = {"lora": {"adapter": str(scratch / "adapter")}}
    small_buckets = 'deepspeed --zero 2 --zero-options {"reduce_bucket_size":2e7,"contiguous_gradients":false}'
    stdit3 = {"name": sized("STDiT3-S/2", "STDiT3-T/2"), "text_encoder": T5, "diffusion": {"caption_drop": 0}}
    return {
        "summaries": Case(work(smol, summaries), trainer + trl + micro("deepspeed --zero 0", 1, 2)),
        "lora": Case(work(smol | adapter, summaries), trainer + trl),
        "qlora": Case(work(smol | adapter | {"quantize": "nf4"}, summaries), trainer + trl),
        "gpt2": Case(work({"name": "openai-community/gpt2"}, summaries), trainer, has_dropout=True),
        "blocks": Case(
            work(smol, "text/plain/tinyshakespeare.txt", 2, max_length=512),
            [each for each in trainer if not each.endswith("4")],
        ),
        "stage2": Case(
            work(smol, summaries) | {"parallel": {"zero": 2}},
            [*micro("deepspeed --zero 2", 1, 2), *micro(small_buckets, 2, 4)],
            ["--nproc", "2"],
        ),
        "stage3": Case(
            work(smol, summaries) | {"parallel": {"zero": 3}}, micro("deepspeed --zero 3", 1, 2, 4), ["--nproc", "2"]
        ),
        "stdit3": Case(
            work(stdit3, {"shapes": 64}, 4, "video", buckets=[{"size": "32x32", "frames": 4}]), micro("loop", 1, 2, 4)
        ),
        "speech": Case(
            work(smol | {"encoder": "openai/whisper-tiny"}, "speech/sentences/train.jsonl", task="speech"),
            micro("loop", 1, 2, 4, 8),
        ),
        "whisper": Case(
            work({"name": "openai/whisper-tiny"}, "speech/digits/train.jsonl", 4, "speech")
            # At 1e-4 without a warm-up, even our own layouts drift apart by 7e-4 in step 2.
            | {"optimizer": {"lr": 1e-5, "schedule": "constant", "clip": 1.0}},
            [*micro("whisper", 1, 2, 4), "whisper --compile --micro 1"],
        ),
    }


def write_adapter(folder: Path) -> None:
    """Both sides start from the same one: rank 8, on every linear layer."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    settings = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), settings).save_pretrained(folder)


def runner(case: Case, python: str, peer: str | None = None, environment: dict | None = None) -> Runner:
    """Of isotrain, unless `peer` gives a peer's settings."""
    environment, here = dict(environment or {}), Path(__file__).parent
    command = [sys.executable, "-m", "isotrain", "train", *case.launch]
    if peer is not None and peer.startswith(("loop", "whisper")):
        command = [sys.executable, str(here / f"{peer.split()[0]}_peer.py"), *peer.split()[1:]]
    elif peer is not None:
        ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"] if case.launch else []
        command = [python, *ranks, str(here / "text_peer.py"), *peer.split()]
        environment["PATH"] = f"{Path(python).absolute().parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
        if ranks:
            threads = max(1, len(os.sched_getaffinity(0)) // 2)
            environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads)}

    def in_folder(folder: Path) -> list[str]:
        (folder / "work.json").write_text(json.dumps(case.work | {"output": str(folder)}))
        return [*command, str(folder / "work.json")]

    return Runner(in_folder, environment)


def yield_of(peer: Runner, first: int, steps: int) -> float:
    """Its tokens for each FLOP that the machine could have done meanwhile, in `steps` after the `first` ones."""
    with peer:
        peer.run(first)
        rate, timed = mean(race([peer], first + steps)), range(first, first + steps)
    return peer.total("tokens", timed) / peer.seconds(timed) / rate


def search(case: Case, python: str, candidates: Sequence[str], steps: int) -> str:
    speeds = {}
    for settings in candidates:
        first = 1 + ("--compile" in settings.split())  # a whole model compiles again at its second length
        try:
            speeds[settings] = yield_of(runner(case, python, settings), first, steps)
            print(f"{settings}: {speeds[settings] * 1e11:.0f} tokens/s for each 100 GFLOP/s", file=sys.stderr)
        except RuntimeError as error:
            print(f"{settings} failed: {error}", file=sys.stderr)
    return max(speeds, key=speeds.get)


def loss_gap(ours: Runner, theirs: Runner, steps: int) -> float:
    pairs = list(zip(ours.steps[:steps], theirs.steps[:steps], strict=True))
    assert all(a["tokens"] == b["tokens"] for a, b in pairs), "the two did different work"
    return max(abs(a["loss"] - b["loss"]) for a, b in pairs)


def gap_without_dropout(case: Case, python: str, best: str) -> float:
    work = case.work | {"model": case.work["model"] | {"overrides": NO_DROPOUT}, "runtime": {"compile": False}}
    calm = replace(case, work=work)
    with runner(calm, python) as ours, runner(calm, python, re.sub(r"--compile\S*", "", best)) as theirs:
        race([ours, theirs], 2)
        return loss_gap(ours, theirs, 2)


def spread(values: Sequence[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def compare(case: Case, python: str, best: str, rounds: int, steps: int) -> Iterator[str]:
    """The cells of its row."""
    timed = [range(WARM_UP + n * steps, WARM_UP + (n + 1) * steps) for n in range(rounds)]
    with runner(case, python) as ours, runner(case, python, best) as theirs:
        for side in (sides := [ours, theirs]):
            side.run(WARM_UP)
        limits = [mean(race(sides, each.stop)) for each in timed]
        peaks = [side.peak_bytes() / 2**30 for side in sides]
    tuning = OUR_ALLOCATOR | ({ONEDNN: "1"} if onednn_is_faster() else {})
    tuned = yield_of(runner(case, python, best, tuning), WARM_UP, steps)
    gap = gap_without_dropout(case, python, best) if case.has_dropout else loss_gap(ours, theirs, timed[-1].stop)
    if gap > LOSS_TOLERANCE:
        sys.exit(f"{best} is {gap:.0e} from isotrain's losses, so the speeds can't be compared")
    yield best
    speeds = [ours.total("tokens", each) / ours.seconds(each) for each in timed]
    yield f"{median(speeds):.0f}"
    yield spread([theirs.seconds(each) / ours.seconds(each) for each in timed], ".2f")
    yield f"{speeds[0] / limits[0] / tuned:.2f}"
    rates = [ours.total("flops", each) / ours.seconds(each) / (2 if ON_GPU and case.launch else 1) for each in timed]
    yield spread([rate / limit for rate, limit in zip(rates, limits, strict=True)], ".0%")
    yield f"{median(limits) / 1e9:.0f}"
    yield ", ".join(f"{side.ends[0] - side.steps[0]['seconds']:.1f}" for side in sides)
    yield ", ".join(f"{side.steps[0]['seconds'] + side.seconds(range(1, WARM_UP)):.0f}" for side in sides)
    yield f"{peaks[0]:.1f}, {peaks[1]:.1f} | {gap:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a folder with text/summaries, text/plain, speech/sentences and speech/digits"
    )
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--cases", nargs="+", choices=cases(Path(), Path()))
    parser.add_argument("--settings", nargs="+", help="the peer settings to search, in place of each case's own")
    parser.add_argument("--search-only", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20 if ON_GPU else 1, help="in a round")
    options = parser.parse_args()
    columns = ["Case", "The best peer", "tokens/s", "Ratio", "Tuned as ours", "Of the limit", "GFLOP/s"]
    columns += ["Start-up, s", "Steps 1 and 2, s", "GiB", "Loss gap"]
    print(f"| {' | '.join(columns)} |\n|---|---|{'--:|' * (len(columns) - 2)}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in cases(options.data.absolute(), Path(scratch)).items():
            if name not in (options.cases or [name]):
                continue
            if "lora" in name:
                write_adapter(Path(scratch, "adapter"))
            candidates = options.settings or case.peers
            searches = len(candidates) > 1 or options.search_only
            best = search(case, options.peers, candidates, options.steps) if searches else candidates[0]
            cells = [best] if options.search_only else compare(case, options.peers, best, options.rounds, options.steps)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
