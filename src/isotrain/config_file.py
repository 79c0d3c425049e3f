"""From a YAML file, a recipe's name or a mapping, plus overrides, to a checked `Config`."""

import copy
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from isotrain import limits, recipes
from isotrain.config import Config, Section
from isotrain.config_yaml import dump_yaml, parse_yaml
from isotrain.deepspeed import Translation
from isotrain.errors import UserError, brief, suggest

Tree = dict[str, Any]

# Keys whose value may be a file or folder.
_PATHS = [
    "model.name",
    "model.start_from",
    "model.tokenizer",
    "model.lora.adapter",
    "model.encoder",
    "model.projector_weights",
    "model.compressor.name",
    "model.text_encoder",
    "data.folder",
    "data.train",
    "data.validation",
    "data.chat_template",
    "memory.folder",
]
# Overriding one of a pair replaces the other, so that `train.steps=10` works on a config that counts epochs.
_ALTERNATIVES = [{"train.steps", "train.epochs"}, {"model.name", "model.type"}, {"data.validation", "data.holdout"}]


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    deepspeed: str | os.PathLike[str] | None = None,
    processes: int | None = None,
) -> Config:
    """Read and check a config. `overrides` are `key=value` strings, as on the command line.

    `deepspeed` names a DeepSpeed config to add. Its batch size may depend on `processes`, by default torchrun's count.
    """
    if isinstance(source, Mapping):
        tree = copy.deepcopy(dict(source))
    else:
        path = _locate(os.fspath(source))
        tree = _read(path)
        tree.setdefault("output", f"runs/{path.stem}")
        _anchor_paths(tree, path.parent)
    _apply(tree, overrides)
    if deepspeed is not None:
        add_deepspeed(tree, Path(deepspeed), processes)
    _anchor_paths(tree, Path.cwd())
    return _checked(tree)


def add_deepspeed(tree: Tree, path: Path, processes: int | None) -> None:
    """The first rank also says what became of each key."""
    from isotrain.terminal import say

    def section(name: str) -> Tree:
        tree[name] = {} if tree.get(name) is None else tree[name]
        return tree[name] if isinstance(tree[name], dict) else {}

    group = section("parallel").get("sequence")
    readers = (processes or int(os.environ.get("WORLD_SIZE", "1"))) // (
        group if type(group) is int and group > 0 else 1
    )
    earlier = Path(os.path.expanduser(str(tree.get("output", Config().output))), "config.yaml")  # noqa: PTH111
    started = _checked(_read(earlier)).train.batch_size if os.path.isfile(earlier.with_name("summary.json")) else None  # noqa: PTH113
    translation = Translation(path, max(1, readers), started)
    for key, (value, origin) in list(translation.settings.items()):
        values, name = section(key.partition(".")[0]), key.partition(".")[2]
        if values.get(name, "auto") in ("auto", value):
            values[name] = value
        elif origin is None:
            del translation.settings[key]
        else:
            raise UserError(
                f"{key}: it is {values[name]!r} in your config, but {origin} in {path} makes it {value!r}; keep one"
            )
    if os.environ.get("RANK", "0") == "0":
        say(translation.report())


def write_translation(deepspeed: Path, processes: int, target: Path) -> None:
    """A config to edit, with the settings of a DeepSpeed config."""
    tree: Tree = {"task": "text", "model": {"name": None}, "data": {"train": None}}
    add_deepspeed(tree, deepspeed, processes)
    _checked(tree)
    try:
        with target.open("x", encoding="utf-8") as file:
            file.write("# From a DeepSpeed config. Fill in model.name and data.train.\n")
            file.write(dump_yaml({key: value for key, value in tree.items() if value}))
    except OSError as error:
        raise UserError(f"can't write {target}: {error.strerror}") from None


def _checked(tree: Tree) -> Config:
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise UserError(_explain(error.errors(), tree)) from None


def dump_config(config: Config) -> str:
    return dump_yaml(config.own_settings())


def _locate(name: str) -> Path:
    if os.path.isfile(os.path.expanduser(name)):  # noqa: PTH111, PTH113 (the Path forms raise on odd names)
        return Path(name).expanduser()
    known = recipes.available()
    if name in known:
        return known[name]
    raise UserError(f"{name}: no such config file or recipe (recipes: {', '.join(known)})")


def _read(path: Path) -> Tree:
    try:
        with path.open("rb") as file:  # as bytes, YAML itself recognises byte-order marks and UTF-16
            content = file.read(limits.CONFIG_BYTES + 1)
        if len(content) <= limits.CONFIG_BYTES and content.startswith(b"```"):  # copied with its code fence
            content = re.sub(rb"\A```\w*|```\s*\Z", b"", content)
        tree = parse_yaml(content, str(path))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(f"{path}: can't be read as a config: {brief(error)}") from None
    if not isinstance(tree, dict | None):
        raise UserError(f"{path}: a config is a mapping of keys to values")
    return {str(key): value for key, value in (tree or {}).items()}


