"""Clips as the model will see them: counted by bucket, and on a contact sheet."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from rich.console import RenderableType
from rich.text import Text

from isotrain.errors import UserError
from isotrain.tasks.video.buckets import Shape
from isotrain.tasks.video.examples import Footage, VideoExamples
from isotrain.terminal import printable

_COLUMNS, _CELL, _LABEL = 8, 128, 20


def preview(
    examples: VideoExamples, tokens: Callable[[Shape], tuple[int, int]], count: int, sheet: Path
) -> Iterator[RenderableType]:
    by_shape: dict[Shape, list[Footage]] = defaultdict(list)
    for footage in examples.footage:
        by_shape[footage.shape].append(footage)
    header = f"{'Bucket':<26}{'clips':>9}{'frames in the files':>22}{'after retiming':>17}{'tokens a clip':>16}"
    yield Text(f"\n{header}", style="bold")
    for shape, clips in sorted(by_shape.items()):
        before, after = sum(clip.source_frames for clip in clips), sum(len(clip.retimed) for clip in clips)
        yield Text(f"{shape!s:<26}{len(clips):>9,}{before:>22,}{after:>17,}{math.prod(tokens(shape)):>16,}")
    if not (shown := range(min(count, len(examples)))):
        return
    picture = Image.new("RGB", (_COLUMNS * _CELL, len(shown) * (_LABEL + _CELL)), "white")
    for index in shown:
        footage, caption = examples.footage_of(index), printable(examples.captions[index])
        yield Text(f"\nExample {index + 1}: {printable(str(footage.media.path))}", style="bold")
        yield Text(f"{footage.shape}, one of {len(footage.starts)} windows: {caption}")
        top, window = index * (_LABEL + _CELL), footage.window(footage.starts[0])
        ImageDraw.Draw(picture).text((4, top + 4), f"{index + 1}. {' '.join(caption.split())[:200]}", "black")
        spread = np.linspace(0, len(window) - 1, min(len(window), _COLUMNS)).round().astype(int)
        for column, frame in enumerate(examples.pixels(footage, [window[i] for i in spread]).permute(1, 2, 3, 0)):
            factor = (_CELL - 2) / max(frame.shape[:2])
            size = max(1, round(frame.shape[1] * factor)), max(1, round(frame.shape[0] * factor))
            way = Image.Resampling.NEAREST if factor > 1 else Image.Resampling.BILINEAR
            picture.paste(Image.fromarray(frame.numpy()).resize(size, way), (column * _CELL + 1, top + _LABEL))
    try:
        sheet.parent.mkdir(parents=True, exist_ok=True)
        picture.save(sheet)
    except OSError as error:
        raise UserError(f"output: can't write {sheet}: {error.strerror}") from None
    yield Text(f"\nThe contact sheet is {printable(str(sheet))}")
