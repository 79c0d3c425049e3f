"""Speech examples as the model will see them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from isotrain.lm.preview import bars, marked
from isotrain.tasks.speech.examples import SpeechExamples
from isotrain.tasks.speech.recording_examples import Recordings
from isotrain.terminal import printable

_BINS = 10


def preview(examples: SpeechExamples, tokenizer: Any, count: int) -> Iterator[RenderableType]:
    for index, text in enumerate(examples.texts[:count]):
        audio = Text.assemble((f"⟨{examples.positions(index)} audio positions⟩", "cyan"))
        yield from (heading(examples, index), audio + marked(text, tokenizer))
    yield from durations(examples)


def heading(examples: Recordings, index: int) -> Text:
    recording = examples.recordings[index]
    about = f"{printable(str(recording.media.path))}, {recording.seconds:.2f} s, targets in ⟦ ⟧"
    return Text(f"\nExample {index + 1}: {about}", style="bold")


def durations(examples: Recordings) -> Iterator[Text]:
    seconds = np.array([recording.seconds for recording in examples.recordings])
    totals = f"{seconds.sum() / 3600:,.2f} hours in all, median {np.median(seconds):.2f} s"
    yield Text(f"\nDurations of {len(examples):,} clips: {totals}", style="bold")
    counts, edges = np.histogram(seconds, _BINS)
    yield from bars({f"{edges[n]:>7.2f} to {edges[n + 1]:<7.2f}": int(in_bin) for n, in_bin in enumerate(counts)})
