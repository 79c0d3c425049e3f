"""A task's own state, in the forms that checkpoints and exports hold."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from isotrain.errors import UserError, brief
from isotrain.task import Task

#: In an export. It has a folder, since some loaders take every safetensors file beside a model for a part of it.
STATE_FILE = Path("extra", "state.safetensors")


def state_tensors(task: Task) -> dict[str, Tensor]:
    state = task.state_dict()
    return {name: value.detach().cpu().contiguous() for name, value in state.items() if isinstance(value, Tensor)}


def state_json(task: Task) -> str:
    """All but the tensors. In a string, infinities stay what they are."""
    try:
        return json.dumps({name: value for name, value in task.state_dict().items() if not isinstance(value, Tensor)})
    except TypeError as error:
        raise UserError(f"the state_dict of {task.describe()} takes tensors and JSON values: {brief(error)}") from None


def export_state(task: Task, folder: Path) -> None:
    if task.exports_state and task.state_dict():
        (folder / STATE_FILE).parent.mkdir(exist_ok=True)
        tensors = {name: tensor.clone() for name, tensor in state_tensors(task).items()}
        save_file(tensors, folder / STATE_FILE, metadata={"values": state_json(task)})


def load_exported_state(task: Task, folder: Path) -> None:
    path = folder / STATE_FILE
    if not path.is_file():
        return
    try:
        with safe_open(path, "pt") as file:
            state = json.loads(file.metadata()["values"]) | {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: can't be read: {brief(error)}") from None
    task.load_state_dict(state)
