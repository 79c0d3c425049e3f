"""Turns plain values into a typed config, and pydantic's errors into one short message."""

import re
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails, to_jsonable_python

from isotrain.config.fields import Section, Setting, Tree, is_section, settings_of
from isotrain.config.parts import SOURCE_KEYS
from isotrain.config.unsupported import refusal
from isotrain.errors import UserError, suggest

S = TypeVar("S", bound=Section)

# Their meaning comes from their section.
_GENERIC_NAMES = {"name", "type", "steps", "every", "enabled", "folder", "size", "source", "task", "train", "weight"}


def validate(config_class: type[S], tree: Tree) -> S:
    try:
        return config_class.model_validate(tree)
    except ValidationError as error:
        raise UserError(_explain(error.errors(), tree, list(settings_of(config_class)))) from None


def convert(config: Section, config_class: type[S], reader: str) -> S:
    """A checked copy of `config` in another class. A changed setting that this class lacks is an error.

    `reader` says in that error what the class is for. Values that were assigned after loading are checked here.
    """
    return validate(config_class, _given_values(config, config_class, reader, prefix=""))


def _given_values(section: Section, target: type[Section], reader: str, prefix: str) -> Tree:
    tree = {}
    for name, value in vars(section).items():
        is_changed = value != type(section).model_fields[name].default
        wanted: Any = target.model_fields[name].annotation if name in target.model_fields else None
        if wanted is None:
            if is_changed:
                raise UserError(f"{prefix}{name}: has no meaning for {reader}; leave it out, or change the task")
        elif isinstance(value, Section) and is_section(wanted):
            tree[name] = _given_values(value, wanted, reader, f"{prefix}{name}.")
        elif isinstance(value, Section) and not _may_hold(target, name, value):
            raise UserError(f"{prefix}{name}: this is data for another task, and has no meaning for {reader}")
        elif is_changed or name in section.model_fields_set or name == "task":
            tree[name] = to_jsonable_python(value, fallback=_plain_value)
    return tree


def _may_hold(section: type[Section], name: str, value: Section) -> bool:
    return any(isinstance(value, each) for each in Setting(name, section.model_fields[name]).sections)


def _plain_value(value: Any) -> Any:
    """NumPy's numbers become Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def known_part(config_class: type[Section], tree: Tree) -> Tree:
    """The values in `tree` that this class has a setting for."""
    known = {}
    for name, field in config_class.model_fields.items():
        if name in tree:
            inner: Any = field.annotation
            is_nested = is_section(inner) and isinstance(tree[name], dict)
            known[name] = known_part(inner, tree[name]) if is_nested else tree[name]
    return known


def _key_of(error: ErrorDetails, tree: Tree) -> str:
    """The dotted key of an error. pydantic's location also names the members of unions, which no user wrote."""
    parts: list[str | int] = []
    node: Any = tree
    for part in error["loc"]:
        children = dict(enumerate(node)) if isinstance(node, list) else node
        if isinstance(children, dict) and part in children:
            parts.append(part)
            node = children[part]
        elif node is tree:  # a section that was left out, and requires a setting
            parts.append(part)
            node = None
    if error["type"] == "missing" and len(error["loc"]) > 1:
        parts.append(error["loc"][-1])
    return ".".join(map(str, parts))


def _has_named_sets(tree: Tree) -> bool:
    data = tree.get("data")
    validation = data.get("validation") if isinstance(data, dict) else None
    return isinstance(validation, dict) and SOURCE_KEYS.isdisjoint(validation)


def _of_intended_form(errors: list[ErrorDetails], tree: Tree) -> list[ErrorDetails]:
    """Of named validation sets, it says nothing that they aren't a single source."""

    def is_about_single_source(location: tuple[int | str, ...]) -> bool:
        return location[:2] == ("data", "validation") and len(location) > 2 and "dict[" not in str(location[2])

    if not _has_named_sets(tree):
        return errors
    return [error for error in errors if not is_about_single_source(error["loc"])] or errors


def _explain(errors: list[ErrorDetails], tree: Tree, known: list[str]) -> str:
    """One message. A value that fits no member of a union has an error from each, so take the most specific one."""
    found = [(_key_of(error, tree), error) for error in _of_intended_form(errors, tree)]
    for key, error in found:
        without_indices = ".".join(part for part in key.split(".") if not part.isdigit())
        if _has_named_sets(tree):
            without_indices = re.sub(r"^data\.validation\.[^.]+", "data.validation", without_indices)
        if error["type"] in ("extra_forbidden", "invalid_key") and without_indices not in known:
            return refusal(key, error["input"]) or f"{key}: unknown key{_nearest_key(without_indices, known)}"

    def specificity(item: tuple[str, ErrorDetails]) -> tuple[bool, int]:
        key, error = item
        return error["type"] not in ("extra_forbidden", "missing"), key.count(".")

    key, error = max(found, key=specificity)
    if isinstance(error["input"], dict) and error["type"].endswith("_type"):
        key, error = next((item for item in found if item[1]["type"] == "missing"), (key, error))
    if error["type"] == "missing":
        return f"{key}: required"
    if error["type"] == "value_error":
        return error["msg"].removeprefix("Value error, ")
    if error["type"] == "literal_error" and (answer := refusal(key, error["input"])):
        return answer
    wanted = dict.fromkeys(
        "a section of keys" if each["type"] == "model_type" else each["msg"].removeprefix("Input should be ")
        for other, each in found
        if other == key and each["type"] != "extra_forbidden"
    )
    return f"{key}: expected {' or '.join(wanted)}, got {repr(error['input'])[:80]}"


def _nearest_key(key: str, known: list[str]) -> str:
    section, _, leaf = key.rpartition(".")
    elsewhere = [other for other in known if other.rpartition(".")[2] == leaf and _may_be_misplaced(key, other)]
    if elsewhere:
        return f"; did you mean {min(elsewhere, key=len)}?"
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    hint = suggest(leaf, siblings, prefix=f"{section}." if section else "")
    return f"{hint or '.'} Keys here: {', '.join(siblings)}"


def _may_be_misplaced(key: str, other: str) -> bool:
    """Whether two keys that end alike may mean the same. `optimizer.name` doesn't mean `model.name`."""
    section, leaf = key.partition(".")[0], key.rpartition(".")[2]
    if key == leaf or section == other.partition(".")[0]:
        return True
    return leaf not in _GENERIC_NAMES and section not in ("eval", "checkpoint", "trackers")
