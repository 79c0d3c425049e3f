"""The stock Wan transformer, as the video task calls it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import WanPipeline, WanTransformer3DModel
from torch import Tensor

from isotrain.config.parts import NamedModel
from isotrain.errors import UserError, brief, suggest
from isotrain.hub.location import Hub
from isotrain.tasks.video.backbones import Backbone, Query, Width, caption_width
from isotrain.tasks.video.buckets import Shape
from isotrain.tasks.video.module import Denoiser
from isotrain.tasks.video.objectives import Step
from isotrain.tasks.video.wan.pipeline import WEIGHTS, Pipeline
from isotrain.weights.empty import empty_parameters

_CAPTION_POSITIONS = 512


def merge_padding(network: Any, merges: bool) -> None:
    """Wan attends to a caption's zero padding. All those keys are equal, so one key with a bias of their log count
    gives the same result faster."""
    network.merges_padding = merges


class WanBackbone(Backbone):
    weights_file = f"transformer/{WEIGHTS}"
    samples_posterior = False
    encodes_empty_caption = True

    def __init__(self, settings: NamedModel, hub: Hub, pipeline: Pipeline, positions: int | None) -> None:
        """Captions are padded with zeros to `positions`, and the model sees that padding."""
        super().__init__(settings, hub)
        self.pipeline = pipeline
        self._values = dict(pipeline.transformer)
        for name, value in settings.overrides.items():
            field = "num_layers" if name == "depth" else name
            if field not in self._values:
                raise UserError(f"model.overrides.{name}: Wan has no such setting{suggest(name, self._values)}")
            self._values[field] = value
        self._stock = self.skeleton().config
        self._positions = positions or _CAPTION_POSITIONS

    def width(self, field: Width) -> int:
        return self._stock.in_channels if field == "in_channels" else self._stock.text_dim

    def skeleton(self) -> Any:
        try:
            with empty_parameters():
                network = WanTransformer3DModel.from_config(self._values)
        except (ValueError, TypeError, RuntimeError, ZeroDivisionError) as error:
            raise UserError(f"model.overrides: Wan fails with these: {brief(error)}") from None
        network.rope.float()
        merge_padding(network, False)
        network.caption_bias = None
        for block in network.blocks:  # the mask, which the stock block leaves empty
            block.attn2.register_forward_pre_hook(lambda _, given: (*given[:2], network.caption_bias, *given[3:]))
        return network

    @property
    def patch(self) -> tuple[int, int, int]:
        return tuple(self._stock.patch_size)

    @property
    def learns_variance(self) -> bool:
        return False

    @property
    def longest_caption(self) -> int:
        return self._positions

    def bucket(self, shape: Shape, tokens: int) -> object:
        return shape

    def flops(self, frames: int, positions: int) -> float:
        stock, tokens = self._stock, frames * positions
        width = stock.num_attention_heads * stock.attention_head_dim
        per_token = 2 * width * (6 * width + 2 * stock.ffn_dim) + 4 * width * (tokens + self._positions)
        return stock.num_layers * (per_token * tokens + 4 * width**2 * self._positions)

    def padded(self, caption: Tensor) -> Tensor:
        return F.pad(caption, (0, 0, 0, self._positions - len(caption)))

    def predict(self, network: Any, queries: Sequence[Query]) -> Sequence[Tensor]:
        latents, captions = torch.stack([q.latent for q in queries]), [self.padded(q.caption) for q in queries]
        network.caption_bias = None
        if network.merges_padding:
            lengths = torch.tensor([[len(query.caption)] for query in queries])
            needed = min(self._positions, max(len(query.caption) for query in queries) + 1)
            places = torch.arange(caption_width(needed, latents.device, self._positions))
            # How many keys each one stands for: itself, all the padding, or none.
            counts = torch.where(places == lengths, self._positions - lengths, (places < lengths).long())
            network.caption_bias = counts.log()[:, None, None].to(latents.device, non_blocking=True)
            captions = [caption[: len(places)] for caption in captions]
        timesteps = torch.tensor([query.timestep for query in queries]).to(latents.device, non_blocking=True)
        # Wan predicts noise less data, and our flow is the other way round.
        return (-network(latents, timesteps, torch.stack(captions)).sample.float()).unbind()


class WanDenoiser(Denoiser):
    backbone: WanBackbone

    def generate(
        self, start: Query, redraw: Tensor, steps: Sequence[Step], guidance: float, generator: torch.Generator
    ) -> Tensor:
        """Through the stock pipeline and its scheduler. It gets the captions encoded, and leaves the latent so."""
        assert start.empty_caption is not None
        device, self.network.caption_bias = self.network.rope.freqs_cos.device, None
        stock = WanPipeline(None, None, None, self.backbone.pipeline.scheduler(), self.network)
        stock.set_progress_bar_config(disable=True)
        caption, empty = (self.backbone.padded(each)[None].to(device) for each in (start.caption, start.empty_caption))
        return (
            stock(
                prompt_embeds=caption,
                negative_prompt_embeds=empty,
                latents=torch.randn(start.latent.shape, generator=generator)[None],
                num_inference_steps=len(steps),
                guidance_scale=guidance,
                output_type="latent",
            )
            .frames[0]
            .float()
            .cpu()
        )
