"""The module that is trained: a language model whose first positions are projected audio."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from isotrain.models.projectors import Projector, QFormerProjector
from isotrain.randomness.dropout import drawing_from
from isotrain.randomness.keys import derive
from isotrain.task import Sums
from isotrain.tasks.speech.decoding import decode
from isotrain.tasks.speech.encoders import TrainedEncoder
from isotrain.tasks.speech.transcriber import Transcribing
from isotrain.tasks.text.batch import TokenBatch
from isotrain.tasks.text.module import Inserted, LanguageModel


class Utterance(NamedTuple):
    key: int
    #: A frozen encoder's frames, or the inputs of one that trains.
    audio: list[Tensor]
    #: How many of the encoder's frames are the clip's own, and the positions that they become.
    frames: int
    positions: int
    #: What follows the audio when there is no transcript yet, and the most tokens that one may have.
    prompt: Tensor
    budget: int
    number: int = 0
    reference: str = ""


class SpeechBatch(NamedTuple):
    tokens: TokenBatch
    utterances: Sequence[Utterance] = ()
    #: [tokens]: for each, its row in the projected audio of the whole batch, or -1 for text.
    audio_rows: Tensor | None = None


class SpeechModel(Transcribing):
    def __init__(
        self,
        encoder: TrainedEncoder | None,
        projector: Projector,
        language: LanguageModel,
        to_text: Callable[[list[int]], str],
        beams: int,
    ) -> None:
        super().__init__()
        self.encoder, self.projector, self.language = encoder, projector, language
        self.to_text, self.beams = to_text, beams

    def forward(self, batch: SpeechBatch) -> Sums:
        if batch.audio_rows is None:  # the probe of the fast path
            return self.language(batch.tokens)
        audio = self._project(batch.utterances)
        sums = self.language(batch.tokens, Inserted(batch.audio_rows, audio))
        if self.training:
            return sums
        numbers, references = [each.number for each in batch.utterances], [each.reference for each in batch.utterances]
        counts = self.tally(numbers, references, self._transcribe(batch.utterances, audio))
        group = self.language.sequence_group  # all of its ranks have decoded the same clips
        return sums | {name: sums["loss"].new_tensor(0 if group and group.rank else n) for name, n in counts.items()}

    def generate(self, utterances: Sequence[Utterance]) -> list[str]:
        return self._transcribe(utterances, self._project(utterances))

    def _project(self, utterances: Sequence[Utterance]) -> Tensor:
        audio, keys = [each.audio for each in utterances], [each.key for each in utterances]
        frames = [each for [each] in audio] if self.encoder is None else self.encoder(audio, keys)
        frames = [heard[: each.frames] for heard, each in zip(frames, utterances, strict=True)]
        if not isinstance(self.projector, QFormerProjector):
            return self.projector(frames)
        projected = []
        for clip, key in zip(frames, keys, strict=True):
            with drawing_from(derive(key, "projector")):
                projected.append(self.projector([clip]))
        return torch.cat(projected)

    def _transcribe(self, utterances: Sequence[Utterance], audio: Tensor) -> list[str]:
        network, prompts = self.language.network, []
        for utterance, heard in zip(utterances, audio.split([each.positions for each in utterances]), strict=True):
            words = network.get_input_embeddings()(utterance.prompt)
            prompts.append(torch.cat([heard.to(words.dtype), words]))
        with self.language.stock_path():
            budgets = [each.budget for each in utterances]
            written = decode(network, prompts, budgets, self.beams, sharded=isinstance(self, FSDPModule))
        return [self.to_text(ids).strip() for ids in written]
