"""`README.md` in an export: what the model is, how it was trained and what it scored. It names no local path."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from huggingface_hub import ModelCardData

from isotrain.config.fields import Tree, flattened, value_at
from isotrain.versions import library_versions

NAME = "README.md"
#: In the blank card that PEFT writes.
BLANK = "[More Information Needed]"

# The sections that decide what is learnt, and in those the settings that tell a reader nothing.
_SECTIONS = ("seed", "model", "method", "data", "train", "optimizer")
_LEFT_OUT = r"(model\.(commits|name|export_dtype)|data\.(train|validation|folder|chat_template))(\..*)?"
# A data set may be named by a local folder too.
_HUB_NAME = r"\w[\w.-]*(/[\w.-]+)?"


class Results(NamedTuple):
    """What is known of the exported weights."""

    step: int | None = None
    examples: int | None = None
    #: Validation metrics.
    before: Mapping[str, float | None] = {}
    after: Mapping[str, float | None] = {}

    @classmethod
    def of(cls, summary: Mapping[str, Any], step: int, metrics: Mapping[str, float] | None = None) -> "Results":
        after = metrics or (summary.get("best") if summary.get("best_step") == step else None)
        return cls(step, summary["data"]["train"]["examples"], summary.get("before", {}), after or {})


def write_model_card(folder: Path, config: Tree, results: Results) -> None:
    base = value_at(config, "model.name")
    from_hub = [name.partition("@")[0] for name in value_at(config, "model.commits") or {}]
    is_adapter = (folder / "adapter_config.json").is_file()
    header = ModelCardData(
        base_model=next((name for name in from_hub if name == str(base).partition("@")[0]), None),
        datasets=sorted(_hub_data_sets(value_at(config, "data.train"))) or None,
        library_name="peft" if is_adapter else None,
        tags=["isotrain"],
    )
    start = f"from {_code(base)}" if base and value_at(config, "model.pretrained") else "from fresh weights"
    kind = "LoRA adapter" if is_adapter else "model"
    steps = "" if results.step is None else f", for {results.step:,} steps"
    lines = ["---", header.to_yaml(), "---", f"# {_code(PurePath(config['output']).name)}", ""]
    lines += [f"This {kind} was trained with isotrain {start}, on the task {_code(config['task'])}{steps}.", ""]
    lines += _data(config, results) + _scores(results) + _settings(config)
    lines += ["## Versions", "", ", ".join(f"{name} {version}" for name, version in library_versions().items())]
    (folder / NAME).write_text("\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")


def _data(config: Tree, results: Results) -> list[str]:
    count = "" if results.examples is None else f" ({results.examples:,} examples)"
    training, validation = (value_at(config, f"data.{split}") for split in ("train", "validation"))
    lines = [f"- Training: {_code(training or 'made by the task')}{count}"]
    if validation is not None:
        lines.append(f"- Validation: {_code(validation)}")
    elif share := value_at(config, "data.holdout"):
        lines.append(f"- Validation: {share:.3%} of that data, held out".replace(".000%", "%"))
    return ["## Data", "", *lines, ""]


def _scores(results: Results) -> list[str]:
    names = [name for name in results.after if not name.endswith("_samples")]
    if not names:
        return ["## Scores", "", "No validation scores were recorded with these weights.", ""]
    columns = {"Before training": results.before, "This model": results.after}
    columns = {title: scores for title, scores in columns.items() if scores}
    rows = [["Metric", *columns], ["---", *["--:"] * len(columns)]]
    rows += [[_code(name), *(_number(scores.get(name)) for scores in columns.values())] for name in names]
    return ["## Scores", "", "On the validation data.", "", *(f"| {' | '.join(row)} |" for row in rows), ""]


def _settings(config: Tree) -> list[str]:
    values = flattened({section: config[section] for section in _SECTIONS if section in config})
    shown = [(key, value) for key, value in values if value not in (None, []) and not re.fullmatch(_LEFT_OUT, key)]
    rows = [f"| {_code(key)} | {_code(value)} |" for key, value in shown]
    return ["## Settings", "", "| Setting | Value |", "|---|---|", *rows, ""]


def _hub_data_sets(source: Any) -> set[str]:
    if isinstance(source, list):
        return set().union(*map(_hub_data_sets, source))
    if not isinstance(source, dict):
        return set()
    if "hub" in source:
        return {source["hub"]} if re.fullmatch(_HUB_NAME, source["hub"]) else set()
    return _hub_data_sets(source.get("source"))


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _code(value: Any) -> str:
    """As text that Markdown leaves alone."""
    return "`" + re.sub(r"\s+", " ", _without_paths(value)).replace("`", "'").replace("|", "\\|") + "`"


def _without_paths(value: Any) -> str:
    """A config has its paths absolute. Of each, only the last name is kept."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k}: {_without_paths(v)}" for k, v in value.items() if v is not None) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_without_paths, value)) + "]"
    if isinstance(value, str) and value.startswith(("/", "~/")):
        return PurePath(value).name
    return str(value).lower() if isinstance(value, bool) else str(value)
