"""Decodes a batch of prompts on the fast path: each prompt once, and then a token of every unfinished reply."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain import cpu
from isotrain.data.feed import to_device
from isotrain.lm.batch import TokenBatch, Tokens, pack
from isotrain.lm.generation.kv_cache import KVCache, chunks_of_prompts
from isotrain.lm.generation.prompts import Prompt, Reply, cut_replies
from isotrain.lm.generation.replay import Replay
from isotrain.lm.generation.sampling import Sampling, choose, key_words
from isotrain.lm.mixers import MixerStates
from isotrain.lm.model import CausalLM
from isotrain.lm.network import InsertedEmbeddings
from isotrain.lm.packing import Packing

#: A GPU is asked only this often which replies have ended, since the host has to wait for the answer.
TOKENS_BETWEEN_CHECKS = 16


class _Active(NamedTuple):
    """On the device, with an entry for each row of the cache."""

    replies: Tensor
    keys: Tensor
    prompt_lengths: Tensor
    #: A row that has ended may run on until the next check, but never past this position.
    last_positions: Tensor
    tokens: Tensor
    stopped: Tensor


class Decoder:
    def __init__(
        self, model: CausalLM, prompts: Sequence[Prompt], sampling: Sampling, stops: Sequence[int], may_replay: bool
    ) -> None:
        """`may_replay` lets a CUDA graph hold the work of a token."""
        self._model, self._prompts, self._sampling, self._stops = model, prompts, sampling, stops
        self._device, self._may_replay = model.device, may_replay
        self.replay = Replay()
        self._lengths = [len(prompt.ids) for prompt in prompts]
        self._limits = np.array([limit for prompt in prompts for limit in prompt.max_new_tokens])
        owners = np.repeat(np.arange(len(prompts)), [len(prompt.keys) for prompt in prompts])
        self.cache = KVCache(self._lengths, owners, int(self._limits.max()), self._device)
        self._mixer_states = MixerStates(model.network) if model.mixers else None

        #: For each row of the cache, the number of its reply.
        self._replies = np.arange(len(owners))
        lengths = np.array(self._lengths)[owners]
        self._active = _Active(
            replies=self._on_device(self._replies),
            keys=self._on_device(key_words([key for prompt in prompts for key in prompt.keys])),
            prompt_lengths=self._on_device(lengths),
            last_positions=self._on_device(lengths + self._limits - 1),
            tokens=torch.zeros(len(owners), dtype=torch.long, device=self._device),
            stopped=torch.zeros(len(owners), dtype=torch.bool, device=self._device),
        )
        self._stop_tokens = self._on_device(np.array(stops, dtype=np.int64))
        # Tokens, log-probabilities and entropies, as [replies, positions].
        shape = len(owners), int(self._limits.max())
        self._written = [torch.zeros(shape, dtype=t, device=self._device) for t in (torch.long, *[torch.float32] * 2)]

    def _on_device(self, values: NDArray[np.integer] | Tensor) -> Tensor:
        return torch.as_tensor(values).to(self._device, non_blocking=True)

    def run(self, prefill_tokens: int) -> list[Reply]:
        """All replies, prompt by prompt."""
        hidden = torch.cat([self._prefill(some) for some in chunks_of_prompts(self._lengths, prefill_tokens)])
        if self._mixer_states is not None:
            self._mixer_states.select(self.cache.rows.owners)
        self._choose(self._model.logits(hidden)[self.cache.rows.owners], self.cache.rows.position)
        with cpu.few_row_matmuls(self._model.network, self._device):
            while (alive := self._alive()).any():
                if not alive.all():
                    self._keep(alive)
                self.replay.run(self._next_token, may_capture=self._may_replay and not self.cache.rows.reads_host)
                self.cache.rows.written += 1
        tokens, logprobs, entropies = self._written
        return cut_replies(tokens, logprobs, entropies, self._limits.tolist(), self._stops)

    def _prefill(self, numbers: range) -> Tensor:
        """[prompts, width]: the hidden state of each one's last token."""
        prompts = [self._prompts[number] for number in numbers]
        samples = [Tokens(np.asarray(each.ids, np.int32), np.zeros(len(each.ids), bool)) for each in prompts]
        batch = pack(samples, [0] * len(samples))
        batch = to_device(batch.at(np.cumsum(batch.lengths) - 1), self._device)
        self.cache.start_prefill(numbers, batch.positions)
        packing = Packing(batch.lengths, batch.bounds, batch.dropout_keys, kv=self.cache, mixers=self._mixer_states)
        with self._model.inserting(self._inserted(prompts, batch), batch, slice(None)):
            return self._model.run_packed(batch.ids, batch.positions, packing, batch.predictors)[0]

    def _inserted(self, prompts: Sequence[Prompt], batch: TokenBatch) -> InsertedEmbeddings | None:
        embeddings = [prompt.embeddings for prompt in prompts if prompt.embeddings is not None]
        if not embeddings:
            return None
        counts = [0 if prompt.embeddings is None else len(prompt.embeddings) for prompt in prompts]
        is_inserted = batch.positions < self._on_device(np.repeat(counts, batch.lengths))
        return InsertedEmbeddings(torch.where(is_inserted, is_inserted.cumsum(0) - 1, -1), torch.cat(embeddings))

    def _next_token(self) -> None:
        """It changes tensors only in place, and last of all, so that it can be replayed or tried again."""
        active, position = self._active, self.cache.rows.position
        self.cache.start_token()
        positions = torch.minimum(active.prompt_lengths + position, active.last_positions)
        packing = Packing.of_single_tokens(len(positions), self.cache, self._mixer_states)
        hidden, _ = self._model.run_packed(active.tokens, positions, packing)
        self._choose(self._model.logits(hidden), position + 1)
        position += 1

    def _choose(self, logits: Tensor, position: Tensor) -> None:
        active = self._active
        choice = choose(logits, self._sampling, active.keys, position)
        places = active.replies * self._written[0].shape[1] + position
        for written, values in zip(self._written, choice, strict=True):
            written.view(-1).index_copy_(0, places, values)
        active.tokens.copy_(choice.token)
        active.stopped.logical_or_((choice.token[:, None] == self._stop_tokens).any(-1))

    def _alive(self) -> NDArray[np.bool_]:
        """The rows to go on with. On a GPU, some of them may have ended."""
        count = self.cache.rows.written + 1
        alive = self._limits[self._replies] > count
        if self._device.type == "cuda" and alive.any() and count % TOKENS_BETWEEN_CHECKS:
            return np.ones_like(alive)
        alive &= ~self._active.stopped.cpu().numpy()
        return np.ones_like(alive) if self.replay.is_worth_keeping(int(alive.sum()), len(alive)) else alive

    def _keep(self, alive: NDArray[np.bool_]) -> None:
        self.replay.forget()
        order = self.cache.keep(alive)
        self._replies, rows = self._replies[order], self._on_device(order)
        self._active = _Active(*(each[rows] for each in self._active))
        if self._mixer_states is not None:
            self._mixer_states.select(rows)
