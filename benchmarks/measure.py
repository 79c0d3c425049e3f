"""Runs a trainer as a process of its own, and measures it from outside."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TypeVar

T = TypeVar("T")

#: A folder with two tiny models. The tests set it, to see in seconds that a script still works.
TINY = os.environ.get("BENCHMARK_TINY")
MODEL = f"{TINY}/language" if TINY else "HuggingFaceTB/SmolLM2-135M"
T5 = f"{TINY}/t5" if TINY else "google-t5/t5-small"
# isotrain's allocator settings, as any other program would get them.
OUR_ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
}
LOSS_TOLERANCE = 1e-4
ONEDNN = "PEER_USES_ONEDNN"


def sized(full: T, tiny: T) -> T:
    return tiny if TINY else full


def output_of(command: list[str], environment: Mapping[str, str] | None = None) -> str:
    """Its messages are shown only if it fails."""
    result = subprocess.run(command, env={**os.environ, **(environment or {})}, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr[-4000:])
    return result.stdout


def spread(values: Sequence[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def tune_peer() -> None:
    """If it is asked to, a peer has oneDNN do its fp32 products, as isotrain does where that is faster."""
    if os.environ.get(ONEDNN):
        import torch

        torch.backends.mkldnn.matmul.fp32_precision = "bf16"


def compile_blocks(model) -> None:
    """Each block alone, and the loss. That takes a tenth as long as the whole model."""
    import torch
    from transformers import GenerationMixin, GradientCheckpointingLayer

    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=True)
        elif isinstance(module, GenerationMixin):
            module.loss_function = torch.compile(module.loss_function, dynamic=True)


@dataclass
class Result:
    """The first step pays for warming up and compiling, so speeds leave it out."""

    steps: list[dict]
    peak_bytes: int
    read_bytes: int = 0
    #: What isotrain said that it chose.
    choice: str = ""
    output: str = ""

    def rate(self, quantity: str = "tokens") -> float:
        return sum(step[quantity] for step in self.steps[1:]) / sum(step["seconds"] for step in self.steps[1:])

    def loss_gap(self, other: "Result") -> float:
        pairs = list(zip(self.steps, other.steps, strict=False))
        assert all(ours["tokens"] == theirs["tokens"] for ours, theirs in pairs), "the two did different work"
        return max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs)


def measure(
    command: Callable[[Path], list[str]],
    environment: Mapping[str, str] | None = None,
    meanwhile: Callable[[int], None] | None = None,
) -> Result:
    """`command` gets a folder, where it leaves `metrics.jsonl`. The peak is that of its largest process.

    `meanwhile` is called with the process's id, again and again, until that ends.
    """
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command(Path(scratch)), env={**os.environ, **(environment or {})}, stdout=output, stderr=output
        )
        while meanwhile and not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            meanwhile(process.pid)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        if status:
            raise RuntimeError(output.read()[-2000:])
        lines = map(json.loads, (Path(scratch) / "metrics.jsonl").read_text().splitlines())
        said = output.read()
        choice = "".join(re.findall(r"(micro-batches of .*), (?:not )?compiled", said))
        steps = [line for line in lines if "loss" in line]
        return Result(steps, usage.ru_maxrss * 1024, usage.ru_inblock * 512, choice, said)


def run_isotrain(data: Path, steps: int, *arguments: str, meanwhile: Callable[[int], None] | None = None) -> Result:
    config = {
        "model": {"name": MODEL},
        "data": {"train": str(data.absolute()), "shuffle": False},
        "train": {"batch_size": 8, "steps": steps, "precision": "fp32"},
        "optimizer": {"lr": 1e-4, "schedule": "constant", "clip": 1.0},
        "checkpoint": {"enabled": False},
    }

    def command(folder: Path) -> list[str]:
        (folder / "work.yaml").write_text(json.dumps(config))
        return [sys.executable, "-m", "isotrain", "train", str(folder / "work.yaml"), f"output={folder}", *arguments]

    return measure(command, meanwhile=meanwhile)
