"""The parts of a video run, checked against each other. Making them loads no weights."""

from collections.abc import Callable
from functools import cached_property

from isotrain.errors import UserError
from isotrain.tasks.video.backbones import Backbone
from isotrain.tasks.video.buckets import Buckets, Grid, Shape, default_buckets
from isotrain.tasks.video.captions import CaptionEncoder
from isotrain.tasks.video.compressors import Compressor
from isotrain.tasks.video.config import Diffusion, VideoConfig
from isotrain.tasks.video.objectives import Step, make_objective

_DEFAULT_FPS, _DEFAULT_MAX_BROKEN, _DEFAULT_SAMPLES = 8.0, 10, 2


class Setup:
    def __init__(
        self,
        config: VideoConfig,
        backbone: Backbone,
        compressor: Compressor,
        open_captions: Callable[[int], CaptionEncoder],
    ) -> None:
        """`open_captions` gets the longest caption. It is called on first use, as data may bring encoded captions."""
        self.backbone, self.compressor, self._open_captions = backbone, compressor, open_captions
        self.diffusion = config.model.diffusion or Diffusion()
        self.objective = make_objective(self.diffusion)
        if self.diffusion.objective == "iddpm" and not backbone.learns_variance:
            raise UserError("model.diffusion.objective: iddpm needs a model with pred_sigma or learn_sigma")
        if self.diffusion.frame_masks and backbone.patch[0] > 1:
            raise UserError("model.diffusion.frame_masks: the model's patch size in time must be 1; leave them out")
        backbone.fit("in_channels", compressor.channels, "model.compressor")
        self.grid = Grid(compressor.time_stride, *(compressor.space_stride * side for side in backbone.patch[1:]))

        data = config.data
        buckets = data.buckets or default_buckets(self.grid, compressor.usual_frames)
        self.buckets = Buckets(buckets, self.grid)
        self.fps = data.fps or _DEFAULT_FPS
        self.max_broken = _DEFAULT_MAX_BROKEN if data.max_broken is None else data.max_broken
        self.max_length = data.max_length or backbone.longest_caption
        if backbone.limits_captions and self.max_length > backbone.longest_caption:
            raise UserError(f"data.max_length: the model's model_max_length is {backbone.longest_caption}")
        #: With these defaults filled in, so that the run records them.
        self.config = config.replace(
            model=config.model.replace(diffusion=self.diffusion),
            data=data.replace(buckets=buckets, fps=self.fps, max_broken=self.max_broken, max_length=self.max_length),
            eval=config.eval.replace(samples=_DEFAULT_SAMPLES if config.eval.samples is None else config.eval.samples),
        )

    @cached_property
    def captions(self) -> CaptionEncoder:
        encoder = self._open_captions(self.max_length)
        self.backbone.fit("caption_channels", encoder.width, "model.text_encoder")
        return encoder

    def tokens(self, shape: Shape) -> tuple[int, int]:
        return self.backbone.tokens(self.compressor.latent_shape(shape))

    def sampler(self, shape: Shape, steps: int | str | None, key: str) -> list[Step]:
        extent = shape.height * shape.width * self.compressor.latent_shape(shape)[1]
        return self.objective.steps(steps or self.objective.default_steps, extent, key)

    def free_encoders(self) -> None:
        self.compressor.free()
        if "captions" in vars(self):
            self.captions.free()
