"""The files of a run. Each is replaced whole or appended to by the line, so a kill leaves none half-written."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isotrain.config import Config
from isotrain.config_file import dump_config, load_config
from isotrain.errors import UserError, brief

FORMAT_VERSION = 1


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def strict(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: strict(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(value), indent=indent)


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `target` only once it is whole."""
    partial, previous = (target.with_name(f".{target.name}.{suffix}") for suffix in ("partial", "previous"))
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if target.exists():
            shutil.rmtree(previous, ignore_errors=True)
            target.rename(previous)
        partial.rename(target)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config, self.summary = self.path / "config.yaml", self.path / "summary.json"
        self.metrics, self.samples = self.path / "metrics.jsonl", self.path / "samples.jsonl"
        self.log, self.model = self.path / "train.log", self.path / "model"

    def check_unused(self) -> None:
        """Refuse a folder where we would overwrite anything, except a run that never made its first step."""
        ours = [self.metrics, self.model] + ([] if self.log.exists() else [self.config, self.summary, self.samples])
        if self.path.is_file():
            raise UserError(f"output: {self.path} is a file, not a folder")
        for path in ours:
            if path.exists():
                raise UserError(f"output: {self.path} already holds {path.name}; choose another folder, or delete it")

    def create(self, config: Config) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.log.touch()
            self._replace(self.config, dump_config(config))
        except OSError as error:
            raise UserError(f"output: can't write to {self.path}: {error.strerror}") from None

    def write_summary(self, summary: Mapping[str, Any]) -> None:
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
        with path.open("a", encoding="utf-8") as file:
            file.write(to_json(line) + "\n")

    @contextmanager
    def replacing_model(self) -> Iterator[Path]:
        with replacing_folder(self.model) as folder:
            yield folder

    def _replace(self, path: Path, text: str) -> None:
        partial = path.with_name(f".{path.name}.partial")
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
