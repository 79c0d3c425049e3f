"""`isotrain.json` in an exported model: what `generate` and `eval` need beside the weights, without the run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from isotrain.config.recorded import RecordedConfig
from isotrain.config.sections import TaskConfig
from isotrain.errors import UserError, brief
from isotrain.files import finite_only
from isotrain.hub.model_card import Results, write_model_card

_NAME, _RESULTS = "isotrain.json", "training_results"


class Notes(NamedTuple):
    config: RecordedConfig
    #: What `Task.notes` returned.
    learnt: dict[str, Any]
    results: Results


def write_notes(folder: Path, config: TaskConfig, learnt: Mapping[str, Any], results: Results) -> None:
    """And the model card, which tells people the same."""
    tree = config.model_dump(mode="json")
    write_model_card(folder, tree, results)
    notes = {"task": config.task, **learnt, "config": tree, _RESULTS: finite_only(results._asdict())}
    (folder / _NAME).write_text(json.dumps(notes, indent=2) + "\n", encoding="utf-8")


def read_notes(folder: Path) -> Notes | None:
    path = folder / _NAME
    if not path.is_file():
        return None
    try:
        learnt = json.loads(path.read_text(encoding="utf-8"))
        results = Results(**learnt.pop(_RESULTS, {}))
        return Notes(RecordedConfig.of(dict(learnt.pop("config", {}))), learnt, results)
    except (OSError, ValueError, AttributeError, TypeError, UserError) as error:
        raise UserError(f"{path}: can't be read: {brief(error)}") from None
