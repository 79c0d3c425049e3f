"""A folder of media files with a text beside each, as rows like a manifest's."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from isotrain.data.folders import name_left_out, without_runs
from isotrain.data.parts import Content, Part
from isotrain.data.rows import Dialect, Row
from isotrain.data.streams import kind_of
from isotrain.data.tables import is_table, read_file


def beside_texts(folder: Path, suffixes: Collection[str], kind: str = "clip") -> Part | None:
    """Media files, each with its words in a .txt file of the same name."""
    top = folder.absolute()
    visible = _visible_files(top)
    texts = _texts_of_media(visible, suffixes)
    has_texts = any(path.suffix.lower() == ".txt" for path in visible)
    if not texts or (not has_texts and any(is_table(path) and path.parent == top for path in visible)):
        return None
    _name_others(top, visible, texts, kind)

    def rows(_: Collection[str], dialect: Dialect) -> Iterator[Row]:
        for path, text in texts.items():
            if text is None:
                yield Row(str(path), {}, [], f"it has no caption; write it in {path.with_suffix('.txt').name}")
            else:
                yield Row(str(folder), {"path": str(path), "text": _words(text, dialect)}, ["path", "text"])

    return Part(str(folder), Content(), rows, folder, layout="a folder with a text beside each file")


def media_folder(folder: Path, suffixes: Collection[str], kind: str) -> Part | None:
    """For generating: as `beside_texts`, but a file needs no text. None if a table there lists the files."""
    visible = _visible_files(folder)
    texts = _texts_of_media(visible, suffixes)
    tables = [path for path in visible if path.parent == folder and is_table(path)]
    if not texts or (not any(texts.values()) and any(kind_of(path) not in (".txt", ".md") for path in tables)):
        return None
    _name_others(folder, visible, texts, kind)

    def rows(_: Collection[str], dialect: Dialect) -> Iterator[Row]:
        for path, text in texts.items():
            values = {"path": str(path.relative_to(folder))} | ({"text": _words(text, dialect)} if text else {})
            yield Row(str(folder), values, list(values))

    return Part(str(folder), Content(), rows, folder)


def _visible_files(folder: Path) -> list[Path]:
    """At any depth."""
    if not folder.is_dir():
        return []
    visible = [path for path in sorted(folder.rglob("*")) if "/." not in f"/{path.relative_to(folder)}"]
    return [path for path in without_runs(visible) if not path.is_dir()]


def _texts_of_media(files: Sequence[Path], suffixes: Collection[str]) -> dict[Path, Path | None]:
    texts = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    return {
        path: texts.get(path.with_suffix("")) or texts.get(path) for path in files if path.suffix.lower() in suffixes
    }


def _name_others(folder: Path, files: Sequence[Path], texts: Mapping[Path, Path | None], kind: str) -> None:
    used = {*texts, *texts.values()}
    name_left_out(folder, [path for path in files if path not in used], f"each is neither a {kind} nor a {kind}'s text")


def _words(path: Path, dialect: Dialect) -> str:
    return "".join(row.text("text") for row in read_file(path, ["text"], dialect)).strip()
