"""Audio seconds per second: isotrain, with and without padding, against a loop that works as SLAM-LLM does.

Without padding the two compute different things. With it they give the same losses, which is checked.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from measure import LOSS_TOLERANCE, MODEL, Result, measure
from safetensors.torch import save_file
from transformers import AutoConfig

from isotrain.data.audio import measure_audio
from isotrain.models import LinearProjector

ENCODER = "openai/whisper-tiny"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", type=Path, nargs="+", help="JSONL with source and target")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--micro", type=int, nargs="+", default=[1, 2, 4], help="the peer's micro-batches to try")
    options = parser.parse_args()
    print("| | audio s/s | against the peer | peak GiB | whole command, s |\n|---|--:|--:|--:|--:|")
    for manifest in options.manifests:
        with tempfile.TemporaryDirectory() as scratch:
            compare(manifest.absolute(), Path(scratch), options)


def compare(manifest: Path, scratch: Path, options: argparse.Namespace) -> None:
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    rows = rows[:: len(rows) // (options.steps * options.batch)][: options.steps * options.batch]
    rows = [row | {"source": str(manifest.parent / row["source"])} for row in rows]
    (data := scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    timed = [measure_audio(Path(row["source"])) for row in rows[options.batch :]]
    audio_seconds = sum(facts["samples"] / facts["rate"] for facts in timed)
    widths = (AutoConfig.from_pretrained(name).hidden_size for name in (ENCODER, MODEL))
    save_file(LinearProjector(*widths).state_dict(), projector := scratch / "projector.safetensors")

    def ours(*overrides: str) -> Result:
        work = [f"data={{train: {data}, shuffle: false}}", f"model.projector_weights={projector}", "eval.samples=0"]
        work += [f"model.name={MODEL}", f"model.encoder={ENCODER}"]
        work += [f"train={{batch_size: {options.batch}, steps: {options.steps}, precision: fp32}}"]
        command = [sys.executable, "-m", "isotrain", "train", "asr", *work, "checkpoint.enabled=false", *overrides]
        return measure(lambda folder: [*command, f"output={folder}"], {"ISOTRAIN_CACHE": str(scratch / "cache")})

    def peer(micro: int) -> Result:
        work = {"model": MODEL, "encoder": ENCODER, "data": data, "projector": projector, "micro": micro}
        work |= {"steps": options.steps, "batch": options.batch}
        script = [sys.executable, str(Path(__file__).with_name("speech_peer.py"))]
        return measure(lambda to: [*script, *(f"--{k}={v}" for k, v in work.items()), f"--result={to}/metrics.jsonl"])

    runs = {f"the peer, micro-batches of {micro}": (peer, micro) for micro in options.micro}
    runs |= {"isotrain": (ours, "model.pad_audio=false"), "isotrain, padded": (ours, "model.pad_audio=true")}
    runs |= {"isotrain, encoding on the fly": (ours, "runtime.cache_features=false")}
    best, results = 0.0, {}
    for name, (run, setting) in runs.items():
        started = time.perf_counter()
        result = results[name] = run(setting)
        rate = audio_seconds / sum(step["seconds"] for step in result.steps[1:])
        best = max(best, rate) if run is peer else best
        figures = f"{rate:.2f} | {'' if run is peer else f'{rate / best:.1f}'} | {result.peak_bytes / 2**30:.1f}"
        print(f"| {manifest.parent.name}: {name} | {figures} | {time.perf_counter() - started:.0f} |", flush=True)
    gap = results["isotrain, padded"].loss_gap(next(iter(results.values())))
    print(f"With padding, the losses differ by {gap:.0e}.")
    if gap > LOSS_TOLERANCE:
        sys.exit("The peer doesn't give isotrain's losses, so the speeds can't be compared")


if __name__ == "__main__":
    main()
