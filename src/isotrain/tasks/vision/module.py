"""The module that is trained: a stock vision-language model that takes packed batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutputWithPooling

from isotrain.hub.towers import find_towers
from isotrain.lm.batch import TokenBatch
from isotrain.lm.generation import Prompt, Reply, Sampling
from isotrain.lm.generation.stock import decode_stock, padded_left
from isotrain.lm.model import CausalLM
from isotrain.lm.network import InsertedEmbeddings
from isotrain.lm.vocabulary import stop_tokens
from isotrain.randomness.dropout import drawing_from
from isotrain.task import Sums
from isotrain.tasks.vision.batch import PictureInput, VisionBatch
from isotrain.tasks.vision.families import family_of, feature_shape
from isotrain.tasks.vision.tower import picture_features, tower_parts
from isotrain.tracing import is_tracing


@dataclass(frozen=True, kw_only=True)
class _Pictures(InsertedEmbeddings):
    batch: VisionBatch
    #: Of each picture: [levels, tokens, width].
    features: Sequence[Tensor]


class VisionLM(CausalLM):
    """On the fast path, we put the features in their places, and give positions and masks. On the plain path, the
    stock model does all that itself, so the probe can compare the two.

    A tower that trains is outside the blocks, so that all ranks gather it once, whichever pictures they have.
    """

    def __init__(self, network: Any, peft_model: Any = None, router_loss: float | None = None) -> None:
        super().__init__(network, peft_model, router_loss)
        self._family = family_of(network.config)
        towers = find_towers(network)
        self._towers, self._encoder = list(towers.values()), list(tower_parts(towers, ["encoder"]).values())

    def _set_attention(self, name: str) -> None:
        self.network.set_attn_implementation({"": name, "text_config": name})

    def forward(self, batch: VisionBatch) -> Sums:  # type: ignore[override]
        sums = self.cross_entropy(batch.tokens, self.read_pictures(batch))
        # Every rank has to reduce the same gradients, also one whose samples have no picture.
        nothing = [parameter.flatten()[:0].sum() for parameter in _trained(self._towers) if torch.is_grad_enabled()]
        return sums | {"loss": sums["loss"] + sum(nothing)} if nothing else sums

    def read_pictures(self, batch: VisionBatch) -> _Pictures | None:
        if not batch.pictures:
            return None
        features = list(map(self._features, batch.pictures))
        embeddings = torch.cat([levels[0] for levels in features])
        return _Pictures(batch.rows, embeddings, batch.sees_ahead, batch=batch, features=features)

    def _features(self, picture: PictureInput) -> Tensor:
        if picture.features is not None:
            return picture.features
        if is_tracing():  # towers read their inputs' values. The examples' `needs` count the activations
            shape = feature_shape(self.network.config, picture.tokens)
            return torch.zeros(shape, device=self.device, requires_grad=torch.is_grad_enabled())
        if torch.is_grad_enabled() and _trained(self._encoder):  # so only one picture's activations exist at a time
            return checkpoint(partial(self._encode, picture), use_reentrant=False, preserve_rng_state=False)
        return self._encode(picture)

    def _encode(self, picture: PictureInput) -> Tensor:
        with drawing_from(picture.key):
            return picture_features(self.network, picture.pixels)

    def answer(
        self, batch: VisionBatch, prompts: Sequence[Prompt], sampling: Sampling, on_token: Callable[[int], None] | None
    ) -> list[Reply]:
        """`prompts` are the batch's samples."""
        pictures = self.read_pictures(batch)
        inputs = {} if pictures is None else self._stock_inputs(pictures, slice(0, len(batch.rows)))
        for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
            inputs[name] = padded_left(inputs[name][0].split(batch.tokens.lengths))
        return decode_stock(self, prompts, sampling, stop_tokens(self.network), inputs, on_token)

    @contextmanager
    def inserting(self, inserted: InsertedEmbeddings | None, batch: TokenBatch, tokens: slice) -> Iterator[None]:
        with ExitStack() as hooks:
            if isinstance(inserted, _Pictures) and self.fast:
                hooks.enter_context(super().inserting(inserted, batch, tokens))
                hooks.enter_context(_passing(self.network.get_decoder(), self._decoder_inputs(inserted, batch, tokens)))
            elif isinstance(inserted, _Pictures):
                hooks.enter_context(_passing(self.network, self._stock_inputs(inserted, tokens)))
            yield

    def _decoder_inputs(self, pictures: _Pictures, batch: TokenBatch, tokens: slice) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        padding = 0, len(batch.ids) - len(pictures.rows)
        if (grid_positions := pictures.batch.grid_positions) is not None:
            positions = torch.cat([batch.positions[None], F.pad(grid_positions, padding)])
            inputs["position_ids"] = positions[:, None, tokens]
        if len(pictures.features[0]) > 1:
            deeper = torch.cat([levels[1:] for levels in pictures.features], dim=1)
            rows = F.pad(pictures.rows, padding, value=-1)[tokens]
            # The whole row gets its share, which is zero for text. A mask would make the host wait for the device.
            added = torch.where(rows[:, None] >= 0, deeper.index_select(1, rows.clamp(min=0)), 0)
            inputs |= {"visual_pos_masks": rows.new_zeros(1), "deepstack_visual_embeds": list(added[:, None])}
        return inputs

    def _stock_inputs(self, pictures: _Pictures, tokens: slice) -> dict[str, Any]:
        """What the processor and the tower would give the model for one sample."""
        own = [number for number, start in enumerate(pictures.batch.starts) if tokens.start <= start < tokens.stop]
        if not own:
            return {}
        first, *deeper = map(list, zip(*(pictures.features[number] for number in own), strict=True))
        output = BaseModelOutputWithPooling(pooler_output=torch.cat(first) if self._family.joins_features else first)
        output["deepstack_features"] = deeper
        inputs: dict[str, Any] = {"mm_encoder_outputs": {"image": output}}
        kinds = (pictures.rows[None, tokens] >= 0).long()
        if self._family.has_grid_positions:
            grids = torch.tensor([pictures.batch.pictures[number].grid for number in own]).to(kinds.device)
            inputs |= {"mm_token_type_ids": kinds, "image_grid_thw": grids}
        if self._family.sees_whole_pictures:
            inputs["token_type_ids"] = kinds
        return inputs


def _trained(parts: Sequence[nn.Module]) -> list[nn.Parameter]:
    return [parameter for part in parts for parameter in part.parameters() if parameter.requires_grad]


def _passing(module: nn.Module, arguments: dict[str, Any]) -> Any:
    """While this is entered, the module gets these keyword arguments too."""
    return module.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | arguments), with_kwargs=True)
