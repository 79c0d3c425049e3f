"""What `data.train` or `data.validation` names, as parts that have a content hash and rows."""

import glob
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from isotrain.config.parts import HubData, Source, TokenFiles
from isotrain.config.sections import Split
from isotrain.data.folders import files_in, is_saved, tables_in, without_runs
from isotrain.data.hub_sets import hub_parts
from isotrain.data.parts import Part
from isotrain.errors import UserError, brief, suggest

#: Gives the rows of a folder or a file that has a layout of the task's own, or else None.
FolderReader = Callable[[Path], Part | None]


def open_source(source: Source, split: Split, read_folder: FolderReader | None = None) -> list[Part]:
    if isinstance(source, HubData):
        return hub_parts(source, split)
    if isinstance(source, TokenFiles):
        raise UserError(f"data.{split}: token shards are plain text, which this task doesn't train on")
    parts, has_media = [], read_folder is not None
    for name in [source] if isinstance(source, str) else map(str, source):
        try:
            is_folder = Path(name).is_dir()
            tables = tables_in(Path(name), split, has_media) if is_folder else matching(name, f"data.{split}")
            if not tables and read_folder is not None and (own := read_folder(Path(name))) is not None:
                parts.append(own)
            else:
                for path in tables or files_in(Path(name), split, has_media):
                    own = read_folder(path) if read_folder is not None and path.is_file() else None
                    parts += [own] if own else _saved_parts(path) if path.is_dir() else [Part.of_file(path)]
        except (OSError, ValueError) as error:
            raise UserError(f"data.{split}: can't read {name[:300]}: {getattr(error, 'strerror', error)}") from None
    return parts


def matching(name: str, key: str) -> list[Path]:
    if (path := Path(name)).is_file():
        return [path]
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", name):
        raise UserError(f"{key}: {name} is a URL, and we open none; download it, or write {key}.hub")
    matches = sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207
    if matches := without_runs(match for match in matches if match.is_file() or is_saved(match)):
        return matches
    hint = suggest(path.name, os.listdir(path.parent) if path.parent.is_dir() else [])  # noqa: PTH208
    if not hint and not path.suffix:
        hint = f"; for a hub data set, write {key}.hub"
    raise UserError(f"{key}: no such file: {name}{hint}")


def _saved_parts(folder: Path) -> list[Part]:
    try:
        listed = json.loads((folder / "state.json").read_text(encoding="utf-8"))["_data_files"]
        return [replace(Part.of_file(folder / entry["filename"]), folder=folder.parent) for entry in listed]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder}: not a whole saved data set ({brief(error)})") from None
