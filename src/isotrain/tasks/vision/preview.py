"""Conversations with pictures, as the model will see them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from rich.console import RenderableType
from rich.text import Text

from isotrain.lm.batch import Tokens
from isotrain.lm.preview import length_bars, marked
from isotrain.tasks.vision.examples import VisionExamples
from isotrain.terminal import printable

_COLUMNS, _LINES = 48, 12
# From light to dark, so that a picture shows without colours too.
_SHADES = "░▒▓█"


def preview(examples: VisionExamples, tokenizer: Any, feature_token: int, count: int) -> Iterator[RenderableType]:
    for number, (tokens, pictures) in enumerate(examples.samples[:count], 1):
        yield Text(f"\nExample {number}: {len(tokens.ids)} tokens, {tokens.targets.sum()} targets in ⟦ ⟧", style="bold")
        for picture in pictures:
            shown = picture.read()
            yield Text(
                f"{printable(str(picture.media.path))}: {shown.width}x{shown.height}, {picture.layout.tokens} tokens"
            )
            yield _thumbnail(shown)
        is_feature = tokens.ids == feature_token
        is_shown = ~(is_feature & np.roll(is_feature, 1))  # one token stands for each run of them
        yield marked(Tokens(tokens.ids[is_shown], tokens.targets[is_shown]), tokenizer)
    lengths = np.array([len(sample.tokens.ids) for sample in examples.samples])
    of_pictures = sum(picture.layout.tokens for sample in examples.samples for picture in sample.pictures)
    totals = f"{lengths.sum():,} tokens, {of_pictures:,} of them for pictures, median {np.median(lengths):g}"
    yield Text(
        f"\nLengths of {len(examples):,} examples with {len(examples.pictures):,} pictures: {totals}", style="bold"
    )
    yield from length_bars(lengths)


def _thumbnail(picture: Image.Image) -> Text:
    scale = min(_COLUMNS / picture.width, 2 * _LINES / picture.height)  # a character is twice as high as wide
    small = picture.resize((max(1, round(scale * picture.width)), max(1, round(scale * picture.height / 2))))
    lines = [
        Text.assemble(
            *(
                (_SHADES[(765 - r - g - b) * len(_SHADES) // 766], f"rgb({r},{g},{b}) on rgb({r},{g},{b})")
                for r, g, b in row
            )
        )
        for row in np.asarray(small).tolist()
    ]
    return Text("\n").join(lines)
