"""Real processes in a gloo group. They fork from a server that has done the imports, so a group starts in a second."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing import forkserver
from pathlib import Path

import torch
import torch.distributed as dist

SIMULATED = "tests.simcuda" in sys.modules
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.simcuda", "tests.preloaded"] if SIMULATED else ["tests.preloaded"])


def _take_gpu(rank, size):
    """Returns the backend. NCCL refuses ranks that share a GPU, and gloo doesn't."""
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return "nccl" if torch.cuda.device_count() >= size else "cuda:gloo"


def _rank_main(rank, size, folder, environment, on_gpus, function, arguments):
    faulthandler.register(signal.SIGUSR2, os.open(folder / f"{rank}.stack", os.O_WRONLY | os.O_CREAT))
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
    if not on_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    backend = _take_gpu(rank, size) if on_gpus else "gloo"
    if size > 1:
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    try:
        outcome = function(*arguments)
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        outcome = error
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcome))
    if size > 1 and not isinstance(outcome, BaseException):
        dist.all_reduce(torch.zeros(1, device="cuda" if on_gpus else "cpu"))  # nobody leaves before the others
        if on_gpus:
            torch.cuda.synchronize()
    os._exit(0)


class Ranks:
    """Runs `function(*arguments)` on each of `size` processes."""

    def __init__(self, size, function, *arguments, on_gpus=False):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        common = size, self._folder, dict(os.environ), on_gpus, function, arguments
        # The server's imports may have touched the real CUDA, which doesn't survive a fork.
        self._context = multiprocessing.get_context("spawn") if on_gpus and not SIMULATED else _CONTEXT
        self.processes = [self._context.Process(target=_rank_main, args=(rank, *common)) for rank in range(size)]

    def __enter__(self):
        with contextlib.chdir(Path(__file__).parents[1]):  # where the server finds what it preloads
            if self._context is _CONTEXT:
                forkserver.ensure_running()
        for process in self.processes:
            process.start()
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.join()
        self._scratch.cleanup()

    def alive(self):
        return any(process.is_alive() for process in self.processes)

    def stacks(self):
        """Where each rank that is still alive stands."""
        for rank, process in enumerate(self.processes):
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR2)
                time.sleep(1)
                yield (self._folder / f"{rank}.stack").read_text()

    def outcomes(self, timeout=600):
        """Each rank's result, or the exception that it raised."""
        wait_until(lambda: not self.alive(), timeout)
        return [pickle.loads((self._folder / f"{rank}.pickle").read_bytes()) for rank in range(len(self.processes))]


def on_ranks(size, function, *arguments, on_gpus=False):
    """Each rank's result. If any raised, so does this."""
    with Ranks(size, function, *arguments, on_gpus=on_gpus) as ranks:
        outcomes = ranks.outcomes()
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if errors:
        raise min(errors, key=lambda error: "gloo" in str(error))  # the cause, not the broken connections after it
    return outcomes


def wait_until(condition, timeout=180, pause=0.01):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
