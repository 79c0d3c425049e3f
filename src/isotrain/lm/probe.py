"""Decides whether a model may take the fast path, by comparing it with the model's stock forward pass."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotrain import cpu
from isotrain.data.examples import Draw
from isotrain.errors import TrainingError, UserError, brief
from isotrain.hub.towers import output_layer
from isotrain.lm import mixers
from isotrain.lm.attention import PACKED, Unsupported
from isotrain.lm.batch import TokenBatch, Tokens, pack, pack_groups
from isotrain.lm.head import LogitMap
from isotrain.lm.model import CausalLM
from isotrain.lm.network import PackedNetwork
from isotrain.probing import training_fault
from isotrain.randomness.keys import derive, random_words
from isotrain.randomness.masks import token_keys
from isotrain.task import Rehearse, Sums

_LENGTHS = [13, 6, 19]
# The error allowed in the targets' losses, as a share of their spread. Rounding stays several times below it.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def choose_path(
    model: PackedNetwork, rehearse: Rehearse, precisions: Sequence[torch.dtype], longest: int, shares_prompts: bool
) -> str | None:
    """Put the model on the fast path, or return why it stays on the plain one."""
    try:
        _switch_to_fast_path(model, longest)
        probe = _Probe(model, rehearse, longest)
        if isinstance(model, CausalLM):
            model.logit_map = probe.measure_logit_map(precisions[0])
        for dtype in precisions:
            probe.compare(dtype)
            if shares_prompts:
                probe.compare_shared(dtype)
            if rehearse.will_train and not model.inference_only:
                fault = training_fault(partial(probe.gradients, dtype, shares_prompts), dtype)
                if fault is not None:
                    raise Unsupported(fault)
    except Unsupported as reason:
        model.use_fast_path(False)
        _Probe(model, rehearse, longest).check_causal(precisions[0])
        return str(reason)
    return None


def can_share_prefixes(model: PackedNetwork, rehearse: Rehearse, dtype: torch.dtype, longest: int) -> bool:
    """For a model that is on the fast path, and stays there."""
    probe = _Probe(model, rehearse, longest)
    try:
        probe.compare_shared(dtype, own_masks=True)
        return not rehearse.will_train or training_fault(partial(probe.gradients, dtype, True), dtype) is None
    except Unsupported:
        return False
    finally:
        model.use_fast_path(True)


def expect_path(model: PackedNetwork, longest: int) -> None:
    """As far as can be known without weights."""
    try:
        _switch_to_fast_path(model, longest)
    except Unsupported:
        model.use_fast_path(False)


def _switch_to_fast_path(model: PackedNetwork, longest: int) -> None:
    _check_what_a_probe_cannot_see(model, longest)
    model.use_fast_path(True)
    if model.network.config._attn_implementation != PACKED:
        raise Unsupported("its attention doesn't go through the attention interface of transformers")


def _check_what_a_probe_cannot_see(model: PackedNetwork, longest: int) -> None:
    network, config = model.network, model.network.config.get_text_config()
    # These can start with zero weights, or nearly, and leak between samples only once they have been trained.
    layer_types, known = getattr(config, "layer_types", None) or [], {"full_attention", "sliding_attention"}
    if len(model.mixers) == sum(kind in mixers.LAYER_TYPES for kind in layer_types):
        known.update(mixers.LAYER_TYPES)
    if kinds := sorted(set(layer_types) - known):
        raise Unsupported(f"it has layers of type {', '.join(kinds)}")
    in_mixers = {module for mixer in model.mixers for module in mixer.module.modules()}
    if any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in set(network.get_decoder().modules()) - in_mixers):
        raise Unsupported("its convolutional or recurrent layers would carry state from one sample to the next")
    if getattr(config, "attn_temperature_tuning", False):
        raise Unsupported("attn_temperature_tuning depends on a token's place in the batch")
    if rope_depends_on_batch(model, longest):
        raise Unsupported("longrope scales positions by the longest sample of the batch")
    if output_layer(network) is None:
        raise Unsupported("it has no separate output layer")


def rope_depends_on_batch(model: PackedNetwork, longest: int) -> bool:
    """`dynamic` scaling doesn't: it starts beyond the model's position limit, which no sample exceeds."""
    rope = getattr(model.network.config.get_text_config(), "rope_parameters", None) or {}
    return any(
        settings.get("rope_type") == "longrope" and longest > settings["original_max_position_embeddings"]
        for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]
    )


class _Probe:
    """A few short samples of random tokens, with dropout on, so that its masks are compared too."""

    def __init__(self, model: PackedNetwork, rehearse: Rehearse, longest: int) -> None:
        self.model, self.rehearse, self.longest = model, rehearse, longest
        self.draws = [Draw(index, derive("probe", index)) for index in range(len(_LENGTHS))]
        self.samples = [self._sample(index, min(length, longest)) for index, length in enumerate(_LENGTHS)]

    def _sample(self, name: int | str, length: int, prompt: int = 1) -> Tokens:
        ids = random_words(derive("probe tokens", name), length) % self.model.vocabulary
        return Tokens(ids.astype(np.int32), np.arange(length) >= prompt, 0)

    def _losses(self, samples: Sequence[Tokens], draws: Sequence[Draw], dtype: torch.dtype, fast: bool) -> Tensor:
        return self._values(pack(samples, [draw.key for draw in draws]), draws, dtype, fast)

    def _values(self, batch: TokenBatch, draws: Sequence[Draw], dtype: torch.dtype, fast: bool) -> Tensor:
        rehearse = self.rehearse.with_forward(lambda batch: {"values": self.model.probe_values(batch)})
        with on_path(self.model, fast), self._always_limiting_last_mlp():
            return rehearse(batch, draws, dtype)["values"].double()

    def _with_other_reply(self, sample: Tokens) -> list[Tokens]:
        """The sample, and a shorter one with the same prompt."""
        prompt = int(sample.targets.argmax())
        other = self._sample("other reply", max(prompt + 1, len(sample.ids) - 2), prompt)
        return [sample, other._replace(ids=np.concatenate([sample.ids[:prompt], other.ids[prompt:]]))]

    def _weighted_values(self, batch: TokenBatch) -> Sums:
        """Each target has another weight, as in a loss on log-probabilities."""
        values = self.model.probe_values(batch)
        # Squared, since a sum near zero would have a large relative error.
        return {"loss": (values.square() * torch.linspace(0.5, 1, len(values), device=values.device)).sum() / 8}

    @contextmanager
    def _always_limiting_last_mlp(self) -> Iterator[None]:
        """It wouldn't be for samples that are nearly all targets."""
        last_mlp = self.model.last_mlp
        if last_mlp is None:
            yield
            return
        usual, last_mlp.max_share = last_mlp.max_share, math.inf
        try:
            yield
        finally:
            last_mlp.max_share = usual

    def gradients(self, dtype: torch.dtype, shares_prompts: bool, attempt: int, fast: bool) -> Sums:
        """Through the code that trains: with a prompt, and with a sample that is long enough for any kernel."""
        model, draws = self.model, self.draws[:2]
        long = cpu.shortest_attention() if self.longest >= cpu.shortest_attention() else min(self.longest, 19)
        lengths = [long, min(self.longest, 6)]
        samples = [self._sample(f"{attempt} {n}", n, prompt=max(1, n // 2, n - 16)) for n in lengths]
        batches = [slice(0, 2)] if fast else [slice(0, 1), slice(1, 2)]
        passes = [(pack(samples[some], [draw.key for draw in draws[some]]), draws[some]) for some in batches]
        if shares_prompts:
            groups = list(map(self._with_other_reply, samples))
            passes = [(pack_groups(groups, [draw.key for draw in draws]), draws)]
        # The gradient that reaches the embeddings counts even where they are frozen: a projector learns from it.
        leaves: dict[str, Tensor] = {}

        def tap(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            zeros = torch.zeros(embedded.shape[-1], device=embedded.device, requires_grad=True)
            return embedded + leaves.setdefault("the embedded tokens", zeros).to(embedded.dtype)

        forward = model.cross_entropy if isinstance(model, CausalLM) and not shares_prompts else self._weighted_values
        with (
            self._without_router_loss(),
            on_path(self.model, fast),
            model.network.get_input_embeddings().register_forward_hook(tap),
        ):
            return self.rehearse.with_forward(forward).gradients(passes, dtype, leaves)

    @contextmanager
    def _without_router_loss(self) -> Iterator[None]:
        """It needs the counts of a whole step."""
        if not isinstance(self.model, CausalLM):
            yield
            return
        router_loss, self.model.router_loss = self.model.router_loss, None
        try:
            yield
        finally:
            self.model.router_loss = router_loss

    def measure_logit_map(self, dtype: torch.dtype) -> LogitMap:
        """Feeds known values to whatever follows the output layer. A cap far above a probe's logits shows too."""
        network = self.model.network
        ramp = torch.tensor([2.0**-20, 2.0**60, -300.0, -20.0, -1.0, 0.0, 3.0, 45.0])
        seen: list[Tensor] = []

        def replace(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
            return ramp.to(logits.device)[torch.arange(logits.shape[-1]) % len(ramp)].expand(logits.shape).clone()

        with (
            network.get_output_embeddings().register_forward_hook(replace),
            network.register_forward_hook(lambda _, __, output: seen.append(output.logits[0, -1].float().cpu())),
        ):
            self._losses(self.samples[:1], self.draws[:1], dtype, fast=False)
        given, got = ramp[torch.arange(len(seen[0])) % len(ramp)], seen[0]
        logit_map = LogitMap(float(got[0] / given[0]), float(got[1]) if abs(got[1]) < 2**30 else None)
        if not torch.allclose(logit_map(given), got, rtol=1e-5, atol=0):
            raise Unsupported("it changes its logits by more than a factor and a soft cap")
        return logit_map

    def check_causal(self, dtype: torch.dtype) -> None:
        """A model that sees the token that it is to predict would learn nothing, at a loss that looks excellent."""
        sample, draws = self.samples[0], self.draws[:1]
        half = len(sample.ids) // 2
        edited = sample._replace(
            ids=np.concatenate([sample.ids[:half], self._sample("edited", len(sample.ids)).ids[half:]])
        )
        before, after = (self._losses([each], draws, dtype, fast=False) for each in (sample, edited))
        change = (after - before)[: half - 1].abs()
        if len(change) and change.max() > _TOLERANCE[dtype] * before.std():
            model_type = self.model.network.config.model_type
            raise UserError(
                f"model.name: {model_type} sees later tokens with this config, so it can't learn to predict them"
            )

    def compare_shared(self, dtype: torch.dtype, own_masks: bool = False) -> None:
        """Two replies to one prompt, which the fast path computes once, against each sample whole.

        With `own_masks`, each whole sample has other dropout masks, so any dropout shows as a difference.
        """
        lengths = [min(length, self.longest) for length in _LENGTHS]
        groups = [self._with_other_reply(self._sample(f"shared {n}", n, prompt=n // 2)) for n in lengths]
        batch = pack_groups(groups, [draw.key for draw in self.draws])
        if own_masks:
            batch = batch._replace(dropout_keys=token_keys(0, len(batch.ids)))
        stock, fast = (self._values(batch, self.draws, dtype, fast) for fast in (False, True))
        require_close(fast, stock, dtype, "a probe with shared prompts")

    def compare(self, dtype: torch.dtype) -> None:
        alone = zip(self.samples, self.draws, strict=True)
        stock = torch.cat([self._losses([sample], [draw], dtype, fast=False) for sample, draw in alone])
        fast = self._losses(self.samples, self.draws, dtype, fast=True)
        require_close(fast, stock, dtype, "a probe")
        if dtype == torch.float32:
            return
        # 16-bit rounding could hide a small leak from the check above. Shapes stay equal here, so rounding does too.
        first = len(self.samples[0].ids)
        edited = self._losses([self._sample("edited", first), *self.samples[1:]], self.draws, dtype, fast=True)
        if (edited - fast)[first - 1 :].ne(0).float().mean() > 0.5:
            raise Unsupported("on a probe, editing one sample changed the losses of another")


@contextmanager
def on_path(model: PackedNetwork, fast: bool) -> Iterator[None]:
    model.use_fast_path(fast)
    try:
        yield
    except (Unsupported, UserError, TrainingError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not fast:
            raise
        raise Unsupported(f"it fails on packed samples ({type(error).__name__}: {brief(error)})") from error


def require_close(fast: Tensor, stock: Tensor, dtype: torch.dtype, probe: str) -> None:
    allowed = _TOLERANCE[dtype] * stock.std() + 1e-6 * stock.abs().max()
    error = (fast - stock).square().mean().sqrt()
    if not error <= allowed:  # which catches NaN too
        raise Unsupported(f"on {probe}, its losses are {error:.2g} from the stock ones ({allowed:.2g} is allowed)")
