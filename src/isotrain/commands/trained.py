"""`eval`, `generate` and `export`: what can be done with the model of a run."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from isotrain.commands.train import load_examples
from isotrain.config import Config
from isotrain.engine.engine import Engine
from isotrain.errors import UserError
from isotrain.keys import derive, seeded
from isotrain.run.folder import RunFolder, replacing_folder
from isotrain.run.logs import logging_session
from isotrain.tasks import builtin_task
from isotrain.tasks.builtin import Decoding

_ADAPTER_CONFIG = "adapter_config.json"
# What a finished model's commands can still honour. Any other override would be ignored, so it is refused.
_OVERRIDABLE = ("data.", "runtime.", "seed=", "train.precision=", "model.trust_remote_code=")


def _open(run: Path, overrides: Sequence[str]) -> tuple[Config, Path]:
    folder = RunFolder(run)
    # The run may have come from another kind of machine.
    config = folder.read_config(["runtime.device=auto", "runtime.micro_batch_tokens=auto", *overrides])
    for override in overrides:
        if not override.startswith(_OVERRIDABLE) or override.startswith(("data.train=", "data.train.")):
            raise UserError(f"{override.partition('=')[0]}: has no effect on a model that is already trained")
    if not folder.model.is_dir():
        raise UserError(f"{folder.path}: the run has saved no model")
    return config, folder.model


def evaluate(run: Path, overrides: Sequence[str]) -> dict[str, float]:
    config, exported = _open(run, overrides)
    with logging_session():
        task = builtin_task(config, exported)
        if (examples := load_examples(task, "validation")) is None:
            raise UserError("data.validation: the run has none; add data.validation=FILE")
        return Engine(task, config).evaluate(examples)


def generate(run: Path, prompts: Sequence[str], decoding: Decoding, overrides: Sequence[str]) -> Iterator[str]:
    config, exported = _open(run, overrides)
    with logging_session():
        task = builtin_task(config, exported)
        engine = Engine(task, config, prove=False)
        for number, prompt in enumerate(prompts):
            with engine.inference(), seeded(derive(config.seed, "generate", number)):
                answer = task.generate(engine.model, prompt, decoding)
            yield answer


def export(run: Path, target: Path, merge: bool, overrides: Sequence[str]) -> None:
    config, exported = _open(run, overrides)
    target = target.absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists already; choose a new or empty folder")
    if exported in target.parents:
        raise UserError(f"{target} is inside the model that it would copy")
    if merge and not (exported / _ADAPTER_CONFIG).is_file():
        raise UserError("--merge: the run trained no adapter, so its model is whole already")
    try:
        with logging_session(), replacing_folder(target) as folder:
            if merge:
                builtin_task(config, exported).merge(folder)
            else:
                shutil.copytree(exported, folder, dirs_exist_ok=True)
                _point_at_own_base(folder, target)
    except OSError as error:
        raise UserError(f"can't write {target}: {error}") from None


def _point_at_own_base(folder: Path, target: Path) -> None:
    if (folder / _ADAPTER_CONFIG).is_file() and (folder / "base").is_dir():
        settings = json.loads((folder / _ADAPTER_CONFIG).read_text(encoding="utf-8"))
        settings["base_model_name_or_path"] = str(target / "base")
        (folder / _ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2), encoding="utf-8")
