"""Text examples as the model will see them."""

import math
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import RenderableType
from rich.text import Text

from isotrain.lm.batch import Tokens
from isotrain.lm.examples import TextExamples
from isotrain.terminal import printable

_BINS, _BAR_WIDTH = 10, 40


def preview(examples: TextExamples, tokenizer: Any, count: int) -> Iterator[RenderableType]:
    for index in range(min(count, len(examples))):
        tokens = examples.tokens(index)
        yield Text(
            f"\nExample {index + 1}: {len(tokens.ids)} tokens, {tokens.targets.sum()} targets in ⟦ ⟧", style="bold"
        )
        yield marked(tokens, tokenizer)
    lengths, counts = np.array(sorted(examples.length_counts().items())).T
    median = lengths[counts.cumsum().searchsorted([(len(examples) - 1) // 2, len(examples) // 2], "right")].mean()
    totals = f"{lengths @ counts:,} tokens, {examples.total_targets():,} targets"
    yield Text(f"\nLengths of {len(examples):,} examples: {totals}, median {median:g}", style="bold")
    yield from length_bars(lengths, counts)


def length_bars(lengths: NDArray[Any], counts: NDArray[Any] | None = None) -> Iterator[Text]:
    """Each length stands for its number in `counts`, or else for one example."""
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = math.ceil((longest - shortest + 1) / _BINS)
    totals = np.bincount((lengths - shortest) // width, counts).astype(int).tolist()
    bins = zip(range(shortest, longest + 1, width), totals, strict=True)
    yield from bars({f"{low:>7} to {min(low + width - 1, longest):<7}": count for low, count in bins})


def bars(counts: Mapping[str, int]) -> Iterator[Text]:
    for label, count in counts.items():
        yield Text(f"{label} {count:>9,} {'█' * math.ceil(_BAR_WIDTH * count / max(counts.values()))}")


def marked(tokens: Tokens, tokenizer: Any, start: int = 0, stop: int | None = None) -> Text:
    text, end = Text(), start
    shown = len(tokenizer.decode(tokens.ids[:start].tolist(), clean_up_tokenization_spaces=False))
    for is_target, run in groupby(tokens.targets[start:stop]):
        end += len(list(run))
        # Decoded from the start, since some tokenizers drop the space that begins a piece.
        decoded = tokenizer.decode(tokens.ids[:end].tolist(), clean_up_tokenization_spaces=False)
        piece, shown = printable(decoded[shown:]), len(decoded)
        text.append(f"⟦{piece}⟧" if is_target else piece, style="green" if is_target else None)
    return text
