"""Whisper's examples: a window of audio, and the prefix and the transcript as tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from isotrain.config.sections import Split
from isotrain.data.examples import Draw
from isotrain.data.prefetch import prefetch_map
from isotrain.data.rows import BadRow
from isotrain.data.store import THREADS
from isotrain.errors import UserError, suggest
from isotrain.parallel.gpus import uses_gpu
from isotrain.tasks.speech.config import WhisperConfig
from isotrain.tasks.speech.encoders import AudioEncoderSpec
from isotrain.tasks.speech.frozen import FrozenAudioEncoder
from isotrain.tasks.speech.recording_examples import Recordings, drop_overlong, token_budget
from isotrain.tasks.speech.recordings import Recording, RecordingList
from isotrain.tasks.speech.whisper.module import WhisperBatch

_TIMESTAMP = re.compile(r"<\|(\d{1,4}\.\d{1,3})\|>")
_TICK_SECONDS = 0.02


class LanguageAndTask(NamedTuple):
    #: A code, such as `en`.
    language: str
    #: transcribe or translate.
    task: str


@dataclass
class WhisperProcessor:
    """How a clip and its words become Whisper's inputs."""

    config: WhisperConfig
    encoder_spec: AudioEncoderSpec
    #: None if the encoder runs in the module.
    frozen: FrozenAudioEncoder | None
    tokenizer: Any
    generation_config: Any
    tokens_per_second: float = 0.0
    #: Whether the model has learnt to write timestamps, and never to do without.
    with_timestamps: bool = False

    @property
    def is_multilingual(self) -> bool:
        return bool(getattr(self.generation_config, "is_multilingual", False))

    @property
    def position_limit(self) -> int:
        return self.encoder_spec.architecture.max_target_positions

    def language_and_task(self, language: str | None, task: str | None) -> LanguageAndTask:
        """These, or else the config's, or else English transcription."""
        known_languages = self.generation_config.lang_to_id if self.is_multilingual else ["<|en|>"]
        known_tasks = self.generation_config.task_to_id if self.is_multilingual else ["transcribe"]
        asked = (language or self.config.data.language or "en").strip().lower()
        code = TO_LANGUAGE_CODE.get(asked, asked.replace("_", "-").partition("-")[0])
        if f"<|{code}|>" not in known_languages:
            hint = suggest(asked, TO_LANGUAGE_CODE) if self.is_multilingual else ""
            raise BadRow(f"the model has no language {asked[:40]!r}{hint}")
        task = (task or self.config.data.task or "transcribe").strip().lower()
        if task not in known_tasks:
            raise BadRow(f"the model has no task {task[:40]!r}")
        return LanguageAndTask(code, task)

    @property
    def knows_timestamps(self) -> bool:
        """Their tokens follow the one that turns them off."""
        return self.encoder_spec.architecture.vocab_size > self.generation_config.no_timestamps_token_id + 1

    def prefix(self, language: str, task: str, with_timestamps: bool = False) -> list[int]:
        ids = self.generation_config
        chosen = [ids.lang_to_id[f"<|{language}|>"], ids.task_to_id[task]] if self.is_multilingual else []
        return [ids.decoder_start_token_id, *chosen, *([] if with_timestamps else [ids.no_timestamps_token_id])]

    def encode(self, transcript: str) -> list[int]:
        """Timestamps such as <|1.02|> become their tokens. Any other special token stays text."""
        pieces, ids, latest = _TIMESTAMP.split(transcript), [], 0
        if len(pieces) > 1 and pieces[0].strip():
            raise BadRow("a transcript with timestamps has to start with one")
        for number, piece in enumerate(pieces):
            if number % 2 == 0:
                if piece.strip() or len(pieces) == 1:
                    ids += self.tokenizer.encode(
                        piece, add_special_tokens=False, split_special_tokens=True, verbose=False
                    )
                continue
            token = self.generation_config.no_timestamps_token_id + 1 + round(float(piece) / _TICK_SECONDS)
            if not latest <= token < self.encoder_spec.architecture.vocab_size:
                raise BadRow(f"the timestamp <|{piece}|> is before the one that it follows, or beyond the model's last")
            ids.append(latest := token)
        return ids

    def spelled_out(self, ids: Sequence[int]) -> str:
        """With the special tokens and the timestamps."""
        first_timestamp, pieces = self.generation_config.no_timestamps_token_id + 1, []
        for is_timestamp, run in groupby(ids, key=lambda token: token >= first_timestamp):
            if is_timestamp:
                pieces += [f"<|{(token - first_timestamp) * _TICK_SECONDS:.2f}|>" for token in run]
            else:
                pieces.append(self.tokenizer.decode(list(run)))
        return "".join(pieces)

    def batch(
        self,
        audio: Sequence[Tensor],
        texts: Sequence[list[int]],
        seconds: Sequence[float],
        max_new_tokens: int | None = None,
    ) -> WhisperBatch:
        """Each text is a prefix, a transcript and its end. All but its first token are labels, as in stock training."""
        ids = pad_sequence([torch.tensor(text[:-1]) for text in texts], batch_first=True)
        prefix_length = 3 if self.is_multilingual else 1
        if not self.with_timestamps:  # decoding then goes on from the token that chooses the mode, or a first timestamp
            prefix_length += 1
        asked, room = max_new_tokens or self.config.eval.max_new_tokens, self.position_limit - prefix_length - 1
        return WhisperBatch(
            audio=torch.stack(list(audio)),
            encoded=self.frozen is not None,
            ids=ids,
            predictors=torch.cat([row * ids.shape[1] + torch.arange(len(text) - 1) for row, text in enumerate(texts)]),
            labels=torch.tensor([token for text in texts for token in text[1:]]),
            prefix_length=prefix_length,
            budgets=[min(room, asked or token_budget(self.tokens_per_second, each)) for each in seconds],
        )


