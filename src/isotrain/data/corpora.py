"""A folder of media files with a text beside each, as rows like a manifest's."""

from collections.abc import Collection, Iterator
from pathlib import Path

from isotrain.data.folders import name_left_out, without_runs
from isotrain.data.parts import Content, Part
from isotrain.data.rows import Dialect, Row
from isotrain.data.tables import is_table, read_file


def beside_texts(folder: Path, suffixes: Collection[str], kind: str = "clip") -> Part | None:
    """Media files, each with its words in a .txt file of the same name."""
    top = folder.absolute()
    if not top.is_dir():
        return None
    visible = [path for path in sorted(top.rglob("*")) if "/." not in f"/{path.relative_to(top)}"]
    visible = [path for path in without_runs(visible) if not path.is_dir()]
    texts = {path.with_suffix(""): path for path in visible if path.suffix.lower() == ".txt"}
    files = [path for path in visible if path.suffix.lower() in suffixes]
    if not files or (not texts and any(is_table(path) and path.parent == top for path in visible)):
        return None
    used = {*files, *(texts.get(path.with_suffix("")) or texts.get(path) for path in files)}
    name_left_out(top, [path for path in visible if path not in used], f"each is neither a {kind} nor a {kind}'s text")

    def rows(_: Collection[str], dialect: Dialect) -> Iterator[Row]:
        for path in files:
            if (text := texts.get(path.with_suffix("")) or texts.get(path)) is None:
                yield Row(str(path), {}, [], f"it has no caption; write it in {path.with_suffix('.txt').name}")
            else:
                words = "".join(row.text("text") for row in read_file(text, ["text"], dialect)).strip()
                yield Row(str(folder), {"path": str(path), "text": words}, ["path", "text"])

    return Part(str(folder), Content(), rows, folder, layout="a folder with a text beside each file")
