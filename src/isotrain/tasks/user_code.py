"""Runs a Python file that the user has named, as in `FILE.py:name`."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from isotrain.caching import content_key
from isotrain.errors import UserError

_digests: dict[Path, str] = {}


def names_a_file(source: object) -> bool:
    return isinstance(source, str) and (source.endswith(".py") or source.rpartition(":")[0].endswith(".py"))


def source_digest(source: str) -> str | None:
    """A hash of the file of `FILE.py:name` as this process has run it, or None if it names none."""
    return _digests.get(Path(source.rpartition(":")[0]).resolve()) if names_a_file(source) else None


def import_file(path: Path, key: str) -> ModuleType:
    """Once for each content, under a name that no other module has. `key` is the setting that named it."""
    try:
        path, source = path.resolve(), path.read_bytes()
    except (OSError, ValueError) as error:
        raise UserError(f"{key}: can't read {path}: {getattr(error, 'strerror', error)}") from None
    name = f"isotrain_task_{content_key(str(path), source.hex())[:12]}"
    _digests[path] = content_key(source.hex())
    if name in sys.modules:
        return sys.modules[name]
    spec = spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it. It comes last, so it hides no installed package.
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
