"""Fine-tuning Whisper itself, into a model that stock transformers loads."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import RenderableType
from rich.text import Text
from torch import Tensor, nn
from transformers import AutoModelForSpeechSeq2Seq, AutoTokenizer, GenerationConfig

from isotrain.config import Config, Split
from isotrain.data.audio import read_audio
from isotrain.data.examples import Draw, Examples
from isotrain.data.media import Media, naming
from isotrain.data.rows import BadRow
from isotrain.errors import UserError
from isotrain.hub import locate, locate_model
from isotrain.randomness.keys import derive
from isotrain.task import Rehearse, Sums
from isotrain.tasks.builtin import Decoding, on_device, refuse_changed
from isotrain.tasks.notes import read_notes, write_notes
from isotrain.tasks.probing import training_fault
from isotrain.tasks.speech.encoders import open_encoder
from isotrain.tasks.speech.frozen import FrozenEncoder
from isotrain.tasks.speech.preview import durations, heading
from isotrain.tasks.speech.recordings import list_recordings
from isotrain.tasks.speech.transcriber import Recordings, Transcriber
from isotrain.tasks.speech.whisper.examples import Scribe, WhisperExamples
from isotrain.tasks.speech.whisper.module import WhisperModule
from isotrain.tasks.text import exporting
from isotrain.tasks.text.architecture import configured
from isotrain.tasks.text.network import build_network
from isotrain.terminal import log, printable

_IDLE = "model.projector model.projector_stride model.projector_weights model.unfreeze model.pad_audio data.instruction"


class WhisperTask(Transcriber):
    decoding_options = ("max_new_tokens", "beams", "language", "task")
    # A clip counts 1,500 tokens, and each micro-batch costs two gradients of the large embedding.
    micro_batch_factor = 4

    def __init__(self, config: Config, exported: Path | None = None) -> None:
        super().__init__(config)
        if exported is not None:
            exporting.point_at(config, exported)
        settings = config.model
        refuse_changed(config, f"{_IDLE} model.pretrained", "Whisper itself")
        self.architecture, location = configured(settings), locate_model(settings)
        if config.data.overlong == "truncate" or (config.data.max_length or 0) > self.architecture.max_target_positions:
            raise UserError("data.overlong, data.max_length: a transcript must fit the decoder whole")
        if settings.lora is not None:
            from isotrain.tasks.text.lora import resolve_lora  # PEFT takes seconds to import

            settings.lora = resolve_lora(settings.lora, settings.commits)
        words = locate(settings.tokenizer, "model.tokenizer", settings.commits) if settings.tokenizer else location
        try:
            tokenizer = AutoTokenizer.from_pretrained(words.name, revision=words.commit, trust_remote_code=False)
            generation = GenerationConfig.from_pretrained(location.name, revision=location.commit)
            generation.no_timestamps_token_id  # noqa: B018
        except (OSError, ValueError, AttributeError) as error:
            problem = f"lacks Whisper's tokenizer or generation config ({location.explain(error)})"
            raise UserError(f"model.name: {settings.name} {problem}") from None
        hearing = open_encoder(location, stride=1, pad=True)
        self._freezes_encoder = any(fnmatchcase(".network.model.encoder.", f"*.{each}.*") for each in settings.freeze)
        as_stored = not settings.overrides and settings.start_from is None and exported is None
        frozen = FrozenEncoder(hearing, config) if self._freezes_encoder and as_stored else None
        self.scribe = Scribe(config, hearing, frozen, tokenizer, generation)
        # SpecAugment draws from NumPy, which the engine seeds by the sample if that is alone.
        self.max_samples = 1 if self.architecture.apply_spec_augment and frozen is None else None
        self._voices: Sequence[Sequence[str]] = [self._voice(None, None, "data.language, data.task")]
        self._adapted: Any = None
        if exported is not None and (notes := read_notes(exported)) is not None:
            self.recall(notes.learnt)

    def _voice(self, language: str | None, task: str | None, key: str) -> tuple[str, str]:
        try:
            return self.scribe.voice(language, task)
        except BadRow as error:
            raise UserError(f"{key}: {error}") from None

    def examples(self, split: Split) -> WhisperExamples | None:
        if (listing := list_recordings(self.config, split, self.scribe.hearing.rate, ["language", "task"])) is None:
            return None
        examples = WhisperExamples(listing, self.scribe, split)
        voices = "; ".join(f"{task} {language}" for language, task in sorted(examples.voices))
        log.info(
            f"data.{split}: Whisper is to {voices}. A row's language and task, or data.language and data.task, say so."
        )
        if split == "train":
            pairs = zip(examples.texts, examples.recordings, strict=True)
            self.scribe.tokens_per_second = max(len(text) / (each.seconds + 1) for text, each in pairs)
            self._voices = sorted(examples.voices)
        return examples

    def notes(self) -> dict[str, Any]:
        return {"tokens_per_second": self.scribe.tokens_per_second, "voices": self._voices}

    def recall(self, notes: Mapping[str, Any]) -> None:
        self.scribe.tokens_per_second, self._voices = notes["tokens_per_second"], notes["voices"]

    def _only(self, part: int) -> str | None:
        """The one language (0) or task (1) of the training data, if it has but one."""
        return values.pop() if len(values := {voice[part] for voice in self._voices}) == 1 else None

    def build(self, empty: bool = False) -> WhisperModule:
        settings = self.config.model
        network = build_network(self.architecture, settings, empty, AutoModelForSpeechSeq2Seq)
        network.model.encoder.embed_positions.requires_grad_(False)  # a fixed table, which loading leaves trainable
        # Frozen, it is held in 16 bits under mixed precision, and would make the residual stream so too.
        network.model.encoder.embed_positions.register_forward_hook(lambda _, __, positions: positions.float())
        network.generation_config = generation = copy.deepcopy(self.scribe.generation)
        network.config.forced_decoder_ids = generation.forced_decoder_ids = None
        generation._from_model_config = False  # or loading would make it anew, without Whisper's own settings
        if self.scribe.is_multilingual:
            generation.language, generation.task = self._only(0), self._only(1)
        if settings.lora is not None:
            from isotrain.tasks.text.lora import add_adapter

            excluded = r"model\.encoder\..*" if self._freezes_encoder else None
            self._adapted = add_adapter(network, settings.lora, settings.commits, [], self.config.seed, None, excluded)
        return WhisperModule(network, self.scribe.tokenizer, self.config.eval.beams)

    def skeleton(self) -> WhisperModule:
        model = self.build(empty=True)
        model.fast = self.config.runtime.fast_path
        self.max_samples = self.max_samples if model.fast else 1
        return model

    def prove(self, model: nn.Module, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> dict[str, Any]:
        assert isinstance(model, WhisperModule)
        reason = None if self.config.runtime.fast_path else "runtime.fast_path is false"
        for dtype in precisions if rehearse.will_train else []:
            reason = reason or training_fault(partial(self._probe, model, rehearse, dtype), dtype)
        model.fast = reason is None
        if model.fast:
            return {"path": "fast"}
        self.max_samples = 1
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
        batches = [slice(0, 2)] if fast else [slice(0, 1), slice(1, 2)]
        passes = [
            (self.scribe.batch(frames[some], texts[some], [])._replace(encoded=True), draws[some]) for some in batches
        ]
        return rehearse.gradients(passes, dtype, {})

    def flops(self, model: nn.Module, sizes: Sequence[int], weight: float) -> float:
        sizes_of, frames = self.architecture, self.scribe.hearing.frames(1)
        width, per_weight = sizes_of.d_model, 4 if self.config.model.lora else 6
        encoder = per_weight * width * (4 * width + 2 * sizes_of.encoder_ffn_dim) + 12 * width * frames
        per_frame = sizes_of.encoder_layers * encoder * (not self._freezes_encoder)
        per_frame += sizes_of.decoder_layers * per_weight * 2 * width**2
        decoder = per_weight * width * (6 * width + 2 * sizes_of.decoder_ffn_dim) + 12 * width * frames
        per_token = sizes_of.decoder_layers * decoder + per_weight * width * sizes_of.vocab_size
        return per_frame * frames * len(sizes) + per_token * weight

    def transcribe(self, model: nn.Module, examples: Recordings, index: int) -> str:
        assert isinstance(model, WhisperModule)
        return model.generate(on_device(examples.batch([Draw(index, 0)]), model))[0]

    def generate(self, model: nn.Module, prompt: str, decoding: Decoding, number: int) -> str:
        """A longer recording is cut into windows, wherever that falls."""
        assert isinstance(model, WhisperModule)
        scribe = self.scribe
        voice = self._voice(decoding.language or self._only(0), decoding.task or self._only(1), "--language, --task")
        with naming(Media(Path(prompt), "")):
            wave = read_audio(Path(prompt), scribe.hearing.rate)
        model.beams, seconds = decoding.beams or self.config.eval.beams, len(wave) / scribe.hearing.rate
        texts = [[*scribe.prefix(*voice), 0]]
        batches = (
            scribe.batch([mel], texts, [seconds], decoding.max_new_tokens) for mel in scribe.hearing.inputs(wave)
        )
        return " ".join(model.generate(on_device(batch, model))[0] for batch in batches)

    def preview(self, examples: Examples, split: Split, count: int) -> Iterator[RenderableType]:
        assert isinstance(examples, WhisperExamples)
        for index, (first, *labels) in enumerate(examples.texts[:count]):
            start, rest = (printable(self.scribe.tokenizer.decode(ids)) for ids in ([first], labels))
            yield from (heading(examples, index), Text.assemble(start, (f"⟦{rest}⟧", "green")))
        yield from durations(examples)

    def exported_names(self, model: nn.Module) -> list[str]:
        return exporting.exported_names(model, self._adapted)

    def export(self, model: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
        exporting.write_weights(model.network, self._adapted, weights, self.config, folder)
        self._write_companions(model.network, folder)

    def merge(self, folder: Path) -> None:
        self.build().float()
        exporting.write_model(network := exporting.merged(self._adapted), network.state_dict(), folder)
        self._write_companions(network, folder)

    def _write_companions(self, network: Any, folder: Path) -> None:
        exporting.write_companions(network, self.scribe.tokenizer, folder)
        self.scribe.hearing.extractor.save_pretrained(folder)
        write_notes(folder, self.config, self.notes())
