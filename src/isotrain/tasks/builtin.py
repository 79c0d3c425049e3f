"""The table of built-in tasks. A task's code is imported only once it is chosen, since that takes seconds."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from isotrain.errors import UserError
from isotrain.tasks.config import Config

if TYPE_CHECKING:
    from isotrain.hub.location import Hub
    from isotrain.task import Task


class Builtin(NamedTuple):
    #: From the config, and from the folder of an export if that is to be loaded, to the task's class.
    choose_class: Callable[[Config, "Hub", Path | None], "type[Task]"]
    #: The packages that the extra of the task's name installs.
    packages: tuple[str, ...] = ()
    #: The field of the model's own config that `verify --layers` sets.
    layers_field: str = "num_hidden_layers"
    #: What `isotrain generate` takes, for the hint after a run.
    generate_arguments: str = '--prompt "..."'


def _text(config: Config, hub: "Hub", exported: Path | None) -> "type[Task]":
    from isotrain.tasks.text.task import TextTask

    return TextTask


def _preference(config: Config, hub: "Hub", exported: Path | None) -> "type[Task]":
    from isotrain.tasks.preference.task import PreferenceTask

    return PreferenceTask


def _reward(config: Config, hub: "Hub", exported: Path | None) -> "type[Task]":
    from isotrain.tasks.reward.task import RewardTask

    return RewardTask


def _distill(config: Config, hub: "Hub", exported: Path | None) -> "type[Task]":
    from isotrain.tasks.distill.task import DistillTask

    return DistillTask


def _rl(config: Config, hub: "Hub", exported: Path | None) -> "type[Task]":
    from isotrain.tasks.rl.task import RLTask

    return RLTask


def _speech(config: Config, hub: "Hub", exported: Path | None) -> "type[Task]":
    from isotrain.hub.architecture import load_architecture

    if config.model.encoder is None and config.model.name is not None:  # noqa: SIM102
        if exported is not None or load_architecture(config.model, hub).model_type == "whisper":
            from isotrain.tasks.speech.whisper.task import WhisperTask

            return WhisperTask
    from isotrain.tasks.speech.task import SpeechLLMTask

    return SpeechLLMTask


def _vision(config: Config, hub: "Hub", exported: Path | None) -> "type[Task]":
    from isotrain.tasks.vision.task import VisionTask

    return VisionTask


def _video(config: Config, hub: "Hub", exported: Path | None) -> "type[Task]":
    from isotrain.tasks.video.backbones import SIZES
    from isotrain.tasks.video.dit_task import DiTTask
    from isotrain.tasks.video.wan.pipeline import is_pipeline

    if exported is not None:
        is_wan = not (exported / "config.json").is_file()
    else:
        is_wan = config.model.name not in (None, *SIZES) and is_pipeline(config.model, hub)
    if not is_wan:
        return DiTTask
    from isotrain.tasks.video.wan.task import WanTask

    return WanTask


BUILTIN = {
    "text": Builtin(_text),
    "preference": Builtin(_preference),
    "reward": Builtin(_reward),
    "distill": Builtin(_distill),
    "rl": Builtin(_rl),
    "speech": Builtin(_speech, packages=("av", "jiwer"), generate_arguments="AUDIO..."),
    "vision": Builtin(_vision, packages=("PIL",), generate_arguments='--image FILE --prompt "..."'),
    "video": Builtin(_video, packages=("av", "diffusers", "PIL"), layers_field="depth"),
}


def builtin_class(config: Config, hub: "Hub", exported: Path | None) -> "type[Task]":
    builtin = BUILTIN[config.task]
    if missing := [package for package in builtin.packages if find_spec(package) is None]:
        raise UserError(f"task: {config.task} needs {', '.join(missing)}; run: pip install 'isotrain[{config.task}]'")
    return builtin.choose_class(config, hub, exported)
