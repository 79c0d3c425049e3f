"""isotrain's defaults against each peer at its best settings, in fp32. Run nothing else meanwhile.

Every peer has isotrain's allocator settings and matrix library. A search finds its best micro-batch size, and then
tries compilation and the other peers at that size. The winner takes turns with isotrain. All are configured for 200
steps, and timed from the third.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean

from measure import LOSS_TOLERANCE, MODEL, ONEDNN, OUR_ALLOCATOR, T5, sized
from race import ON_GPU, Runner, race

from isotrain.cpu.onednn import onednn_is_faster

WARM_UP, HEAT_SIZE = 2, 3
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


@dataclass(frozen=True)
class Case:
    #: The config, which the peers read too.
    work: dict
    #: The peer whose micro-batch size is searched, and the others that are tried at the best size.
    peer: str
    others: list[str]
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

    smol, summaries = {"name": MODEL}, "text/summaries/train.jsonl"
    text_peers = ["trainer --compile-blocks", "trainer --compile", "trl", "trl --compile-blocks"]
    adapter = {"lora": {"adapter": str(scratch / "adapter")}}
    small_buckets = 'deepspeed --zero 2 --zero-options {"reduce_bucket_size":2e7,"contiguous_gradients":false}'
    stdit3 = {"name": sized("STDiT3-S/2", "STDiT3-T/2"), "text_encoder": T5, "diffusion": {"caption_drop": 0}}
    return {
        "summaries": Case(work(smol, summaries), "trainer", [*text_peers, "trl --padding-free", "deepspeed"]),
        "lora": Case(work(smol | adapter, summaries), "trainer", text_peers),
        "qlora": Case(work(smol | adapter | {"quantize": "nf4"}, summaries), "trainer", text_peers),
        "prefix": Case(work(smol, str(scratch / "prefix.jsonl")), "trainer", text_peers),
        "gpt2": Case(work({"name": "openai-community/gpt2"}, summaries), "trainer", text_peers, has_dropout=True),
        "blocks": Case(work(smol, "text/plain/tinyshakespeare.txt", 2, max_length=512), "trainer", text_peers),
        "stage2": Case(
            work(smol, summaries) | {"parallel": {"zero": 2}},
            small_buckets,
            ["deepspeed --zero 2", f"{small_buckets} --compile-blocks"],
            ["--nproc", "2"],
        ),
        "stage3": Case(work(smol, summaries) | {"parallel": {"zero": 3}}, "deepspeed --zero 3", [], ["--nproc", "2"]),
        "stdit3": Case(
            work(stdit3, {"shapes": 64}, 4, "video", buckets=[{"size": "32x32", "frames": 4}]),
            "loop",
            ["loop --compile-blocks"],
        ),
        "speech": Case(
            work(smol | {"encoder": "openai/whisper-tiny"}, "speech/sentences/train.jsonl", task="speech"),
            "loop",
            ["loop --compile-blocks"],
        ),
        "whisper": Case(
            work({"name": "openai/whisper-tiny"}, "speech/digits/train.jsonl", 4, "speech")
            # At 1e-4 without a warm-up, even our own layouts drift apart by 7e-4 in step 2.
            | {"optimizer": {"lr": 1e-5, "schedule": "constant", "clip": 1.0}},
            "whisper",
            ["whisper --compile-blocks", "whisper --compile"],
        ),
    }


def write_adapter(folder: Path) -> None:
    """Both sides start from the same one: rank 8, on every linear layer."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    settings = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), settings).save_pretrained(folder)


def write_shared_prefix(path: Path, data: Path) -> None:
    """Short turns of a play, each after the same system prompt of 500 tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    play = (data / "text/plain/tinyshakespeare.txt").read_text()
    system = tokenizer.decode(tokenizer(play[:5000]).input_ids[:500])
    turns = [turn for turn in play[5000:].split("\n\n") if 40 < len(turn) < 200]
    with path.open("w") as file:
        for question, answer in zip(turns[::2], turns[1::2], strict=False):
            row = {"prompt": f"System: {system}\nUser: {question}\nAssistant:", "label": f" {answer}"}
            print(json.dumps(row), file=file)


def runner(case: Case, python: str, peer: str | None = None) -> Runner:
    """Of isotrain, unless `peer` gives a peer's settings."""
    environment, here = {}, Path(__file__).parent
    if peer is not None:
        environment = OUR_ALLOCATOR | ({ONEDNN: "1"} if onednn_is_faster() else {})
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


