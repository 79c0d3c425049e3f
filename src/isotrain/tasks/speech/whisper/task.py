"""Fine-tuning Whisper itself, into a model that stock transformers loads."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import RenderableType
from rich.text import Text
from torch import Tensor
from transformers import AutoModelForSpeechSeq2Seq, AutoTokenizer, GenerationConfig

from isotrain.config.sections import Split
from isotrain.data.audio import Wave
from isotrain.data.examples import Draw
from isotrain.data.feed import to_device
from isotrain.data.inputs import InputFormat, Request
from isotrain.data.rows import BadRow
from isotrain.errors import UserError
from isotrain.hub.architecture import load_architecture
from isotrain.hub.export import holds_adapter, settings_for_export, under
from isotrain.hub.location import Location
from isotrain.hub.network import build_network
from isotrain.probing import training_fault
from isotrain.randomness.keys import derive
from isotrain.task import Rehearse, Sums
from isotrain.tasks.speech.config import WhisperConfig
from isotrain.tasks.speech.encoders import open_encoder
from isotrain.tasks.speech.frozen import FrozenAudioEncoder
from isotrain.tasks.speech.preview import durations, heading
from isotrain.tasks.speech.recordings import list_recordings, recordings_to_transcribe
from isotrain.tasks.speech.transcription import CLIPS_AT_ONCE, CLIPS_IN_MEMORY, TranscriptionTask, excerpt_of
from isotrain.tasks.speech.whisper.examples import LanguageAndTask, WhisperExamples, WhisperProcessor
from isotrain.tasks.speech.whisper.module import WhisperModule
from isotrain.terminal import log, printable
from isotrain.weights.patterns import name_matches
from isotrain.weights.submodel import call_in_root


class WhisperTask(TranscriptionTask[WhisperConfig, WhisperModule, WhisperExamples]):
    config_class = WhisperConfig
    # A clip counts 1,500 tokens, and each micro-batch costs two gradients of the large embedding.
    micro_batch_factor = 4

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        model, data = self.config.model, self.config.data
        self.architecture, location = load_architecture(model, self.hub), self.hub.locate_model(model)
        if data.overlong == "truncate" or (data.max_length or 0) > self.architecture.max_target_positions:
            raise UserError(
                "data.overlong, data.max_length: Whisper can't truncate a transcript, or take one that is longer than "
                "its decoder's positions; leave these keys out"
            )
        if model.lora is not None:
            from isotrain.hub.lora import resolve_lora  # PEFT takes seconds to import

            self.config = self.config.replace(model=model.replace(lora=resolve_lora(model.lora, self.hub)))
        tokenizer, generation_config = self._load_companions(location)
        encoder_spec = open_encoder(location, stride=1, pad=True)
        self._freezes_encoder = any(name_matches("network.model.encoder", pattern) for pattern in model.freeze)
        # The encoder's output can be cached only if it is the one in the model's files.
        is_as_stored = not model.overrides and model.start_from is None
        frozen = FrozenAudioEncoder(encoder_spec, self.config) if self._freezes_encoder and is_as_stored else None
        self.processor = WhisperProcessor(self.config, encoder_spec, frozen, tokenizer, generation_config)
        # SpecAugment draws from NumPy, which the engine seeds by the sample if that is alone.
        self.max_samples = 1 if self.architecture.apply_spec_augment and frozen is None else None
        self._trained_on = [self._language_and_task(None, None, "data.language, data.task")]

    @classmethod
    def describe(cls) -> str:
        return "Whisper itself"

    def _load_companions(self, location: Location) -> tuple[Any, Any]:
        model = self.config.model
        source = self.hub.locate(model.tokenizer, "model.tokenizer") if model.tokenizer else location
        try:
            tokenizer = AutoTokenizer.from_pretrained(source.name, revision=source.commit, trust_remote_code=False)
            generation_config = GenerationConfig.from_pretrained(location.name, revision=location.commit)
            generation_config.no_timestamps_token_id  # noqa: B018 (only Whisper's own has it)
        except (OSError, ValueError, AttributeError) as error:
            problem = f"lacks Whisper's tokenizer or generation config ({location.explain(error)})"
            raise UserError(f"model.name: {model.name} {problem}") from None
        return tokenizer, generation_config

    def _language_and_task(self, language: str | None, task: str | None, key: str) -> LanguageAndTask:
        try:
            return self.processor.language_and_task(language, task)
        except BadRow as error:
            raise UserError(f"{key}: {error}") from None

    def examples(self, split: Split) -> WhisperExamples | None:
        listing = list_recordings(self.config, split, self.processor.encoder_spec.rate, ["language", "task"])
        if listing is None:
            return None
        examples = WhisperExamples(listing, self.processor, split)
        found = sorted(examples.languages_and_tasks)
        jobs = "; ".join(f"{task} {language}" for language, task in found)
        log.info(
            f"data.{split}: Whisper is to {jobs}. "
            "To change that, set data.language and data.task, or each row's language and task."
        )
        if split == "train":
            self.processor.tokens_per_second = examples.tokens_per_second(list(map(len, examples.texts)))
            self._trained_on, self.processor.with_timestamps = found, examples.all_have_timestamps
        return examples

    def notes(self) -> dict[str, Any]:
        processor = self.processor
        return {
            "tokens_per_second": processor.tokens_per_second,
            "voices": self._trained_on,
            "timestamps": processor.with_timestamps,
        }

    def restore_notes(self, notes: Mapping[str, Any]) -> None:
        self.processor.tokens_per_second = notes["tokens_per_second"]
        self.processor.with_timestamps = notes.get("timestamps", False)
        self._trained_on = [LanguageAndTask(*each) for each in notes["voices"]]

    @property
    def _sole_language(self) -> str | None:
        return _sole({each.language for each in self._trained_on})

    @property
    def _sole_task(self) -> str | None:
        return _sole({each.task for each in self._trained_on})

    def build(self) -> WhisperModule:
        settings, peft_model = self.config.model, None
        network = build_network(AutoModelForSpeechSeq2Seq, self.architecture, settings, self.hub, "model.name")
        network.model.encoder.embed_positions.requires_grad_(False)  # a fixed table, which loading leaves trainable
        # Frozen, it is held in 16 bits under mixed precision, and would make the residual stream so too.
        network.model.encoder.embed_positions.register_forward_hook(lambda _, __, positions: positions.float())
        network.generation_config = generation = copy.deepcopy(self.processor.generation_config)
        network.config.forced_decoder_ids = generation.forced_decoder_ids = None
        generation._from_model_config = False  # or loading would make it anew, without Whisper's own settings
        if self.processor.is_multilingual:
            generation.language, generation.task = self._sole_language, self._sole_task
        if self.processor.with_timestamps:
            generation.return_timestamps = True
        if settings.lora is not None:
            from isotrain.hub.lora import add_adapter

            excluded = r"model\.encoder\..*" if self._freezes_encoder else None
            peft_model = add_adapter(network, settings.lora, self.hub, self.config.seed, excluded=excluded)
        return WhisperModule(network, peft_model, self.processor.tokenizer)

    def skeleton(self) -> WhisperModule:
        model = super().skeleton()
        model.fast = self.config.runtime.fast_path
        return model

    def samples_per_pass(self, model: WhisperModule) -> int | None:
        return self.max_samples if model.fast else 1

    def prove(self, model: WhisperModule, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> dict[str, Any]:
        reason = None if self.config.runtime.fast_path else "runtime.fast_path is false"
        if rehearse.will_train:
            for dtype in precisions:
                reason = reason or training_fault(partial(self._probe, model, rehearse, dtype), dtype)
        model.fast = reason is None
        if model.fast:
            return {"path": "fast"}
        log.info(f"Plain path: the stock forward pass, one sample at a time, because {reason}.")
        return {"path": "plain", "path_reason": reason}

    def _probe(self, model: WhisperModule, rehearse: Rehearse, dtype: torch.dtype, attempt: int, fast: bool) -> Sums:
        """Two transcripts of random tokens, after a few random frames. The encoder is the stock one on both paths."""
        sizes, generator = self.architecture, torch.Generator().manual_seed(attempt)
        frames = [torch.randn(8, sizes.d_model, generator=generator) for _ in range(2)]
        lengths = [min(length, sizes.max_target_positions) for length in (13, 7)]
        texts = [torch.randint(sizes.vocab_size, [length], generator=generator).tolist() for length in lengths]
        draws = [Draw(index, derive("probe", index)) for index in range(2)]
        model.fast = fast
        passes = []
        for members in [slice(0, 2)] if fast else [slice(0, 1), slice(1, 2)]:
            batch = self.processor.batch(frames[members], texts[members], seconds=[])
            passes.append((batch._replace(encoded=True), draws[members]))
        return rehearse.gradients(passes, dtype, {})

    def flops(self, model: WhisperModule, sizes: Sequence[int], weight: float) -> float:
        layers, frames = self.architecture, self.processor.encoder_spec.frames(1)
        width, per_weight = layers.d_model, 4 if self.config.model.lora else 6
        attention = 12 * width * frames
        per_frame = layers.decoder_layers * per_weight * 2 * width**2  # the keys and values of cross-attention
        if not self._freezes_encoder:
            encoder_layer = per_weight * width * (4 * width + 2 * layers.encoder_ffn_dim) + attention
            per_frame += layers.encoder_layers * encoder_layer
        decoder_layer = per_weight * width * (6 * width + 2 * layers.decoder_ffn_dim) + attention
        per_token = layers.decoder_layers * decoder_layer + per_weight * width * layers.vocab_size
        return per_frame * frames * len(sizes) + per_token * weight

    def transcribe(self, model: WhisperModule, examples: WhisperExamples, index: int) -> str:
        return model.generate(to_device(examples.batch([Draw(index, 0)]), self.device), self.config.eval.beams)[0]

    def generate(
        self,
        model: WhisperModule,
        prompt: str,
        index: int,
        *,
        max_new_tokens: int | None = None,
        beams: int | None = None,
        language: str | None = None,
        task: str | None = None,
    ) -> str:
        """`prompt` is an audio file. One that is longer than a window is decoded by its timestamps."""
        options = {"max_new_tokens": max_new_tokens, "beams": beams, "language": language, "task": task}
        return self._transcribe(model, [Request(prompt, options)])[0]

    def generate_batch(self, model: WhisperModule, requests: Sequence[Request]) -> list[Any]:
        if type(self).generate is not WhisperTask.generate:
            return super().generate_batch(model, requests)
        transcripts = []
        for start in range(0, len(requests), CLIPS_IN_MEMORY):
            transcripts += self._transcribe(model, requests[start : start + CLIPS_IN_MEMORY])
        return transcripts

    def input_format(self) -> InputFormat:
        return recordings_to_transcribe(["language", "task"], lambda request, _: self._wanted_for(request))

    def _wanted_for(self, request: Request) -> LanguageAndTask:
        language, task = request.options.get("language"), request.options.get("task")
        return self.processor.language_and_task(language or self._sole_language, task or self._sole_task)

    def output_ids(self, text: str) -> list[int]:
        return self.processor.tokenizer.encode(text, add_special_tokens=False)

    def _transcribe(self, model: WhisperModule, requests: Sequence[Request]) -> list[str]:
        processor, spec, options = self.processor, self.processor.encoder_spec, requests[0].options
        beams, limit = options.get("beams") or self.config.eval.beams, options.get("max_new_tokens")
        pieces: list[list[str]] = [[] for _ in requests]
        windows: list[tuple[int, Tensor, list[int], float]] = []
        for number, request in enumerate(requests):
            try:
                wanted = self._wanted_for(request)
            except BadRow as error:
                raise UserError(f"--language, --task: {error}") from None
            wave = excerpt_of(request).wave(spec.rate)
            if len(wave) > spec.extractor.n_samples and processor.knows_timestamps:
                pieces[number].append(self._transcribe_long(model, wave, wanted, beams, limit))
                continue
            text = [*processor.prefix(*wanted, processor.with_timestamps), 0]
            windows += [(number, mel, text, len(wave) / spec.rate) for mel in spec.inputs(wave)]
        for start in range(0, len(windows), CLIPS_AT_ONCE):
            numbers, mels, texts, seconds = zip(*windows[start : start + CLIPS_AT_ONCE], strict=True)
            batch = processor.batch(mels, texts, seconds, limit)._replace(encoded=False)
            for number, transcript in zip(numbers, model.generate(to_device(batch, self.device), beams), strict=True):
                pieces[number].append(transcript)
        return list(map(" ".join, pieces))

    def _transcribe_long(
        self, model: WhisperModule, wave: Wave, wanted: LanguageAndTask, beams: int, limit: int | None
    ) -> str:
        spec = self.processor.encoder_spec
        mel = spec.extractor(wave, sampling_rate=spec.rate, truncation=False, padding="longest", return_tensors="pt")
        options = wanted._asdict() if self.processor.is_multilingual else {}
        transcribe = partial(model.transcribe_long, **options)
        return call_in_root(model, transcribe, mel["input_features"].to(self.device), beams, limit)

    def preview(self, examples: WhisperExamples, split: Split, count: int) -> Iterable[RenderableType]:
        for index, (first, *labels) in enumerate(examples.texts[:count]):
            start, rest = (printable(self.processor.spelled_out(ids)) for ids in ([first], labels))
            yield from (heading(examples, index), Text.assemble(start, (f"⟦{rest}⟧", "green")))
        yield from durations(examples)

    def exported_names(self, model: WhisperModule) -> list[str]:
        return model.exporter.exported_names("network.")

    def export(self, model: WhisperModule, weights: dict[str, Tensor], folder: Path) -> None:
        model.exporter.write(under("network.", weights), folder, base=self.hub.locate_model(self.config.model))
        self._write_companions(model, folder)

    def merge(self, exported: Path, folder: Path) -> None:
        if not holds_adapter(exported):
            super().merge(exported, folder)
        model = self.build()
        model.exporter.write_merged(folder, quantized=self.config.model.quantize is not None)
        self._write_companions(model, folder)

    def _write_companions(self, model: WhisperModule, folder: Path) -> None:
        settings = self.config.model
        base = self.hub.locate_model(settings)
        vocabulary = self.hub.locate(settings.tokenizer, "model.tokenizer") if settings.tokenizer else base
        self.processor.encoder_spec.extractor.save_pretrained(folder)
        model.exporter.write_companions(self.processor.tokenizer, folder, None, vocabulary)

    @classmethod
    def config_for_export(cls, config: WhisperConfig, folder: Path) -> WhisperConfig:
        # With nothing frozen, the encoder that runs is the module's own, which has the exported weights.
        return config.replace(model=settings_for_export(config.model, folder).replace(freeze=[]))

    def read_export(self, folder: Path) -> dict[str, Tensor]:
        return {}


def _sole(values: set[str]) -> str | None:
    return values.pop() if len(values) == 1 else None
