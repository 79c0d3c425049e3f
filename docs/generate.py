"""Writes the config's reference and its JSON schema, from the types: python docs/generate.py"""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, get_args, get_origin

from isotrain.config.fields import Setting, Trait, settings_of
from isotrain.tasks.config import TASK_CONFIGS, Config
from isotrain.tasks.speech.config import SpeechLLMConfig, WhisperConfig
from isotrain.tasks.video.config import DiTTaskConfig, WanConfig


class Group(NamedTuple):
    """A section of the reference, with the settings that all of these tasks read and no earlier section has."""

    heading: str
    tasks: list[str]
    introduction: str


GROUPS = [
    Group(
        "Tasks with a tokenizer",
        ["text", "preference", "reward", "distill", "rl", "speech", "vision"],
        "Every task except `video` reads these settings.",
    ),
    Group(
        "Language models",
        ["text", "preference", "reward", "distill", "rl", "vision"],
        "The tasks [`text`](text.md), `preference`, `reward`, `distill`, `rl` and `vision` read these settings.",
    ),
    Group(
        "Post-training",
        ["preference", "reward", "distill", "rl"],
        "The tasks `preference`, `reward`, `distill` and `rl` read these settings.",
    ),
    Group("Preference tuning", ["preference"], "These are for [`task: preference`](post-training.md)."),
    Group("Reward models", ["reward"], "These are for [`task: reward`](post-training.md#reward-models)."),
    Group("Distillation", ["distill"], "These are for [`task: distill`](post-training.md#distillation)."),
    Group("Reinforcement learning", ["rl"], "These are for [`task: rl`](rl.md)."),
    Group(
        "Tasks with media files",
        ["speech", "vision", "video"],
        "The tasks `speech`, `vision` and `video` read these settings.",
    ),
    Group(
        "Speech",
        ["speech"],
        "These are for [`task: speech`](speech.md), which trains either a speech LLM or Whisper itself.\n"
        "For Whisper itself, `data.max_length` defaults to the number of positions of its decoder.",
    ),
    Group("Vision", ["vision"], "These are for [`task: vision`](vision.md)."),
    Group(
        "Video",
        ["video"],
        "These are for [`task: video`](video.md), which trains STDiT3, DiT or Wan.\n"
        "For Wan, `data.max_length` defaults to 512, and `model.lora.targets` to the four matrices of attention.",
    ),
]
#: For the tasks that have several config classes, the models that each class is for.
MODELS = {
    SpeechLLMConfig: "a speech LLM",
    WhisperConfig: "Whisper itself",
    DiTTaskConfig: "STDiT3 and DiT",
    WanConfig: "Wan",
}

WHAT = """## What is trained

Every task reads these settings. They decide the result, so a resumed run refuses a change that would alter it."""
HOW = """## How it runs

Every task reads these settings too. They don't change what the model learns, so you may change them when you resume."""
SOURCES = """## Data sources

`data.train` is usually a path or a list of paths. For [other sources](data.md#sources), it is a mapping with these
keys, such as `{hub: owner/name, split: train}`, or for a mix a list of `{source: ..., weight: ...}`.
`data.validation` takes the same keys, except those of a mix. A key is required only in its own kind of source."""

SETTINGS = settings_of(Config)
SETTINGS_OF_CLASSES = {each: settings_of(each) for classes in TASK_CONFIGS.values() for each in classes}


def members(annotation: object) -> Iterator[object]:
    yield annotation
    if get_origin(annotation) not in (Literal, dict):
        for argument in get_args(annotation):
            yield from members(argument)


def as_yaml(value: object) -> str:
    if isinstance(value, float):
        return f"`{value:g}`".replace("e-0", "e-")
    if isinstance(value, str) and " " not in value:
        return f"`{value}`"
    return f"`{json.dumps(value)}`"


def meaning_and_default(setting: Setting) -> tuple[str, str]:
    """A description that ends in "Default: ..." knows better than the field, whose default may only mean "not set"."""
    field = setting.field
    description = field.description.replace("(config.md#", "(#").replace("\n", " ")
    meaning, _, stated_default = description.partition(" Default: ")

    types = list(members(field.annotation))
    choices = [f"`{value}`" for each in types if get_origin(each) is Literal for value in get_args(each)]
    if any(choice not in meaning for choice in choices):
        meaning += f" It is one of {', '.join(choices)}."

    if field.is_required() or stated_default == "none; it is required.":
        return meaning, "required"
    if stated_default:
        return meaning, stated_default.removesuffix(".")
    if field.default in (None, [], {}):
        return meaning, "not set"
    return meaning, as_yaml(field.default)


