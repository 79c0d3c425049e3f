"""Teaching a causal language model to transcribe, through an audio encoder and a projector."""

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import RenderableType
from safetensors.torch import save_file
from torch import Tensor, nn

from isotrain.config import Config, Data, Split
from isotrain.data.audio import read_audio
from isotrain.data.examples import Draw, Examples
from isotrain.data.media import Media, naming
from isotrain.errors import UserError
from isotrain.hub import locate
from isotrain.parallel.sequence import SequenceGroup
from isotrain.task import Rehearse
from isotrain.tasks.builtin import Decoding, on_device, refuse_changed
from isotrain.tasks.notes import read_notes, write_notes
from isotrain.tasks.speech import projector
from isotrain.tasks.speech.encoders import TrainedEncoder, open_encoder
from isotrain.tasks.speech.examples import Listener, SpeechExamples
from isotrain.tasks.speech.frozen import FrozenEncoder
from isotrain.tasks.speech.module import SpeechBatch, SpeechModel, Utterance
from isotrain.tasks.speech.preview import preview
from isotrain.tasks.speech.recordings import list_recordings
from isotrain.tasks.speech.transcriber import Recordings, Transcriber
from isotrain.tasks.text.encode import Encoder
from isotrain.tasks.text.module import LanguageModel
from isotrain.tasks.text.task import TextTask

_ENCODER, _LANGUAGE_MODEL = "encoder", "language_model"


