"""The files of a run. Each is replaced whole or appended to by the line, so a kill leaves none half-written."""

import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from isotrain.config import Config
from isotrain.config_file import dump_config, load_config
from isotrain.errors import TrainingError, UserError, brief

if TYPE_CHECKING:
    from isotrain.task import Attachment

FORMAT_VERSION = 1
# In `model/`: the step that its weights are from.
STEP_MARK = ".step"


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def strict(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: strict(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(value), indent=indent)


def sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk itself."""
    if path.exists():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `target` only once it is whole."""
    partial, previous = (target.with_name(f".{target.name}.{suffix}") for suffix in ("partial", "previous"))
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        if target.exists():
            shutil.rmtree(previous, ignore_errors=True)
            target.rename(previous)
        partial.rename(target)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class RunFolder:
    """Only rank 0's `writes`; on the other ranks, the methods that record do nothing."""

    def __init__(self, path: str | Path, writes: bool = False) -> None:
        self.path, self.writes = Path(path).expanduser().absolute(), writes
        self.config, self.summary = self.path / "config.yaml", self.path / "summary.json"
        self.metrics, self.samples = self.path / "metrics.jsonl", self.path / "samples.jsonl"
        self.log, self.model, self.checkpoints = self.path / "train.log", self.path / "model", self.path / "checkpoints"
        self.attachments, self.report = self.path / "samples", self.path / "report.html"
        # The system drops it with its process, so a dead run's lock is no obstacle.
        self._lock = FileLock(self.path / ".lock", timeout=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release(force=True)

    def claim(self) -> None:
        """Lock the folder, if a run has been here. Refuse it if we would overwrite what is somebody else's."""
        if self.path.is_file():
            raise UserError(f"output: {self.path} is a file, not a folder")
        if self.summary.is_file() or any(self.checkpoints.glob("step-*/manifest.json")):
            self._take_lock()
            return
        for path in (
            self.config,
            self.metrics,
            self.samples,
            self.attachments,
            self.model,
            self.checkpoints,
            self.report,
        ):
            if path.exists():
                raise UserError(f"output: {self.path} is no run folder, and holds {path.name}; choose another")

    def _take_lock(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"output: another process is training in {self.path}") from None
        except OSError as error:
            raise UserError(f"output: can't write to {self.path}: {error.strerror}") from None

    def begin(self, config: Config, summary: Mapping[str, Any], skipped: Sequence[Mapping[str, str]]) -> None:
        """Start or go on after `summary["step"]`: what an earlier attempt recorded beyond that step goes."""
        if not self._lock.is_locked:
            self._take_lock()
            if self.summary.exists():
                raise UserError(f"output: another process has trained in {self.path} meanwhile")
        self.write_summary(summary)
        self._replace(self.config, dump_config(config))
        if skipped:
            self._replace(self.path / "skipped.jsonl", "".join(to_json(line) + "\n" for line in skipped))
        for path in (self.metrics, self.samples):
            if path.exists():
                lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
                self._replace(path, "".join(line for line in lines if _step_of(line) <= (summary["step"] or -1)))
        for path in self.attachments.glob("step-" + "[0-9]" * 8 + "-*"):
            if int(path.name.split("-")[1]) > (summary["step"] or -1):
                path.unlink()

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        if self.writes:
            self._replace(self.summary, to_json({"format_version": FORMAT_VERSION, **summary}, indent=2) + "\n")

    def read_summary(self) -> dict[str, Any]:
        if not self.summary.is_file():
            raise UserError(f"{self.path}: not a run folder (it has no summary.json)")
        try:
            summary = json.loads(self.summary.read_text(encoding="utf-8"))
            version = int(summary["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.summary}: not a summary of isotrain's ({brief(error)})") from None
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} has format version {version}; upgrade isotrain to open it")
        return summary

    def read_config(self, overrides: list[str]) -> Config:
        self.read_summary()
        # Whoever wrote the folder doesn't get to decide that code runs here.
        return load_config(self.config, ["model.trust_remote_code=false", *overrides])

    def append(self, path: Path, line: Mapping[str, Any]) -> None:
        if self.writes:
            with _explaining_failure(path), path.open("a", encoding="utf-8") as file:
                file.write(to_json(line) + "\n")

    def attach(self, step: int, name: str, attachment: "Attachment") -> str:
        """Write a sample's file, and return its path within the run folder."""
        path = self.attachments / f"step-{step:08}-{name}{attachment.suffix}"
        if self.writes:
            with _explaining_failure(path):
                self.attachments.mkdir(exist_ok=True)
                attachment.write(path)
        return str(path.relative_to(self.path))

    def attachment(self, text: str) -> Path | None:
        """The file that a sample's value names, if it names one. Nothing outside the folder can be named."""
        if not re.fullmatch(r"samples/step-\d{8}-[^/\0]{1,50}", text):
            return None
        path = self.path / text
        return path if path.resolve().parent == self.path.resolve() / "samples" and path.is_file() else None

    def lines(self, path: Path) -> Iterator[dict[str, Any]]:
        """Of the metrics or the samples, without one that a kill has cut off."""
        if path.exists():
            with path.open(encoding="utf-8", errors="replace") as file:
                yield from (json.loads(line) for line in file if line.endswith("\n"))

    def write_report(self, page: Sequence[bytes]) -> None:
        with (partial := self.path / ".report.html.partial").open("wb") as file:
            file.writelines(page)
        partial.replace(self.report)

    def model_step(self) -> int | None:
        mark = self.model / STEP_MARK
        return int(mark.read_text()) if mark.is_file() else None

    def replace_model(self, step: int, write: Callable[[Path], None]) -> None:
        with _explaining_failure(self.model), replacing_folder(self.model) as folder:
            write(folder)
            (folder / STEP_MARK).write_text(f"{step}\n")

    def _replace(self, path: Path, text: str) -> None:
        partial = path.with_name(f".{path.name}.partial")
        with _explaining_failure(path):
            partial.write_text(text, encoding="utf-8")
            sync(partial)
            partial.replace(path)


def _step_of(line: str) -> float:
    try:
        return json.loads(line)["step"] if line.endswith("\n") else math.inf
    except ValueError:  # cut off by a full disk or a crash
        return math.inf


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise TrainingError(
            f"can't write {path} ({brief(error)}). Make room, and run the same command again."
        ) from None
