"""From a conversation and its pictures' layouts to the tokens that the stock processor would give."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isotrain.data.examples import RowCounts
from isotrain.data.rows import BadRow, Row
from isotrain.lm.batch import Tokens
from isotrain.lm.tokenizing import Marked, RowTokenizer
from isotrain.tasks.vision.processor import Layout
from isotrain.tasks.vision.rows import Picture


class Sample(NamedTuple):
    tokens: Tokens
    pictures: Sequence[Picture]


class PictureTokenizer:
    def __init__(self, rows: RowTokenizer, placeholder: str, feature_token: int) -> None:
        self._rows, self._placeholder, self._feature_token = rows, placeholder, feature_token
        tokenizer = rows.tokenizer
        adds_bos = tokenizer.bos_token is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        # The processor lets the tokenizer add it, unless the chat template has.
        self._bos: int | None = tokenizer.bos_token_id if adds_bos else None

    def sample(self, row: Row, pictures: Sequence[Picture], counts: RowCounts) -> Sample | None:
        """None if it is dropped, which `counts` then says."""
        marked = self._expanded(self._rows.mark("chat", row), [picture.layout for picture in pictures])
        counts.warn({*marked.warnings, *row.values["warnings"]})
        whole = self._tokenize(marked)
        is_feature = self._check_features(row, whole, [picture.layout for picture in pictures])
        whole = whole._replace(targets=whole.targets & ~is_feature)
        tokens = next(self._rows.within_max_length([(marked, whole)], counts), None)
        if tokens is not None:
            return self.until(Sample(tokens, pictures), int(np.flatnonzero(tokens.targets)[-1]) + 1)
        if len(whole.ids) > self._rows.max_length:
            place = f"{row.place}, with {pictures[0].media.path.name}" if pictures else row.place
            counts.skipped.append(
                f"{place}: it has {len(whole.ids):,} tokens, {is_feature.sum():,} of them for pictures, "
                f"and data.max_length is {self._rows.max_length:,}"
            )
        return None

    def until(self, sample: Sample, stop: int) -> Sample:
        """Its first tokens. A picture that would be cut is left out whole, with all that follows it."""
        (ids, targets, answer), pictures = sample
        features = np.flatnonzero(ids[:stop] == self._feature_token)
        ends = [0, *accumulate(picture.layout.tokens for picture in pictures)]
        kept = sum(end <= len(features) for end in ends) - 1
        if ends[kept] < len(features):
            stop = int(features[ends[kept]])
        return Sample(Tokens(ids[:stop], targets[:stop], min(answer, stop)), pictures[:kept])

    def prompt(self, row: Row, pictures: Sequence[Picture]) -> Sample:
        layouts = [picture.layout for picture in pictures]
        text = self._rows.render_prompt(row.values["messages"], row.values.get("tools"))
        tokens = self._tokenize(self._expanded(Marked(row, text, []), layouts))
        self._check_features(row, tokens, layouts)
        return Sample(tokens, pictures)

    def _tokenize(self, marked: Marked) -> Tokens:
        """The BOS is added as a token. As text, it would change how some tokenizers begin the first word."""
        [(_, (ids, targets, answer))] = self._rows.tokenize([marked], finish=False)
        if self._bos is None or not len(ids) or ids[0] == self._bos:
            return Tokens(ids, targets, answer)
        return Tokens(np.insert(ids, 0, self._bos), np.insert(targets, 0, False), answer + 1)

    def _expanded(self, marked: Marked, layouts: Sequence[Layout]) -> Marked:
        places = [found.start() for found in re.finditer(re.escape(self._placeholder), marked.text)]
        if len(places) != len(layouts):
            cause = "the text has it too" if len(places) > len(layouts) else "the chat template leaves pictures out"
            raise BadRow(
                f"{marked.row.place}: it has {len(layouts)} pictures, but {self._placeholder} comes {len(places)} "
                f"times, since {cause}"
            )
        growth = {place: len(each.text) - len(self._placeholder) for place, each in zip(places, layouts, strict=True)}

        def moved(offset: int) -> int:
            return offset + sum(more for place, more in growth.items() if place < offset)

        first, *others = marked.text.split(self._placeholder)
        text = first + "".join(each.text + after for each, after in zip(layouts, others, strict=True))
        return marked._replace(text=text, spans=[(moved(start), moved(end)) for start, end in marked.spans])

    def _check_features(self, row: Row, tokens: Tokens, layouts: Sequence[Layout]) -> NDArray[np.bool_]:
        is_feature = tokens.ids == self._feature_token
        if is_feature.sum() != sum(layout.tokens for layout in layouts):
            name = self._rows.tokenizer.convert_ids_to_tokens(self._feature_token)
            raise BadRow(f"{row.place}: its text has the token {name}, which stands for a part of a picture")
        return is_feature
