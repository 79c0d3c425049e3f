"""The vision tower: the encoder, and the projector that makes its output fit the language model."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText
from transformers.utils import cached_file

from isotrain.data.examples import Needs
from isotrain.data.features import Encoding, FeatureCache, encoder_needs
from isotrain.data.prefetch import prefetch_map
from isotrain.data.store import THREADS, Features, model_digest
from isotrain.hub.frozen import FrozenEncoder
from isotrain.hub.location import Hub
from isotrain.hub.network import build_network
from isotrain.hub.towers import find_towers
from isotrain.tasks.vision.config import VisionConfig
from isotrain.tasks.vision.families import feature_shape
from isotrain.tasks.vision.processor import Layout, PictureProcessor
from isotrain.tasks.vision.rows import Picture
from isotrain.weights.empty import shapes_only

_ENCODING = "picture features 1"  # raise it when the same picture should give other features
_PROJECTOR = re.compile("projector|connector|merger")


def tower_parts(towers: Mapping[str, nn.Module], kinds: Collection[str]) -> dict[str, nn.Module]:
    """By name, the modules of the `encoder`, the `projector` or both. Qwen's projector lies inside its encoder."""
    parts: dict[str, nn.Module] = {}
    for name, tower in towers.items():
        children = {f"{name}.{child}": module for child, module in tower.named_children()}
        has_both = not _PROJECTOR.search(name) and any(map(_PROJECTOR.search, children))
        parts |= children if has_both else {name: tower}
    return {
        name: part for name, part in parts.items() if ("projector" if _PROJECTOR.search(name) else "encoder") in kinds
    }


def picture_features(network: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """[levels, tokens, width], of one picture."""
    output = network.get_image_features(**inputs, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
    return torch.stack([torch.cat(list(tiles)) for tiles in levels])


def activation_bytes(architecture: Any, layout: Layout, with_gradients: bool) -> int:
    """Roughly what the tower holds for one picture."""
    vision = architecture.vision_config
    pixels = math.prod(layout.pixel_shape)
    patches = math.prod(layout.grid) if layout.grid else pixels // (3 * vision.patch_size**2)
    layers = getattr(vision, "depth", None) or vision.num_hidden_layers
    in_layer = 8 * vision.hidden_size + 3 * vision.intermediate_size
    kept_per_layer = in_layer if with_gradients else vision.hidden_size
    return 4 * (2 * pixels + patches * (in_layer + layers * kept_per_layer))


class FrozenTower(FrozenEncoder):
    def __init__(self, config: VisionConfig, hub: Hub, architecture: Any, processor: PictureProcessor) -> None:
        super().__init__(config)
        self._config, self._hub, self._architecture, self._processor = config, hub, architecture, processor

    def identity(self) -> object:
        location = self._hub.locate_model(self._config.model)
        config_file = Path(cached_file(location.name, "config.json", revision=location.commit))
        return [model_digest(config_file), self._config.model.overrides, self._processor.identity]

    def load_network(self) -> nn.Module:
        """The stock model, with none of the language model's weights."""
        settings = self._config.model.replace(quantize=None)
        network = build_network(AutoModelForImageTextToText, self._architecture, settings, self._hub, "model.name")
        towers = list(find_towers(network).values())
        base = network.base_model
        for name, child in list(base.named_children()):
            if child not in towers:
                delattr(base, name)
        return base

    @cached_property
    def _parameter_count(self) -> int:
        with shapes_only():
            return sum(parameter.numel() for parameter in self.load_network().parameters())

    def feature_cache(self, pictures: Sequence[Picture], key: str) -> FeatureCache:
        def encode(items: Sequence[int]) -> list[Tensor]:
            inputs = prefetch_map(lambda item: self._processor.inputs(pictures[item].read()), items, THREADS)
            return list(map(self._encode_inputs, inputs))

        encoding = Encoding(
            Features(_ENCODING, self.identity, [picture.digest for picture in pictures]),
            item_bytes=lambda item: 4 * math.prod(feature_shape(self._architecture, pictures[item].layout.tokens)),
            encode=encode,
            free=self.free,
            description="Encoding, picture",
        )
        return FeatureCache(self._config.runtime, key, [encoding])

    def needs(self, largest: Layout, cache: FeatureCache) -> Needs:
        # The weights count as stored, and in fp32.
        working = 6 * self._parameter_count + activation_bytes(self._architecture, largest, with_gradients=False)
        return encoder_needs(cache, working)

    def encode(self, picture: Image.Image) -> Tensor:
        return self._encode_inputs(self._processor.inputs(picture))

    def _encode_inputs(self, inputs: Mapping[str, Tensor]) -> Tensor:
        with self.running() as network:
            return picture_features(network, {name: x.to(self.device) for name, x in inputs.items()}).cpu()
