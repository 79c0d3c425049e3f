"""`eval`, `generate` and `export`: what can be done with the model of a run, in one process."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from isotrain.checkpoints.format import MANIFEST, Checkpoint
from isotrain.checkpoints.resume import locate
from isotrain.checkpoints.state import check_frozen_weights, has_average, load_weights
from isotrain.commands.data import load_examples
from isotrain.config import Config
from isotrain.config_file import load_config
from isotrain.data.cache import cache_folder
from isotrain.engine import hardware
from isotrain.engine.engine import Engine
from isotrain.errors import UserError, brief
from isotrain.files import atomic_write, unique_partial
from isotrain.parallel.world import World, own_device, warn_of_unusable_gpu
from isotrain.randomness.keys import derive, seeded
from isotrain.run.folder import RunFolder
from isotrain.run.logs import logging_session
from isotrain.run.model_folder import BOOKKEEPING, export_model, holds_files, holds_whole_model
from isotrain.tasks import builtin_task
from isotrain.tasks.builtin import Decoding
from isotrain.tasks.notes import read_notes
from isotrain.terminal import log

_ADAPTER_CONFIG = "adapter_config.json"
# What a trained model's commands can still honour. Any other override would be ignored, so it is refused.
_OVERRIDABLE = (
    *("data.", "runtime.", "memory.offload=", "memory.offload_parts=", "memory.folder=", "seed=", "train.precision="),
    *("model.trust_remote_code=", "model.name=", "model.revision=", "model.encoder=", "model.text_encoder="),
    *("eval.beams=", "eval.max_new_tokens="),
)
# The run may come from another kind of machine, and its author doesn't get to decide that code runs here.
_HERE = ["runtime.device=auto", "runtime.micro_batch_tokens=auto", "model.trust_remote_code=false"]
_HERE += ["memory.cap=null", "memory.folder=null"]


@dataclass(frozen=True)
class Trained:
    """An exported model, a run's `model/`, or a checkpoint: by `checkpoint` (a step, last or best), or by `run`."""

    run: Path
    overrides: Sequence[str] = ()
    checkpoint: str | None = None
    #: live or ema. By default the moving average, if the run keeps one.
    weights: str | None = None

    @contextmanager
    def opened(self) -> Iterator[tuple[Config, Path]]:
        """The run's config, and the model as an exported folder."""
        for override in self.overrides:
            if not override.startswith(_OVERRIDABLE) or override.startswith(("data.train=", "data.train.")):
                raise UserError(f"{override.partition('=')[0]}: has no effect on a model that is already trained")
        tier = ["memory.offload_parts=auto" for each in self.overrides if each.startswith("memory.offload=")]
        folder, overrides = RunFolder(self.run), [*_HERE, *tier, *self.overrides]
        checkpoint, model = None, folder.model
        if self.checkpoint is not None or self.weights is not None or (self.run / MANIFEST).exists():
            checkpoint = locate(self.run, self.checkpoint or "best")
            config = load_config(checkpoint.config.model_dump(), overrides)
        elif (notes := read_notes(self.run)) is not None:
            config, model = load_config(notes.config.model_dump(), overrides), folder.path
        else:
            config = folder.read_config(overrides)
        with logging_session(config.task):
            if checkpoint is None:
                if not holds_whole_model(model):
                    raise UserError(f"{folder.path}: the run has written no model yet; try --checkpoint last")
                self._check_bases(model)
                yield config, model
                return
            cache_folder().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
                self._export(checkpoint, config.model_copy(deep=True), Path(scratch))
                yield config, Path(scratch)

    def _check_bases(self, model: Path) -> None:
        """Only a frozen part, which the model knows by name, can be looked for elsewhere."""
        whole = ["config.json", "model_index.json", "base", "language_model/config.json"]
        own = {
            "model.name=": whole,
            "model.revision=": whole,
            "model.encoder=": ["encoder"],
        }
        for prefix, places in own.items():
            if any(each.startswith(prefix) for each in self.overrides) and any((model / p).exists() for p in places):
                raise UserError(f"{prefix[:-1]}: has no effect, since the run's model needs no base")

    def _export(self, checkpoint: Checkpoint, config: Config, folder: Path) -> None:
        if self.weights == "ema" and not has_average(checkpoint):
            raise UserError("--weights ema: the run keeps no moving average (train.ema)")
        config.seed, config.runtime.device = checkpoint.config.seed, "cpu"
        config.train.precision = checkpoint.config.train.precision
        task = builtin_task(config)
        task.recall(checkpoint.state["task"])
        engine = Engine(task, config, World())
        check_frozen_weights(engine, checkpoint)
        load_weights(engine, checkpoint, average=self.weights != "live")
        engine.export(engine.whole_weights(folder), folder)