def heat(case: Case, python: str, candidates: Sequence[str], steps: int) -> str:
    """The fastest of these settings. They take turns on the same steps, so the machine's drift can't choose."""
    first = 1 + any("--compile" in settings for settings in candidates)  # it may compile again at a second length
    timed, peers = range(first, first + steps), {}
    with ExitStack() as stack:
        for settings in candidates:
            peer = stack.enter_context(runner(case, python, settings))
            try:
                peer.run(first)
                peers[settings] = peer
            except RuntimeError as error:
                print(f"{settings} failed: {error}", file=sys.stderr)
        race(list(peers.values()), timed.stop)
    speeds = {settings: peer.total("tokens", timed) / peer.seconds(timed) for settings, peer in peers.items()}
    print("; ".join(f"{settings}: {speed:.1f} tokens/s" for settings, speed in speeds.items()), file=sys.stderr)
    return max(speeds, key=speeds.get)


def fastest(case: Case, python: str, candidates: Sequence[str], steps: int) -> str:
    """The winner of each heat meets the next few. All of a heat are in memory at once."""
    best, *others = candidates
    for start in range(0, max(len(others), 1), HEAT_SIZE - 1):
        best = heat(case, python, [best, *others[start : start + HEAT_SIZE - 1]], steps)
    return best


def search(case: Case, python: str, steps: int) -> str:
    largest = case.work["train"]["batch_size"] // (2 if case.launch else 1)
    best = fastest(case, python, [f"{case.peer} --micro {size}" for size in (1, 2, 4, 8) if size <= largest], steps)
    # Without padding, a larger micro-batch wastes nothing.
    sizes = {other: min(4, largest) if "padding-free" in other else best.split()[-1] for other in case.others}
    others = [f"{other} --micro {size}" for other, size in sizes.items()]
    return fastest(case, python, [best, *others], steps) if others else best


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


def compare(case: Case, python: str, best: str, steps: int) -> Iterator[str]:
    """The cells of its row. The ratio is that of the total times, and its range that of the single steps."""
    timed = range(WARM_UP, WARM_UP + steps)
    with runner(case, python) as ours, runner(case, python, best) as theirs:
        for side in (sides := [ours, theirs]):
            side.run(WARM_UP)
        limit = mean(rate for step in timed for rate in race(sides, step + 1))
        peaks = [side.peak_bytes() / 2**30 for side in sides]
    gap = gap_without_dropout(case, python, best) if case.has_dropout else loss_gap(ours, theirs, timed.stop)
    ratios = [theirs.seconds(range(step, step + 1)) / ours.seconds(range(step, step + 1)) for step in timed]
    rate = ours.total("flops", timed) / ours.seconds(timed) / (2 if ON_GPU and case.launch else 1)
    yield best
    yield f"{ours.total('tokens', timed) / ours.seconds(timed):.0f}"
    yield f"{theirs.seconds(timed) / ours.seconds(timed):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    yield f"{rate / limit:.0%}"
    yield f"{limit / 1e9:.0f}"
    yield from (f"{side.ends[0] - side.steps[0]['seconds']:.1f}" for side in sides)
    yield from (f"{peak:.1f}" for peak in peaks)
    yield f"{gap:.0e}" + (", which is too large to compare the speeds" if gap > LOSS_TOLERANCE else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a folder with text/summaries, text/plain, speech/sentences and speech/digits"
    )
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--cases", nargs="+", choices=cases(Path(), Path()))
    parser.add_argument("--settings", nargs="+", help="the peer settings to search, in place of each case's own")
    parser.add_argument("--search-only", action="store_true")
    parser.add_argument("--search-steps", type=int, default=20 if ON_GPU else 2, help="timed for each setting")
    parser.add_argument("--steps", type=int, default=60 if ON_GPU else 10, help="timed for the ratio")
    options = parser.parse_args()
    columns = ["Case", "The best peer", "tokens/s", "Ratio", "Of the matrix rate", "That rate, GFLOP/s"]
    columns += ["Start-up, s", "The peer's", "GiB", "The peer's", "Loss gap"]
    print(f"| {' | '.join(columns)} |\n|---|---|{'--:|' * (len(columns) - 2)}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in cases(options.data.absolute(), Path(scratch)).items():
            if name not in (options.cases or [name]):
                continue
            if "lora" in name:
                write_adapter(Path(scratch, "adapter"))
            if name == "prefix":
                write_shared_prefix(Path(scratch, "prefix.jsonl"), options.data)
            if options.settings and len(options.settings) == 1 and not options.search_only:
                [best] = options.settings
            elif options.settings:
                best = fastest(case, options.peers, options.settings, options.search_steps)
            else:
                best = search(case, options.peers, options.search_steps)
            cells = [best] if options.search_only else compare(case, options.peers, best, options.steps)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
