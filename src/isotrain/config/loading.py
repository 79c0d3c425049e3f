"""Reads config files, applies `key=value` overrides, and makes paths absolute."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from isotrain import limits
from isotrain.config.fields import Section, Trait, Tree, keys_with, parent_of, settings_of
from isotrain.config.parts import SOURCE_KEYS
from isotrain.config.yaml_text import dump_yaml, parse_yaml
from isotrain.errors import UserError, brief


def dump_config(config: Section) -> str:
    return dump_yaml(config.model_dump(mode="json"))


def read_tree(path: Path) -> Tree:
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


def parse_overrides(overrides: Sequence[str]) -> list[tuple[str, object]]:
    """Dotted keys and their values, in the order given."""
    parsed = []
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise UserError(f"{override}: an override has the form section.key=value")
        try:
            parsed.append((key, parse_yaml(text, key)))
        except (yaml.YAMLError, ValueError):
            raise UserError(f"{key}: {text!r} is not a YAML value; put text in quotes") from None
    return parsed


def apply_overrides(tree: Tree, overrides: Sequence[tuple[str, object]], config_class: type[Section]) -> None:
    settings, overridden = settings_of(config_class), {key for key, _ in overrides}
    for key, value in overrides:
        *sections, leaf = key.split(".")
        node = tree
        for section in sections:
            if isinstance(node.get(section), list):
                raise UserError(f"{key}: {section} is a list; override it as a whole")
            if not isinstance(node.get(section), dict):
                node[section] = {}
            node = node[section]
        node[leaf] = value
        # So that `train.steps=10` works on a config that counts epochs.
        if value is not None and key in settings:
            for other in settings[key].alternatives:
                if ".".join([*sections, other]) not in overridden:
                    node.pop(other, None)


def anchor_paths(tree: Tree, folder: Path, config_class: type[Section]) -> None:
    """Make absolute the paths that exist under `folder`, so that the run's own config works from anywhere."""
    for key in keys_with(Trait.PATH, config_class):
        parent, leaf = parent_of(tree, key)
        if leaf in parent:
            parent[leaf] = _anchored(parent[leaf], folder, may_name_sets=key == "data.validation")
    if isinstance(tree.get("output"), os.PathLike):
        tree["output"] = os.fspath(tree["output"])


def _anchored(value: object, folder: Path, may_name_sets: bool = False) -> object:
    if isinstance(value, list):
        return [_anchored(item, folder) for item in value]
    if isinstance(value, dict):
        names_sets = not value.keys() & {*SOURCE_KEYS, "source"}
        paths = [key for key in value if key in ("source", "tokens") or (names_sets and may_name_sets)]
        return value | {key: _anchored(value[key], folder) for key in paths}
    if isinstance(value, str) and (code := re.fullmatch(r"(.+\.py)(:\w+)", value)):
        return anchored_path(code[1], folder) + code[2]
    if isinstance(value, str | os.PathLike) and str(value):
        return anchored_path(os.fspath(value), folder)
    return value


def anchored_path(given: str, folder: Path) -> str:
    name = os.path.expanduser(given)  # noqa: PTH111 (the Path form raises on an unknown user)
    for spelling in (name, name.replace("\\", "/")):
        if os.path.exists(folder / spelling):  # noqa: PTH110 (or on a long name)
            return str((folder / spelling).absolute())
    if "*" in name and "\0" not in name and glob.glob(name, root_dir=folder, recursive=True):  # noqa: PTH207
        return str(Path(glob.escape(str(folder.absolute())), name))
    return given
