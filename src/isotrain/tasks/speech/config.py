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
    """The number of time masks in each recording."""
    time_share: Probability = 0.05
    """The maximum width of a time mask, as a fraction of the recording."""
    frequency_masks: Natural = 2
    """The number of frequency masks in each recording."""
    frequency_bins: Natural = 27
    """The maximum width of a frequency mask, in mel bins."""


class Augment(Section):
    speeds: Annotated[list[Annotated[float, Field(ge=0.5, le=2)]], Field(min_length=1)] = [1.0]
    """The speeds for speed perturbation, such as `[0.9, 1.0, 1.1]`. Each time that a recording is used, it is played at
    one of them."""
    noise_snr: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The range of the signal-to-noise ratio, in dB, at which noise is added, such as `[10, 30]`. Default: no noise."""
    noise_folder: Annotated[PathName | None, Trait.MAY_CHANGE_ON_RESUME] = None
    """The folder of recordings that the noise is taken from. Default: white noise."""
    spec_augment: SpecAugment | None = None
    """The settings of SpecAugment, which masks parts of the spectrogram. It needs a Whisper encoder. Write
    `spec_augment: {}` to use its defaults. Default: nothing is masked."""

    @model_validator(mode="after")
    def _noise_needs_a_level(self) -> Self:
        if self.noise_folder is not None and self.noise_snr is None:
            raise ValueError("data.augment.noise_folder needs data.augment.noise_snr, such as [10, 30]")
        return self


class SpeechData(TokenData, MediaData):
    augment: Annotated[Augment | None, Trait.TRAINING_ONLY] = None
    """The [data augmentation](speech.md#augmentation) of the training recordings, which is different in every epoch.
    Default: no augmentation."""


class SpeechEval(DecodingEval):
    beams: Annotated[Count, Trait.APPLIES_AFTER_TRAINING] = 1
    """The number of beams in the beam search for a transcript. 1 means greedy decoding."""


class SpeechRuntime(FastPathRuntime, EncoderRuntime):
    pass


class SpeechConfig(TaskConfig):
    data: SpeechData = SpeechData()
    eval: SpeechEval = SpeechEval()
    runtime: SpeechRuntime = SpeechRuntime()


class SpeechLLMModel(TransformersModel):
    encoder: Annotated[ModelName | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The hub name or folder of the [audio encoder](speech.md#the-model): a Whisper, WavLM, HuBERT or wav2vec2 model.
    Default: none; a speech LLM requires it."""
    projector: Literal["linear", "conv", "qformer"] = "linear"
    """The kind of projector, which turns the encoder's frames into input embeddings for the language model."""
    projector_stride: Count = 5
    """The number of encoder frames that a `linear` or `conv` projector turns into one embedding."""
    projector_weights: PathName | None = None
    """The weights that the projector starts from: SLAM-LLM's `model.pt`, or a folder that isotrain exported. Default:
    random weights."""
    unfreeze: list[Literal["encoder", "language_model"]] = []
    """The parts that are trained in full, besides the projector. List `encoder`, `language_model` or both. Default:
    neither."""
    pad_audio: bool = False
    """Whether to pad each recording to 30 seconds for a Whisper encoder, as in Whisper's own training."""


class SpeechLLMData(SpeechData):
    instruction: Name = "Transcribe speech to text. "
    """The prompt for rows that have no instruction of their own."""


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
    """The language that [Whisper](speech.md#whisper-itself) is given for rows that name none. Default: `en`."""
    task: Literal["transcribe", "translate"] | None = None
    """The task that Whisper is given for rows that name none, `transcribe` or `translate`. Default: `transcribe`."""


class WhisperConfig(SpeechConfig):
    model: TransformersModel = TransformersModel()
    data: WhisperData = WhisperData()

    @model_validator(mode="after")
    def _pretrained(self) -> Self:
        if not self.model.pretrained:
            raise ValueError("model.pretrained: has no meaning for Whisper itself; leave it out")
        return self
