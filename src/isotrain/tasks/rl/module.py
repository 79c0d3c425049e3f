"""The policy with its loss, and the frozen models beside it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from isotrain.lm import CausalLM
from isotrain.task import Sums
from isotrain.tasks.rl.config import RLMethod
from isotrain.tasks.rl.rollout import RolloutBatch

# The exponential of more than this would give an infinite gradient, even where the clip then discards it.
_LARGEST_LOG_RATIO = 20.0


def clipped_loss(log_ratios: Tensor, advantages: Tensor, method: RLMethod) -> tuple[Tensor, Tensor]:
    """PPO's surrogate loss of each entry, and whether the clip has cut its gradient."""
    ratios = log_ratios.clamp(max=_LARGEST_LOG_RATIO).exp()
    plain, clipped = ratios * advantages, ratios.clamp(1 - method.clip, 1 + (method.clip_high or 0)) * advantages
    return -torch.minimum(plain, clipped), clipped < plain


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """For each token, an estimate that is never negative."""
    gap = (reference - logprobs).clamp(max=_LARGEST_LOG_RATIO)
    return gap.expm1() - gap


class Policy(CausalLM):
    """Its weights have the names that they have in any `CausalLM`, so it can start from another task's checkpoint."""

    method: RLMethod
    #: Without one, the reference is the policy with its adapter switched off.
    reference: CausalLM | None

    def reward_model(self, number: int) -> nn.Module:
        return self.get_submodule(f"reward_{number}")

    def reply_logprobs(self, batch: RolloutBatch) -> Tensor:
        return self.logprobs(batch.tokens, temperature=self.method.temperature)

    def reference_logprobs(self, batch: RolloutBatch) -> Tensor:
        if self.reference is not None:
            return self.reference.logprobs(batch.tokens, temperature=self.method.temperature)
        with self._without_adapter():
            return self.reply_logprobs(batch)

    @contextmanager
    def _without_adapter(self) -> Iterator[None]:
        """PEFT's own switch also changes `requires_grad`, which FSDP and `model.freeze` rely on."""
        scales = [(each.scaling, dict(each.scaling)) for each in self.network.modules() if hasattr(each, "lora_A")]
        for scaling, _ in scales:
            scaling.update(dict.fromkeys(scaling, 0.0))
        try:
            yield
        finally:
            for scaling, before in scales:
                scaling.update(before)

    def forward(self, batch: RolloutBatch) -> Sums:  # type: ignore[override]
        method, owners, logprobs = self.method, batch.owners, self.reply_logprobs(batch).double()
        log_ratios = logprobs - (logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs)
        before = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
        sums = {"sampling_error": (before - batch.sampled_logprobs).abs().sum()}
        kl = None if batch.reference_logprobs is None else kl_estimate(logprobs, batch.reference_logprobs)
        if kl is not None:
            sums["kl"] = kl.detach().sum()

        if method.name == "rloo":  # its ratio is the whole reply's, and its KL penalty is in the advantage
            losses, is_clipped = clipped_loss(batch.tokens.sum_per_sample(log_ratios), batch.advantages, method)
            return {"loss": (losses * batch.weights).sum(), "clipped": is_clipped[owners].sum(), **sums}
        losses, is_clipped = clipped_loss(log_ratios, batch.advantages[owners], method)
        if kl is not None:  # the ratio makes its gradient that of the true KL divergence
            losses = losses + (method.beta or 0) * kl * log_ratios.clamp(max=_LARGEST_LOG_RATIO).exp()
        return {"loss": (losses * batch.weights[owners]).sum(), "clipped": is_clipped.sum(), **sums}
