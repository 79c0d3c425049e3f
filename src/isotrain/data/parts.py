"""A part of a source, such as one of its files: its rows, and what identifies its content."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from isotrain.caching import content_key
from isotrain.data.hashing import HashedFile, changed_in_use, file_digest, lasting_stamp, stamp
from isotrain.data.memos import remembered
from isotrain.data.rows import USUAL, Dialect, Row, Span
from isotrain.data.spans import split_file
from isotrain.data.streams import kind_of
from isotrain.data.tables import read_file
from isotrain.errors import UserError


class Content:
    """This one is known by its `label` alone."""

    #: About how many bytes it has.
    size = 0

    def __init__(self, *label: object) -> None:
        #: Known without reading anything. Other content has another stamp, and so may the same.
        self.stamp = content_key(*label)

    def digest(self) -> str:
        return self.stamp

    def check_unchanged(self) -> None:
        pass

    def spans(self, encoding: str | None) -> list[Span]:
        """Empty if it is read whole."""
        return []


class FileContent(Content):
    def __init__(self, path: Path) -> None:
        self.path, self._file_stamp, self.size = path, lasting_stamp(path), path.stat().st_size
        self._digest: str | None = None
        super().__init__(str(path.resolve()), path.name, self._file_stamp)  # each hub commit links to the same file

    def digest(self) -> str:
        """The file is read again only if it has been touched."""
        try:
            self._digest = remembered(content_key("file digest", self.stamp), partial(file_digest, self.path))
        except OSError as error:
            raise UserError(f"{self.path}: can't be read: {error.strerror}") from None
        return content_key(kind_of(self.path), self._digest)

    def check_unchanged(self) -> None:
        if self._digest is not None:
            HashedFile(self.path, self._file_stamp, self._digest).check_unchanged()
        elif not self.path.is_file() or stamp(self.path) != self._file_stamp:
            raise changed_in_use(self.path)

    def spans(self, encoding: str | None) -> list[Span]:
        return split_file(self.path, encoding)


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    content: Content
    read: Callable[[Collection[str], Dialect], Iterator[Row]]
    #: What paths in the rows are relative to.
    folder: Path = field(default_factory=Path)
    #: The number of its source in a mix.
    source: int = 0
    #: What it is, if not a table.
    layout: str | None = None
    #: If it stands for a piece of its file.
    span: Span | None = None

    @classmethod
    def of_file(cls, path: Path) -> "Part":
        return cls(str(path), FileContent(path), partial(read_file, path), path.parent)

    @cached_property
    def digest(self) -> str:
        return self.content.digest()

    def rows(self, wanted: Collection[str], dialect: Dialect = USUAL) -> Iterator[Row]:
        self.content.check_unchanged()
        try:
            yield from self.read(wanted, replace(dialect, span=self.span))
        except UserError:
            self.content.check_unchanged()  # the likelier cause
            raise
        self.content.check_unchanged()


def without_names(problems: Iterable[str], parts: Sequence[Part]) -> list[str]:
    """For the cache, where the same content may be found under other names. Each gets its part's number instead."""
    numbers = sorted(range(len(parts)), key=lambda number: -len(parts[number].name))
    found = []
    for problem in problems:
        number = next((number for number in numbers if problem.startswith(parts[number].name)), None)
        found.append(f":{problem}" if number is None else f"{number}:{problem.removeprefix(parts[number].name)}")
    return found


def with_names(problems: Iterable[str], parts: Sequence[Part]) -> list[str]:
    split = (problem.partition(":") for problem in problems)
    return [(parts[int(number)].name if number else "") + rest for number, _, rest in split]
