"""Which files of a data folder are read. Each of the others is named."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from isotrain.config.sections import Split
from isotrain.data.streams import kind_of
from isotrain.data.tables import is_table
from isotrain.errors import UserError
from isotrain.terminal import log

_SPLIT_WORDS = {"train": {"train", "training"}, "validation": {"validation", "valid", "val", "dev", "eval"}}
_ANY_SPLIT = {"test"}.union(*_SPLIT_WORDS.values())
# Hidden files, an office's locks, and what `datasets` and the hub put beside the data.
_NOTES = r"(readme|license)(([-_.].*)?\.md|(-\w+|[_.]\w\w)?\.txt)?"  # also README_zh.md and LICENSE-MIT.txt
_NO_DATA = re.compile(rf"(?i)\..*|~\$.*|{_NOTES}|dataset_(info|infos|dict)\.json")
_RUN_FILES = {"config.yaml", "summary.json", "metrics.jsonl", "samples.jsonl", "skipped.jsonl", "train.log"}
_RUN_FILES |= {"report.html", "trace.json.gz", "model", "checkpoints", "samples", "tensorboard", "wandb"}
_MOST_NAMED = 30


def is_saved(path: Path) -> bool:
    """By `datasets`."""
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def tables_in(folder: Path, split: Split, has_media: bool) -> list[Path]:
    """What speaks for a folder: itself or its parts, if `datasets` saved them; a metadata table; or a split's files."""
    if is_saved(folder):
        return [folder]
    inside = _candidates(folder)
    tables = [path for path in inside if is_saved(path) or (_is_table(path) and kind_of(path) not in (".txt", ".md"))]
    metadata = [path for path in tables if path.name.lower().partition(".")[0] == "metadata"]
    if len(metadata) > 1:
        raise UserError(f"data.{split}: {folder} has both {metadata[0].name} and {metadata[1].name}; name one")
    words = {path: set(re.findall(r"[a-z]+", path.name.lower())) for path in tables}
    of_a_split = [] if metadata else [path for path in tables if words[path] & _ANY_SPLIT]
    chosen = metadata or [path for path in of_a_split if words[path] & _SPLIT_WORDS[split]]
    if of_a_split and not chosen:
        raise UserError(f"data.{split}: no name in {folder} says {split}; name one of {_names(tables, folder)}")
    if chosen := chosen or [path for path in tables if path.is_dir()]:
        log.info(f"data.{split}: of {folder}, taking {_names(chosen, folder)}")
        if other_splits := sorted(set(of_a_split) - set(chosen)):
            log.info(f"data.{split}: leaving out the other splits' {_names(other_splits, folder)}")
        _name_others(folder, inside, {*chosen, *other_splits}, has_media)
    return chosen


def files_in(folder: Path, split: Split, has_media: bool) -> list[Path]:
    """All tables and texts."""
    inside = _candidates(folder)
    if not (tables := list(filter(_is_table, inside))):
        raise UserError(f"data.{split}: {folder} holds no table or text; a pattern such as **/*.jsonl looks deeper")
    _name_others(folder, inside, set(tables), has_media)
    return tables


def _name_others(folder: Path, inside: Sequence[Path], taken: set[Path], has_media: bool) -> None:
    # Media files and their folders are read through the rows that name them.
    others = [path for path in inside if path not in taken and (not has_media or _is_table(path) or is_saved(path))]
    name_left_out(folder, others, "to read one, name it or give a pattern")
    if notes := [path for path in sorted(folder.iterdir()) if _NO_DATA.fullmatch(path.name) and path.name[0] != "."]:
        log.info(f"{folder}: leaving out {_names(notes, folder)}, since such files are not data")


def name_left_out(folder: Path, paths: Sequence[Path], reason: str) -> None:
    if paths:
        log.warning(f"{folder}: leaving out {_names(paths, folder)}; {reason}")
    if len(paths) > _MOST_NAMED:
        log.debug("All that is left out:\n" + "\n".join(map(str, paths)))


def _candidates(folder: Path) -> list[Path]:
    return without_runs(path for path in sorted(folder.iterdir()) if not _NO_DATA.fullmatch(path.name))


def _is_table(path: Path) -> bool:
    return is_table(path) and path.is_file()


def without_runs(paths: Iterable[Path]) -> list[Path]:
    """A run folder may lie among the data. What isotrain has written there is no data."""
    kept, runs = [], defaultdict(list)
    for path in paths:
        owners = [part.parent for part in (path, *path.parents) if part.name.removesuffix(".damaged") in _RUN_FILES]
        if run := next(filter(_is_run, owners), None):
            runs[run].append(path)
        else:
            kept.append(path)
    for run, own in runs.items():
        log.info(f"{run}: leaving out the run's own {_names(own, run)}")
    return kept


def _is_run(folder: Path) -> bool:
    summary = folder / "summary.json"
    return any(folder.glob("checkpoints/step-*/manifest.json")) or (
        summary.is_file() and b'"frozen_weights"' in summary.read_bytes()
    )


def _names(paths: Sequence[Path], folder: Path) -> str:
    names = [str(path.relative_to(folder)) + "/" * path.is_dir() for path in paths[:_MOST_NAMED]]
    return ", ".join(names) + (f" and {len(paths) - len(names):,} more" if len(paths) > len(names) else "")
