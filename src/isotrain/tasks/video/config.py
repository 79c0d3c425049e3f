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
    """The kind of [autoencoder](video.md#encoders); `raw` trains on pixels."""
    name: ModelName | None = None
    """The autoencoder's hub name or folder."""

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
    """Rectified flow, whose target is the data minus the noise; or IDDPM, with a learnt variance."""
    timesteps: Literal["uniform", "discrete", "logit-normal"] = "uniform"
    """For flow: the distribution that timesteps are drawn from."""
    loc: float = 0.0
    """The mean of the `logit-normal` distribution."""
    scale: Positive = 1.0
    """The standard deviation of the `logit-normal` distribution."""
    shift: Positive | None = None
    """For flow: the timestep shift, which multiplies the ratio of noise to signal. Default: 1, or Wan's own."""
    transform: bool = False
    """For flow: also multiplies that ratio by √(pixels · latent frames)/512, so that larger clips get more noise."""
    transform_scale: Positive = 1.0
    """A further factor on the ratio of `transform`, in training only."""
    frame_masks: dict[FrameMask, Probability] = {}
    """The probability of each [way to leave some frames without noise](video.md#objectives)."""
    caption_drop: Probability | None = None
    """How often the null caption replaces a clip's own, which guidance needs. Default: 0.1, or 0 for Wan."""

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
    """The training objective."""


class Shapes(SyntheticData):
    shapes: Count


class Bucket(Section):
    """`size` is a resolution such as 240p, the side of a square of the same area, or exactly WIDTHxHEIGHT."""

    size: Count | Name
    frames: Count | Annotated[list[Count], Field(min_length=1)]
    probability: Probability = 1.0
    offered: Probability = 1.0


class VideoData(MediaData):
    train: TrainSource[Source | Shapes] = None  # type: ignore[assignment]
    validation: ValidationSource[Source | Shapes] = None  # type: ignore[assignment]
    buckets: Annotated[list[Bucket], Field(min_length=1)] | None = None
    """The [sizes and lengths](video.md#buckets) to train at. Default: a few that suit the model."""
    fps: Positive | None = None
    """The frame rate that clips are trained at. Default: 8, or 16 for Wan."""
    windows: Count = 4
    """How many windows of a long clip are used."""


class VideoEval(Eval):
    sampler_steps: Count | Name | None = None
    """The number of denoising steps for a sample. Default: 30 for flow, and 250 for IDDPM."""
    guidance: NonNegative = 4.0
    """The scale of classifier-free guidance; 1 is none."""


class VideoConfig(TaskConfig):
    model: VideoModel = VideoModel()
    data: VideoData = VideoData()
    eval: VideoEval = VideoEval()
    runtime: EncoderRuntime = EncoderRuntime()


class CaptionSettings(Section):
    clean: bool = False
    """Cleans captions and prompts [as Open-Sora 1.2 does](video.md#open-sora-12)."""
    aesthetic_score: NonNegative | None = None
    """Appended to each prompt of `generate`. Open-Sora's own is 6.5."""
    motion_score: NonNegative | None = None
    """Appended to each prompt of `generate`, such as 5."""
    camera_motion: Name | None = None
    """Appended to each prompt of `generate`, such as `pan left`."""


class DiTModel(VideoModel):
    captions: Annotated[CaptionSettings | None, Trait.APPLIES_AFTER_TRAINING] = None
    """[The form of captions](video.md#open-sora-12) that the model expects. Default: as they are written."""
    compressor: CompressorSettings | None = None
    """What turns pixels into latents."""
    text_encoder: Annotated[ModelName | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The T5 or CLIP model that encodes captions. Default: `google/flan-t5-base`."""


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
