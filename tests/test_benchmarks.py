"""Every benchmark script still runs, at a tiny size. Its figures mean nothing here."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.footage import save_text_encoder
from tests.pictures import save_vision_model
from tests.sounds import sound, write_wav
from tests.tasks.post_training.plain import make_pairs
from tests.tiny import make_rows, save_model, write_jsonl

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SPEED = f"speed.py . --peers {sys.executable} --steps 1 --search-steps 1"
#: Each command, and what it must print.
RUNS = {
    "saving.py": r"\| trainer \| \d.*\n\| isotrain \| \d",
    "sharded_memory.py": r"a sequence group of 2 \| -?\d",
    "generating.py . --tasks text": r"\| text \| \d.* 3 of 3",
    "flatness.py": r"Ten times the batch \| \d",
    "preparing.py text/plain.txt": r"(?s)\| completions \| -?\d.*2 shards of 20 kB \| -?\d",
    "large_corpus.py": r"resumed after step 100 \| \d",
    "muon.py text/plain.txt": r"\| muon \| 0.001 \| \d",
    "memory_cap.py text/summaries/train.jsonl --steps 2 --caps 1.5": r"1\.5, evicted \| micro-batches",
    "memory_large.py --tokens 16": r"Step 3 repeated exactly",
    "memory_forecast.py . --only SmolLM2": r"\| SmolLM2 \| \d",
    "post_training.py text/preferences.jsonl --ours-only --steps 2": r"(\| (dpo|reward).* \| \d.*\n){3}",
    "rl.py text/preferences.jsonl --ours-only --steps 1": r"A step takes \d",
    "large_models.py": r"(?s)parallel.experts=2` \| \d.*70B \| \d",
    "qlora_learning.py text/summaries --steps 1": r"isotrain \| \d.* \| \d",
    "vision.py --steps 1": r"3 epochs take \d",
    "wan_sizes.py": r"\| tiny \| all \| 8 of 80 GiB \| \d",
    "deepspeed_parity.py --ours-only --configs 'stage 1, no scheduler'": r"the last rate is 0\.003",
    "speech_speed.py speech/digits/train.jsonl --steps 2 --batch 1 --micro 1": r"With padding, the losses differ by",
    f"{SPEED} --cases summaries --settings 'trainer --micro 2'": r"\| summaries \| trainer --micro 2 \| \d",
    f"{SPEED} --cases stdit3 speech --settings 'loop --micro 2' --search-only": r"stdit3 \| loop.*\n\| speech \| loop",
    f"{SPEED} --cases whisper --settings 'whisper --micro 1' --search-only": r"\| whisper \| whisper",
}
#: Even at a tiny size, these start so many processes that their imports take a minute.
MANY_PROCESSES = "large_models.py", "sharded_memory.py", "qlora_learning.py", "preparing.py", "large_corpus.py"
WIDE = *MANY_PROCESSES, "muon.py", "vision.py"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    save_model("llama", folder / "language", max_position_embeddings=2048)
    save_text_encoder("t5", folder / "t5")
    (folder / "text/summaries").mkdir(parents=True)
    rows = [{"prompt": row["prompt"], "label": row["completion"]} for row in make_rows(100)]
    write_jsonl(folder / "text/summaries/train.jsonl", rows)
    (folder / "text/plain.txt").write_text("".join(row["prompt"] + "\n" for row in make_rows(300)))
    pairs = [{key: [{"role": "user", "content": text}] for key, text in pair.items()} for pair in make_pairs(8)]
    write_jsonl(folder / "text/preferences.jsonl", pairs)
    for name in ("digits", "sentences"):
        (folder / "speech" / name).mkdir(parents=True)
        write_wav(folder / "speech" / name / "a.wav", sound(0.5))
        write_jsonl(folder / "speech" / name / "train.jsonl", [{"source": "a.wav", "target": "the cat"}] * 24)
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
@pytest.mark.parametrize(
    "line",
    [pytest.param(line, marks=[pytest.mark.slow] if line.startswith(WIDE) else []) for line in RUNS],
    ids=lambda line: line.replace(SPEED, "speed.py")[:30],
)
def test_a_script_runs(line, inputs):
    script, *arguments = shlex.split(line)
    if script == "vision.py":
        save_vision_model("idefics3", inputs / "vision")
    command, environment = [sys.executable, BENCHMARKS / script, *arguments], {"BENCHMARK_TINY": str(inputs)}
    result = subprocess.run(command, cwd=inputs, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0 and re.search(RUNS[line], result.stdout), result.stdout + result.stderr


def test_no_script_is_left_out():
    """Those scripts start the peers."""
    scripts = {path.name for path in BENCHMARKS.glob("*.py") if "__main__" in path.read_text()}
    peers = {"text_peer.py", "loop_peer.py", "speech_peer.py", "whisper_peer.py", "pairs_peer.py", "rl_peer.py"}
    peers.add("vision_peer.py")
    assert scripts - peers == {line.split()[0] for line in RUNS}
