"""Whisper's examples: a window of audio, and the prefix and the transcript as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from isotrain.config import Config, Split
from isotrain.data.cache import content_key
from isotrain.data.examples import Draw, Needs
from isotrain.data.features import FeatureCache
from isotrain.data.feed import ahead
from isotrain.data.rows import BadRow
from isotrain.data.store import THREADS, Features
from isotrain.errors import UserError, suggest
from isotrain.parallel.world import uses_gpu
from isotrain.tasks.speech.encoders import Hearing
from isotrain.tasks.speech.frozen import FrozenEncoder
from isotrain.tasks.speech.recordings import Listing, Recording
from isotrain.tasks.speech.transcriber import Recordings, token_budget
from isotrain.tasks.speech.whisper.module import WhisperBatch


@dataclass
class Scribe:
    """How a clip and its words become Whisper's inputs."""

    config: Config
    hearing: Hearing
    #: None if the encoder runs in the module.
    frozen: FrozenEncoder | None
    tokenizer: Any
    generation: Any
    tokens_per_second: float = 0.0

    @property
    def is_multilingual(self) -> bool:
        return bool(getattr(self.generation, "is_multilingual", False))

    def voice(self, language: str | None, task: str | None) -> tuple[str, str]:
        """The language's code and the task: these, or the config's, or English transcription."""
        asked = (language or self.config.data.language or "en").strip().lower()
        code = TO_LANGUAGE_CODE.get(asked, asked.replace("_", "-").partition("-")[0])
        if f"<|{code}|>" not in (self.generation.lang_to_id if self.is_multilingual else ["<|en|>"]):
            raise BadRow(
                f"the model has no language {asked[:40]!r}{suggest(asked, TO_LANGUAGE_CODE) * self.is_multilingual}"
            )
        task = (task or self.config.data.task or "transcribe").strip().lower()
        if task not in (self.generation.task_to_id if self.is_multilingual else ["transcribe"]):
            raise BadRow(f"the model has no task {task[:40]!r}")
        return code, task

    def prefix(self, language: str, task: str) -> list[int]:
        ids = self.generation
        chosen = [ids.lang_to_id[f"<|{language}|>"], ids.task_to_id[task]] if self.is_multilingual else []
        return [ids.decoder_start_token_id, *chosen, ids.no_timestamps_token_id]

    def batch(
        self,
        audio: Sequence[Tensor],
        texts: Sequence[list[int]],
        seconds: Sequence[float],
        max_new_tokens: int | None = None,
    ) -> WhisperBatch:
        """Each text is a prefix, a transcript and its end. All but its first token are labels, as in stock training."""
        ids, prefix = (
            pad_sequence([torch.tensor(text[:-1]) for text in texts], batch_first=True),
            2 + 2 * self.is_multilingual,
        )
        predictors = torch.cat([row * ids.shape[1] + torch.arange(len(text) - 1) for row, text in enumerate(texts)])
        labels, room = torch.tensor([token for text in texts for token in text[1:]]), self.limit - prefix - 1
        most = max_new_tokens or self.config.eval.max_new_tokens
        budgets = [min(room, most or token_budget(self.tokens_per_second, s)) for s in seconds]
        return WhisperBatch(torch.stack(list(audio)), self.frozen is not None, ids, predictors, labels, prefix, budgets)

    @property
    def limit(self) -> int:
        return self.hearing.architecture.max_target_positions


class WhisperExamples(Recordings):
    def __init__(self, listing: Listing, scribe: Scribe, split: Split) -> None:
        self._scribe, settings, counts = scribe, scribe.config.data, listing.counts
        self.window, kept = scribe.hearing.frames(1), list[Recording]()
        self.texts: list[list[int]] = []
        self.voices: set[tuple[str, str]] = set()
        self._cache: FeatureCache | None = None
        self._features: Features | None = None
        for recording in listing.recordings:
            try:
                voice = scribe.voice(recording.options.get("language"), recording.options.get("task"))
            except BadRow as error:
                counts.skip_malformed(BadRow(f"{recording.media}: {error}"), settings.max_bad_rows)
                continue
            words = scribe.tokenizer(
                recording.transcript, add_special_tokens=False, split_special_tokens=True, verbose=False
            )
            text = [*scribe.prefix(*voice), *words["input_ids"], scribe.tokenizer.eos_token_id]
            too_long = {
                "longer than the encoder's window": scribe.hearing.frames(recording.samples) > self.window,
                "transcript too long for the decoder": len(text) - 1 > (settings.max_length or scribe.limit),
            }
            if (reason := next(filter(too_long.get, too_long), None)) is None:
                kept.append(recording)
                self.texts.append(text)
                self.voices.add(voice)
            elif settings.overlong == "error":
                raise UserError(f"{recording.media}: {reason}")
            else:
                counts.dropped[reason] += 1
        super().__init__(kept, listing, f"data.{split}", "cut the recordings up")

    def frozen_features(self) -> FeatureCache | None:
        if self._cache is None and self._scribe.frozen is not None:
            self._cache = self._scribe.frozen.feature_cache(self.recordings, self._key)
        return self._cache

    def needs(self) -> Needs:
        frozen, cache = self._scribe.frozen, self.frozen_features()
        return Needs() if frozen is None or cache is None else frozen.needs(self.recordings, cache)

    def prepare(self) -> None:
        frozen, cache = self._scribe.frozen, self.frozen_features()
        if frozen is not None and cache is not None:
            self._features = frozen.prepare(cache)

    @cached_property
    def digest(self) -> str:
        return content_key(self.fingerprints(), self.texts)

    def size(self, draw: Draw) -> int:
        return self.window + len(self.texts[draw.index]) - 1

    def weight(self, draw: Draw) -> float:
        return len(self.texts[draw.index]) - 1

    def batch(self, draws: Sequence[Draw]) -> WhisperBatch:
        numbers = [draw.index for draw in draws]
        # One thread can't decode clips and make their mels as fast as a GPU trains. A CPU has no cores to spare.
        if self._features is None and uses_gpu(self._scribe.config):
            return self._batch(draws, list(ahead(self._audio, numbers, THREADS)))
        return self._batch(draws, list(map(self._audio, numbers)))

    def sketch(self, draws: Sequence[Draw]) -> WhisperBatch:
        sizes = self._scribe.hearing.architecture
        shape = (sizes.num_mel_bins, 2 * self.window) if self._scribe.frozen is None else (self.window, sizes.d_model)
        return self._batch(draws, [torch.zeros(shape)] * len(draws))

    def _audio(self, index: int) -> Tensor:
        if self._features is not None:
            return self._features.tensor(index)
        wave, frozen = self.recordings[index].wave(), self._scribe.frozen
        return self._scribe.hearing.inputs(wave)[0] if frozen is None else frozen.encode(wave)

    def _batch(self, draws: Sequence[Draw], audio: list[Tensor]) -> WhisperBatch:
        numbers = [draw.index for draw in draws]
        batch = self._scribe.batch(
            audio, [self.texts[n] for n in numbers], [self.recordings[n].seconds for n in numbers]
        )
        return batch._replace(numbers=numbers, references=[self.recordings[n].transcript for n in numbers])
