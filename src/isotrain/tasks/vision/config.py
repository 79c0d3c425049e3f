"""The settings of a vision-language model."""

from typing import Any, Literal, Self

from pydantic import model_validator

from isotrain.config.fields import Name
from isotrain.config.parts import EncoderRuntime, FastPathRuntime, MediaData, SyntheticData
from isotrain.lm.config import LanguageConfig, LanguageData, LanguageModel


class VisionModel(LanguageModel):
    processor: dict[str, Any] = {}
    """The options for the model's [processor](vision.md#the-size-of-pictures), such as `{max_pixels: 200704}`. The
    exported model keeps them. Default: the processor's own settings."""
    unfreeze: list[Literal["encoder", "projector"]] = []
    """The parts of the vision tower that are trained, besides the language model. List `encoder`, `projector` or both.
    Default: neither."""


class VisionData(LanguageData, MediaData):
    caption_prompt: Name = "Describe this picture."
    """The user's prompt for rows that have only a picture and its caption."""


class VisionRuntime(FastPathRuntime, EncoderRuntime):
    pass


class VisionConfig(LanguageConfig):
    model: VisionModel = VisionModel()
    data: VisionData = VisionData()
    runtime: VisionRuntime = VisionRuntime()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.model.pretrained:
            key = "model.pretrained" if self.model.type is None else "model.type"
            raise ValueError(f"{key}: task vision starts from a pretrained model with a processor; set model.name")
        if self.data.isolate_documents:
            raise ValueError("data.isolate_documents: has no meaning for task vision; leave it out")
        for split in ("train", "validation"):
            if isinstance(getattr(self.data, split), SyntheticData):
                raise ValueError(f"data.{split}: this is data for another task, and has no meaning for task vision")
        return self