def _suit_this_machine(config: Config, overrides: Sequence[str]) -> None:
    """The run's precision stays, unless this device would have to emulate it."""
    warn_of_unusable_gpu(config)
    device, trained_in = own_device(config), config.train.precision
    if device.type == "cuda":
        hardware.configure_cudnn(attention=False)  # for the frozen encoders
    was_asked = any(override.startswith("train.precision=") for override in overrides)
    if trained_in != "auto" and not was_asked and not hardware.is_native(trained_in, device):
        config.train.precision = hardware.fastest_precision(device)
        log.info(
            f"Computing in {config.train.precision}, since the run's {trained_in} is slow on this device. "
            f"train.precision={trained_in} would keep it."
        )


def evaluate(trained: Trained) -> dict[str, float]:
    with trained.opened() as (config, exported):
        _suit_this_machine(config, trained.overrides)
        task = builtin_task(config, exported)
        if (examples := load_examples(task, "validation", World())) is None:
            raise UserError("data.validation: the run has none; add data.validation=FILE")
        examples.prepare()
        engine = Engine(task, config, World())
        engine.prove(will_train=False)
        metrics = engine.evaluate(examples)
        if (records := task.records(engine.model, examples)) is not None:
            run = RunFolder(trained.run)
            path = (
                run.attachments if run.summary.is_file() else Path()
            ) / f"eval-{examples.digest[:8]}{records.suffix}"
            try:
                with atomic_write(path, unique_partial(path)) as scratch:
                    records.write(scratch)
                log.info(f"The result for each example is in {path}")
            except OSError as error:
                log.warning(f"can't write the result for each example to {path}: {error.strerror}")
        return metrics


class Generator:
    """A trained model, loaded once."""

    def __init__(self, config: Config, exported: Path, overrides: Sequence[str]) -> None:
        _suit_this_machine(config, overrides)
        self._task = builtin_task(config, exported)
        self._engine = Engine(self._task, config, World())
        self._answered = 0

    def __call__(self, given: str | os.PathLike[str], **options: Any) -> str:
        """The answer to a prompt, an audio file's transcript, or the name of the video made for a prompt.

        `options` are those of `isotrain generate`, such as `max_new_tokens`.
        """
        task, engine, number = self._task, self._engine, self._answered
        for name, value in options.items():
            if value is not None and name not in task.decoding_options:
                raise UserError(
                    f"--{name.replace('_', '-')}: has no meaning for task {task.config.task} with this model"
                )
        self._answered += 1
        with engine.inference(), seeded(derive(task.config.seed, "generate", number)):
            return task.generate(engine.model, os.fspath(given), Decoding(**options), number)


def load_model(folder: Path, overrides: Sequence[str]) -> Generator:
    if (folder / MANIFEST).exists():
        raise UserError(f"{folder} is a checkpoint; export it first")
    with Trained(folder, overrides).opened() as (config, exported):
        return Generator(config, exported, overrides)


def generate(trained: Trained, inputs: Sequence[str], decoding: Decoding) -> Iterator[str]:
    with trained.opened() as (config, exported):
        yield from map(partial(Generator(config, exported, trained.overrides), **vars(decoding)), inputs)


def export(trained: Trained, target: Path, merge: bool = False) -> None:
    target = target.absolute()
    if target.exists() and (not target.is_dir() or holds_files(target)):
        raise UserError(f"{target} exists already; choose a new or empty folder")
    with trained.opened() as (config, exported):
        if exported.resolve() in target.resolve().parents:
            raise UserError(f"{target} is inside the model that it would copy")
        if merge and (part := exported / "language_model" / _ADAPTER_CONFIG).is_file():
            raise UserError(f"--merge: only for text runs; PEFT can merge the adapter in {part.parent.name}")
        if merge and config.task == "video" and config.model.lora is not None:
            raise UserError("--merge: not for Wan; the stock pipeline merges with load_lora_weights and fuse_lora")
        if merge and not (exported / _ADAPTER_CONFIG).is_file():
            raise UserError("--merge: the run trained no adapter, so its model is whole already")

        def copy(folder: Path) -> None:
            _copy_files(exported, folder)
            _point_at_own_base(folder, target)

        try:
            export_model(target, builtin_task(config, exported).merge if merge else copy)
        except (OSError, SafetensorError) as error:
            raise UserError(f"can't write {target}: {brief(error)}") from None


def _copy_files(source: Path, target: Path) -> None:
    """Unlike `shutil.copytree`, this stops at the first error."""
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.name not in BOOKKEEPING:
            (_copy_files if path.is_dir() else shutil.copyfile)(path, target / path.name)


def _point_at_own_base(folder: Path, target: Path) -> None:
    if (folder / _ADAPTER_CONFIG).is_file() and (folder / "base").is_dir():
        settings = json.loads((folder / _ADAPTER_CONFIG).read_text(encoding="utf-8"))
        settings["base_model_name_or_path"] = str(target / "base")
        (folder / _ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2), encoding="utf-8")
