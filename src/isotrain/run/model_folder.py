"""Puts a model into a folder that may be a mount point or a symlink, and may hold files of the user's.

The new files are made inside the folder, and change places with the old ones only once all of them are whole. A list
tells our files from the user's.
"""

import json
import math
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from isotrain.files import atomic_write, checksum, remove, sync, unique_partial
from isotrain.terminal import log

#: The step that the weights are from.
STEP_MARK = ".step"
_FILE_LIST, _PARTIAL, _READY = ".files", ".export.partial", ".export.ready"
#: The names that are no part of the model.
BOOKKEEPING = (STEP_MARK, _FILE_LIST, _PARTIAL, _READY, "lost+found")
# The user is meant to add to it, so an edited one stays.
_MODEL_CARD = "README.md"

#: Fills an empty folder. It may return the checksums of some files, which then needn't be read again.
Write = Callable[[Path], Mapping[Path, str] | None]


def write_model(folder: Path, write: Write) -> None:
    finish_writing(folder := folder.resolve())
    is_new = not folder.exists()
    with atomic_write(folder) if is_new else atomic_write(folder / _READY, folder / _PARTIAL) as partial:
        partial.mkdir()
        _list_files(partial, write(partial) or {})
    finish_writing(folder)


def export_model(folder: Path, write: Write) -> None:
    """Once, into a new or empty folder, which is the user's from then on."""
    if (folder := folder.resolve()).exists():
        write_model(folder, write)
        (folder / _FILE_LIST).unlink()
        return
    with atomic_write(folder, unique_partial(folder)) as partial:
        partial.mkdir()
        _list_files(partial, write(partial) or {}).unlink()


def holds_files(folder: Path) -> bool:
    return folder.is_dir() and any(path.name not in BOOKKEEPING for path in folder.iterdir())


def holds_whole_model(folder: Path) -> bool:
    is_changing = (folder / _READY / _FILE_LIST).exists() and not (folder / STEP_MARK).exists()
    return holds_files(folder) and not is_changing


def finish_writing(folder: Path) -> None:
    """Move a model that is ready into place. After a kill, this goes on from wherever it was.

    All old files leave before a new one comes, so that the folder never holds weights of two steps.
    """
    ready = folder / _READY
    if new := _listed(ready):
        old = _listed(folder) or _guess_list(folder, new)
        waiting = [name for name in sorted(new) if (ready / name).exists()]
        for name in sorted({*waiting, *(old.keys() - new.keys())}, key=lambda name: name != STEP_MARK):
            if not (path := folder / name).exists():
                continue
            if name == STEP_MARK or _is_unchanged(path, old.get(name)):
                shutil.move(path, unique_partial(ready / _FILE_LIST))  # quicker than deleting it
            elif name == _MODEL_CARD:
                remove(ready / name)
            elif name in new:
                _set_aside(path)
        for name in sorted(waiting, key=lambda name: name == STEP_MARK):
            if (ready / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(ready / name, folder / name)
        (ready / _FILE_LIST).replace(folder / _FILE_LIST)
        sync(folder)
    remove(ready)


def _set_aside(path: Path) -> None:
    suffixes = chain([".yours"], (f".yours-{number}" for number in count(2)))
    names = (path.with_name(path.name + suffix) for suffix in suffixes)
    kept = path.rename(next(name for name in names if not name.exists()))
    log.warning(f"{path} is not as isotrain wrote it, and the new model needs that name. It is kept as {kept.name}.")


def _list_files(folder: Path, known: Mapping[Path, str]) -> Path:
    """Also gives each the permissions of an ordinary new file: safetensors lets only the owner read."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    file_list = folder / _FILE_LIST
    marks = {str(path.relative_to(folder)): [_stamp(path), known.get(path) or checksum(path)] for path in paths}
    file_list.write_text(json.dumps(marks))
    with suppress(OSError):  # some network file systems have no permissions
        for path in paths:
            shutil.copymode(file_list, path)
    return file_list


def _listed(folder: Path) -> dict[str, list[str]]:
    """Each file's stamp and checksum, or nothing if there is no readable list."""
    try:
        listed = {name: list(marks) for name, marks in dict(json.loads((folder / _FILE_LIST).read_text())).items()}
        paths = list(map(Path, listed))
    except (OSError, ValueError, TypeError):
        return {}
    return {} if any(path.is_absolute() or ".." in path.parts for path in paths) else listed


def _guess_list(folder: Path, names: Iterable[str]) -> dict[str, list[str]]:
    """Without a list, a file is ours if an export has its name, and it is not much newer than the step's mark."""
    mark = folder / STEP_MARK
    latest = mark.stat().st_mtime + 60 if mark.exists() else math.inf
    paths = {name: folder / name for name in names if name != _MODEL_CARD}
    return {name: [_stamp(path)] for name, path in paths.items() if path.is_file() and path.stat().st_mtime < latest}


def _is_unchanged(path: Path, marks: list[str] | None) -> bool:
    """A copy has another stamp, and only then is it read."""
    return marks is not None and path.is_file() and (_stamp(path) in marks or checksum(path) in marks)


def _stamp(path: Path) -> str:
    return f"{path.stat().st_size}:{path.stat().st_mtime_ns}"
