"""A stock causal language model that takes packed batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isotrain.lm.batch import TokenBatch
from isotrain.lm.distillation import SUMS, Divergence, TargetLogits, distillation_sums
from isotrain.lm.head import LogitMap, chunked_score, score, summed_loss, target_losses
from isotrain.lm.network import InsertedEmbeddings, PackedNetwork
from isotrain.lm.routing import BalancingLoss
from isotrain.tally import Tally
from isotrain.task import Sums
from isotrain.terminal import log


class _Scores(NamedTuple):
    """For each target."""

    losses: Tensor
    correct: Tensor


class CausalLM(PackedNetwork):
    """Its losses, log-probabilities and generation."""

    def __init__(self, network: Any, peft_model: Any = None, router_loss: float | None = None) -> None:
        super().__init__(network, peft_model)
        self.router_loss = router_loss
        self._balancing = None
        if router_loss:
            self._balancing = BalancingLoss(network.config.get_text_config(), self.experts, router_loss)
        self._router_losses: list[Tensor] = []
        self.logit_map = LogitMap()
        self._has_warned = False

    def forward(self, batch: TokenBatch, inserted: InsertedEmbeddings | None = None) -> Sums:
        """A subclass may have another loss here."""
        return self.cross_entropy(batch, inserted)

    def cross_entropy(self, batch: TokenBatch, inserted: InsertedEmbeddings | None = None) -> Sums:
        """The summed cross-entropy of the targets. Without gradients, also how many of them are `correct`."""
        with self._gradient_mode():
            has_gradient = torch.is_grad_enabled()
            options = {"output_router_logits": True} if self.router_loss and self.training else {}
            if self.fast and has_gradient:
                hidden, own = self._run_batch(batch, inserted, options)
                sums = {"loss": summed_loss(self._head, self.logit_map, hidden, batch.labels[own], self.vocabulary)}
            else:
                losses, correct = self._score(batch, inserted, options)
                sums = {"loss": losses.sum(dtype=torch.float64)}
                if not has_gradient:
                    sums["correct"] = correct.sum()
            if self._router_losses:
                sums["router_loss"], self._router_losses = torch.stack(self._router_losses).sum(), []
                sums["loss"] = sums["loss"] + sums["router_loss"]
            return {name: self._sum_over_group(value) for name, value in sums.items()}

    def tallies(self) -> list[Tally]:
        return super().tallies() if self._balancing is None else [*super().tallies(), self._balancing]

    def _after_pass(self, output: Any, tokens: int) -> None:
        super()._after_pass(output, tokens)
        if self._balancing is None or getattr(output, "aux_loss", None) is None:
            return
        if torch.is_grad_enabled():
            copies = 1 if self.tensor_group is None else self.tensor_group.size
            self._router_losses.append(self._balancing.summed(output, tokens) / copies)
        else:
            self._balancing.count(output, tokens)

    def logprobs(
        self, batch: TokenBatch, inserted: InsertedEmbeddings | None = None, temperature: float = 1.0
    ) -> Tensor:
        """[targets]: the log-probability of each, with its gradient. The logits exist only a chunk at a time."""
        with self._gradient_mode():
            self._warn_of_missing_router_loss()
            if not self.fast:
                return -self._stock_score(batch, inserted, {}, temperature).losses
            hidden, own = self._run_batch(batch, inserted, {})
            logit_map = self.logit_map.divided_by(temperature)
            losses = target_losses(self._head, logit_map, hidden, batch.labels[own], self.vocabulary)
            return self._join_shards(-losses, own, len(batch.labels))

    def logits(self, hidden: Tensor) -> Tensor:
        """On the fast path: [..., vocabulary] in fp32, from hidden states."""
        return self.logit_map(self._head(hidden).float())

    def probe_values(self, batch: TokenBatch) -> Tensor:
        return -self.logprobs(batch)

    def hidden_states(self, batch: TokenBatch, indices: Sequence[int] | None = None) -> Tensor:
        self._warn_of_missing_router_loss()
        return super().hidden_states(batch, indices)

    def distill(self, batch: TokenBatch, teacher: "CausalLM", divergence: Divergence) -> Sums:
        """The summed loss of matching the teacher's distribution before each target, and its parts."""
        with torch.no_grad():  # first, so that its activations are gone before the student's are kept
            teacher_logits, _ = teacher._target_logits(batch)
        logits, own = self._target_logits(batch)
        vocabulary = max(self.vocabulary, teacher.vocabulary)
        sums = distillation_sums(divergence, logits, teacher_logits, batch.labels[own], vocabulary)
        return dict(zip(SUMS, self._sum_over_group(sums), strict=True))

    def generate(self, ids: Tensor, max_new_tokens: int, temperature: float = 0.0, **options: Any) -> list[int]:
        """The continuation of one prompt. At temperature 0 it is greedy.

        `options` go to the stock `generate`. Its defaults apply, so pass `top_k=0` to sample from all tokens.
        """
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        with self.stock_path():
            output = self.network.generate(
                input_ids=ids[None],
                attention_mask=torch.ones_like(ids)[None],
                max_new_tokens=max_new_tokens,
                use_cache=True,
                **(sampling | options),
            )
        return output[0, len(ids) :].tolist()

    def _warn_of_missing_router_loss(self) -> None:
        if self.router_loss and torch.is_grad_enabled() and not self._has_warned:
            self._has_warned = True
            log.warning("model.router_loss: only model(batch) adds it; logprobs and hidden_states leave it out.")

    def _target_logits(self, batch: TokenBatch) -> tuple[TargetLogits, slice]:
        """Of the targets that this rank computes, and which of the batch's those are."""
        if self.fast:
            hidden, own = self._run_batch(batch, None, {})
            return TargetLogits(self._head, self.logit_map, hidden), own
        logits = [
            self._run_stock(batch, tokens, None, {}).logits[0, batch.predictors[targets] - tokens.start]
            for tokens, targets in batch.samples()
        ]
        own = self._own_share(len(batch.labels))
        return TargetLogits(nn.Identity(), LogitMap(), torch.cat(logits)[own]), own

    def _score(self, batch: TokenBatch, inserted: InsertedEmbeddings | None, options: dict[str, bool]) -> _Scores:
        """Of the targets that this rank computes."""
        if self.fast:
            hidden, own = self._run_batch(batch, inserted, options)
            return _Scores(*chunked_score(self._head, self.logit_map, hidden, batch.labels[own], self.vocabulary))
        scores = self._stock_score(batch, inserted, options)
        if self.tensor_group is None:
            return scores
        own = self._own_share(len(batch.labels))
        return _Scores(scores.losses[own], scores.correct[own])

    def _stock_score(
        self, batch: TokenBatch, inserted: InsertedEmbeddings | None, options: dict[str, bool], temperature: float = 1.0
    ) -> _Scores:
        by_sample, logit_map = [], LogitMap().divided_by(temperature)
        for tokens, targets in batch.samples():
            output = self._run_stock(batch, tokens, inserted, options)
            logits = output.logits[0, batch.predictors[targets] - tokens.start]
            by_sample.append(score(logit_map(logits.float()), batch.labels[targets]))
        losses, correct = by_sample[0] if len(by_sample) == 1 else map(torch.cat, zip(*by_sample, strict=True))
        return _Scores(losses, correct)
