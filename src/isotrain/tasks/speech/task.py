"""Teaching a causal language model to transcribe, through an audio encoder and a projector."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from safetensors.torch import save_file
from torch import Tensor, nn

from isotrain.config.sections import Split
from isotrain.data.examples import Draw
from isotrain.data.feed import to_device
from isotrain.data.inputs import InputFormat, Request
from isotrain.data.rows import BadRow
from isotrain.errors import UserError
from isotrain.hub.export import holds_adapter, settings_for_export, under
from isotrain.hub.weight_files import WeightFiles
from isotrain.lm.packed_task import PackedTask
from isotrain.lm.spec import CausalLMSpec
from isotrain.lm.tokenizing import RowTokenizer
from isotrain.tasks.speech import projector
from isotrain.tasks.speech.config import SpeechLLMConfig
from isotrain.tasks.speech.encoders import TrainedEncoder, open_encoder
from isotrain.tasks.speech.examples import SpeechExamples, SpeechProcessor
from isotrain.tasks.speech.frozen import FrozenAudioEncoder
from isotrain.tasks.speech.module import SpeechModel, Utterance
from isotrain.tasks.speech.preview import preview
from isotrain.tasks.speech.recordings import list_recordings, recordings_to_transcribe
from isotrain.tasks.speech.transcription import CLIPS_AT_ONCE, CLIPS_IN_MEMORY, TranscriptionTask, excerpt_of
from isotrain.weights.units import repeated_layers

# An export's subfolders.
_ENCODER, _LANGUAGE_MODEL = "encoder", "language_model"


class SpeechLLMTask(
    TranscriptionTask[SpeechLLMConfig, SpeechModel, SpeechExamples],
    PackedTask[SpeechLLMConfig, SpeechModel, SpeechExamples],
):
    config_class = SpeechLLMConfig
    evaluation_cost = 3

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        model, data = self.config.model, self.config.data
        if data.train is None:
            raise UserError("data.train: required")
        self.language = CausalLMSpec(model, self.hub, self.config.seed)
        self.wants_fast_path = self.config.runtime.fast_path
        self.longest_sample = self.language.max_length(data.max_length)
        self.config = self.config.replace(
            model=self.language.settings, data=data.replace(max_length=self.longest_sample)
        )

        stride = 1 if model.projector == "qformer" else model.projector_stride
        encoder_spec = open_encoder(self.hub.locate(str(model.encoder), "model.encoder"), stride, model.pad_audio)
        frozen = None if "encoder" in model.unfreeze else FrozenAudioEncoder(encoder_spec, self.config)
        row_tokenizer = RowTokenizer(self.language.tokenizer, self.language.vocabulary)
        self.processor = SpeechProcessor(self.config, encoder_spec, frozen, row_tokenizer, self.language.position_limit)

    @classmethod
    def describe(cls) -> str:
        return "a speech LLM"

    def examples(self, split: Split) -> SpeechExamples | None:
        listing = list_recordings(self.config, split, self.processor.encoder_spec.rate, ["instruction"])
        if listing is None:
            return None
        examples = SpeechExamples(listing, self.processor, split)
        if split == "train":
            target_counts = [int(text.targets.sum()) for text in examples.texts]
            self.processor.tokens_per_second = examples.tokens_per_second(target_counts)
        return examples

    def notes(self) -> dict[str, Any]:
        return {"tokens_per_second": self.processor.tokens_per_second, **self.language.notes()}

    def resume_notes(self, notes: Mapping[str, Any]) -> None:
        self.language.restore_notes(notes)

    def restore_notes(self, notes: Mapping[str, Any]) -> None:
        self.processor.tokens_per_second = notes["tokens_per_second"]
        self.language.restore_notes(notes)

    @property
    def _tunes_language_model(self) -> bool:
        return self.config.model.lora is not None or "language_model" in self.config.model.unfreeze

    def build(self) -> SpeechModel:
        language, spec = self.language.build(), self.processor.encoder_spec
        if not self._tunes_language_model:
            language.requires_grad_(False)
        encoder = TrainedEncoder(spec, spec.load()) if self.processor.frozen is None else None
        width = language.network.get_input_embeddings().weight.shape[1]
        bridge = projector.make_projector(self.config.model, spec.width, width, self.config.seed)
        return SpeechModel(encoder, bridge, language, self.language.decode)

    def blocks(self, model: SpeechModel) -> dict[str, nn.Module]:
        blocks = dict(repeated_layers(model.language, "language."))
        return blocks if model.encoder is None else {**blocks, "encoder": model.encoder}

    def transcribe(self, model: SpeechModel, examples: SpeechExamples, index: int) -> str:
        utterance = to_device(examples.utterance(Draw(index, 0)), self.device)
        return model.generate([utterance], self.config.eval.beams)[0]

    def generate(
        self,
        model: SpeechModel,
        prompt: str,
        index: int,
        *,
        max_new_tokens: int | None = None,
        beams: int | None = None,
        instruction: str | None = None,
    ) -> str:
        """`prompt` is an audio file."""
        options = {"max_new_tokens": max_new_tokens, "beams": beams, "instruction": instruction}
        return self._transcribe(model, [Request(prompt, options)])[0]

    def generate_batch(self, model: SpeechModel, requests: Sequence[Request]) -> list[Any]:
        if type(self).generate is not SpeechLLMTask.generate:
            return super().generate_batch(model, requests)
        return self._transcribe(model, requests)

    def input_format(self) -> InputFormat:
        return recordings_to_transcribe(["instruction"], self._check_fits)

    def _check_fits(self, request: Request, seconds: float) -> None:
        processor = self.processor
        prompt = processor.prompt_ids(request.options.get("instruction"))
        length = processor.positions(round(seconds * processor.encoder_spec.rate)) + len(prompt)
        if (limit := processor.position_limit) is not None and length >= limit:
            raise BadRow(f"{excerpt_of(request).media}: it needs {length} of the model's {limit} positions; cut it up")

    def output_ids(self, text: str) -> list[int]:
        return self.language.tokenizer(text, add_special_tokens=False).input_ids

    def _transcribe(self, model: SpeechModel, requests: Sequence[Request]) -> list[str]:
        beams, transcripts = requests[0].options.get("beams") or self.config.eval.beams, []
        at_once = CLIPS_IN_MEMORY if beams == 1 and model.language.fast else CLIPS_AT_ONCE
        for start in range(0, len(requests), at_once):
            utterances = list(map(self._utterance, requests[start : start + at_once]))
            transcripts += model.generate(to_device(utterances, self.device), beams)
        return transcripts

    def _utterance(self, request: Request) -> Utterance:
        processor, excerpt, options = self.processor, excerpt_of(request), request.options
        wave, ids = excerpt.wave(processor.encoder_spec.rate), processor.prompt_ids(options.get("instruction"))
        self._check_fits(request, len(wave) / processor.encoder_spec.rate)
        return processor.utterance(0, processor.audio(wave), len(wave), ids, options.get("max_new_tokens"))

    def preview(self, examples: SpeechExamples, split: Split, count: int) -> Iterable[RenderableType]:
        return preview(examples, self.language.tokenizer, count)

    @property
    def _exports_language_model(self) -> bool:
        settings = self.config.model
        return self._tunes_language_model or not settings.pretrained or settings.start_from is not None

    def exported_names(self, model: SpeechModel) -> list[str]:
        names = [name for name in model.state_dict() if not name.startswith("language.")]
        if self._exports_language_model:
            names += model.language.exporter.exported_names("language.network.")
        return names

    def export(self, model: SpeechModel, weights: dict[str, Tensor], folder: Path) -> None:
        save_file(under("projector.", weights), folder / projector.FILE)
        if model.encoder is not None:
            model.encoder.network.save_pretrained(folder / _ENCODER, state_dict=under("encoder.network.", weights))
            self.processor.encoder_spec.extractor.save_pretrained(folder / _ENCODER)
        if self._exports_language_model:
            final_folder = Path(self.config.output).expanduser().absolute() / "model" / _LANGUAGE_MODEL
            self.language.export(model.language, under("language.", weights), folder / _LANGUAGE_MODEL, final_folder)

    def weight_files(self, model: SpeechModel) -> WeightFiles | None:
        return model.language.exporter.weight_files("language.network.", Path(_LANGUAGE_MODEL))

    @classmethod
    def config_for_export(cls, config: SpeechLLMConfig, folder: Path) -> SpeechLLMConfig:
        model = config.model.replace(projector_weights=str(folder), unfreeze=[], freeze=[])
        if (folder / _ENCODER).is_dir():
            model = model.replace(encoder=str(folder / _ENCODER))
        if (folder / _LANGUAGE_MODEL).is_dir():
            model = settings_for_export(model, folder / _LANGUAGE_MODEL)
        return config.replace(model=model)

    def read_export(self, folder: Path) -> dict[str, Tensor]:
        return {}

    def merge(self, exported: Path, folder: Path) -> None:
        if holds_adapter(exported / _LANGUAGE_MODEL):
            raise UserError(f"--merge: only for text runs; PEFT can merge the adapter in {_LANGUAGE_MODEL}")
        super().merge(exported, folder)
