"""`export`: a run's model in a folder of its own."""

import shutil
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from isotrain.commands.trained import OpenedModel, Trained
from isotrain.config.sections import Precision
from isotrain.engine.hardware import DTYPES
from isotrain.engine.task_state import STATE_FILE
from isotrain.errors import UserError, brief
from isotrain.hub import model_card
from isotrain.hub.dtypes import convert_export
from isotrain.hub.export import point_adapter_at_own_base
from isotrain.hub.model_card import Results
from isotrain.hub.notes import read_notes, write_notes
from isotrain.run.model_folder import BOOKKEEPING, export_model, holds_files
from isotrain.terminal import log


def export(trained: Trained, target: Path, merge: bool = False, dtype: Precision | None = None) -> None:
    target = target.absolute()
    if target.exists() and (not target.is_dir() or holds_files(target)):
        raise UserError(f"{target} exists already; choose a new or empty folder")
    with trained.opened() as opened:
        trained.world.gather(None)  # every rank has looked at the target by now
        trained.world.on_main(partial(_write, opened, target, merge, dtype))


def _write(opened: OpenedModel, target: Path, merge: bool, dtype: Precision | None) -> None:
    if opened.folder.resolve() in target.resolve().parents:
        raise UserError(f"{target} is inside the model that it would copy")
    if opened.trained.overrides:
        opened.config_for_export()  # which refuses those that have no effect
    as_trained = opened.recorded.shared.model.export_dtype
    dtype = dtype or (None if as_trained == "fp32" else as_trained)

    def fill(folder: Path) -> None:
        if merge:
            _merge(opened, folder)
        else:
            _copy(opened, target, folder)
        if dtype is not None:
            convert_export(folder, DTYPES[dtype])

    try:
        export_model(target, fill)
    except (OSError, SafetensorError) as error:
        raise UserError(f"can't write {target}: {brief(error)}") from None


def _merge(opened: OpenedModel, folder: Path) -> None:
    task, _ = opened.open_task()
    task.merge(opened.folder, folder)
    if (opened.folder / STATE_FILE).is_file():
        (folder / STATE_FILE).parent.mkdir(exist_ok=True)
        shutil.copyfile(opened.folder / STATE_FILE, folder / STATE_FILE)
    write_notes(folder, opened.run_config(), task.notes(), _results(opened))


def _results(opened: OpenedModel) -> Results:
    notes = read_notes(opened.folder)
    return Results() if notes is None else notes.results


def _copy(opened: OpenedModel, final_place: Path, folder: Path) -> None:
    _copy_files(opened.folder, folder)
    point_adapter_at_own_base(folder, final_place)
    card = folder / model_card.NAME
    is_template = card.is_file() and model_card.BLANK.encode() in card.read_bytes()
    if is_template:
        log.info(f"{opened.folder / model_card.NAME} is PEFT's unfinished template, so the export gets a new card.")
    if is_template or not card.is_file():  # the first release wrote no card of its own
        model_card.write_model_card(folder, opened.recorded.tree, _results(opened))


def _copy_files(source: Path, target: Path) -> None:
    """Unlike `shutil.copytree`, this stops at the first error."""
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.name in BOOKKEEPING:
            continue
        if path.is_dir():
            _copy_files(path, target / path.name)
        else:
            shutil.copyfile(path, target / path.name)
