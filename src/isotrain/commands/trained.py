"""Opens a trained model for `eval`, `generate` and `export`."""

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torch import Tensor

from isotrain import recipes
from isotrain.caching import cache_folder
from isotrain.checkpoints.format import MANIFEST, Checkpoint
from isotrain.checkpoints.resume import locate
from isotrain.checkpoints.state import check_frozen_weights, has_average, load_task_state, load_weights
from isotrain.commands.configure import config_class_of, load_config
from isotrain.commands.job import checked, logging_for, task_class, with_commits
from isotrain.commands.reference import free_unused_models, load_starting_weights, separate_reference
from isotrain.config.fields import (
    Setting,
    Trait,
    Tree,
    is_section,
    keys_with,
    parent_of,
    setting_for,
    settings_of,
    value_at,
)
from isotrain.config.loading import parse_overrides
from isotrain.config.recorded import RecordedConfig
from isotrain.config.sections import TaskConfig
from isotrain.config.validation import convert, known_part
from isotrain.data.examples import Examples
from isotrain.engine import hardware
from isotrain.engine.engine import Engine
from isotrain.engine.exporting import gathered_export
from isotrain.engine.plan import Plan
from isotrain.engine.reference_pass import ReferencePass
from isotrain.engine.task_state import load_exported_state
from isotrain.errors import UserError
from isotrain.hub.loading import check_weights
from isotrain.hub.location import Hub
from isotrain.hub.model_card import Results
from isotrain.hub.notes import read_notes
from isotrain.parallel.files import sees_main_folder
from isotrain.parallel.gpus import local_device, warn_of_unusable_gpu
from isotrain.parallel.shards import copy_own_shard
from isotrain.parallel.world import World
from isotrain.run.folder import RunFolder
from isotrain.run.model_folder import holds_whole_model
from isotrain.task import Task
from isotrain.tasks.builtin import BUILTIN
from isotrain.tasks.config import Config
from isotrain.tasks.custom import anchored_task, load_task_class
from isotrain.tasks.user_code import names_a_file
from isotrain.terminal import log
from isotrain.weights.submodel import submodel_of_parameters


@dataclass(frozen=True)
class Trained:
    """An exported model, a run's `model/`, or a checkpoint: by `checkpoint` (a step, last or best), or by `run`."""

    run: Path
    overrides: Sequence[str] = ()
    checkpoint: str | None = None
    #: live or ema. By default the moving average, if the run keeps one.
    weights: str | None = None
    #: The ranks that open it together.
    world: World = field(default_factory=World)

    @contextmanager
    def opened(self) -> Iterator["OpenedModel"]:
        """A checkpoint is exported to a scratch folder first, so that all three are used in the same way."""
        folder = RunFolder(self.run)
        if self.checkpoint is not None or self.weights is not None or (self.run / MANIFEST).exists():
            checkpoint = locate(self.run, self.checkpoint or "best", self.world)
            with logging_for(checkpoint.config.shared.task, not self.world.is_main), self._scratch() as scratch:
                opened = OpenedModel(self, checkpoint.config, scratch, checkpoint)
                opened.export_checkpoint(checkpoint)
                free_unused_models()
                yield opened
            return
        notes = read_notes(self.run)
        if notes is None:
            opened = OpenedModel(self, folder.read_config(), folder.model)
        else:
            opened = OpenedModel(self, notes.config, folder.path)
        if self.overrides:
            opened.config  # noqa: B018 (so that a bad override is the first error)
        if not holds_whole_model(opened.folder):
            raise UserError(f"{folder.path}: the run has written no model yet; try --checkpoint last")
        with logging_for(opened.recorded.shared.task, quiet=not self.world.is_main):
            yield opened

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """One folder for all ranks."""
        with ExitStack() as stack:

            def make() -> Path:
                cache_folder().mkdir(parents=True, exist_ok=True)
                return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cache_folder())))

            folder = self.world.on_main(make)
            if not all(sees_main_folder(self.world, folder)):
                raise UserError(
                    "To open a checkpoint on several hosts, set ISOTRAIN_CACHE to a folder that they share."
                )
            yield folder
            self.world.gather(None)


