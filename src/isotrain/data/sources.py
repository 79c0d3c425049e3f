"""What `data.train` or `data.validation` names, as parts that have a content hash and rows."""

import glob
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pyarrow as pa

from isotrain.config import HubData, Source, Split
from isotrain.data.cache import content_key, file_digest
from isotrain.data.store import file_digests
from isotrain.data.tables import READERS, Row, arrow_rows, read_file
from isotrain.errors import UserError, brief, suggest


@dataclass(frozen=True)
class Part:
    name: str
    digest: str
    rows: Callable[[Collection[str]], Iterator[Row]]
    #: What paths in the rows are relative to.
    folder: Path = field(default_factory=Path)


def open_source(source: Source, split: Split) -> list[Part]:
    if isinstance(source, HubData):
        return [_hub_part(source, split)]
    if not isinstance(source, str | list):
        raise UserError(f"data.{split}.{next(iter(source.model_dump()))}: that is data for another task")
    names = [source] if isinstance(source, str) else source
    paths = [path for name in names for path in _find_files(name, f"data.{split}")]
    return [_saved_part(path) if path.is_dir() else _file_part(path) for path in paths]


def tables_in(folder: Path) -> list[Path]:
    """What speaks for a folder: itself or its parts, if `datasets` saved them, or a metadata table."""
    if _is_saved(folder):
        return [folder]
    inside = sorted(folder.iterdir())
    parts = [each for each in inside if each.name.startswith("part-") and _is_saved(each)]
    return parts or [each for each in inside if each.stem.lower() == "metadata" and each.suffix.lower() in READERS]


def _is_saved(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def _find_files(name: str, key: str) -> list[Path]:
    path = Path(name)
    if path.is_file():
        return [path]
    if path.is_dir():
        if len(tables := tables_in(path)) > 1 and tables[0].is_file():
            raise UserError(f"{key}: {name} has both {tables[0].name} and {tables[1].name}; name one")
        if tables:
            return tables
        inside = sorted(each for each in path.iterdir() if each.suffix.lower() in READERS)
        if inside and all(each.suffix.lower() == ".txt" for each in inside):
            return inside
        # A folder of tables often holds the validation split too, so we don't guess.
        raise UserError(f"{key}: {name} is a folder; name its files, with a list or a pattern such as train*.jsonl")
    matches = sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207
    if matches := [match for match in matches if match.is_file() or _is_saved(match)]:
        return matches
    hint = suggest(path.name, (each.name for each in path.parent.glob("*")))
    if not hint and not path.suffix:
        hint = f"; for a hub data set, write {key}.hub"
    raise UserError(f"{key}: no such file: {name}{hint}")


def _file_part(path: Path) -> Part:
    try:
        digest = content_key(path.suffix.lower(), file_digest(path))
    except OSError as error:
        raise UserError(f"{path}: can't be read: {error.strerror}") from None
    return Part(str(path), digest, partial(read_file, path), path.parent)


def _saved_part(folder: Path) -> Part:
    try:
        listed = json.loads((folder / "state.json").read_text(encoding="utf-8"))["_data_files"]
        files = [folder / entry["filename"] for entry in listed]
        digest = content_key(file_digests(files))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder}: not a whole saved data set ({brief(error)})") from None

    def rows(wanted: Collection[str]) -> Iterator[Row]:
        for file in files:
            try:
                batches = pa.ipc.open_stream(pa.memory_map(str(file)))
                yield from arrow_rows(str(file), batches, batches.schema.names, wanted)
            except (OSError, pa.ArrowException) as error:
                raise UserError(f"{file}: can't be read: {brief(error)}") from None

    return Part(str(folder), digest, rows, folder.parent)


def _hub_part(source: HubData, split: Split) -> Part:
    import datasets  # slow to import, and most runs read files

    chosen = source.split or split
    try:
        dataset = datasets.load_dataset(source.hub, source.subset, split=chosen, revision=source.revision)
    except Exception as error:  # the library has no common base class for a wrong name, subset, split or revision
        raise UserError(f"data.{split}.hub: can't load {source.hub!r}: {brief(error)}") from None
    name = f"{source.hub} ({chosen})"
    digest = content_key(chosen, file_digests([Path(file["filename"]) for file in dataset.cache_files]))

    def rows(wanted: Collection[str]) -> Iterator[Row]:
        return arrow_rows(name, dataset.with_format("arrow").iter(1024), dataset.column_names, wanted)

    return Part(name, digest, rows)
