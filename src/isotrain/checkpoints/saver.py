"""Writes checkpoints, beside training where memory allows, and publishes each only once it is whole."""

import json
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.utils.dlpack import from_dlpack

from isotrain.caching import cache_folder
from isotrain.checkpoints.format import (
    METADATA,
    STATE,
    describe_file,
    folder_name,
    published,
    remove_checkpoint,
    write_manifest,
)
from isotrain.checkpoints.state import State
from isotrain.errors import TrainingError, brief
from isotrain.files import atomic_write
from isotrain.memory.spill import releasing_pages
from isotrain.memory.usage import free_host_bytes
from isotrain.parallel.files import receive_files, sees_main_folder, send_files
from isotrain.parallel.shards import local_tensor
from isotrain.run.folder import STABLE_STEPS, RunFolder, to_json
from isotrain.terminal import log, working

# How long a rank that has met an error waits to see whether all have.
_SECONDS_TO_AGREE = 5


class _OneAtATime(dcp.DefaultSavePlanner):
    """torch's writer holds every tensor until its file ends. This gives it views, and frees each copy once written."""

    _staged: Tensor | None = None

    def transform_object(self, write_item: Any, object: Any) -> Any:
        if self._staged is not None:  # written by now: the writer takes one tensor at a time
            self._staged.untyped_storage().resize_(0)
            self._staged = None
        if not object.is_cpu:
            self._staged = object.detach().cpu()
            return self._staged
        # As a view of exactly its own bytes, or the writer would copy each shard that has padding behind it.
        return from_dlpack(object.detach()) if object.numel() else object


class _ExistingFolders(FileSystem):
    """torch's writer makes its folder anew. After a move, that would put the checkpoint where the run no longer is."""

    def mkdir(self, path: object) -> None:
        pass


