"""The parts of a video run, checked against each other. Making them loads no weights."""

from functools import cached_property

import torch

from isotrain.config import Config, Diffusion
from isotrain.errors import UserError
from isotrain.tasks.video.backbones import Backbone
from isotrain.tasks.video.buckets import Buckets, Grid, Shape, default_buckets
from isotrain.tasks.video.captions import CaptionEncoder
from isotrain.tasks.video.compressors import Compressor
from isotrain.tasks.video.objectives import Step, make_objective


class Setup:
    """The defaults are written into the config, so that the run records them."""

    #: Whether a latent is drawn from the autoencoder's posterior, or is its mode.
    samples_posterior = True
    #: Whether a dropped caption is the text encoder's empty one, and no business of the model's.
    encodes_empty_caption = False

    def __init__(self, config: Config, backbone: Backbone, compressor: Compressor) -> None:
        self._config, self.backbone, self.compressor, data = config, backbone, compressor, config.data
        self.diffusion = config.model.diffusion = config.model.diffusion or Diffusion()
        self.objective = make_objective(self.diffusion)
        if self.diffusion.objective == "iddpm" and not backbone.learns_variance:
            raise UserError("model.diffusion.objective: iddpm needs a model with pred_sigma or learn_sigma")
        if self.diffusion.frame_masks and backbone.patch[0] > 1:
            raise UserError("model.diffusion.frame_masks: they need patches of one frame")
        backbone.fit("in_channels", compressor.channels, "model.compressor")
        self.grid = Grid(compressor.time_stride, *(compressor.space_stride * side for side in backbone.patch[1:]))
        data.buckets = data.buckets or default_buckets(self.grid)
        self.buckets = Buckets(data.buckets, self.grid)
        self.fps = data.fps = data.fps or 8.0
        self.max_broken = data.max_broken = 10 if data.max_broken is None else data.max_broken
        self.max_length = data.max_length = data.max_length or backbone.longest_caption
        if self.max_length > getattr(backbone.config, "model_max_length", self.max_length):
            raise UserError(f"data.max_length: the model's model_max_length is {backbone.longest_caption}")
        self._keeps_encoders = False

    @cached_property
    def captions(self) -> CaptionEncoder:
        encoder = self._open_captions()
        self.backbone.fit("caption_channels", encoder.width, "model.text_encoder")
        return encoder

    def _open_captions(self) -> CaptionEncoder:
        if (name := self._config.model.text_encoder) is None:
            raise UserError("model.text_encoder: the data brought its captions encoded; name the model that did that")
        return CaptionEncoder(name, self.max_length, self._config)

    def tokens(self, shape: Shape) -> tuple[int, int]:
        return self.backbone.tokens(self.compressor.latent_shape(shape))

    def sampler(self, shape: Shape, steps: int | str | None, key: str) -> list[Step]:
        extent = shape.height * shape.width * self.compressor.latent_shape(shape)[1]
        return self.objective.steps(steps or self.objective.default_steps, extent, key)

    def keep_encoders(self, captions: bool) -> None:
        """Now, not in the thread that loads batches: building a model draws from the global generators."""
        self._keeps_encoders = True
        self.compressor.load()
        if captions:
            self.captions.load()

    def free_encoders(self) -> None:
        if self._keeps_encoders:
            return
        self.compressor.free()
        if "captions" in vars(self):
            self.captions.free()
        torch.cuda.empty_cache()