@dataclass(frozen=True)
class OpenedModel:
    trained: Trained
    recorded: RecordedConfig
    #: The model, in the form that its task exports.
    folder: Path
    checkpoint: Checkpoint | None = None

    @property
    def world(self) -> World:
        return self.trained.world

    def _engine(self, task: Task, config: TaskConfig) -> Engine:
        return Engine(task, config, Plan.without_forecast(config, self.world), self.world)

    @cached_property
    def _overridden(self) -> dict[str, object]:
        return dict(parse_overrides(self.trained.overrides))

    @cached_property
    def config(self) -> TaskConfig:
        """The run's, for this machine and with the overrides. A run's own files never decide that code is run."""
        named, own_class = self._overridden.get("task"), None
        if names_a_file(named):
            own_class = load_task_class(anchored_task(str(named), Path.cwd()))
        elif self.recorded.shared.task not in BUILTIN:
            raise self._needs_code()
        config_class = config_class_of(own_class)
        settings = settings_of(config_class)
        for key in self._overridden.keys() - ({"task"} if own_class else set()):
            setting = setting_for(key, settings)
            if setting is not None and not _applies_after_training(setting, is_builtin=config_class is Config):
                raise UserError(f"{key}: has no effect on a model that is already trained")

        tree: Tree = copy.deepcopy(known_part(config_class, self.recorded.tree))
        reset = keys_with(Trait.LOCAL, config_class)
        if "memory.offload" in self._overridden:
            reset.append("memory.offload_parts")
        for key in reset:
            section, name = parent_of(tree, key)
            section.pop(name, None)
        if self.world.size > 1:
            tree["parallel"] = {"zero": 3}  # so that no rank holds the whole model
        return load_config(tree, self.trained.overrides)

    def _needs_code(self) -> UserError:
        task = self.recorded.shared.task
        return UserError(
            f"task: {self.trained.run} was trained by a task of your own, and its code is run only if you name it. "
            f"Add task={task if names_a_file(task) else f'FILE.py:{task}'}"
        )

    def _class_and_config(self, exported: Path | None) -> tuple[type[Task], TaskConfig]:
        hub = Hub(self.config.model.commits)
        chosen = task_class(self.config, hub, exported)
        config = with_commits(self.config, hub.commits)
        return chosen, convert(config, chosen.config_class, chosen.describe()) if chosen.config_class else config

    def run_config(self) -> TaskConfig:
        """In the task's own class. It still names the model that the run started from."""
        return self._class_and_config(self.folder)[1]

    def export_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self.trained.weights == "ema" and not has_average(checkpoint):
            raise UserError("--weights ema: the run keeps no moving average (train.ema)")
        chosen, config = self._class_and_config(exported=None)
        as_trained = checkpoint.config.shared
        config = config.replace(
            seed=as_trained.seed,
            model=config.model.replace(quantize=as_trained.model.quantize),
            train=config.train.replace(precision=as_trained.train.precision),
            runtime=config.runtime.replace(device="cpu") if self.world.size == 1 else config.runtime,
        )
        task = _restored(chosen(config), checkpoint.state["task"])
        engine = self._engine(task, config)
        self._load_checkpoint(engine, checkpoint)
        # In fp32, whatever the run's own export has. An evaluation of it is then exact, and `export` converts it.
        recorded = with_commits(config.replace(model=config.model.replace(export_dtype="fp32")), task.hub_commits)
        results = Results.of(checkpoint.state["summary"], checkpoint.step)
        if self.trained.weights == "live" and has_average(checkpoint):  # the scores are those of the average
            results = results._replace(after={})
        with gathered_export(engine, recorded, results, self.folder) as write:
            self.world.on_main(lambda: write(self.folder))

    def _load_checkpoint(self, engine: Engine, checkpoint: Checkpoint) -> None:
        check_frozen_weights(engine, checkpoint)
        load_weights(engine, checkpoint, average=self.trained.weights != "live")
        load_task_state(engine, checkpoint)

    def config_for_export(self) -> tuple[type[Task], TaskConfig]:
        """The task's class, and the config with which it loads the exported model."""
        chosen, config = self._class_and_config(self.folder)
        loading = chosen.config_for_export(config, self.folder)
        # For a checkpoint, the overrides have had their effect when it was exported.
        for key in self._overridden if self.checkpoint is None else []:
            if value_at(loading.model_dump(), key) != value_at(config.model_dump(), key):
                raise UserError(
                    f"{key}: has no effect, since the run's model needs no base and brings its own settings"
                )
        return chosen, loading

    def open_task(self) -> tuple[Task, TaskConfig]:
        chosen, config = self.config_for_export()
        notes = read_notes(self.folder)
        task = chosen(config)
        task.trained_config, task.overridden_keys = self.config, frozenset(self._overridden)
        return _restored(task, notes.learnt if notes else None), config

    def score_with_reference(self, task: Task, config: TaskConfig, splits: Mapping[str, Examples]) -> None:
        """Before the model is loaded. The reference is the run's own, and never the model that the run has trained."""
        references = ReferencePass(task, splits)
        if not references.is_needed:
            return
        try:
            reference, config = separate_reference(task, config) or self._starting_task()
            config = self._in_native_precision(config)
            engine = self._engine(reference, config)
            load_starting_weights(engine)
        except UserError as error:
            raise UserError(f"The metrics need the model that the run compared with, and {error}") from None
        engine.prove(will_train=False)
        references.run(engine)
        del engine
        free_unused_models()

    def _starting_task(self) -> tuple[Task, TaskConfig]:
        chosen, config = self._class_and_config(exported=None)
        notes = read_notes(self.folder)
        return _restored(chosen(config), notes.learnt if notes else None), config

    def start_engine(self, task: Task, config: TaskConfig) -> Engine:
        warn_of_unusable_gpu(config.runtime)
        config = self._in_native_precision(config)
        engine = self._engine(task, config)
        if self._overridden.get("model.quantize") and not engine.quantized_names:
            raise UserError("model.quantize: has no effect, since the run's model has no frozen base; leave it out")
        weights = task.read_export(self.folder)
        if weights is None:
            self._load_checkpoint(engine, self.checkpoint or locate(self.trained.run, "best", self.world))
            return engine
        if weights:
            _load_exported(engine, weights, self.folder)
        load_exported_state(task, self.folder)
        return engine

    def _in_native_precision(self, config: TaskConfig) -> TaskConfig:
        """The run's precision stays, unless this device would have to emulate it."""
        device, trained_in = local_device(config.runtime), config.train.precision
        if trained_in == "auto" or "train.precision" in self._overridden or hardware.is_native(trained_in, device):
            return config
        fastest = hardware.fastest_precision(device)
        log.info(
            f"Computing in {fastest}, since the run's {trained_in} is slow on this device. "
            f"train.precision={trained_in} would keep it."
        )
        return config.replace(train=config.train.replace(precision=fastest))


