"""The module that is trained: a stock causal language model that returns its summed loss."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.parallel.sequence import SequenceGroup
from isotrain.randomness.dropout import KeyedDropout
from isotrain.task import Sums
from isotrain.tasks.text.attention import PACKED, Unsupported, packed
from isotrain.tasks.text.batch import TokenBatch, stretch_of
from isotrain.tasks.text.experts import autocast_experts
from isotrain.tasks.text.head import LogitMap, chunked_score, score, summed_loss
from isotrain.tasks.text.last_mlp import take_last_mlp
from isotrain.tasks.text.packing import Packing


class Inserted(NamedTuple):
    """Embeddings that take the place of some tokens' own."""

    rows: Tensor  # [tokens]: for each, its row in `embeddings`, or -1
    embeddings: Tensor


class LanguageModel(nn.Module):
    """On the plain path, a batch is one sample and gets the stock forward pass. On the fast path, samples lie end to
    end, each attends to itself alone, and only the places before a target reach the output layer."""

    def __init__(self, network: Any, router_loss: float | None) -> None:
        super().__init__()
        self.network: Any = network
        self.router_loss = router_loss
        self.logit_map = LogitMap()
        self.fast = False
        self.sequence_group: SequenceGroup | None = None
        self.vocabulary: int = network.config.get_text_config().vocab_size
        self._stock_attention = network.config._attn_implementation
        self._last_mlp = take_last_mlp(network)
        autocast_experts(network)

    def use_fast_path(self, fast: bool) -> None:
        if fast != self.fast:
            self.network.set_attn_implementation(PACKED if fast else self._stock_attention)
            self.fast = fast
            self._limit_last_mlp(None)

    def _limit_last_mlp(self, places: Tensor | None) -> None:
        if self._last_mlp is not None:
            self._last_mlp.places = places

    @contextmanager
    def stock_path(self) -> Iterator[None]:
        fast = self.fast
        self.use_fast_path(False)
        try:
            yield
        finally:
            self.use_fast_path(fast)

    def forward(self, batch: TokenBatch, inserted: Inserted | None = None) -> Sums:
        training = self.training and torch.is_grad_enabled()
        options = {"use_cache": False} | ({"output_router_logits": True} if self.router_loss and training else {})
        group = self.sequence_group if self.fast else None
        batch, own, chosen = stretch_of(batch, group) if group else (batch, slice(0, None), slice(None))
        predictors, labels = batch.predictors[chosen] - own.start, batch.labels[chosen]
        dropout = KeyedDropout.current()
        with (
            dropout.keyed_by(batch.rows[own], axis=-2) if dropout else nullcontext(),
            self._inserting(inserted, len(batch.ids), own) if inserted else nullcontext(),
        ):
            if self.fast:
                pays = batch.itemised or len(predictors) < 0.8 * len(batch.ids[own])
                self._limit_last_mlp(predictors if pays and len(predictors) else None)
                hidden, output = self._hidden_states(batch, own, options)
            else:
                output = self.network(input_ids=batch.ids[None], **options)
        balance = self.router_loss * output.aux_loss * len(labels) if self.router_loss and training else 0
        if self.fast:
            head = self.network.get_output_embeddings()
            arguments = head, self.logit_map, hidden.index_select(0, predictors), labels, self.vocabulary
            if training:
                return {"loss": summed_loss(*arguments) + balance}
            losses, hits = chunked_score(*arguments)
        else:
            losses, hits = score(output.logits[0, predictors], labels)
        sums = {"loss": losses.sum(dtype=torch.float64) + balance, "correct": hits.sum()}
        if batch.itemised:
            every = losses.new_zeros(len(batch.labels))
            every[chosen] = losses
            sums["losses"] = group.sum(every) if group else every
        return sums

    def _inserting(self, inserted: Inserted, tokens: int, own: slice) -> Any:
        rows = F.pad(inserted.rows, (0, tokens - len(inserted.rows)), value=-1)[own]

        def replace(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            others = inserted.embeddings.index_select(0, rows.clamp(min=0)).to(embedded.dtype)
            return torch.where(rows[:, None] >= 0, others, embedded)

        return self.network.get_input_embeddings().register_forward_hook(replace)

    def _hidden_states(self, batch: TokenBatch, own: slice, options: dict[str, bool]) -> tuple[Tensor, Any]:
        """Runs the stock forward pass, takes what it hands to its output layer, and leaves that layer no work."""
        taken: list[Tensor] = []

        def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            taken.append(arguments[0])
            return arguments[0][..., :0, :].detach()

        hook = self.network.get_output_embeddings().register_forward_pre_hook(take)
        try:
            with packed(Packing(batch.lengths, batch.bounds, batch.rows, self.sequence_group)):
                output = self.network(
                    input_ids=batch.ids[None, own],
                    position_ids=batch.positions[None, own],
                    # With a mask given, transformers doesn't search the positions for packed samples itself.
                    attention_mask=torch.ones_like(batch.ids[None, own]),
                    **options,
                )
        finally:
            hook.remove()
        if len(taken) != 1:
            raise Unsupported("it doesn't call its output layer once")
        return taken[0].flatten(0, -2), output

    def generate(self, ids: Tensor, max_new_tokens: int, temperature: float) -> list[int]:
        """The continuation of one prompt, through the stock `generate`."""
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        with self.stock_path():
            output = self.network.generate(
                input_ids=ids[None],
                attention_mask=torch.ones_like(ids)[None],
                max_new_tokens=max_new_tokens,
                use_cache=True,
                **sampling,
            )
        return output[0, len(ids) :].tolist()
