"""Where a step's tokens are routed: how evenly the experts are loaded, and the loss that balances them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isotrain.errors import UserError
from isotrain.lm.experts import Experts, count_choices
from isotrain.tally import Tally


class ExpertLoads(Tally):
    """How many tokens each expert of each layer has got."""

    def __init__(self, layers: Sequence[Experts]) -> None:
        self._layers = layers
        self._counts: Tensor | None = None

    def add_pass(self, tokens: int) -> None:
        """After a call of the network, whose first `tokens` were no padding."""
        if self.is_counting and all(layer.chosen is not None for layer in self._layers):
            counts = [
                count_choices(each.chosen[:tokens], each.count) for each in self._layers if each.chosen is not None
            ]
            self._counts = torch.cat(counts) if self._counts is None else self._counts + torch.cat(counts)
        for layer in self._layers:
            layer.chosen = None

    def take(self, device: torch.device) -> Tensor:
        counts, self._counts = self._counts, None
        size = sum(layer.count for layer in self._layers)
        return torch.zeros(size, dtype=torch.long, device=device) if counts is None else counts

    def metrics(self, totals: Tensor) -> dict[str, Tensor]:
        by_layer = totals.double().split([layer.count for layer in self._layers])
        imbalance = torch.stack([counts.max() / counts.mean() for counts in by_layer]).mean()
        return {"expert_imbalance": imbalance, "idle_experts": (totals == 0).double().mean()}


class BalancingLoss(Tally):
    """Switch Transformer's, as transformers computes it for one batch, but for the whole step.

    That is E * sum(f * P) over the E experts: f is how often one is chosen, and P its mean probability, for each token
    in each layer. Only P has a gradient, so once f is known, the loss is a sum over tokens.
    """

    def __init__(self, config: Any, layers: Sequence[Experts], coefficient: float) -> None:
        self._config, self._coefficient = config, coefficient
        self._experts: int = layers[0].count if layers else _expert_count(config)
        #: For each expert, what a token's probability of it adds to the step's summed loss.
        self._factors: Tensor | None = None
        #: Each expert's count, and last the number of rows.
        self._counts: Tensor | None = None
        self._choices: int | None = None

    @property
    def is_needed_ahead(self) -> bool:
        return True

    def count(self, output: Any, tokens: int) -> None:
        """`output` is the network's, with its router logits. Its first `tokens` are no padding."""
        if not self.is_counting:
            return
        probabilities = _probabilities(output, slice(None))
        self._choices = self._choices or self._stock_choices(probabilities, output.aux_loss)
        chosen = probabilities[:, :tokens].topk(self._choices).indices
        counts = torch.cat([count_choices(chosen, self._experts), chosen.new_full((1,), chosen.shape[:2].numel())])
        self._counts = counts if self._counts is None else self._counts + counts

    def _stock_choices(self, probabilities: Tensor, stock_loss: Tensor) -> int:
        """The number of experts for each token with which our formula gives the model's own loss."""
        rows = probabilities.flatten(0, 1)
        if rows.shape[1] == self._experts:
            ranked, means = rows.argsort(descending=True), rows.mean(0)
            by_choices = self._experts * means[ranked].mean(0).cumsum(0)
            errors = (by_choices - stock_loss).abs()
            if not errors.min() > 0.02 * stock_loss:  # 16 bits round the stock one
                return int(errors.argmin()) + 1
        raise UserError(f"model.router_loss: {self._config.model_type} has a balancing loss of another kind")

    def take(self, device: torch.device) -> Tensor:
        counts, self._counts = self._counts, None
        return torch.zeros(self._experts + 1, dtype=torch.long, device=device) if counts is None else counts

    def set_step(self, totals: Tensor, weight: float) -> None:
        counts, rows = totals[:-1].double(), totals[-1].double()
        self._factors = (self._coefficient * weight * self._experts * counts / rows.square()).float()

    def metrics(self, totals: Tensor) -> dict[str, Tensor]:
        return {}

    def summed(self, output: Any, tokens: int) -> Tensor:
        """These tokens' part of the loss, times the step's weight."""
        sums = _probabilities(output, slice(tokens)).sum((0, 1))
        return sums.sum() if self._factors is None else (sums * self._factors).sum()  # the forecast has no counts


def _probabilities(output: Any, tokens: slice) -> Tensor:
    """[layers, tokens, experts]."""
    return torch.stack([logits.flatten(0, -2)[tokens] for logits in output.router_logits]).float().softmax(-1)


def _expert_count(config: Any) -> int:
    names = "num_local_experts", "num_experts", "n_routed_experts"
    count = next((getattr(config, name) for name in names if getattr(config, name, None)), None)
    if count is None:
        raise UserError(f"model.router_loss: {config.model_type} has a balancing loss of another kind")
    return int(count)