class SpeechTask(Transcriber):
    """The language model is the text task's, with its fast path, LoRA and export."""

    evaluation_cost = 3
    decoding_options = ("max_new_tokens", "beams", "instruction")

    def __init__(self, config: Config, exported: Path | None = None) -> None:
        super().__init__(config)
        _check(config)
        settings = config.model
        if exported is not None:
            settings.projector_weights, settings.unfreeze, settings.freeze = str(exported), [], []
            settings.encoder = str(exported / _ENCODER) if (exported / _ENCODER).is_dir() else settings.encoder
        if exported is not None and (exported / _LANGUAGE_MODEL).is_dir():
            self.text = TextTask(config.model_copy(deep=True), exported / _LANGUAGE_MODEL)
        else:
            self.text = TextTask(config)
        self._tunes_language = settings.lora is not None or _LANGUAGE_MODEL in settings.unfreeze
        stride = 1 if settings.projector == "qformer" else settings.projector_stride
        location = locate(str(settings.encoder), "model.encoder", settings.commits)
        hearing = open_encoder(location, stride, settings.pad_audio)
        frozen = None if _ENCODER in settings.unfreeze else FrozenEncoder(hearing, config)
        # A sample's length is checked later, with its audio.
        words = Encoder(self.text.tokenizer, Data(max_length=sys.maxsize), self.text.vocabulary)
        self.listener = Listener(config, hearing, frozen, words, self.text.limit)
        if exported is not None and (notes := read_notes(exported)) is not None:
            self.recall(notes.learnt)

    def examples(self, split: Split) -> SpeechExamples | None:
        if (listing := list_recordings(self.config, split, self.listener.hearing.rate, ["instruction"])) is None:
            return None
        examples = SpeechExamples(listing, self.listener, split)
        if split == "train":
            pairs = zip(examples.texts, examples.recordings, strict=True)
            self.listener.tokens_per_second = max(int(text.targets.sum()) / (each.seconds + 1) for text, each in pairs)
        return examples

    def notes(self) -> dict[str, Any]:
        return {"tokens_per_second": self.listener.tokens_per_second}

    def recall(self, notes: Mapping[str, Any]) -> None:
        self.listener.tokens_per_second = notes["tokens_per_second"]

    def build(self) -> SpeechModel:
        hearing = self.listener.hearing
        return self._around(self.text.build(), hearing.load() if self.listener.frozen is None else None)

    def skeleton(self) -> SpeechModel:
        self.text, hearing = copy.copy(self.text), self.listener.hearing
        model = self._around(self.text.skeleton(), hearing.skeleton() if self.listener.frozen is None else None)
        self.max_samples = self.text.max_samples
        self.built_bytes = self.text.built_bytes + sum(p.nbytes for p in model.projector.parameters())
        return model

    def fall_back(self, model: nn.Module) -> bool:
        assert isinstance(model, SpeechModel)
        self.max_samples = 1
        return self.text.fall_back(model.language)

    def _around(self, language: LanguageModel, audio_network: nn.Module | None) -> SpeechModel:
        hearing = self.listener.hearing
        if not self._tunes_language:
            language.requires_grad_(False)
        width = language.network.get_input_embeddings().weight.shape[1]
        bridge = projector.make_projector(self.config.model, hearing.width, width, self.config.seed)
        encoder = None if audio_network is None else TrainedEncoder(hearing, audio_network)
        return SpeechModel(encoder, bridge, language, self.text.decode, self.config.eval.beams)

    def initialize(self, module: nn.Module) -> None:
        self.text.initialize(module)

    def blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        assert isinstance(model, SpeechModel)
        blocks = {f"language.{name}": block for name, block in self.text.blocks(model.language).items()}
        return blocks if model.encoder is None else {**blocks, "encoder": model.encoder}

    def split_sequences(self, model: nn.Module, group: SequenceGroup) -> None:
        assert isinstance(model, SpeechModel)
        self.text.split_sequences(model.language, group)

    def prove(self, model: nn.Module, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> dict[str, Any]:
        assert isinstance(model, SpeechModel)
        facts = self.text.prove(model.language, rehearse, precisions, wrap=SpeechBatch)
        self.max_samples = self.text.max_samples
        return facts

    def flops(self, model: nn.Module, sizes: Sequence[int], weight: float) -> float:
        return self.text.flops(model, sizes, weight)

    def transcribe(self, model: nn.Module, examples: Recordings, index: int) -> str:
        assert isinstance(examples, SpeechExamples)
        return _transcribe(model, examples.utterance(Draw(index, 0)))

    def generate(self, model: nn.Module, prompt: str, decoding: Decoding, number: int) -> str:
        assert isinstance(model, SpeechModel)
        listener = self.listener
        with naming(Media(Path(prompt), "")):
            wave = read_audio(Path(prompt), listener.hearing.rate)
        ids = listener.words.prompt_ids("completion", listener.prompt(decoding.instruction))
        if listener.limit is not None and (length := listener.positions(len(wave)) + len(ids)) >= listener.limit:
            raise UserError(f"{prompt}: it needs {length} of the model's {listener.limit} positions; cut it up")
        model.beams = decoding.beams or self.config.eval.beams
        return _transcribe(model, listener.utterance(0, listener.audio(wave), len(wave), ids, decoding.max_new_tokens))

    def preview(self, examples: Examples, split: Split, count: int) -> Iterator[RenderableType]:
        assert isinstance(examples, SpeechExamples)
        return preview(examples, self.text.tokenizer, count)

    @property
    def _exports_language(self) -> bool:
        settings = self.config.model
        return self._tunes_language or not settings.pretrained or settings.start_from is not None

    def exported_names(self, model: nn.Module) -> list[str]:
        assert isinstance(model, SpeechModel)
        language = self.text.exported_names(model.language) if self._exports_language else []
        others = [name for name in model.state_dict() if not name.startswith("language.")]
        return others + [f"language.{name}" for name in language]

    def export(self, model: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
        assert isinstance(model, SpeechModel)

        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}

        save_file(under("projector."), folder / projector.FILE)
        if model.encoder is not None:
            model.encoder.network.save_pretrained(folder / _ENCODER, state_dict=under("encoder.network."))
            self.listener.hearing.extractor.save_pretrained(folder / _ENCODER)
        if self._exports_language:
            self.text.export(model.language, under("language."), folder / _LANGUAGE_MODEL)
        write_notes(folder, self.config, self.notes())


def _check(config: Config) -> None:
    settings = config.model
    if settings.encoder is None:
        raise UserError(
            "model.encoder: required (a Whisper, WavLM, HuBERT or wav2vec2 model), unless model.name is Whisper"
        )
    refuse_changed(config, "data.language data.task", "a speech LLM, which takes data.instruction")
    if settings.lora is not None and _LANGUAGE_MODEL in settings.unfreeze:
        raise UserError("model.unfreeze: the language model is tuned with model.lora or in full, not both")
    if settings.lora is not None and not settings.pretrained:
        raise UserError("model.lora: it needs a pretrained language model")
    if settings.projector == "qformer" and settings.projector_stride != type(settings)().projector_stride:
        raise UserError("model.projector_stride: the qformer attends to every frame, and has none")
    if config.data.overlong == "truncate":
        raise UserError("data.overlong: truncate would part audio from its transcript; choose drop or error")


def _transcribe(model: nn.Module, utterance: Utterance) -> str:
    assert isinstance(model, SpeechModel)
    return model.generate([on_device(utterance, model)])[0]