def row(setting: Setting, tasks: Iterable[str] = ()) -> str:
    """The row says so if some of the models that `tasks` train don't have the setting."""
    meaning, default = meaning_and_default(setting)
    is_nested = setting.key.count(".") > 1  # the row of its parent has the note
    for task in tasks:
        for config_class in TASK_CONFIGS[task]:
            if not is_nested and setting.key not in SETTINGS_OF_CLASSES[config_class]:
                meaning += f" *Not for {MODELS[config_class]}.*"
    return f"| `{setting.key}` | {default} | {meaning} |"


def table(rows: Iterable[str]) -> str:
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])


def is_in_a_source(key: str) -> bool:
    return key.startswith(("data.train.", "data.validation."))


def settings_of_task(task: str) -> dict[str, Setting]:
    """Those that get a row, as the task's own config classes describe them."""
    found = {}
    for config_class in TASK_CONFIGS[task]:
        for key, setting in SETTINGS_OF_CLASSES[config_class].items():
            if setting.field.description and not is_in_a_source(key):
                found[key] = setting
    found["task"] = SETTINGS["task"]  # only `Config` names the built-in tasks, and has the default
    return found


def take_shared(unlisted: dict[str, dict[str, Setting]], tasks: list[str]) -> list[Setting]:
    """Removes from `unlisted`, and returns, the settings that have one meaning and default in all of `tasks`."""
    shared = []
    for key, setting in list(unlisted[tasks[0]].items()):
        of_each_task = [unlisted[task].get(key) for task in tasks]
        if all(each and meaning_and_default(each) == meaning_and_default(setting) for each in of_each_task):
            shared.append(setting)
            for task in tasks:
                del unlisted[task][key]
    return shared


def tables_by_section(settings: list[Setting]) -> Iterator[str]:
    """A table of the top-level keys, and then a heading and a table for `model`, `data` and so on."""
    rows: dict[str, list[str]] = {}
    for setting in settings:
        section = setting.key.partition(".")[0] if "." in setting.key else ""
        rows.setdefault(section, []).append(row(setting, TASK_CONFIGS))
    for section, its_rows in rows.items():
        if section:
            yield f"### `{section}`"
        yield table(its_rows)


def section_order(setting: Setting) -> int:
    return ["model", "method", "data", "eval", "runtime"].index(setting.key.partition(".")[0])


def learning_rate_rows(tasks: list[str]) -> list[str]:
    """For the section of one task, if that has its own default."""
    rates = getattr(TASK_CONFIGS[tasks[0]][0], "learning_rates", None)
    if len(tasks) > 1 or rates is None:
        return []
    full, lora = (f"`{rate:.0e}`".replace("e-0", "e-") for rate in rates)
    return [f"| `optimizer.lr` | {full}, or {lora} with LoRA | The peak learning rate. |"]


def reference() -> str:
    unlisted = {task: settings_of_task(task) for task in TASK_CONFIGS}
    what, how = [], []
    for setting in take_shared(unlisted, list(TASK_CONFIGS)):
        section = SETTINGS[setting.key.partition(".")[0]]
        (how if Trait.MAY_CHANGE_ON_RESUME in section.traits else what).append(setting)
    paragraphs = [WHAT, *tables_by_section(what), HOW, *tables_by_section(how)]

    source_keys = [key for key in SETTINGS if re.fullmatch(r"data\.train\.\w+", key)]
    paragraphs += [SOURCES, table(row(SETTINGS[key]) for key in source_keys)]

    for group in GROUPS:
        settings = sorted(take_shared(unlisted, group.tasks), key=section_order)
        rows = [row(setting, group.tasks) for setting in settings]
        paragraphs += [f"## {group.heading}", group.introduction, table(rows + learning_rate_rows(group.tasks))]
    left_over = {task: list(settings) for task, settings in unlisted.items() if settings}
    assert not left_over, f"add a group to GROUPS for these settings: {left_over}"
    return "\n\n".join(paragraphs)


def generated() -> dict[Path, str]:
    page, schema = (Path(__file__).with_name(name) for name in ("config.md", "config.schema.json"))
    between = r"(?<=<!-- generated -->\n).*(?=<!-- end -->)"
    return {
        page: re.sub(between, lambda _: reference() + "\n", page.read_text(encoding="utf-8"), flags=re.DOTALL),
        schema: json.dumps(Config.model_json_schema(), indent=1) + "\n",
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
