"""The module that is trained: a language model whose first positions are projected audio."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from isotrain.hub.architecture import position_limit
from isotrain.lm.batch import TokenBatch
from isotrain.lm.generation import Prompt, Sampling, generate_own_replies, has_cached_decoder
from isotrain.lm.model import CausalLM
from isotrain.lm.network import InsertedEmbeddings
from isotrain.lm.probe import rope_depends_on_batch
from isotrain.models.projectors import Projector, QFormerProjector
from isotrain.randomness.dropout import drawing_from
from isotrain.randomness.keys import derive
from isotrain.task import Sums
from isotrain.tasks.speech.decoding import decode
from isotrain.tasks.speech.encoders import TrainedEncoder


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


class SpeechBatch(NamedTuple):
    tokens: TokenBatch
    utterances: Sequence[Utterance]
    #: [tokens]: for each, its row in the projected audio of the whole batch, or -1 for text.
    audio_rows: Tensor
    #: The examples' numbers and transcripts, for scoring.
    numbers: Sequence[int]
    references: Sequence[str]


class SpeechModel(nn.Module):
    def __init__(
        self,
        encoder: TrainedEncoder | None,
        projector: Projector,
        language: CausalLM,
        to_text: Callable[[list[int]], str],
    ) -> None:
        super().__init__()
        self.encoder, self.projector, self.language, self.to_text = encoder, projector, language, to_text

    def forward(self, batch: SpeechBatch) -> Sums:
        return self.language(batch.tokens, InsertedEmbeddings(batch.audio_rows, self._project(batch.utterances)))

    def score_and_transcribe(self, batch: SpeechBatch, beams: int) -> tuple[Sums, list[str]]:
        audio = self._project(batch.utterances)
        sums = self.language(batch.tokens, InsertedEmbeddings(batch.audio_rows, audio))
        return sums, self._transcribe(batch.utterances, audio, beams)

    def generate(self, utterances: Sequence[Utterance], beams: int) -> list[str]:
        return self._transcribe(utterances, self._project(utterances), beams)

    def _project(self, utterances: Sequence[Utterance]) -> Tensor:
        audio, keys = [each.audio for each in utterances], [each.key for each in utterances]
        frames = [each for [each] in audio] if self.encoder is None else self.encoder(audio, keys)
        frames = [encoded[: each.frames] for encoded, each in zip(frames, utterances, strict=True)]
        if not isinstance(self.projector, QFormerProjector):
            return self.projector(frames)
        projected = []
        for clip, key in zip(frames, keys, strict=True):
            with drawing_from(derive(key, "projector")):
                projected.append(self.projector([clip]))
        return torch.cat(projected)

    def _transcribe(self, utterances: Sequence[Utterance], audio: Tensor, beams: int) -> list[str]:
        clips = audio.split([each.positions for each in utterances])
        limit = position_limit(self.language.network.config) or sys.maxsize
        is_greedy = beams == 1 and not rope_depends_on_batch(self.language, limit)
        if is_greedy and has_cached_decoder(self.language):
            written = self._decode_greedily(utterances, clips)
        else:
            written = self._decode_stock(utterances, clips, beams)
        return [self.to_text(ids).strip() for ids in written]

    def _decode_greedily(self, utterances: Sequence[Utterance], clips: Sequence[Tensor]) -> list[list[int]]:
        prompts = [
            Prompt([0] * len(clip) + each.prompt.tolist(), keys=[0], max_new_tokens=[each.budget], embeddings=clip)
            for each, clip in zip(utterances, clips, strict=True)
        ]
        replies = generate_own_replies(self.language, prompts, Sampling(temperature=0.0))
        return [reply.without_stop for [reply] in replies]

    def _decode_stock(self, utterances: Sequence[Utterance], clips: Sequence[Tensor], beams: int) -> list[list[int]]:
        network, prompts = self.language.network, []
        for utterance, encoded in zip(utterances, clips, strict=True):
            words = network.get_input_embeddings()(utterance.prompt)
            prompts.append(torch.cat([encoded.to(words.dtype), words]))
        with self.language.stock_path():
            budgets = [each.budget for each in utterances]
            return decode(network, prompts, budgets, beams, sharded=isinstance(self, FSDPModule))
