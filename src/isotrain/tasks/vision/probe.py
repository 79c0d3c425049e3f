"""Compares the fast path with the stock forward pass on samples with pictures."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from isotrain.data.examples import Draw
from isotrain.lm.attention import Unsupported
from isotrain.lm.batch import Tokens
from isotrain.lm.probe import on_path, require_close
from isotrain.randomness.keys import derive, random_words
from isotrain.task import Rehearse, Sums
from isotrain.tasks.vision.batch import Packer, PictureInput, VisionBatch
from isotrain.tasks.vision.families import feature_shape
from isotrain.tasks.vision.module import VisionLM

# For each sample, the rows and columns of its pictures' tokens.
_PICTURES = [[(2, 3)], [], [(3, 1), (2, 2)]]
_WORDS = 5


def fault_with_pictures(
    model: VisionLM, packer: Packer, rehearse: Rehearse, precisions: Sequence[torch.dtype]
) -> str | None:
    """Puts the model on the plain path if there is one."""
    draws = [Draw(index, derive("picture probe", index)) for index in range(len(_PICTURES))]
    samples, pictures = zip(*map(partial(_sample, model), _PICTURES, draws), strict=True)
    batch = packer.pack(samples, pictures, [draw.key for draw in draws])

    def losses(batch: VisionBatch) -> Sums:
        return {"values": -model.logprobs(batch.tokens, model.read_pictures(batch))}

    def values(dtype: torch.dtype, fast: bool) -> torch.Tensor:
        with on_path(model, fast):
            return rehearse.with_forward(losses)(batch, draws, dtype)["values"].double()

    try:
        for dtype in precisions:
            stock = values(dtype, fast=False)
            require_close(values(dtype, fast=True), stock, dtype, "a probe with pictures")
    except Unsupported as reason:
        model.use_fast_path(False)
        return str(reason)
    return None


def _sample(model: VisionLM, grids: Sequence[tuple[int, int]], draw: Draw) -> tuple[Tokens, list[PictureInput]]:
    """Random words around pictures with random features."""
    config = model.network.config
    words = random_words(draw.key, _WORDS * (len(grids) + 1)) % model.vocabulary
    words[words == config.image_token_id] = 0
    first, *others = np.split(words.astype(np.int32), len(grids) + 1)
    pieces, pictures, merge = [first], [], getattr(config.vision_config, "spatial_merge_size", 1)
    generator = torch.Generator().manual_seed(draw.index)
    for (rows, columns), after in zip(grids, others, strict=True):
        features = torch.randn(feature_shape(config, rows * columns), generator=generator)
        pictures.append(PictureInput(rows * columns, [1, rows * merge, columns * merge], features, {}))
        pieces += [np.full(rows * columns, config.image_token_id, np.int32), after]
    ids = np.concatenate(pieces)
    return Tokens(ids, (ids != config.image_token_id) & (np.arange(len(ids)) > 0)), pictures
