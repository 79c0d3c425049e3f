"""The frozen encoders of an exported model: those from the hub go by name, and those from folders go along."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from isotrain.config import Config, Model
from isotrain.hub import hub_references
from isotrain.tasks.notes import read_notes

_COMPRESSOR, _TEXT_ENCODER = "compressor", "text_encoder"
# A link costs nothing, but would follow a file that is overwritten in place. Only small files tend to be.
_LINKED_FROM_BYTES = 2**28


def write_encoders(settings: Model, folder: Path) -> None:
    names = {_COMPRESSOR: settings.compressor and settings.compressor.name, _TEXT_ENCODER: settings.text_encoder}
    for role, name in names.items():
        if name and Path(name).is_dir():
            places = [Path(name, each) for each in ("", "vae", "vqvae")]
            source = next(place for place in places if (place / "config.json").is_file())
            (folder / role).mkdir()
            for file in filter(Path.is_file, source.iterdir()):
                link_or_copy(file, folder / role / file.name)


def link_or_copy(file: Path, target: Path) -> None:
    if file.stat().st_size >= _LINKED_FROM_BYTES:
        with suppress(OSError):  # another disk
            return os.link(file.resolve(), target)
    shutil.copyfile(file, target)
    return None


def take_encoders(config: Config, folder: Path) -> None:
    """Unless the config chooses others, use the encoders and the objective that the model in `folder` learnt with."""
    if (notes := read_notes(folder)) is None or notes.config.task != "video":
        return
    own, trained = config.model, notes.config.model
    own.diffusion = own.diffusion or trained.diffusion
    if own.text_encoder in (None, trained.text_encoder):
        own.text_encoder = str(folder / _TEXT_ENCODER) if (folder / _TEXT_ENCODER).is_dir() else trained.text_encoder
    if own.compressor in (None, trained.compressor):
        own.compressor = trained.compressor
        if own.compressor is not None and (folder / _COMPRESSOR).is_dir():
            own.compressor.name = str(folder / _COMPRESSOR)
    for name in hub_references(own).values():
        if name in trained.commits:
            own.commits.setdefault(name, trained.commits[name])
