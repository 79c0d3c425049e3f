"""The files of a run. Each is replaced whole or appended to by the line, so a kill leaves none half-written."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from filelock import FileLock, Timeout

from isotrain.config.loading import dump_config, read_tree
from isotrain.config.recorded import RecordedConfig
from isotrain.config.sections import TaskConfig
from isotrain.errors import UserError, brief
from isotrain.files import atomic_write, finite_only, free_disk, is_occupied, sync
from isotrain.run import model_folder
from isotrain.run.lines import Backlog, Line, keep_lines
from isotrain.run.place import Place
from isotrain.terminal import log
from isotrain.write_errors import explaining_write_failure

if TYPE_CHECKING:
    from isotrain.task import Attachment

FORMAT_VERSION = 1
#: In the summary of a checkpoint that an error forced: its step still has to be evaluated.
UNEVALUATED = "unevaluated"
#: In the summary of a run with the wsd schedule: the last step before each decay. Their checkpoints are kept.
STABLE_STEPS = "stable_steps"
_SUMMARY_KEYS = {"format_version", "status", "step", "steps", "best_step", "tokens", "seconds", "data"}


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    return json.dumps(finite_only(value), indent=indent)


class _Member:
    """The path of a file in the run folder, wherever that is now."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", _: type) -> Path:
        return folder.path / self._name