class WhisperExamples(Recordings):
    def __init__(self, listing: RecordingList, processor: WhisperProcessor, split: Split) -> None:
        super().__init__(processor.config, processor.encoder_spec, processor.frozen, split)
        self._processor, settings = processor, processor.config.data
        self._window = processor.encoder_spec.frames(1)
        self.texts: list[list[int]] = []
        self.languages_and_tasks: set[LanguageAndTask] = set()
        self.all_have_timestamps = True
        kept: list[Recording] = []
        for recording in listing.recordings:
            try:
                wanted = processor.language_and_task(recording.options.get("language"), recording.options.get("task"))
                words = processor.encode(recording.transcript)
            except BadRow as error:
                listing.counts.skip_malformed(BadRow(f"{recording.media}: {error}"), settings.max_bad_rows)
                continue
            has_timestamps = _TIMESTAMP.search(recording.transcript) is not None
            if has_timestamps and self._augmenter is not None and self._augmenter.changes_speed:
                raise UserError(
                    f"data.augment.speeds: another speed would make the timestamps of {recording.media} wrong"
                )
            text = [*processor.prefix(*wanted, has_timestamps), *words, processor.tokenizer.eos_token_id]
            if (reason := self._why_too_long(recording, text)) is not None:
                drop_overlong(recording, reason, reason, processor.config, listing.counts)
                continue
            if has_timestamps:  # error rates are of the words alone
                recording = replace(recording, transcript=" ".join(_TIMESTAMP.sub(" ", recording.transcript).split()))
            self.all_have_timestamps &= has_timestamps
            kept.append(recording)
            self.texts.append(text)
            self.languages_and_tasks.add(wanted)
        self.keep(kept, listing, advice="cut the recordings up")

    def _why_too_long(self, recording: Recording, text: list[int]) -> str | None:
        processor = self._processor
        if processor.encoder_spec.frames(self.samples(recording)) > self._window:
            return "longer than the encoder's window"
        if len(text) - 1 > (processor.config.data.max_length or processor.position_limit):
            return "transcript too long for the decoder"
        return None

    @cached_property
    def digest(self) -> str:
        return self.digest_with_noise(self.fingerprints(), self.texts)

    def size(self, draw: Draw) -> int:
        return self._window + len(self.texts[draw.index]) - 1

    def weight(self, draw: Draw) -> float:
        return len(self.texts[draw.index]) - 1

    def batch(self, draws: Sequence[Draw]) -> WhisperBatch:
        numbers = [draw.index for draw in draws]
        # One thread can't decode clips and make their mels as fast as a GPU trains. A CPU has no cores to spare.
        if self._features is None and uses_gpu(self._processor.config.runtime):
            return self._batch(numbers, list(prefetch_map(self._window_of, draws, THREADS)))
        return self._batch(numbers, list(map(self._window_of, draws)))

    def sketch(self, draws: Sequence[Draw]) -> WhisperBatch:
        sizes = self._processor.encoder_spec.architecture
        shape = (sizes.num_mel_bins, 2 * self._window) if self._frozen is None else (self._window, sizes.d_model)
        return self._batch([draw.index for draw in draws], [torch.zeros(shape)] * len(draws))

    def _window_of(self, draw: Draw) -> Tensor:
        return self.audio(draw)[0]

    def _batch(self, numbers: list[int], audio: list[Tensor]) -> WhisperBatch:
        recordings = [self.recordings[number] for number in numbers]
        texts = [self.texts[number] for number in numbers]
        batch = self._processor.batch(audio, texts, [each.seconds for each in recordings])
        return batch._replace(numbers=numbers, references=[each.transcript for each in recordings])
