"""A run's samples, each followed through some of the evaluations."""

import base64
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from isotrain.run.folder import RunFolder
from isotrain.run.lines import Line, read_lines

_MOST_EVALUATIONS, _MOST_SAMPLES = 8, 12
_MEDIA = {".wav": "audio/wav", ".mp3": "audio/mpeg", ".mp4": "video/mp4", ".webm": "video/webm"}
_MEDIA |= {".png": "image/png", ".jpg": "image/jpeg", ".gif": "image/gif"}
# What a model is given. Where these stay the same, they are shown once.
_GIVEN = ("set", "file", "audio", "picture", "prompt", "reference", "chosen", "rejected")
# As chat templates write one: on a line of its own, or with a colon before its text.
_ROLE = re.compile(r"(?im)^((?:system|developer|user|assistant|model|tool)(?::|$))")
_MARKS = {"[-": "del", "{+": "ins"}


class Value(NamedTuple):
    #: audio, video or image, with a data URL; or text.
    kind: str
    content: str

    def pieces(self) -> list[tuple[str, str]]:
        """A text with `[-missed-]` and `{+extra+}` words, as tags and words."""
        parts = re.split(r"(\[-.*?-\]|\{\+.*?\+\})", self.content)
        return [(_MARKS[part[:2]], part[2:-2]) if n % 2 else ("span", part) for n, part in enumerate(parts)]

    def turns(self) -> list[tuple[bool, str]]:
        """A prompt in pieces, and for each whether it is the name of a chat role."""
        return [(n % 2 == 1, part) for n, part in enumerate(_ROLE.split(self.content)) if part]


class Card(NamedTuple):
    given: dict[str, Value]
    by_step: dict[int, dict[str, Value]]


@dataclass
class Gallery:
    cards: list[Card] = field(default_factory=list)
    #: Whether the run folder has more than is shown.
    abridged: bool = False


def _is_only_a_data_file(line: Line) -> bool:
    """Such as the predictions for every example, which a page can't show."""
    return all(re.fullmatch(r"samples/step-.*\.jsonl", str(text)) for name, text in line.items() if name != "set")


def read_samples(folder: RunFolder, best_step: int | None, media_bytes: int) -> Gallery:
    steps = sorted({line["step"] for line in read_lines(folder.samples)})
    spaced = np.linspace(0, len(steps) - 1, min(len(steps), _MOST_EVALUATIONS)).round()
    chosen, lines = {best_step, *(steps[int(place)] for place in spaced)}, defaultdict(list)
    for line in read_lines(folder.samples):
        step = line.pop("step")
        if step in chosen and not _is_only_a_data_file(line):
            lines[step].append(line)
    count = max(map(len, lines.values()), default=0)
    gallery = Gallery(abridged=count > _MOST_SAMPLES or not chosen.issuperset(steps))
    embedded: dict[bytes, Value] = {}

    def value_of(text: str) -> Value:
        path = folder.attachment(text)
        if path is None or path.suffix not in _MEDIA:
            return Value("text", text)
        if path.stat().st_size > media_bytes - sum(map(len, embedded)):
            gallery.abridged = True
            return Value("text", text)
        content, media_type = path.read_bytes(), _MEDIA[path.suffix]
        url = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
        return embedded.setdefault(content, Value(media_type.partition("/")[0], url))

    for number in range(min(count, _MOST_SAMPLES)):
        newest_first = [(step, lines[step][number]) for step in reversed(lines) if number < len(lines[step])]
        rows = {step: {name: value_of(str(text)) for name, text in line.items()} for step, line in newest_first}
        newest, *others = rows.values()
        given = {
            n: v for n, v in newest.items() if n.partition(" ")[0] in _GIVEN and all(row.get(n) == v for row in others)
        }
        by_step = {step: {n: v for n, v in rows[step].items() if n not in given} for step in reversed(rows)}
        gallery.cards.append(Card(given, by_step))
    return gallery
