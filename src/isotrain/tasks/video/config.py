"""The settings of our own diffusion transformers and of Wan."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from isotrain.config.fields import Count, ModelName, Name, NonNegative, Positive, Probability, Section, Trait
from isotrain.config.parts import (
    AdaptableModel,
    EncoderRuntime,
    MediaData,
    NamedModel,
    Source,
    SyntheticData,
    TrainSource,
    ValidationSource,
)
from isotrain.config.sections import Eval, TaskConfig


class CompressorSettings(Section):
    type: Literal["raw", "vae", "vqvae"] = "raw"
    """The kind of [autoencoder](video.md#encoders): `vae`, `vqvae`, or `raw` to train on pixels without one."""
    name: ModelName | None = None
    """The autoencoder's hub name or folder. Default: none; `vae` and `vqvae` require it."""

    @model_validator(mode="after")
    def _named_unless_raw(self) -> Self:
        if self.name is None and self.type != "raw":
            raise ValueError(f"model.compressor.name: required for {self.type} (a hub name or a folder)")
        if self.name is not None and self.type == "raw":
            raise ValueError("model.compressor.type: with a name, set it to vae or vqvae")
        return self


FrameMask = Literal[
    "quarter_head",
    "quarter_tail",
    "quarter_head_tail",
    "quarter_random",
    "image_head",
    "image_tail",
    "image_head_tail",
    "image_random",
    "interpolate",
    "intepolate",  # as upstream's configs spell it
    "random",
]


class Diffusion(Section):
    objective: Literal["flow", "iddpm"] = "flow"
    """The training objective. `flow` is rectified flow, whose target is the data minus the noise. `iddpm` is improved
    DDPM, with a learnt variance."""
    timesteps: Literal["uniform", "discrete", "logit-normal"] = "uniform"
    """The distribution that rectified flow draws its timesteps from."""
    loc: float = 0.0
    """The mean of the normal distribution behind `logit-normal` timesteps."""
    scale: Positive = 1.0
    """The standard deviation of the normal distribution behind `logit-normal` timesteps."""
    shift: Positive | None = None
    """The timestep shift of rectified flow, which multiplies the ratio of noise to signal. Default: 1, or for Wan the
    shift of its scheduler."""
    transform: bool = False
    """Whether rectified flow also shifts the timesteps by resolution, so that larger clips get more noise. The ratio of
    noise to signal is multiplied by √(pixels · latent frames)/512."""
    transform_scale: Positive = 1.0
    """A further factor on the shift of `model.diffusion.transform`. It applies in training, and not in sampling."""
    frame_masks: dict[FrameMask, Probability] = {}
    """The probability of each [kind of frame conditioning](video.md#objectives), in which some frames are given without
    noise, such as `{image_head: 0.1}`. Default: all frames get noise."""
    caption_drop: Probability | None = None
    """The probability that a clip's caption is replaced by the null caption, which classifier-free guidance needs.
    Default: the model's `class_dropout_prob`, which is 0.1 in a new model; 0 for Wan."""

    @model_validator(mode="after")
    def _every_setting_applies(self) -> Self:
        for applies, keys, need in [
            (self.objective == "flow", ("timesteps", "shift", "transform"), "objective flow"),
            (self.timesteps == "logit-normal", ("loc", "scale"), "timesteps logit-normal"),
            (self.transform, ("transform_scale",), "transform true"),
        ]:
            for key in keys:
                if not applies and getattr(self, key) != Diffusion.model_fields[key].default:
                    raise ValueError(f"model.diffusion.{key} needs model.diffusion.{need}")
        if sum(self.frame_masks.values()) > 1 + 1e-9:
            raise ValueError("model.diffusion.frame_masks: the probabilities add up to more than 1")
        return self


class VideoModel(NamedModel):
    diffusion: Diffusion | None = None
    """The settings of the diffusion objective. Default: rectified flow, or what the model was trained with if isotrain
    exported it."""


class Shapes(SyntheticData):
    shapes: Count
    """The number of synthetic clips of moving shapes to make, for trying `task: video` without data."""


class Bucket(Section):
    """`size` is a resolution such as 240p, the side of a square of the same area, or exactly WIDTHxHEIGHT."""

    size: Count | Name
    """The bucket's frame size: a resolution such as `240p`, the side of a square of the same area, or exactly
    `WIDTHxHEIGHT`."""
    frames: Count | Annotated[list[Count], Field(min_length=1)]
    """The bucket's number of frames, or a list of such numbers. Images need a bucket with 1 frame."""
    probability: Probability = 1.0
    """The probability that a clip that is offered this bucket stays in it. Otherwise the clip tries the next smaller
    size."""
    offered: Probability = 1.0
    """The probability that a clip that is long enough is offered this number of frames. Otherwise the clip tries the
    next shorter length of the same size."""


class VideoData(MediaData):
    train: TrainSource[Source | Shapes] = None  # type: ignore[assignment]
    validation: ValidationSource[Source | Shapes] = None  # type: ignore[assignment]
    buckets: Annotated[list[Bucket], Field(min_length=1)] | None = None
    """The list of [frame sizes and clip lengths](video.md#buckets) to train at. Default: two sizes, of up to 16 and 8
    patches a side, with 1 to about 16 frames."""
    fps: Positive | None = None
    """The frame rate that clips are resampled to for training. Default: 8, or 16 for Wan."""
    windows: Count = 4
    """The number of evenly spaced excerpts that are taken from a clip that is longer than its bucket. Each use of the
    clip trains on one of them."""


class VideoEval(Eval):
    sampler_steps: Count | Name | None = None
    """The number of denoising steps when a video is generated. Default: 30 for rectified flow, and 250 for IDDPM."""
    guidance: NonNegative = 4.0
    """The scale of classifier-free guidance when a video is generated. 1 turns guidance off."""


class VideoConfig(TaskConfig):
    model: VideoModel = VideoModel()
    data: VideoData = VideoData()
    eval: VideoEval = VideoEval()
    runtime: EncoderRuntime = EncoderRuntime()


class CaptionSettings(Section):
    clean: bool = False
    """Whether captions and prompts are cleaned [as in Open-Sora 1.2](video.md#open-sora-12), which lower-cases them and
    removes URLs, HTML and the like."""
    aesthetic_score: NonNegative | None = None
    """The aesthetic score that `isotrain generate` appends to each prompt. Open-Sora uses 6.5. Default: none is
    appended."""
    motion_score: NonNegative | None = None
    """The motion score, such as 5, that `isotrain generate` appends to each prompt. Default: none is appended."""
    camera_motion: Name | None = None
    """The camera motion, such as `pan left`, that `isotrain generate` appends to each prompt. Default: none is
    appended."""


class DiTModel(VideoModel):
    captions: Annotated[CaptionSettings | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The [preprocessing of captions and prompts](video.md#open-sora-12) that the model expects. Default: none, or what
    the model was trained with if isotrain exported it."""
    compressor: CompressorSettings | None = None
    """The autoencoder that turns pixels into latents. Default: none, so that the model learns on raw pixels. A model
    that isotrain exported brings its own."""
    text_encoder: Annotated[ModelName | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The hub name or folder of the T5 or CLIP model that encodes the captions. Default: `google/flan-t5-base`. A model
    that isotrain exported brings its own."""


class DiTTaskConfig(VideoConfig):
    model: DiTModel = DiTModel()


class WanModel(VideoModel, AdaptableModel):
    pass


class WanConfig(VideoConfig):
    model: WanModel = WanModel()

    @model_validator(mode="after")
    def _as_wan_was_trained(self) -> Self:
        if not self.model.pretrained:
            raise ValueError("model.pretrained: has no meaning for a Wan pipeline; leave it out")
        diffusion = self.model.diffusion or Diffusion()
        if diffusion.objective != "flow" or diffusion.frame_masks:
            raise ValueError("model.diffusion: Wan learns by flow, and takes no frame_masks")
        return self
