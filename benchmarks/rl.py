"""GRPO beside TRL's GRPOTrainer, and generation beside stock `generate`, in fp32. Run nothing else meanwhile.

Every side samples 8 replies to each of the same 4 prompts, and is made to end them at the same uneven lengths. The two
sides run in turns. Every reply has an advantage, so isotrain can leave none out.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import ONEDNN, OUR_ALLOCATOR, TINY, Result, measure, sized, spread

from isotrain.cpu.onednn import onednn_is_faster

MODEL = f"{TINY}/language" if TINY else "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP = 4, 8
SHORTEST, LONGEST = sized((8, 96), (2, 6))
PEER_SETTINGS = ["--micro 1", "--micro 2", "--micro 8", "--micro 4 --cache static"]
HERE = Path(__file__).parent


def write_prompts(source: Path, path: Path, even: bool) -> None:
    """As plain texts in the model's chat format, so that both sides have the very same tokens.

    `even` takes the prompts of about the median length, so that the peer pads them little.
    """
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    with source.open(encoding="utf-8") as file:
        chats = [json.loads(line)["prompt"] for line in file]
    texts = [chat[-1]["content"] for chat in chats]
    if tokenizer.chat_template:
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    if even:
        texts = sorted(texts, key=lambda text: len(tokenizer(text).input_ids))[(len(texts) - PROMPTS) // 2 :]
    with path.open("w") as prompts:
        for text in texts[:PROMPTS]:
            lengths = [rng.randint(SHORTEST, LONGEST) for _ in range(GROUP)]
            print(json.dumps({"prompt": text, "lengths": lengths}), file=prompts)
            print(f"A prompt of {len(tokenizer(text).input_ids)} tokens, with replies of {lengths}", file=sys.stderr)


def run(program: list[str], data: Path, steps: int, environment: dict[str, str] | None = None) -> Result:
    def command(folder: Path) -> list[str]:
        work = {
            "task": f"{HERE}/rl_ours.py:FixedLengths",
            "output": str(folder),
            "model": {"name": MODEL},
            "method": {"rewards": [f"{HERE}/rl_ours.py:by_number"], "group": GROUP, "max_new_tokens": LONGEST},
            "data": {"train": str(data), "shuffle": False},
            "train": {"batch_size": PROMPTS, "steps": steps, "precision": "fp32"},
            "optimizer": {"lr": 1e-6, "schedule": "constant", "clip": 1.0},
            "checkpoint": {"enabled": False},
            "eval": {"samples": 0},
        }
        (folder / "work.json").write_text(json.dumps(work))
        return [*program, str(folder / "work.json")]

    return measure(command, environment)


def seconds(result: Result, part: str = "seconds") -> float:
    """The first step warms up, unless it is the only one."""
    return median(step[part] for step in result.steps[1:] or result.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="rows whose prompt is a list of messages")
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--ours-only", action="store_true")
    parser.add_argument("--settings", nargs="+", default=PEER_SETTINGS, help="the peer settings to search")
    parser.add_argument(
        "--prompts", choices=["even", "first"], default="even", help="of equal lengths, or as they come"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    if not (options.peers or options.ours_only):
        parser.error("give --peers, or --ours-only")
    tuning = OUR_ALLOCATOR | ({ONEDNN: "1"} if onednn_is_faster() else {})
    with tempfile.TemporaryDirectory() as scratch:
        write_prompts(options.data, data := Path(scratch, "prompts.jsonl"), options.prompts == "even")

        def ours() -> Result:
            return run([sys.executable, "-m", "isotrain", "train"], data, options.steps)

        def peer(settings: str, steps: int) -> Result:
            result = run([options.peers, str(HERE / "rl_peer.py"), *settings.split()], data, steps, tuning)
            print(f"{settings}: {seconds(result):.1f} s", file=sys.stderr)
            return result

        if options.ours_only:
            result = ours()
            print(f"A step takes {seconds(result):.1f} s, of which {seconds(result, 'generating'):.1f} s generate")
            return
        best = options.settings[0]
        if len(options.settings) > 1:
            best = min(options.settings, key=lambda settings: seconds(peer(settings, 1)))
        rounds = [(ours(), peer(best, options.steps)) for _ in range(options.rounds)]

    lengths = {step["reply_length"] for results in rounds for result in results for step in result.steps}
    if len(lengths) > 1:
        sys.exit(f"The replies' mean lengths differ ({lengths}), so the speeds can't be compared")
    print(
        f"TRL's best: {best}. Peak GiB, ours and TRL's: {', '.join(f'{r.peak_bytes / 2**30:.1f}' for r in rounds[0])}"
    )
    print("| Work | isotrain, seconds | Peer, seconds | Ratio |\n|---|--:|--:|--:|")
    for title, part in [("A whole step", "seconds"), ("Generation", "generating")]:
        own, other = (median(seconds(each, part) for each in side) for side in zip(*rounds, strict=True))
        ratios = spread([seconds(theirs, part) / seconds(one, part) for one, theirs in rounds], ".2f")
        print(f"| {title} | {own:.1f} | {other:.1f} | {ratios} |")


if __name__ == "__main__":
    main()
