"""The speech task's examples: audio positions, then the instruction and the transcript as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain.config import Config, Split
from isotrain.data.cache import content_key
from isotrain.data.examples import Draw, Needs, RowCounts
from isotrain.data.features import FeatureCache
from isotrain.data.rows import Row
from isotrain.data.store import Features
from isotrain.errors import UserError
from isotrain.tasks.speech.encoders import Hearing
from isotrain.tasks.speech.frozen import FrozenEncoder
from isotrain.tasks.speech.module import SpeechBatch, Utterance
from isotrain.tasks.speech.recordings import Listing, Recording
from isotrain.tasks.speech.transcriber import Recordings, token_budget
from isotrain.tasks.text.batch import Tokens, pack
from isotrain.tasks.text.encode import Encoder

_QUERIES = 64


@dataclass
class Listener:
    """How a clip and an instruction become the start of a sample."""

    config: Config
    hearing: Hearing
    #: None if the encoder trains.
    frozen: FrozenEncoder | None
    words: Encoder
    #: The language model's count of positions.
    limit: int | None
    tokens_per_second: float = 0.0

    def prompt(self, instruction: str | None) -> str:
        return f"USER: {instruction or self.config.data.instruction}\n ASSISTANT:"

    def positions(self, samples: int) -> int:
        is_qformer = self.config.model.projector == "qformer"
        return _QUERIES if is_qformer else self.hearing.frames(samples) // self.hearing.stride

    def audio(self, wave: NDArray[np.float32]) -> list[Tensor]:
        return self.hearing.inputs(wave) if self.frozen is None else [self.frozen.encode(wave)]

    def utterance(
        self, key: int, audio: list[Tensor], samples: int, prompt: list[int], max_new_tokens: int | None = None
    ) -> Utterance:
        positions, seconds = self.positions(samples), samples / self.hearing.rate
        budget = max_new_tokens or self.config.eval.max_new_tokens or token_budget(self.tokens_per_second, seconds)
        room = budget if self.limit is None else self.limit - positions - len(prompt)
        return Utterance(key, audio, self.hearing.frames(samples), positions, torch.tensor(prompt), min(budget, room))


class SpeechExamples(Recordings):
    def __init__(self, listing: Listing, listener: Listener, split: Split) -> None:
        recordings, counts, _ = listing
        self._listener, kept = listener, list[Recording]()
        self.texts: list[Tokens] = []
        self._cache: FeatureCache | None = None
        self._features: Features | None = None
        settings = listener.config.data
        rows = (
            Row(each.media.place, {"prompt": listener.prompt(each.instruction), "completion": each.transcript}, [])
            for each in recordings
        )
        texts = listener.words.encode(
            "completion", (listener.words.mark("completion", row) for row in rows), RowCounts()
        )
        for recording, text in zip(recordings, texts, strict=True):
            if (length := listener.positions(recording.samples) + len(text.ids)) <= (settings.max_length or length):
                kept.append(recording)
                self.texts.append(text)
            elif settings.overlong == "error":
                raise UserError(f"{recording.media}: {length} positions, but data.max_length is {settings.max_length}")
            else:
                counts.dropped["longer than data.max_length"] += 1
        super().__init__(kept, listing, f"data.{split}", f"data.max_length is {settings.max_length}")
        instructions = {each.instruction for each in self.recordings}
        self._prompts = {each: listener.words.prompt_ids("completion", listener.prompt(each)) for each in instructions}

    def frozen_features(self) -> FeatureCache | None:
        if self._cache is None and self._listener.frozen is not None:
            self._cache = self._listener.frozen.feature_cache(self.recordings, self._key)
        return self._cache

    def needs(self) -> Needs:
        frozen, cache = self._listener.frozen, self.frozen_features()
        return Needs() if frozen is None or cache is None else frozen.needs(self.recordings, cache)

    def prepare(self) -> None:
        frozen, cache = self._listener.frozen, self.frozen_features()
        if frozen is not None and cache is not None:
            self._features = frozen.prepare(cache)

    @cached_property
    def digest(self) -> str:
        """A frozen encoder is no part of the module, so it is here that a resumed run notices another."""
        encoder = self._listener.frozen and self._listener.hearing.identity()
        texts = [content_key(text.ids.tolist(), text.answer) for text in self.texts]
        return content_key(encoder, [each.digest for each in self.recordings], texts)

    def positions(self, index: int) -> int:
        return self._listener.positions(self.recordings[index].samples)

    def size(self, draw: Draw) -> int:
        return self.positions(draw.index) + len(self.texts[draw.index].ids)

    def weight(self, draw: Draw) -> float:
        return float(self.texts[draw.index].targets.sum())

    def utterance(self, draw: Draw) -> Utterance:
        recording, features = self.recordings[draw.index], self._features
        audio = self._listener.audio(recording.wave()) if features is None else [features.tensor(draw.index)]
        return self._utterance(draw, audio)

    def _silent(self, draw: Draw) -> Utterance:
        hearing, samples = self._listener.hearing, self.recordings[draw.index].samples
        if self._listener.frozen is None:
            return self._utterance(draw, hearing.inputs(np.zeros(samples, np.float32)))
        return self._utterance(draw, [torch.empty(hearing.frames(samples), hearing.width)])

    def _utterance(self, draw: Draw, audio: list[Tensor]) -> Utterance:
        recording = self.recordings[draw.index]
        utterance = self._listener.utterance(draw.key, audio, recording.samples, self._prompts[recording.instruction])
        return utterance._replace(number=draw.index, reference=recording.transcript)

    def batch(self, draws: Sequence[Draw]) -> SpeechBatch:
        return self._batch(draws, list(map(self.utterance, draws)))

    def sketch(self, draws: Sequence[Draw]) -> SpeechBatch:
        return self._batch(draws, list(map(self._silent, draws)))

    def _batch(self, draws: Sequence[Draw], utterances: list[Utterance]) -> SpeechBatch:
        samples, is_audio = [], []
        for draw in draws:
            (ids, targets, answer), positions = self.texts[draw.index], self.positions(draw.index)
            samples.append(Tokens(np.pad(ids, (positions, 0)), np.pad(targets, (positions, 0)), positions + answer))
            is_audio.append(torch.arange(positions + len(ids)) < positions)
        marks = torch.cat(is_audio)
        tokens = pack(samples, [draw.key for draw in draws])
        return SpeechBatch(tokens, utterances, (marks.cumsum(0) - 1).where(marks, -1))
