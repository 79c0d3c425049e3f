"""Packed samples, with all that the language model has to know about their pictures."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText

from isotrain.lm.batch import TokenBatch, Tokens, pack
from isotrain.tasks.vision.families import family_of
from isotrain.weights.empty import empty_parameters


class PictureInput(NamedTuple):
    tokens: int
    grid: Sequence[int] | None
    #: From a frozen tower, [levels, tokens, width]. Or else the inputs of one that is a part of the module.
    features: Tensor | None
    pixels: dict[str, Tensor]
    key: int = 0


class VisionBatch(NamedTuple):
    tokens: TokenBatch
    pictures: Sequence[PictureInput]
    #: For each picture, the index of its first feature among the tokens.
    starts: Sequence[int]
    #: [tokens]: for each, its row in the features of all pictures, or -1 for text.
    rows: Tensor
    #: For the families that need them: [3, tokens], and [tokens].
    grid_positions: Tensor | None
    sees_ahead: Tensor | None


class Packer:
    def __init__(self, architecture: Any) -> None:
        self._architecture, self._family = architecture, family_of(architecture)
        if self._family.has_grid_positions:
            with empty_parameters():  # only its config decides the positions
                skeleton = AutoModelForImageTextToText.from_config(copy.deepcopy(architecture))
            self._rope_index = skeleton.base_model.get_rope_index

    def pack(
        self, samples: Sequence[Tokens], pictures: Sequence[Sequence[PictureInput]], keys: Sequence[int]
    ) -> VisionBatch:
        """`pictures` has those of each sample."""
        tokens, every = pack(samples, keys), [picture for own in pictures for picture in own]
        is_feature = tokens.ids == self._architecture.image_token_id
        firsts = [*accumulate((picture.tokens for picture in every), initial=0)][:-1]
        grid_positions = sees_ahead = None
        if every and self._family.has_grid_positions:
            grid_positions = torch.cat(list(map(self._grid_positions, tokens.ids.split(tokens.lengths), pictures)), 1)
        if every and self._family.sees_whole_pictures:
            sees_ahead = torch.cat([_rest_of_run(each) for each in is_feature.split(tokens.lengths)])
        starts = is_feature.nonzero()[firsts, 0].tolist()
        rows = torch.where(is_feature, is_feature.cumsum(0) - 1, -1)
        return VisionBatch(tokens, every, starts, rows, grid_positions, sees_ahead)

    def _grid_positions(self, ids: Tensor, pictures: Sequence[PictureInput]) -> Tensor:
        kinds = (ids == self._architecture.image_token_id).int()
        grids = torch.tensor([picture.grid for picture in pictures]) if pictures else None
        positions, _ = self._rope_index(ids[None], mm_token_type_ids=kinds[None], image_grid_thw=grids)
        return positions[:, 0]


def _rest_of_run(is_feature: Tensor) -> Tensor:
    """For each feature, how many more follow it at once. For text, 0."""
    indices = np.arange(len(is_feature))
    texts = np.append(np.flatnonzero(~is_feature.numpy()), len(is_feature))
    return torch.from_numpy(np.maximum(texts[texts.searchsorted(indices)] - indices - 1, 0))
