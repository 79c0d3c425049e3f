"""Text examples as the model will see them."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from isotrain.tasks.text.batch import Tokens
from isotrain.tasks.text.examples import TextExamples
from isotrain.terminal import printable

_BINS, _BAR_WIDTH = 10, 40


def preview(examples: TextExamples, tokenizer: Any, count: int) -> Iterator[RenderableType]:
    for index in range(min(count, len(examples))):
        size = f"{examples.lengths[index]} tokens, {examples.target_counts[index]} targets in ⟦ ⟧"
        yield Text(f"\nExample {index + 1}: {size}", style="bold")
        yield _marked(examples.tokens(index), tokenizer)
    lengths = examples.lengths
    totals = f"{lengths.sum(dtype=np.int64):,} tokens, {examples.target_counts.sum(dtype=np.int64):,} targets"
    yield Text(f"\nLengths of {len(examples):,} examples: {totals}, median {np.median(lengths):g}", style="bold")
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = -(-(longest - shortest + 1) // _BINS)
    counts = np.bincount((lengths - shortest) // width)
    for number, in_bin in enumerate(counts):
        low, bar = shortest + number * width, "█" * int(np.ceil(_BAR_WIDTH * in_bin / counts.max()))
        yield Text(f"{low:>7} to {min(low + width - 1, longest):<7} {in_bin:>9,} {bar}")


def _marked(tokens: Tokens, tokenizer: Any) -> Text:
    text, shown, end = Text(), 0, 0
    for is_target, run in groupby(tokens.targets):
        end += len(list(run))
        # Decoded from the start, since some tokenizers drop the space that begins a piece.
        decoded = tokenizer.decode(tokens.ids[:end].tolist(), clean_up_tokenization_spaces=False)
        piece, shown = printable(decoded[shown:]), len(decoded)
        text.append(f"⟦{piece}⟧" if is_target else piece, style="green" if is_target else None)
    return text