def _apply(tree: Tree, overrides: Sequence[str]) -> None:
    keys = {override.partition("=")[0] for override in overrides}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise UserError(f"{override}: an override has the form section.key=value")
        try:
            value = parse_yaml(text, key)
        except (yaml.YAMLError, ValueError):
            raise UserError(f"{key}: {text!r} is not a YAML value; put text in quotes") from None
        *sections, leaf = key.split(".")
        node = tree
        for section in sections:
            if isinstance(node.get(section), list):
                raise UserError(f"{key}: {section} is a list; override it as a whole")
            if not isinstance(node.get(section), dict):
                node[section] = {}
            node = node[section]
        node[leaf] = value
        for pair in _ALTERNATIVES:
            if key in pair and node[leaf] is not None:
                for other in pair - keys:
                    node.pop(other.rpartition(".")[2], None)


def _anchor_paths(tree: Tree, folder: Path) -> None:
    """Make absolute the paths that exist under `folder`, so that the run's own config works from anywhere."""

    def anchor(value: object) -> object:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if isinstance(value, dict) and "source" in value:
            return value | {"source": anchor(value["source"])}
        if isinstance(value, str | os.PathLike) and str(value):
            name = os.path.expanduser(value)  # noqa: PTH111 (the Path form raises on an unknown user)
            for spelling in (name, name.replace("\\", "/")):
                if os.path.exists(folder / spelling):  # noqa: PTH110 (or on a long name)
                    return str((folder / spelling).absolute())
            if "*" in name and "\0" not in name and glob.glob(name, root_dir=folder, recursive=True):  # noqa: PTH207
                return str(Path(glob.escape(str(folder.absolute())), name))
            return str(value)
        return value

    for key in _PATHS:
        *sections, leaf = key.split(".")
        node: Any = tree
        for section in sections:
            node = node.get(section) if isinstance(node, dict) else None
        if isinstance(node, dict) and leaf in node:
            node[leaf] = anchor(node[leaf])
    if isinstance(tree.get("output"), os.PathLike):
        tree["output"] = os.fspath(tree["output"])


def _sections_in(annotation: object) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)


def _known_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in _sections_in(field.annotation):
            yield from _known_keys(inner, f"{prefix}{name}.")


def _key_of(error: ErrorDetails, tree: Tree) -> str:
    """The dotted key of an error. pydantic's location also names the members of unions, which no user wrote."""
    parts: list[str | int] = []
    node: Any = tree
    for part in error["loc"]:
        children = dict(enumerate(node)) if isinstance(node, list) else node
        if isinstance(children, dict) and part in children:
            parts.append(part)
            node = children[part]
    if error["type"] == "missing":
        parts.append(error["loc"][-1])
    return ".".join(map(str, parts))


def _explain(errors: list[ErrorDetails], tree: Tree) -> str:
    """One message. A value that fits no member of a union has an error from each, so take the most telling one."""
    known = list(dict.fromkeys(_known_keys()))
    found = [(_key_of(error, tree), error) for error in errors]
    for key, error in found:
        plain = ".".join(part for part in key.split(".") if not part.isdigit())
        if error["type"] in ("extra_forbidden", "invalid_key") and plain not in known:
            return f"{key}: unknown key{_nearest_key(plain, known)}"

    def telling(item: tuple[str, ErrorDetails]) -> tuple[bool, int]:
        return item[1]["type"] not in ("extra_forbidden", "missing"), item[0].count(".")

    key, error = max(found, key=telling)
    if isinstance(error["input"], dict) and error["type"].endswith("_type"):
        key, error = next((item for item in found if item[1]["type"] == "missing"), (key, error))
    if error["type"] == "missing":
        return f"{key}: required"
    if error["type"] == "value_error":
        return error["msg"].removeprefix("Value error, ")
    wanted = dict.fromkeys(
        "a section of keys" if each["type"] == "model_type" else each["msg"].removeprefix("Input should be ")
        for other, each in found
        if other == key and each["type"] != "extra_forbidden"
    )
    return f"{key}: expected {' or '.join(wanted)}, got {repr(error['input'])[:80]}"


def _nearest_key(key: str, known: list[str]) -> str:
    section, _, leaf = key.rpartition(".")
    if misplaced := [other for other in known if other.rpartition(".")[2] == leaf]:
        return f"; did you mean {min(misplaced, key=len)}?"
    siblings = [other for other in known if other.rpartition(".")[0] == section]
    return f"{suggest(key, siblings) or '.'} Keys here: {', '.join(other.rpartition('.')[2] for other in siblings)}"