class RunFolder:
    """Only rank 0's `writes`; on the other ranks, the methods that record do nothing.

    Once training has begun, a record that can't be written costs a warning. Only the model and checkpoints must be.
    """

    config, summary = _Member("config.yaml"), _Member("summary.json")
    metrics, samples, skipped = _Member("metrics.jsonl"), _Member("samples.jsonl"), _Member("skipped.jsonl")
    log, report, trace = _Member("train.log"), _Member("report.html"), _Member("trace.json.gz")
    model, checkpoints, attachments = _Member("model"), _Member("checkpoints"), _Member("samples")

    def __init__(self, path: str | Path, writes: bool = False) -> None:
        self._place, self.writes = Place(Path(path).expanduser().absolute()), writes
        #: The free bytes that the next model and checkpoint need here. The report doesn't get them.
        self.reserved_bytes = 0
        # The system drops it with its process, so a dead run's lock is no obstacle.
        self._lock = FileLock(self.path / ".lock", timeout=0)
        self._backlog, self._failing = Backlog(), set[str]()
        self._config_text = ""

    @property
    def path(self) -> Path:
        return self._place.path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._place.close()
        self._lock.release(force=True)

    def follow_moves(self) -> None:
        self._place.follow()

    def claim(self) -> None:
        """Lock the folder, if a run has been here. Refuse it if we would overwrite what is somebody else's."""
        if self.path.is_file():
            raise UserError(f"output: {self.path} is a file, not a folder")
        if "${" in str(self.path) and not self.path.exists():
            raise UserError(f"output: {self.path} has a ${{...}}, and a config has no variables; write the value out")
        if self.own_summary() is not None or any(self.checkpoints.glob("step-*/manifest.json")):
            self._take_lock()
            with explaining_write_failure(self.model):
                model_folder.finish_writing(self.model)
            return
        records = self.summary, self.config, self.metrics, self.samples, self.skipped, self.report, self.trace
        for path in (*records, self.attachments, self.model, self.checkpoints):
            if is_occupied(path):
                raise UserError(f"output: {self.path} is no run folder, and holds {path.name}; choose another")

    def _take_lock(self) -> None:
        try:
            self.path.resolve().mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise UserError(f"output: another process is training in {self.path}") from None
        except OSError as error:
            raise UserError(f"output: can't write to {self.path}: {error.strerror}") from None

    def begin(self, config: TaskConfig, summary: Mapping[str, Any], skipped: Sequence[Mapping[str, str]]) -> None:
        """Start or go on after `summary["step"]`: what an earlier attempt recorded beyond that step goes."""
        if not self._lock.is_locked:
            self._take_lock()
            if self.summary.is_file():
                raise UserError(f"output: another process has trained in {self.path} meanwhile")
        last_update = summary["step"] or -1
        last_evaluation = last_update - 1 if UNEVALUATED in summary else last_update

        def is_kept(line: Line) -> bool:
            return line["step"] <= (last_update if "grad_norm" in line else last_evaluation)

        with explaining_write_failure(self.path):
            if self.summary.is_file() and self.own_summary() is None:
                aside = self.summary.replace(self.summary.with_name("summary.json.damaged"))
                log.warning(f"{self.summary} is damaged. It is set aside as {aside.name}, and written anew.")
            _write_text(self.summary, _summary_text(summary))
            self._config_text = dump_config(config)
            _write_text(self.config, self._config_text)
            if skipped:
                _write_text(self.skipped, "".join(to_json(line) + "\n" for line in skipped))
            for path in (self.metrics, self.samples):
                keep_lines(path, is_kept)
            for path in self.attachments.glob("step-" + "[0-9]" * 8 + "-*"):
                if int(path.name.split("-")[1]) > last_evaluation:
                    path.unlink()

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        if self.writes:
            with self.optional(self.summary):
                _write_text(self.summary, _summary_text(summary))
                if self._config_text and not self.config.exists():  # the folder was deleted under the run
                    _write_text(self.config, self._config_text)

    def own_summary(self) -> dict[str, Any] | None:
        """None if `summary.json` is missing, damaged or another program's."""
        try:
            summary = dict(json.loads(self.summary.read_bytes())) if self.summary.is_file() else {}
            version = int(summary["format_version"])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} has format version {version}; upgrade isotrain to open it")
        return summary if summary.keys() >= _SUMMARY_KEYS else None

    def read_summary(self) -> dict[str, Any]:
        summary = self.own_summary()
        if summary is None:
            summary = self._checkpoint_summary()
            log.warning(f"{self.summary} is missing or damaged; going by the newest checkpoint.")
        return summary

    def _checkpoint_summary(self) -> dict[str, Any]:
        for path in sorted(self.checkpoints.glob("step-" + "[0-9]" * 8 + "/state.json"), reverse=True):
            with suppress(OSError, ValueError, KeyError, TypeError):
                return dict(json.loads(path.read_bytes())["summary"])
        if self.summary.is_file():
            raise UserError(f"{self.summary} is damaged, or not isotrain's. If the run has a model, name {self.model}")
        raise UserError(f"{self.path}: not a run folder (it has no summary.json)")

    def read_config(self) -> RecordedConfig:
        if self.own_summary() is None:
            self._checkpoint_summary()
        if not self.config.is_file():
            raise UserError(f"{self.config} is missing")
        return RecordedConfig.of(read_tree(self.config))

    def append(self, path: Path, line: Mapping[str, Any]) -> None:
        if self.writes:
            self._backlog.add(path, to_json(line))
            with self.optional(path):
                self._backlog.flush(path)

    def sync_lines(self) -> None:
        """Put the metrics and the samples on the disk itself."""
        for path in (self.metrics, self.samples) if self.writes else ():
            with self.optional(path):
                self._backlog.flush(path)
                if path.is_file():
                    sync(path)

    def attach(self, step: int, name: str, attachment: "Attachment") -> str:
        """Write a sample's file, and return its path within the run folder."""
        path = self.attachments / f"step-{step:08}-{name}{attachment.suffix}"
        if self.writes:
            partial = path.with_name(f".partial{attachment.suffix}")
            with self.optional(self.attachments), atomic_write(path, partial):
                attachment.write(partial)
        return f"{self.attachments.name}/{path.name}"

    def attachment(self, text: str) -> Path | None:
        """The file that a sample's value names, if it names one. Nothing outside the folder can be named."""
        if not re.fullmatch(r"samples/step-\d{8}-[^/\0]{1,50}", text):
            return None
        path = self.path / text
        return path if path.resolve().parent == self.path.resolve() / "samples" and path.is_file() else None

    def write_report(self, page: Sequence[bytes]) -> None:
        if free_disk(self.report) < sum(map(len, page)) + self.reserved_bytes:
            raise OSError("the room that is left is needed for the model and checkpoints")
        with atomic_write(self.report, synced=False) as partial, partial.open("wb") as file:
            file.writelines(page)

    def first_day(self) -> str | None:
        """Of a run that has recorded no `data.date`, by its log."""
        if self.own_summary() is None or not self.log.is_file():
            return None
        with suppress(OSError, ValueError), self.log.open() as file:
            return date.fromisoformat(file.read(10)).isoformat()
        return None

    def has_model(self) -> bool:
        return model_folder.holds_whole_model(self.model)

    def model_step(self) -> int | None:
        try:
            return int((self.model / model_folder.STEP_MARK).read_text())
        except (OSError, ValueError):
            return None

    def replace_model(self, step: int, write: model_folder.Write) -> None:
        def write_and_mark(folder: Path) -> Mapping[Path, str] | None:
            checksums = write(folder)
            (folder / model_folder.STEP_MARK).write_text(f"{step}\n")
            return checksums

        with explaining_write_failure(self.model):
            model_folder.write_model(self.model, write_and_mark)

    @contextmanager
    def optional(self, path: Path) -> Iterator[None]:
        """For a write that isn't worth a run. Its failure is told once, until it has worked again."""
        try:
            yield
            self._failing.discard(path.name)
        except Exception as error:
            if path.name not in self._failing:
                log.warning(f"{path} can't be written ({brief(error)}). Training goes on.")
                log.debug("The error:", exc_info=True)
            self._failing.add(path.name)


def _summary_text(summary: Mapping[str, Any]) -> str:
    return to_json({"format_version": FORMAT_VERSION, **summary}, indent=2) + "\n"


def _write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")
