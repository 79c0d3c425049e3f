"""Times isotrain and its peers on one GPU, one process at a time. `make test-gpu` runs it. It imports no torch."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.cases import Size, get_case
from benchmarks.gpu.worker import INPUTS, OURS

#: Dense 16-bit TFLOP/s with fp32 accumulation, by the makers' data sheets. The first name that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "T4": 65}


class Process:
    """A child with a log file. It ends at a deadline at the latest, with all that it has started."""

    def __init__(self, arguments: Sequence[object], log: Path, **environment: str) -> None:
        self.log = log
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.STDOUT,
                env=os.environ | environment,
                start_new_session=True,
            )

    def finish(self, deadline: float) -> str | None:
        """Gives it a line, and waits. Returns what went wrong, if anything."""
        try:
            self._process.communicate(b"\n", timeout=max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return "stopped at the time limit"
        finally:
            self.kill()
        last_lines = self.log.read_text(errors="replace").strip().splitlines()[-1:]
        return (
            f"exit status {self._process.returncode}: {''.join(last_lines)[:200]}" if self._process.returncode else None
        )

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Race:
    def __init__(self, names: Sequence[str], folder: Path, simulated: bool, extras: Sequence[str]) -> None:
        """`extras` are further arguments for the workers."""
        self._names, self._folder, self._simulated, self._extras = names, folder, simulated, extras
        self._size: Size = "tiny" if simulated else "full"
        self._started: list[Process] = []
        self._contenders: dict[tuple[str, str], Process] = {}
        self._input_problems: dict[str, str | None] = {}
        self.failed = False

    def _start(self, name: str, size: Size, role: str) -> Process:
        inputs = self._folder / f"{name}-{size}"
        output = inputs / role.replace(" ", "-")
        output.mkdir(parents=True)
        code = "import tests.simcuda; " * self._simulated + "from benchmarks.gpu.worker import main; main()"
        arguments = ["-c", code, name, size, role, inputs, output, *self._extras]
        # isotrain's allocator setting goes to the peers too.
        self._started.append(Process(arguments, output / "log", PYTORCH_ALLOC_CONF="expandable_segments:True"))
        return self._started[-1]

    def _roles(self, name: str, size: Size) -> list[str]:
        has_liger = find_spec("liger_kernel") is not None and not self._simulated
        peers = get_case(name, size).peers
        return [OURS, *(peer for peer, settings in peers.items() if settings and (has_liger or "Liger" not in peer))]

    def prepare(self, deadline: float, warm_up: bool) -> None:
        """What isn't timed, and may share the GPU: writing the inputs, filling the compiler's cache, and imports."""

        def fill_cache(name: str) -> None:
            inputs, *others = (self._start(name, "warm-up", role) for role in [INPUTS, *self._roles(name, "warm-up")])
            inputs.finish(deadline)
            with ThreadPoolExecutor() as threads:
                list(threads.map(lambda process: process.finish(deadline), others))

        with ThreadPoolExecutor() as threads:
            warming = [threads.submit(fill_cache, name) for name in self._names if warm_up]
            for name in self._names:
                self._input_problems[name] = self._start(name, self._size, INPUTS).finish(deadline)
            for name in self._names:
                self._contenders |= {
                    (name, role): self._start(name, self._size, role) for role in self._roles(name, self._size)
                }
            for each in warming:
                each.result()

    def run(self, card: str, deadline: float) -> Iterator[str]:
        """The lines of the result."""
        rates = [rate for model, rate in _PEAK_TFLOPS.items() if re.search(rf"\b{model}\b", card)]
        peak = rates[0] if rates and not self._simulated else None
        for name in self._names:
            case = get_case(name, self._size)
            yield f"{case.title}: {case.batch_size} samples a step"
            results = []
            for role in self._roles(name, self._size):
                process = self._contenders[name, role]
                started = time.monotonic()
                problem = self._input_problems[name] or process.finish(deadline)
                with process.log.open("a") as log:
                    print(f"This took {time.monotonic() - started:.0f} s.", file=log)
                path = process.log.with_name("results.jsonl")
                lines = path.read_text().splitlines() if path.exists() else []
                results += [{"role": role, **json.loads(line)} for line in lines]
                results += [{"role": role, "setting": "", "problem": problem}] if problem else []
                self.failed |= bool(problem) and "Liger" not in role
            yield from (
                f"  {line}" for line in _describe(results, peak, case.model_type == "llama")
            )  # others draw noise
            if any("Liger" in peer for peer in case.peers) and not any("Liger" in each["role"] for each in results):
                yield "  Liger's kernels were not tried."

    def close(self) -> None:
        for process in self._started:
            process.kill()


def _describe(results: list[dict], peak_tflops: float | None, compares_losses: bool) -> Iterator[str]:
    ours = next((each for each in results if each["role"] == OURS and "seconds" in each), None)
    for each in results:
        who = f"{each['role']}, {each['setting']}".rstrip(", ")
        if "problem" in each:
            yield f"{who}: {each['problem']}"
            continue
        figures = [f"{each['seconds']:.4f} s a step ({each['range'][0]:.4f} to {each['range'][1]:.4f})"]
        if ours is not None:
            tflops = ours["flops"] / each["seconds"] / 1e12
            figures += [f"{ours['tokens'] / each['seconds']:,.0f} tokens/s", f"{tflops:.0f} TFLOP/s"]
            figures += [f"MFU {tflops / peak_tflops:.1%}"] if peak_tflops else []
        figures += [f"padding {each['padding']:.0%}"] if "padding" in each else []
        yield f"{who}: {', '.join(figures)}"
    peers = [each for each in results if each["role"] != OURS and "seconds" in each]
    if ours is None:
        return
    if peers:
        yield f"Against the fastest peer: {min(each['seconds'] for each in peers) / ours['seconds']:.2f} times as fast"
    if peers and compares_losses:
        yield f"Loss at step 1: {ours['first_loss']:.4f}, and the peer's {peers[0]['first_loss']:.4f}"
    forecast, peak = ours["forecast_bytes"] / 2**30, ours["peak_bytes"] / 2**30
    yield f"Memory: forecast {forecast:.1f} GiB, peak {peak:.1f} GiB ({forecast / peak - 1:+.1%})"
    yield f"From the call to the end of step 1: {ours['until_first_step']:.0f} s"
