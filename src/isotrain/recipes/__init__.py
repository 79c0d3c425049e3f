"""Built-in configs. A recipe's first line says what it does; files named `RECIPE-*.jsonl` are its data."""

import shutil
from pathlib import Path

from isotrain.errors import UserError

_FOLDER = Path(__file__).parent


def available() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}


def describe(path: Path) -> str:
    return path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")


def copy_out(name: str, folder: Path) -> list[Path]:
    """Copy a recipe and its data into `folder`, overwriting nothing."""
    if name not in available():
        raise UserError(f"{name}: no such recipe (recipes: {', '.join(available())})")
    copies = {path: folder / path.name for path in [available()[name], *sorted(_FOLDER.glob(f"{name}-*.jsonl"))]}
    for copy in copies.values():
        if copy.exists():
            raise UserError(f"{copy} exists already; move it away first")
    for path, copy in copies.items():
        shutil.copyfile(path, copy)
    return list(copies.values())
