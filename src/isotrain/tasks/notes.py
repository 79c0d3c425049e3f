"""`isotrain.json` in an exported model: what `generate` and `eval` need beside the weights, without the run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from isotrain.config import Config
from isotrain.errors import UserError, brief

_NAME = "isotrain.json"


class Notes(NamedTuple):
    config: Config
    #: What the task had learnt from its data.
    learnt: dict[str, Any]


def write_notes(folder: Path, config: Config, learnt: Mapping[str, Any]) -> None:
    notes = {"task": config.task, **learnt, "config": config.own_settings()}
    (folder / _NAME).write_text(json.dumps(notes, indent=2) + "\n", encoding="utf-8")


def read_notes(folder: Path) -> Notes | None:
    if not (path := folder / _NAME).is_file():
        return None
    try:
        learnt = json.loads(path.read_text(encoding="utf-8"))
        return Notes(Config.model_validate(learnt.pop("config", {})), learnt)
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise UserError(f"{path}: can't be read: {brief(error)}") from None
