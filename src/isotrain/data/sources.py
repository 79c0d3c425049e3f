"""What `data.train` or `data.validation` names, as parts that have a content hash and rows."""

import glob
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from isotrain.config import HubData, Split
from isotrain.data.cache import content_key, file_digest
from isotrain.data.tables import READERS, Row, arrow_rows, read_file
from isotrain.errors import UserError, brief, suggest


@dataclass(frozen=True)
class Part:
    name: str
    digest: str
    rows: Callable[[Collection[str]], Iterator[Row]]


def open_source(source: str | list[str] | HubData, split: Split) -> list[Part]:
    if isinstance(source, HubData):
        return [_hub_part(source, split)]
    names = [source] if isinstance(source, str) else source
    return [_file_part(path) for name in names for path in _find_files(name, f"data.{split}")]


def _find_files(name: str, key: str) -> list[Path]:
    path = Path(name)
    if path.is_file():
        return [path]
    if path.is_dir():
        inside = sorted(each for each in path.iterdir() if each.suffix.lower() in READERS)
        if inside and all(each.suffix.lower() == ".txt" for each in inside):
            return inside
        # A folder of tables often holds the validation split too, so we don't guess.
        raise UserError(f"{key}: {name} is a folder; name its files, with a list or a pattern such as train*.jsonl")
    if matches := sorted(Path(match) for match in glob.glob(name, recursive=True) if Path(match).is_file()):  # noqa: PTH207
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
    return Part(str(path), digest, partial(read_file, path))


def _hub_part(source: HubData, split: Split) -> Part:
    import datasets  # slow to import, and most runs read files

    chosen = source.split or split
    try:
        dataset = datasets.load_dataset(source.hub, source.subset, split=chosen, revision=source.revision)
    except Exception as error:  # the library has no common base class for a wrong name, subset, split or revision
        raise UserError(f"data.{split}.hub: can't load {source.hub!r}: {brief(error)}") from None
    name = f"{source.hub} ({chosen})"
    digest = content_key(chosen, [file_digest(Path(file["filename"])) for file in dataset.cache_files])

    def rows(wanted: Collection[str]) -> Iterator[Row]:
        return arrow_rows(name, dataset.with_format("arrow").iter(1024), dataset.column_names, wanted)

    return Part(name, digest, rows)