class Saver:
    def __init__(self, state: State, folder: RunFolder) -> None:
        self.state, self.folder, self.settings = state, folder, state.engine.config.checkpoint
        self._world = state.engine.world.for_another_thread()
        self._sees_folder = sees_main_folder(self._world, folder.path)
        self._pending: Future[int] | None = None
        self._last_save = time.monotonic()

    def overdue(self) -> bool:
        """By this rank's clock."""
        minutes = self.settings.minutes
        return minutes is not None and time.monotonic() - self._last_save >= 60 * minutes

    def save(self, last: bool, rotate: bool = True) -> None:
        """After the `last` one there is no training to overlap with."""
        if not self.settings.enabled:
            return
        started = time.monotonic()
        self.wait()
        step, world = self.state.summary["step"], self.state.engine.world
        if step == self.state.summary.get("checkpoint_step"):
            return
        tensors, scalars = self.state.tensors(), to_json(self.state.scalars(), indent=1)
        # Twice the copy, so that training keeps its room too.
        lacks_room = 2 * sum(local_tensor(tensor).nbytes for tensor in tensors.values()) > free_host_bytes(
            world.local_size
        )
        in_background = (
            self.state.engine.plan.saves_in_background and not last and not world.all_reduce_max(lacks_room)[0]
        )
        if in_background:
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        pending = self._pending = Future()

        def write() -> None:
            try:
                with releasing_pages():
                    self._write_following_moves(step, tensors, scalars)
                if rotate and world.is_main:
                    self._rotate()
                tensors.clear()
                pending.set_result(step)
            except BaseException as error:
                pending.set_exception(error)

        # A daemon, so that a second Ctrl-C doesn't have to wait for it.
        threading.Thread(target=write, name="isotrain-save", daemon=True).start()
        if not in_background:
            self.wait()
        self._last_save = time.monotonic()
        log.debug(f"Saving step {step} held training up for {self._last_save - started:.3f} s")

    def save_after_error(self, is_whole: bool) -> bool:
        """If every rank has met an error, and holds the `is_whole` state of one step. Returns whether that is saved.

        The older checkpoints all stay, since this one may hold the cause.
        """
        summary = self.state.summary
        with suppress(TrainingError):  # this one may still work
            self.wait()
        if not self.settings.enabled or not self._world.all_arrive(_SECONDS_TO_AGREE):
            return False
        if set(self._world.gather((is_whole, summary["step"]))) != {(True, summary["step"])} or not summary["step"]:
            return False
        self.save(last=True, rotate=False)
        return True

    def has_failed(self) -> bool:
        """Whether `wait` would raise. Ranks see that at different times, so they have to agree before it is called."""
        if self._pending is None or not self._pending.done():
            return False
        if self._pending.exception() is not None:
            return True
        self.wait()
        return False

    def wait(self) -> None:
        """Until the save in progress is published. Its error, if any, is raised here."""
        pending, self._pending = self._pending, None
        if pending is not None:
            with working("Waiting for the checkpoint"):
                self.state.summary["checkpoint_step"] = pending.result()
            self.folder.write_summary(self.state.summary)

    def _write_following_moves(self, step: int, tensors: dict[str, Tensor], scalars: str) -> None:
        """A second time, if the run folder was moved in the middle of the first."""
        place = self.folder.path
        try:
            self._write(step, tensors, scalars)
        except TrainingError:
            if self._world.on_main(lambda: self.folder.path == place):
                raise
            self._write(step, tensors, scalars)

    def _write(self, step: int, tensors: dict[str, Tensor], scalars: str) -> None:
        world, target = self._world, self.folder.checkpoints / folder_name(step)
        partial, needed = target.with_suffix(".partial"), total_bytes(tensors)
        publishing = ExitStack()

        def prepare() -> None:
            with _explaining_failure(target, needed):
                publishing.enter_context(atomic_write(target, partial)).mkdir()

        def publish(files: dict[str, Any]) -> None:
            with _explaining_failure(target, needed):
                for name in files:  # another host may still see a moved folder under its old name
                    (partial / name).stat()
                (partial / STATE).write_text(scalars, encoding="utf-8")
                write_manifest(partial, files | {name: describe_file(partial / name) for name in (STATE, METADATA)})
                self.folder.sync_lines()
                publishing.close()

        def write_own() -> dict[str, Any]:
            with _explaining_failure(target, needed):
                return self._write_shards(partial, tensors)

        with publishing:
            world.on_main(prepare)
            files = {name: entry for each in world.each(write_own) for name, entry in each.items()}
            world.on_main(lambda: publish(files))
        log.debug(f"Saved {target}")

    def _write_shards(self, partial: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """A rank on a host that can't see the run folder writes elsewhere, and sends its files to rank 0."""
        world, folder = self._world, partial
        with ExitStack() as stack:
            if not self._sees_folder[world.rank]:
                cache_folder().mkdir(parents=True, exist_ok=True)
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cache_folder())))
            # Copying ahead would open a CUDA stream from this thread, and so on GPU 0.
            writer = dcp.FileSystemWriter(folder, sync_files=True, per_thread_copy_ahead=0)
            writer.fs = _ExistingFolders()
            dcp.save(
                tensors,
                storage_writer=writer,
                planner=_OneAtATime(),
                process_group=world.cpu_group,
                no_dist=world.size == 1,
            )
            paths = sorted(folder.glob(f"__{world.rank}_*.distcp"))
            if folder != partial:
                send_files(world, paths, 0)
            if world.is_main:
                receive_files(world, partial, [rank for rank, sees in enumerate(self._sees_folder) if not sees])
            return {path.name: describe_file(path) for path in paths}

    def _rotate(self) -> None:
        """Keep the newest ones, and the best one that each of them names: a resume from any of them may need it.

        The last one before a decay stays too, to branch from.
        """
        every = published(self.folder.checkpoints)
        newest = list(every)[-self.settings.keep :]
        kept = {*newest, *self.state.summary.get(STABLE_STEPS, ())}
        for step in newest:
            try:
                kept.add(json.loads((every[step] / STATE).read_text(encoding="utf-8"))["summary"]["best_step"])
            except (OSError, ValueError, KeyError):
                return  # one that we meant to rely on is damaged, so the older ones stay
        for step in every.keys() - kept:
            try:
                remove_checkpoint(every[step])
            except OSError as error:
                log.warning(f"{every[step]} can't be removed ({brief(error)}). Training goes on.")


def total_bytes(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


@contextmanager
def _explaining_failure(target: Path, needed: int) -> Iterator[None]:
    try:
        yield
    except (OSError, dcp.CheckpointException) as error:
        cause: BaseException = error if isinstance(error, OSError) else next(iter(error.failures.values()))[0]
        raise TrainingError(
            f"can't write {target}, which needs {needed:,} bytes ({brief(cause.__context__ or cause)}). "
            "The older checkpoints are untouched: make room, and run the same command again."
        ) from None