def _applies_after_training(setting: Setting, is_builtin: bool) -> bool:
    if Trait.TRAINING_ONLY in setting.traits or is_section(setting.field.annotation):
        return False
    is_in_own_section = not is_builtin and setting.key.partition(".")[0] not in TaskConfig.model_fields
    is_users_own = is_in_own_section or setting.key not in settings_of(Config)  # only its task knows when it is read
    return is_users_own or Trait.APPLIES_AFTER_TRAINING in setting.traits


def _restored(task: Task, notes: dict[str, object] | None) -> Task:
    """Ready to build its model."""
    if type(task).restore_notes is Task.restore_notes:  # it may rely on having seen its data
        task.examples("train")
    elif notes is not None:
        task.restore_notes(notes)
    return task


def _load_exported(engine: Engine, weights: dict[str, Tensor], folder: Path) -> None:
    state, in_submodels = engine.model.state_dict(), submodel_of_parameters(engine.model)
    needed = {name for name, p in engine.model.named_parameters() if p.requires_grad and p not in in_submodels}
    wanted = {name: tensor for name, tensor in state.items() if name in weights or name in needed}
    check_weights(wanted, weights, str(folder), "; has the task's code changed since?", exact=True)
    for name, tensor in wanted.items():
        copy_own_shard(tensor, weights[name])


def names_a_config(run: Path) -> bool:
    return not run.is_dir() and (run.is_file() or str(run) in recipes.available())


def config_in_place_of_run(trained: Trained) -> TaskConfig:
    """It stands for the model that it would start from."""
    if trained.checkpoint is not None or trained.weights is not None:
        raise UserError(f"{trained.run} is a config, and has no checkpoints; name the run's folder")
    config = checked(load_config(trained.run, trained.overrides))
    return config.without_layout() if trained.world.size == 1 else config
