"""Writes the config's reference and its JSON schema, from the types: python docs/generate.py"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from isotrain.config.fields import Setting, Trait, settings_of
from isotrain.tasks.config import TASK_CONFIGS, Config

WHAT = "## What is trained\nThese settings fix the result."
HOW = "## How it runs\nThese don't change what is learnt, and may change when a run is resumed."
SETTINGS = settings_of(Config)
KEYS_OF_TASKS = {task: {key for each in classes for key in settings_of(each)} for task, classes in TASK_CONFIGS.items()}


def members(annotation: object) -> Iterator[object]:
    yield annotation
    if get_origin(annotation) not in (Literal, dict):
        for argument in get_args(annotation):
            yield from members(argument)


def row(setting: Setting) -> str:
    field, types = setting.field, list(members(setting.field.annotation))
    meaning = field.description.replace("(config.md#", "(#").replace("\n", " ")
    choices = [f"`{value}`" for each in types if get_origin(each) is Literal for value in get_args(each)]
    if len(choices) > 1 and list not in map(get_origin, types):
        meaning += f" Takes {', '.join(choices)}."
    tasks = [task for task, keys in KEYS_OF_TASKS.items() if setting.key in keys]
    if len(tasks) < len(KEYS_OF_TASKS):
        meaning += f" *Only {' and '.join(filter(None, [', '.join(tasks[:-1]), tasks[-1]]))}.*"
    default = "" if field.is_required() or field.default in (None, [], {}) else f"`{json.dumps(field.default)}`"
    if " " not in default:
        default = default.replace('"', "")
    return f"| `{setting.key}` | {default} | {meaning} |"


def reference() -> str:
    rows = {WHAT: [], HOW: []}
    for key, setting in SETTINGS.items():
        is_a_form_of_data = key.startswith("data.") and key.count(".") > 1  # those have pages of their own
        if setting.field.description and not is_a_form_of_data:
            top = SETTINGS[key.partition(".")[0]]
            rows[HOW if Trait.MAY_CHANGE_ON_RESUME in top.traits else WHAT].append(row(setting))
    tables = [[heading, "", "| Key | Default | Meaning |", "|---|---|---|", *rows[heading]] for heading in rows]
    return "\n\n".join(map("\n".join, tables))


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
