"""The speech LLM's examples: audio positions, then the instruction and the transcript as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from isotrain.caching import content_key
from isotrain.config.sections import Split
from isotrain.data.audio import Wave
from isotrain.data.examples import Draw
from isotrain.lm.batch import Tokens, pack
from isotrain.lm.tokenizing import RowTokenizer
from isotrain.tasks.speech.config import SpeechLLMConfig
from isotrain.tasks.speech.encoders import AudioEncoderSpec
from isotrain.tasks.speech.frozen import FrozenAudioEncoder
from isotrain.tasks.speech.module import SpeechBatch, Utterance
from isotrain.tasks.speech.recording_examples import Recordings, drop_overlong, token_budget
from isotrain.tasks.speech.recordings import Recording, RecordingList

_QFORMER_QUERIES = 64


@dataclass
class SpeechProcessor:
    """How a clip and an instruction become the start of a sample."""

    config: SpeechLLMConfig
    encoder_spec: AudioEncoderSpec
    #: None if the encoder trains.
    frozen: FrozenAudioEncoder | None
    row_tokenizer: RowTokenizer
    position_limit: int | None
    tokens_per_second: float = 0.0

    def prompt(self, instruction: str | None) -> str:
        return f"USER: {instruction or self.config.data.instruction}\n ASSISTANT:"

    def prompt_ids(self, instruction: str | None) -> list[int]:
        return self.row_tokenizer.prompt_ids("completion", self.prompt(instruction))

    def positions(self, samples: int) -> int:
        """How many of the language model's positions a clip of this many audio samples takes."""
        if self.config.model.projector == "qformer":
            return _QFORMER_QUERIES
        return self.encoder_spec.frames(samples) // self.encoder_spec.stride

    def audio(self, wave: Wave) -> list[Tensor]:
        return self.encoder_spec.inputs(wave) if self.frozen is None else [self.frozen.encode(wave)]

    def utterance(
        self, key: int, audio: list[Tensor], samples: int, prompt: list[int], max_new_tokens: int | None = None
    ) -> Utterance:
        positions, seconds = self.positions(samples), samples / self.encoder_spec.rate
        budget = max_new_tokens or self.config.eval.max_new_tokens or token_budget(self.tokens_per_second, seconds)
        if self.position_limit is not None:
            budget = min(budget, self.position_limit - positions - len(prompt))
        return Utterance(key, audio, self.encoder_spec.frames(samples), positions, torch.tensor(prompt), budget)


class SpeechExamples(Recordings):
    def __init__(self, listing: RecordingList, processor: SpeechProcessor, split: Split) -> None:
        super().__init__(processor.config, processor.encoder_spec, processor.frozen, split)
        self._processor, max_length = processor, processor.config.data.max_length
        self.texts: list[Tokens] = []
        kept: list[Recording] = []
        texts = processor.row_tokenizer.encode_completions(
            (each.media.place, processor.prompt(each.instruction), each.transcript) for each in listing.recordings
        )
        for recording, text in zip(listing.recordings, texts, strict=True):
            length = processor.positions(self.samples(recording)) + len(text.ids)
            if max_length is None or length <= max_length:
                kept.append(recording)
                self.texts.append(text)
            else:
                problem = f"{length} positions, but data.max_length is {max_length}"
                drop_overlong(recording, problem, "longer than data.max_length", processor.config, listing.counts)
        self.keep(kept, listing, advice=f"data.max_length is {max_length}")
        self._prompts = {each: processor.prompt_ids(each) for each in {each.instruction for each in kept}}

    @cached_property
    def digest(self) -> str:
        """A frozen encoder is no part of the module, so it is here that a resumed run notices another."""
        encoder = None if self._frozen is None else self._frozen.identity()
        texts = [content_key(text.ids.tolist(), text.answer_start) for text in self.texts]
        return self.digest_with_noise(encoder, self.fingerprints(), texts)

    def positions(self, index: int, key: int = 0) -> int:
        return self._processor.positions(self.samples(self.recordings[index], key))

    def size(self, draw: Draw) -> int:
        return self.positions(draw.index, draw.key) + len(self.texts[draw.index].ids)

    def weight(self, draw: Draw) -> float:
        return float(self.texts[draw.index].targets.sum())

    def utterance(self, draw: Draw) -> Utterance:
        return self._utterance(draw, self.audio(draw))

    def _silent_utterance(self, draw: Draw) -> Utterance:
        spec, samples = self._processor.encoder_spec, self.samples(self.recordings[draw.index], draw.key)
        if self._frozen is not None:
            return self._utterance(draw, [torch.empty(spec.frames(samples), spec.width)])
        return self._utterance(draw, spec.inputs(np.zeros(samples, np.float32)))

    def _utterance(self, draw: Draw, audio: list[Tensor]) -> Utterance:
        recording = self.recordings[draw.index]
        samples = self.samples(recording, draw.key)
        return self._processor.utterance(draw.key, audio, samples, self._prompts[recording.instruction])

    def batch(self, draws: Sequence[Draw]) -> SpeechBatch:
        return self._batch(draws, list(map(self.utterance, draws)))

    def sketch(self, draws: Sequence[Draw]) -> SpeechBatch:
        return self._batch(draws, list(map(self._silent_utterance, draws)))

    def _batch(self, draws: Sequence[Draw], utterances: list[Utterance]) -> SpeechBatch:
        samples, audio_marks, numbers = [], [], [draw.index for draw in draws]
        for number, utterance in zip(numbers, utterances, strict=True):
            (ids, targets, answer), positions = self.texts[number], utterance.positions
            samples.append(Tokens(np.pad(ids, (positions, 0)), np.pad(targets, (positions, 0)), positions + answer))
            audio_marks.append(torch.arange(positions + len(ids)) < positions)
        is_audio = torch.cat(audio_marks)
        return SpeechBatch(
            tokens=pack(samples, [draw.key for draw in draws]),
            utterances=utterances,
            audio_rows=torch.where(is_audio, is_audio.cumsum(0) - 1, -1),
            numbers=numbers,
            references=[self.recordings[number].transcript for number in numbers],
        )
