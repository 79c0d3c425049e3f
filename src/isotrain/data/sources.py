"""What `data.train` or `data.validation` names, as parts that have a content hash and rows."""

import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from isotrain.config import HubData, Source, Split
from isotrain.data.cache import content_key, file_digest
from isotrain.data.rows import Row
from isotrain.data.store import file_digests
from isotrain.data.streams import kind_of
from isotrain.data.tables import arrow_rows, is_table, read_file
from isotrain.errors import UserError, brief, suggest
from isotrain.hub import hub_problem
from isotrain.terminal import log

_SPLIT_WORDS = {"train": {"train", "training"}, "validation": {"validation", "valid", "val", "dev", "eval"}}
# What `datasets` and the hub put beside the data.
_NO_DATA = re.compile(r"(?i)\..*|~\$.*|readme.*|license.*|dataset_(info|infos|dict)\.json")


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    digest: str
    rows: Callable[[Collection[str]], Iterator[Row]]
    #: What paths in the rows are relative to.
    folder: Path = field(default_factory=Path)
    #: The number of its source in a mix.
    source: int = 0
    #: What it is, if not a table.
    layout: str | None = None


FolderReader = Callable[[Path], Part | None]


def open_source(source: Source, split: Split, read_folder: FolderReader | None = None) -> list[Part]:
    if isinstance(source, HubData):
        return [_hub_part(source, split)]
    if not isinstance(source, str | list):
        raise UserError(f"data.{split}.{next(iter(source.model_dump()))}: that is data for another task")
    parts = []
    for name in [source] if isinstance(source, str) else map(str, source):
        try:
            is_folder = Path(name).is_dir()
            tables = _tables_in(Path(name), split) if is_folder else _matching(name, f"data.{split}")
            if not tables and read_folder is not None and (own := read_folder(Path(name))) is not None:
                parts.append(own)
            else:
                parts += [_part(path) for path in tables or _files_in(Path(name), split)]
        except (OSError, ValueError) as error:
            raise UserError(f"data.{split}: can't read {name[:300]}: {getattr(error, 'strerror', error)}") from None
    return parts


def _tables_in(folder: Path, split: Split) -> list[Path]:
    """What speaks for a folder: itself or its parts, if `datasets` saved them; a metadata table; or a split's files."""
    if _is_saved(folder):
        return [folder]
    inside = sorted(each for each in folder.iterdir() if _is_saved(each) or (each.is_file() and is_table(each)))
    inside = [each for each in inside if kind_of(each) not in (".txt", ".md") and not _NO_DATA.fullmatch(each.name)]
    if len(metadata := [each for each in inside if each.name.lower().partition(".")[0] == "metadata"]) > 1:
        raise UserError(f"data.{split}: {folder} has both {metadata[0].name} and {metadata[1].name}; name one")
    words = {each: set(re.findall(r"[a-z]+", each.name.lower())) for each in inside}
    if metadata or not any(own & {"test"}.union(*_SPLIT_WORDS.values()) for own in words.values()):
        return metadata or [each for each in inside if each.is_dir()]
    if not (chosen := [each for each in inside if words[each] & _SPLIT_WORDS[split]]):
        raise UserError(
            f"data.{split}: no name in {folder} says {split}; name one of {', '.join(p.name for p in inside)}"
        )
    log.info(
        f"data.{split}: of {folder}, taking {', '.join(each.name for each in chosen[:5])}{', ...' * bool(chosen[5:])}"
    )
    return chosen


def _files_in(folder: Path, split: Split) -> list[Path]:
    inside = sorted(each for each in folder.iterdir() if each.is_file() and not _NO_DATA.fullmatch(each.name))
    if not (tables := list(filter(is_table, inside))):
        raise UserError(f"data.{split}: {folder} holds no table or text; a pattern such as **/*.jsonl looks deeper")
    if others := [each for each in inside if each not in tables]:
        log.warning(f"data.{split}: {len(others):,} files in {folder} are no tables, such as {others[0].name}")
    return tables


def _is_saved(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def _matching(name: str, key: str) -> list[Path]:
    if (path := Path(name)).is_file():
        return [path]
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", name):
        raise UserError(f"{key}: {name} is a URL, and we open none; download it, or write {key}.hub")
    matches = sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207
    if matches := [match for match in matches if match.is_file() or _is_saved(match)]:
        return matches
    hint = suggest(path.name, os.listdir(path.parent) if path.parent.is_dir() else [])  # noqa: PTH208
    if not hint and not path.suffix:
        hint = f"; for a hub data set, write {key}.hub"
    raise UserError(f"{key}: no such file: {name}{hint}")


def _part(path: Path) -> Part:
    if path.is_dir():
        return _saved_part(path)
    digest = content_key(kind_of(path), file_digests([path]) if path.stat().st_size > 2**26 else file_digest(path))
    return Part(str(path), digest, partial(read_file, path), path.parent)


def _saved_part(folder: Path) -> Part:
    try:
        listed = json.loads((folder / "state.json").read_text(encoding="utf-8"))["_data_files"]
        files = [folder / entry["filename"] for entry in listed]
        digest = content_key(file_digests(files))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder}: not a whole saved data set ({brief(error)})") from None

    def rows(wanted: Collection[str]) -> Iterator[Row]:
        return (row for file in files for row in read_file(file, wanted))

    return Part(str(folder), digest, rows, folder.parent)


def _hub_part(source: HubData, split: Split) -> Part:
    import datasets  # slow to import, and most runs read files

    chosen = source.split or split
    try:
        dataset = datasets.load_dataset(source.hub, source.subset, split=chosen, revision=source.revision)
    except Exception as error:  # the library has no common base class for a wrong name, subset, split or revision
        problem = hub_problem(error) or brief(error)
        if isinstance(missing := error.__cause__, ImportError):  # such as torchcodec, for a folder of recordings
            problem = (
                f"the datasets library lacks a package ({brief(missing)}). Install it; or fetch the files with "
                f"`hf download {source.hub} --repo-type dataset --local-dir FOLDER`, and name the folder or its table"
            )
        raise UserError(f"data.{split}.hub: can't load {source.hub!r}: {problem}") from None
    name = f"{source.hub} ({chosen})"
    digest = content_key(chosen, file_digests([Path(file["filename"]) for file in dataset.cache_files]))

    def rows(wanted: Collection[str]) -> Iterator[Row]:
        return arrow_rows(name, dataset.with_format("arrow").iter(1024), dataset.column_names, wanted)

    return Part(name, digest, rows)
