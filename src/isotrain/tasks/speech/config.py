"""The settings of the speech LLM and of Whisper."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from isotrain.config.fields import Count, ModelName, Name, Natural, PathName, Probability, Section, Trait
from isotrain.config.parts import (
    DecodingEval,
    EncoderRuntime,
    FastPathRuntime,
    MediaData,
    TokenData,
    TransformersModel,
)
from isotrain.config.sections import TaskConfig


class SpecAugment(Section):
    time_masks: Natural = 2
    """How many stretches of time are masked in each recording."""
    time_share: Probability = 0.05
    """The longest such stretch, as a share of the recording."""
    frequency_masks: Natural = 2
    """How many bands of frequencies are masked in each recording."""
    frequency_bins: Natural = 27
    """The widest such band, in mel bins."""


class Augment(Section):
    speeds: Annotated[list[Annotated[float, Field(ge=0.5, le=2)]], Field(min_length=1)] = [1.0]
    """Speed perturbation: each use of a recording plays it at one of these speeds, such as `[0.9, 1.0, 1.1]`."""
    noise_snr: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """Adds noise, at a signal-to-noise ratio between these two in dB, such as `[10, 30]`. Default: no noise."""
    noise_folder: Annotated[PathName | None, Trait.MAY_CHANGE_ON_RESUME] = None
    """A folder of recordings to take that noise from. Default: white noise."""
    spec_augment: SpecAugment | None = None
    """Masks parts of the spectrogram, for a Whisper encoder. `{}` takes the defaults. Default: nothing is masked."""

    @model_validator(mode="after")
    def _noise_needs_a_level(self) -> Self:
        if self.noise_folder is not None and self.noise_snr is None:
            raise ValueError("data.augment.noise_folder needs data.augment.noise_snr, such as [10, 30]")
        return self


class SpeechData(TokenData, MediaData):
    augment: Annotated[Augment | None, Trait.TRAINING_ONLY] = None
    """[Changes each training recording](speech.md#augmentation) anew in every epoch. Default: none is changed."""


class SpeechEval(DecodingEval):
    beams: Annotated[Count, Trait.APPLIES_AFTER_TRAINING] = 1
    """The number of beams in the search for a transcript."""


class SpeechRuntime(FastPathRuntime, EncoderRuntime):
    pass


class SpeechConfig(TaskConfig):
    data: SpeechData = SpeechData()
    eval: SpeechEval = SpeechEval()
    runtime: SpeechRuntime = SpeechRuntime()


class SpeechLLMModel(TransformersModel):
    encoder: Annotated[ModelName | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The [audio encoder](speech.md#the-model): a hub name or a folder."""
    projector: Literal["linear", "conv", "qformer"] = "linear"
    """What turns the encoder's frames into embeddings for the language model."""
    projector_stride: Count = 5
    """How many of the encoder's frames become one embedding."""
    projector_weights: PathName | None = None
    """Weights for the projector to start from: SLAM-LLM's `model.pt`, or an exported folder."""
    unfreeze: list[Literal["encoder", "language_model"]] = []
    """What trains beside the projector: `encoder`, `language_model` or both."""
    pad_audio: bool = False
    """Pads each clip to Whisper's 30 seconds."""


class SpeechLLMData(SpeechData):
    instruction: Name = "Transcribe speech to text. "
    """The prompt for rows that have none of their own."""


class SpeechLLMConfig(SpeechConfig):
    model: SpeechLLMModel = SpeechLLMModel()
    data: SpeechLLMData = SpeechLLMData()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        model = self.model
        if model.encoder is None:
            raise ValueError(
                "model.encoder: required (a Whisper, WavLM, HuBERT or wav2vec2 model), unless model.name is Whisper"
            )
        if model.lora is not None and "language_model" in model.unfreeze:
            raise ValueError("model.unfreeze: the language model is tuned with model.lora or in full, not both")
        if model.lora is not None and not model.pretrained:
            raise ValueError("model.lora: it needs a pretrained language model")
        if model.projector == "qformer" and model.projector_stride != SpeechLLMModel().projector_stride:
            raise ValueError("model.projector_stride: the qformer attends to every frame, and has none")
        if self.data.overlong == "truncate":
            raise ValueError("data.overlong: truncate would part audio from its transcript; choose drop or error")
        return self


class WhisperData(SpeechData):
    language: Name | None = None
    """[Whisper's](speech.md#whisper-itself) language, for rows that name none. Default: `en`."""
    task: Literal["transcribe", "translate"] | None = None
    """Whisper's task, for rows that name none. Default: `transcribe`."""


class WhisperConfig(SpeechConfig):
    model: TransformersModel = TransformersModel()
    data: WhisperData = WhisperData()

    @model_validator(mode="after")
    def _pretrained(self) -> Self:
        if not self.model.pretrained:
            raise ValueError("model.pretrained: has no meaning for Whisper itself; leave it out")
        return self
