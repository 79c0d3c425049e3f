"""A checkpoint on disk: tensors by `torch.distributed.checkpoint`, scalars in JSON, and a manifest of checksums."""

import json
import pickle
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from isotrain.config.recorded import RecordedConfig
from isotrain.data.feed import balance
from isotrain.errors import UserError, brief
from isotrain.files import checksum
from isotrain.parallel.world import World
from isotrain.run.folder import FORMAT_VERSION
from isotrain.terminal import log

MANIFEST, STATE, METADATA = "manifest.json", "state.json", ".metadata"

_ALLOWED = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class Damaged(UserError):
    """A file of a checkpoint is not as it was written."""


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def published(folder: Path) -> dict[int, Path]:
    """The checkpoints under `folder` by step, oldest first."""
    found = {int(path.name[5:]): path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)}
    return dict(sorted(found.items()))


def describe_file(path: Path) -> dict[str, Any]:
    return {"bytes": path.stat().st_size, "xxh3_128": checksum(path)}


def _manifest_text(version: int, files: Mapping[str, Any]) -> str:
    content = {"format_version": version, "files": files}
    own = xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
    return json.dumps(content | {"xxh3_128": own}, sort_keys=True, indent=1) + "\n"


def write_manifest(folder: Path, files: Mapping[str, Any]) -> None:
    (folder / MANIFEST).write_text(_manifest_text(FORMAT_VERSION, files), encoding="utf-8")


def set_aside(path: Path, reason: str) -> Path:
    names = (path.with_suffix(f".{reason}" + (f"-{number}" if number > 1 else "")) for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def remove_checkpoint(path: Path) -> None:
    """Our files, and none that the user has added. One that was moved away and linked is the user's altogether."""
    if path.is_symlink():
        return
    path = path.rename(path.with_suffix(".removing"))
    for file in list(path.iterdir()):
        if re.fullmatch(r"__\d+_\d+\.distcp", file.name) or file.name in (MANIFEST, STATE, METADATA):
            file.unlink()
    if any(path.iterdir()):
        log.warning(f"{path.stem} is removed, except for what was added to it: see {set_aside(path, 'yours')}")
    else:
        path.rmdir()


class _AllowList(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath  # where it was written; nothing reads that
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which a checkpoint has no business calling")
        return super().find_class(module, name)


def _read_metadata(folder: Path) -> Metadata:
    try:
        with (folder / METADATA).open("rb") as file:
            metadata = _AllowList(file).load()
        if not all(isinstance(entry, TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()):
            raise ValueError("it holds something other than tensors")
        for place in metadata.storage_data.values():
            if place.transform_descriptors or not re.fullmatch(r"\w+\.distcp", place.relative_path):
                raise ValueError("it points outside the checkpoint")
    except Exception as error:  # unpickling can raise nearly anything
        raise Damaged(f"{folder / METADATA} is refused: {brief(error)}") from None
    return metadata


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return _read_metadata(Path(self.path))


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: RecordedConfig
    state: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, torch.dtype]

    @property
    def step(self) -> int:
        return self.state["summary"]["step"]

    def load(self, targets: dict[str, Tensor], group: Any) -> None:
        """Fill `targets` in place, however they are sharded now. `group` is None in a lone process."""
        for name, target in targets.items():
            if self.shapes.get(name) != tuple(target.shape):
                found = f"it with the shape {list(self.shapes[name])}" if name in self.shapes else "no such tensor"
                raise UserError(f"the model needs {name} with the shape {list(target.shape)}; {self.path} has {found}")
        dcp.load(targets, storage_reader=_Reader(self.path), process_group=group, no_dist=group is None)


def open_checkpoint(folder: Path, world: World | None = None) -> Checkpoint:
    """Checks every file against the manifest first. All ranks call this, and those that see the files share them."""
    world = world or World()
    folder, text, files = world.on_main(lambda: (folder, *_read_manifest(folder)))
    readers = [rank for rank, sees in enumerate(world.gather(_has_manifest(folder, text))) if sees or rank == 0]
    shares = dict(zip(readers, balance([each["bytes"] for each in files.values()], len(readers)), strict=True))
    names = list(files)

    def check_share() -> None:
        own = [names[position] for position in shares.get(world.rank, [])]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: _check_file(folder / name, files[name]), own))

    world.each(check_share)
    return world.on_main(lambda: _read_checkpoint(folder))


def _has_manifest(folder: Path, text: str) -> bool:
    try:
        return (folder / MANIFEST).read_bytes() == text.encode()
    except OSError:
        return False


def _read_manifest(folder: Path) -> tuple[str, dict[str, Any]]:
    """Its text, and the entry of each file."""
    try:
        text = (folder / MANIFEST).read_bytes().decode()
        manifest = json.loads(text)
        version, files = int(manifest["format_version"]), dict(manifest["files"])
        whole = text == _manifest_text(version, files) and all(Path(name).name == name for name in files)
    except FileNotFoundError:
        raise Damaged(f"{folder / MANIFEST} is missing") from None
    except (OSError, ValueError, KeyError, TypeError):
        whole = False
    if not whole:
        raise Damaged(f"{folder / MANIFEST} doesn't match its own checksum")
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}; upgrade isotrain to open it")
    return text, files


def _check_file(path: Path, expected: Mapping[str, Any]) -> None:
    if not path.is_file():
        raise Damaged(f"{path} is missing")
    try:
        found = describe_file(path)
    except OSError as error:
        raise Damaged(f"{path} can't be read ({error.strerror})") from None
    if found["bytes"] != expected["bytes"]:
        raise Damaged(f"{path} has {found['bytes']:,} bytes of {expected['bytes']:,}")
    if found != expected:
        raise Damaged(f"{path} doesn't match its checksum")


def _read_checkpoint(folder: Path) -> Checkpoint:
    entries: dict[str, Any] = _read_metadata(folder).state_dict_metadata
    state = json.loads((folder / STATE).read_text(encoding="utf-8"))
    shapes = {name: tuple(entry.size) for name, entry in entries.items()}
    dtypes = {name: entry.properties.dtype for name, entry in entries.items()}
    return Checkpoint(folder, RecordedConfig.of(state["config"]), state, shapes, dtypes)
