"""Real processes in a gloo group. They fork from a server that has done the imports, so a group starts in a second."""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing import forkserver
from pathlib import Path

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


def _rank_main(rank, size, folder, environment, function, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", TOKENIZERS_PARALLELISM="false")
    torch.set_num_threads(1)
    if size > 1:
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    try:
        outcome = function(*arguments)
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        outcome = error
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcome))
    if size > 1 and not isinstance(outcome, BaseException):
        dist.barrier()
    os._exit(0)


class Ranks:
    """Runs `function(*arguments)` on each of `size` processes."""

    def __init__(self, size, function, *arguments):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        common = size, self._folder, dict(os.environ), function, arguments
        self.processes = [_CONTEXT.Process(target=_rank_main, args=(rank, *common)) for rank in range(size)]

    def __enter__(self):
        with contextlib.chdir(Path(__file__).parents[1]):  # where the server finds what it preloads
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

    def outcomes(self, timeout=600):
        """Each rank's result, or the exception that it raised."""
        wait_until(lambda: not self.alive(), timeout)
        return [pickle.loads((self._folder / f"{rank}.pickle").read_bytes()) for rank in range(len(self.processes))]


def on_ranks(size, function, *arguments):
    """Each rank's result. If any raised, so does this."""
    with Ranks(size, function, *arguments) as ranks:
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
