"""Writes the config's reference and its JSON schema, from the types: python docs/generate.py"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from isotrain.config import TASK_KEYS, Config, Section

PARTS = {
    "## What is trained\nThese settings fix the result.": "task seed model data train optimizer",
    "## How it runs\nThese don't change what is learnt, and may change when a run is resumed.": (
        "output eval checkpoint parallel memory runtime trackers"
    ),
}


def members(annotation: object) -> Iterator[object]:
    yield annotation
    if get_origin(annotation) not in (Literal, dict):
        for argument in get_args(annotation):
            yield from members(argument)


def rows(section: type[Section], name: str, key: str) -> Iterator[str]:
    field = section.model_fields[name]
    types = list(members(field.annotation))
    if field.description:
        choices = [f"`{value}`" for each in types if get_origin(each) is Literal for value in get_args(each)]
        options = f" Takes {', '.join(choices)}." if len(choices) > 1 and list not in map(get_origin, types) else ""
        default = "" if field.is_required() or field.default in (None, [], {}) else f"`{json.dumps(field.default)}`"
        tasks = [task for task, keys in TASK_KEYS.items() if key in keys]
        only = f" *Only {' and '.join(tasks)}.*" if 0 < len(tasks) < len(TASK_KEYS) else ""
        default = default if " " in default else default.replace('"', "")
        yield f"| `{key}` | {default} | {field.description}{options}{only} |".replace("(config.md#", "(#")
    for inner in types if not key.startswith("data.") else []:  # its forms have pages of their own
        if isinstance(inner, type) and issubclass(inner, Section):
            for each in inner.model_fields:
                yield from rows(inner, each, f"{key}.{each}")


def reference() -> str:
    tables = []
    for heading, names in PARTS.items():
        lines = [row for name in names.split() for row in rows(Config, name, name)]
        tables.append("\n".join([heading, "", "| Key | Default | Meaning |", "|---|---|---|", *lines]))
    return "\n\n".join(tables)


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
