"""Conversations with pictures, as the loop sees them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
import xxhash

from isotrain.caching import content_key
from isotrain.config.sections import Split
from isotrain.data.examples import Draw, Examples, Needs, RowCounts
from isotrain.data.features import FeatureCache, open_features
from isotrain.data.rows import BadRow
from isotrain.data.store import Features
from isotrain.errors import UserError
from isotrain.randomness.keys import derive
from isotrain.tasks.vision.batch import Packer, PictureInput, VisionBatch
from isotrain.tasks.vision.config import VisionConfig
from isotrain.tasks.vision.families import feature_shape
from isotrain.tasks.vision.processor import PictureProcessor
from isotrain.tasks.vision.rows import Listing, Picture
from isotrain.tasks.vision.tokenizing import PictureTokenizer, Sample
from isotrain.tasks.vision.tower import FrozenTower, activation_bytes


class PictureLoader:
    """Makes batches of samples. `frozen` is None if the tower is a part of the module."""

    def __init__(self, architecture: Any, processor: PictureProcessor, frozen: FrozenTower | None) -> None:
        self.architecture, self.processor, self.frozen = architecture, processor, frozen
        self.packer = Packer(architecture)

    def load(self, picture: Picture) -> PictureInput:
        tokens, grid = picture.layout.tokens, picture.layout.grid
        if self.frozen is None:
            return PictureInput(tokens, grid, None, self.processor.inputs(picture.read()))
        return PictureInput(tokens, grid, self.frozen.encode(picture.read()), {})

    def blank(self, picture: Picture) -> PictureInput:
        layout = picture.layout
        if self.frozen is None:
            return PictureInput(layout.tokens, layout.grid, None, {"pixel_values": torch.empty(layout.pixel_shape)})
        return PictureInput(
            layout.tokens, layout.grid, torch.empty(feature_shape(self.architecture, layout.tokens)), {}
        )

    def batch(
        self, samples: Sequence[Sample], keys: Sequence[int], load: Callable[[Picture], PictureInput]
    ) -> VisionBatch:
        pictures = [
            [load(picture)._replace(key=derive(key, "picture", n)) for n, picture in enumerate(sample.pictures)]
            for sample, key in zip(samples, keys, strict=True)
        ]
        return self.packer.pack([sample.tokens for sample in samples], pictures, keys)


class VisionExamples(Examples):
    def __init__(self, config: VisionConfig, split: Split, tokenizer: PictureTokenizer, loader: PictureLoader) -> None:
        listing = Listing(config, split, loader.processor)
        self._config, self._split, self._loader, self._rows = config, split, loader, listing.counts
        self.samples: list[Sample] = []
        sizes: Counter[int] = Counter()
        for row, pictures, source in listing:
            try:
                sample = tokenizer.sample(row, pictures, listing.counts)
            except BadRow as error:
                listing.counts.skip_malformed(error, config.data.max_bad_rows)
                continue
            if sample is not None:
                self.samples.append(sample)
                sizes[source] += 1
        if not self.samples:
            first = "".join(f"\n{problem}" for problem in self._rows.skipped[:1])
            raise UserError(f"data.{split}: no example is left: {self._rows}{first}")
        self.mixture = [(sizes[source], weight) for source, weight in enumerate(listing.weights)]
        #: Each once, however many samples show it.
        self.pictures = list({each.digest: each for sample in self.samples for each in sample.pictures}.values())
        self._numbers = {picture.digest: number for number, picture in enumerate(self.pictures)}
        self._frozen = loader.frozen if self.pictures else None
        self._features: Features | None = None

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def rows(self) -> RowCounts:
        return self._rows

    def fingerprints(self) -> list[str]:
        return [
            content_key(
                xxhash.xxh3_128_hexdigest(tokens.ids.tobytes() + tokens.targets.tobytes()),
                [picture.digest for picture in pictures],
            )
            for tokens, pictures in self.samples
        ]

    @cached_property
    def digest(self) -> str:
        """A frozen tower is no part of the module, so it is here that a resumed run notices another."""
        return content_key(None if self._frozen is None else self._frozen.identity(), self.fingerprints())

    def size(self, draw: Draw) -> int:
        return len(self.samples[draw.index].tokens.ids)

    def weight(self, draw: Draw) -> float:
        return float(self.samples[draw.index].tokens.targets.sum())

    @cached_property
    def _cache(self) -> FeatureCache:
        assert self._frozen is not None
        return self._frozen.feature_cache(self.pictures, f"data.{self._split}")

    def frozen_features(self) -> FeatureCache | None:
        return None if self._frozen is None else self._cache

    def needs(self) -> Needs:
        if not self.pictures:
            return Needs()
        largest = max((picture.layout for picture in self.pictures), key=lambda each: math.prod(each.pixel_shape))
        if self._frozen is not None:
            return self._frozen.needs(largest, self._cache)
        with_gradients = self._split == "train" and "encoder" in self._config.model.unfreeze
        return Needs(kept_bytes=activation_bytes(self._loader.architecture, largest, with_gradients))

    def prepare(self) -> None:
        if self._frozen is not None:
            self._features = open_features(self._cache, self._frozen.keep_loaded)

    def load(self, picture: Picture) -> PictureInput:
        if self._features is None:
            return self._loader.load(picture)
        features = self._features.tensor(self._numbers[picture.digest])
        return PictureInput(picture.layout.tokens, picture.layout.grid, features, {})

    def batch(self, draws: Sequence[Draw]) -> VisionBatch:
        return self._loader.batch([self.samples[draw.index] for draw in draws], [draw.key for draw in draws], self.load)

    def sketch(self, draws: Sequence[Draw]) -> VisionBatch:
        samples = [self.samples[draw.index] for draw in draws]
        return self._loader.batch(samples, [draw.key for draw in draws], self._loader.blank)
