"""What has to be known of a source's files before their rows are read: each one's hash, schema and spans."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from isotrain.caching import content_key
from isotrain.corpus.sharing import recall_or_share_out
from isotrain.corpus.workers import collecting_warnings
from isotrain.data.parts import Part
from isotrain.data.reading import Reading
from isotrain.data.rows import Row, Span
from isotrain.errors import UserError
from isotrain.parallel.world import World
from isotrain.terminal import log

_VERSION = 1  # raise it when the same file should give another schema or other spans


class Piece(NamedTuple):
    """A file, or a span of a large one."""

    part: Part
    #: Of the whole file.
    digest: str
    schema: str

    @property
    def size(self) -> int:
        return self.part.content.size if self.part.span is None else self.part.span.size

    @property
    def identity(self) -> list[object]:
        return [self.digest, self.schema, self.part.span]


def survey(reading: Reading, parts: Sequence[Part], name_schema: Callable[[Row], str], world: World) -> list[Piece]:
    """Every rank calls this. No file is opened that has been surveyed before, and not touched since."""
    settings, key = reading.settings, f"data.{reading.split}"
    recipe = [_VERSION, settings.columns, settings.encoding, len(reading.sources) > 1]

    def describe(part: Part) -> list[Any]:
        with collecting_warnings() as warnings:
            described = [part.digest, reading.recognised(part, name_schema), part.content.spans(settings.encoding)]
        part.content.check_unchanged()
        return [*described, warnings]

    # A host with its own copy of the files has other stamps, and so looks at that copy.
    memos, sizes = [content_key(recipe, part.content.stamp) for part in parts], [part.content.size for part in parts]
    described = recall_or_share_out(world, lambda number: describe(parts[number]), memos, sizes, f"Checking {key}")
    contents = world.gather(content_key([digest for digest, *_ in described]))
    if others := [rank for rank, content in enumerate(contents) if content != contents[0]]:
        raise UserError(f"{key}: rank {others[0]} finds other examples than rank 0; every host needs the same data")

    pieces = []
    for part, (digest, schema, spans, warnings) in zip(parts, described, strict=True):
        for warning in dict.fromkeys(warnings):
            log.warning(warning)
        pieces += [
            Piece(each, digest, schema) for each in [replace(part, span=Span(*span)) for span in spans] or [part]
        ]
    return pieces
