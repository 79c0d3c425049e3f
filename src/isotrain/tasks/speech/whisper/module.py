"""The module that is trained: the stock Whisper, returning its summed loss."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import GenerationMixin
from transformers.modeling_outputs import BaseModelOutput

from isotrain.hub.export import Exporter
from isotrain.lm.head import LogitMap, chunked_score, score, summed_loss
from isotrain.task import Sums
from isotrain.tasks.speech.decoding import within_budgets
from isotrain.weights.submodel import Submodel


class WhisperBatch(NamedTuple):
    #: [clips, mel bins, 3000]; or, if `encoded`, the frozen encoder's [clips, 1500, width].
    audio: Tensor
    encoded: bool
    #: [clips, positions]: the prefix and the transcript, padded on the right, where causal attention never looks.
    ids: Tensor
    #: [targets]: the places in the flattened `ids` that have a label, and those labels.
    predictors: Tensor
    labels: Tensor
    prefix_length: int
    budgets: Sequence[int]
    numbers: Sequence[int] = ()
    references: Sequence[str] = ()


def _causal_mask(ids: Tensor) -> Tensor:
    """Without a finished mask, transformers looks for packed samples, which waits for the GPU."""
    clips, length = ids.shape
    return torch.full((length, length), -torch.inf, device=ids.device).triu_(1).expand(clips, 1, length, length)


class WhisperModule(Submodel):
    """The plain path is the stock forward pass. The fast one makes logits in chunks, and none for padding."""

    has_fast_path = True

    def __init__(self, network: Any, peft_model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.network, self.tokenizer = network, tokenizer
        self.exporter = Exporter(network, peft_model)
        self.fast = False

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not any(parameter.requires_grad for parameter in self.network.model.encoder.parameters()):
            self.network.model.encoder.eval()
        return self

    def forward(self, batch: WhisperBatch) -> Sums:
        return self._score(batch)[0]

    def score_and_transcribe(self, batch: WhisperBatch, beams: int) -> tuple[Sums, list[str]]:
        sums, frames = self._score(batch)
        return sums, self._transcribe(batch, frames, beams)

    def generate(self, batch: WhisperBatch, beams: int) -> list[str]:
        frames = batch.audio if batch.encoded else self.network.model.encoder(batch.audio).last_hidden_state
        return self._transcribe(batch, frames, beams)

    def transcribe_long(self, mel: Tensor, beams: int, max_new_tokens: int | None, **language_and_task: str) -> str:
        """Whisper's own long-form decoding: each window starts at the last timestamp of the one before."""
        mask = torch.ones_like(mel[:, 0], dtype=torch.long)
        limit = {} if max_new_tokens is None else {"max_new_tokens": max_new_tokens}
        [ids] = self.network.generate(
            mel,
            attention_mask=mask,
            return_timestamps=True,
            num_beams=beams,
            use_cache=True,
            **limit,
            **language_and_task,
        )
        return self._words(ids.tolist())

    def _words(self, ids: list[int]) -> str:
        first_timestamp = self.network.generation_config.no_timestamps_token_id + 1
        return self.tokenizer.decode([each for each in ids if each < first_timestamp], skip_special_tokens=True).strip()

    def _score(self, batch: WhisperBatch) -> tuple[Sums, Tensor]:
        """The sums, and the encoder's output."""
        audio = {"encoder_outputs": BaseModelOutput(batch.audio)} if batch.encoded else {"input_features": batch.audio}
        inputs = {**audio, "decoder_input_ids": batch.ids, "use_cache": False}
        if self.fast:
            mask = _causal_mask(batch.ids) if batch.ids.is_cuda else None
            output = self.network.model(**inputs, decoder_attention_mask=mask)
            hidden = output.last_hidden_state.flatten(0, 1).index_select(0, batch.predictors)
            arguments = self.network.proj_out, LogitMap(), hidden, batch.labels, self.network.config.vocab_size
            if torch.is_grad_enabled():
                return {"loss": summed_loss(*arguments)}, output.encoder_last_hidden_state
            losses, correct = chunked_score(*arguments)
        else:
            output = self.network(**inputs)
            losses, correct = score(output.logits.flatten(0, 1)[batch.predictors], batch.labels)
        sums = {"loss": losses.sum(dtype=torch.float64)}
        if not torch.is_grad_enabled():
            sums["correct"] = correct.sum()
        return sums, output.encoder_last_hidden_state

    def _transcribe(self, batch: WhisperBatch, frames: Tensor, beams: int) -> list[str]:
        # The general `generate`: Whisper's own may go over a window twice, and would leave other ranks waiting.
        prefixes = batch.ids[:, : batch.prefix_length]
        generate = partial(
            GenerationMixin.generate, self.network, encoder_outputs=BaseModelOutput(frames), decoder_input_ids=prefixes
        )
        sharded = isinstance(self, FSDPModule)
        written = within_budgets(self.network, generate, batch.budgets, batch.prefix_length, beams, sharded)
        return list(map(self._words, written))
