"""Preparing data: beside the tokenizer alone and `datasets.map`, on one core and on all, and as the corpus grows.

Each time is of a process of its own with an empty cache, after its imports and a first, tiny job.
"""

import argparse
import json
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from measure import MODEL, output_of, sized

CORES = sorted(os.sched_getaffinity(0))
MB = sized(10**6, 10**3)
BATCH_CHARACTERS = 2**20


def rows_of(kind: str, lines: list[str]) -> Iterator[dict[str, str]]:
    """Runs of the text's lines: about 200 characters for a short row, and 7,000 for a document."""
    rng = random.Random(0)

    def text(count: int) -> str:
        start = rng.randrange(len(lines))
        return "".join(lines[start : start + rng.randint(count // 2, 3 * count // 2)])

    while True:
        if kind == "completions":
            yield {"prompt": text(4), "completion": text(2)}
        else:
            yield {"text": text(6 if kind == "short texts" else 200)}


def write_corpus(folder: Path, rows: Iterator[dict[str, str]], size: int, shards: int = 1) -> str:
    folder.mkdir()
    for number in range(shards):
        with (folder / f"{number:05}.jsonl").open("w") as file:
            written = 0
            while written < size // shards:
                written += file.write(json.dumps(next(rows)) + "\n")
    return f"{folder}/*.jsonl"


def whole_text(row: dict[str, str]) -> str:
    return row["text"] if "text" in row else row["prompt"] + row["completion"]


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def time_isotrain(pattern: str, tiny: str) -> dict[str, float]:
    import isotrain

    def prepare(data: str) -> float:
        return timed(lambda: isotrain.prepare({"model": {"name": MODEL}, "data": {"train": data}}))

    prepare(tiny)
    fixed = prepare(tiny)  # loading the tokenizer, which the peers' times leave out too
    return {"seconds": prepare(pattern) - fixed, "warm": prepare(pattern) - fixed}


def time_tokenizer(pattern: str, backend: bool) -> dict[str, float]:
    """On texts that are in memory already, and with its results thrown away. A completion's mask needs offsets."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = [json.loads(line) for path in Path(pattern).parent.iterdir() for line in path.read_text().splitlines()]
    texts, with_offsets = list(map(whole_text, rows)), "prompt" in rows[0]
    del rows
    size = max(1, BATCH_CHARACTERS * len(texts) // sum(map(len, texts)))

    def encode(batch: list[str]) -> None:
        if not backend:
            tokenizer(batch, return_attention_mask=False, verbose=False)
        elif with_offsets:
            tokenizer.backend_tokenizer.encode_batch(batch)
        else:
            tokenizer.backend_tokenizer.encode_batch_fast(batch)

    return {"seconds": timed(lambda: [encode(texts[start : start + size]) for start in range(0, len(texts), size)])}


def time_map(pattern: str, processes: int | None) -> dict[str, float]:
    """Loading the files and tokenising them. It makes no mask and no blocks."""
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def encode(batch: dict[str, list[str]]) -> dict:
        texts = batch["text"] if "text" in batch else list(map(str.__add__, batch["prompt"], batch["completion"]))
        return {"input_ids": tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]}

    def work() -> None:
        rows = datasets.load_dataset("json", data_files=pattern, split="train", cache_dir=os.environ["ISOTRAIN_CACHE"])
        rows.map(encode, batched=True, num_proc=processes, remove_columns=rows.column_names)

    return {"seconds": timed(work)}


SIDES = {
    "isotrain": time_isotrain,
    "tokenizer": lambda pattern, _: time_tokenizer(pattern, backend=False),
    "backend": lambda pattern, _: time_tokenizer(pattern, backend=True),
    "map in threads": lambda pattern, _: time_map(pattern, None),
    "map in processes": lambda pattern, _: time_map(pattern, len(CORES)),
}


def run_side(side: str, pattern: str, tiny: str, cores: int) -> None:
    os.sched_setaffinity(0, CORES[:cores])
    found = SIDES[side](pattern, tiny)
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(json.dumps(found | {"peak": peak / 1024}))


def measure(side: str, pattern: str, cores: int = len(CORES)) -> dict[str, float]:
    scratch = Path(pattern).parents[1]
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        command = [sys.executable, __file__, "--side", side, pattern, str(scratch / "tiny.jsonl"), str(cores)]
        environment = {"ISOTRAIN_CACHE": cache, "TOKENIZERS_PARALLELISM": "true"}
        return json.loads(output_of(command, environment).splitlines()[-1])


def report_rates(scratch: Path, lines: list[str], rounds: int) -> None:
    print(
        f"| Rows | MB/s | Of the tokenizer's rate | Of its backend's | Against `datasets.map` | "
        f"{len(CORES)} cores against 1 |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for kind in sized(["short texts", "completions", "documents"], ["completions"]):
        pattern, size = write_corpus(scratch / kind, rows_of(kind, lines), 32 * MB), 32
        by_round = []
        for _ in range(rounds):
            seconds = {side: measure(side, pattern)["seconds"] for side in sized(SIDES, ["isotrain", "backend"])}
            alone = measure("isotrain", pattern, cores=1)["seconds"]
            mapped = min(seconds.get(side, 0) for side in ("map in threads", "map in processes"))
            others = [size, seconds.get("tokenizer", 0), seconds["backend"], mapped, alone]
            by_round.append([each / seconds["isotrain"] for each in others])
        rate, *shares, mapped, scaling = map(statistics.median, zip(*by_round, strict=True))
        print(f"| {kind} | {rate:.1f} | {shares[0]:.0%} | {shares[1]:.0%} | {mapped:.2f} | {scaling:.2f} |", flush=True)


def report_growth(scratch: Path, lines: list[str], rounds: int) -> None:
    print("| Corpus | Seconds | A warm start, s | The largest process, MiB |\n|---|--:|--:|--:|")
    corpora = {
        f"{count:,} shards of 20 kB": ("short texts", count * MB // 50, count) for count in sized([200, 2000], [2])
    }
    corpora |= {f"One file of {size:,} MB": ("documents", size * MB, 1) for size in sized([100, 1000], [])}
    for name, (kind, size, shards) in corpora.items():
        found = measure("isotrain", write_corpus(scratch / name, rows_of(kind, lines), size, shards))
        print(f"| {name} | {found['seconds']:.1f} | {found['warm']:.2f} | {found['peak']:.0f} |", flush=True)


def main() -> None:
    reports = {"rates": report_rates, "growth": report_growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, from whose lines the rows are made")
    parser.add_argument("--only", choices=reports)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    options = parser.parse_args()
    lines = [line for line in options.text.read_text(encoding="utf-8").splitlines(keepends=True) if line.strip()]
    with tempfile.TemporaryDirectory() as scratch:
        tiny = islice(rows_of("completions", lines), 3)
        Path(scratch, "tiny.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny))
        for name, report in reports.items():
            if options.only in (None, name):
                report(Path(scratch), lines, options.rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        run_side(*sys.argv[2:5], int(sys.argv[5]))
    else:
        main()
