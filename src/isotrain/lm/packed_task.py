"""What any task does for the language models in its module, wherever they are in it and however many."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from isotrain.errors import UserError
from isotrain.lm.network import PackedNetwork
from isotrain.lm.probe import choose_path, expect_path
from isotrain.lm.splitting import can_split, split_weights
from isotrain.parallel.groups import RankGroup
from isotrain.parallel.layout import SplitAxis
from isotrain.parallel.sequence import SequenceGroup
from isotrain.parallel.shards import Split
from isotrain.tally import Tally
from isotrain.task import ConfigT, ExamplesT, ModelT, Rehearse, Task
from isotrain.terminal import log


def language_models(module: nn.Module, prefix: str = "") -> dict[str, PackedNetwork]:
    """By the prefix that their names have in the state dict. It doesn't look inside their networks, so it is quick."""
    found = {prefix: module} if isinstance(module, PackedNetwork) else {}
    for name, child in module.named_children():
        if not (isinstance(module, PackedNetwork) and child is module.network):
            found |= language_models(child, f"{prefix}{name}.")
    return found


class PackedTask(Task[ConfigT, ModelT, ExamplesT]):
    """Gives each language model its fast path, after a probe, and its groups of ranks."""

    returns_whole_sums = True
    #: Subclasses set both: `runtime.fast_path`, and the most tokens that a sample will have.
    wants_fast_path: bool
    longest_sample: int
    #: Set this if batches come from `pack_groups`, so that the probe covers that too.
    shares_prompts = False

    def skeleton(self) -> ModelT:
        model = super().skeleton()
        if self.wants_fast_path:
            for language_model in language_models(model).values():
                expect_path(language_model, self.longest_sample)
        return model

    def fall_back(self, model: ModelT) -> bool:
        fast = [each for each in language_models(model).values() if each.fast]
        for language_model in fast:
            language_model.use_fast_path(False)
        return bool(fast)

    def split_sequences(self, model: ModelT, group: SequenceGroup) -> None:
        for language_model in language_models(model).values():
            language_model.sequence_group = group

    def split_degrees(
        self, model: ModelT, axis: SplitAxis | Literal["sequence"], candidates: Sequence[int]
    ) -> list[int]:
        models = language_models(model).values()
        if axis != "sequence":
            return can_split(models, axis, candidates)
        if not all(each.fast and not each.mixers for each in models):
            return [1]
        heads = min(getattr(each.network.config.get_text_config(), "num_attention_heads", 1) for each in models)
        return [degree for degree in candidates if degree <= heads]

    def split_weights(self, model: ModelT, axis: SplitAxis, group: RankGroup) -> Mapping[nn.Parameter, Split]:
        return split_weights(language_models(model).values(), axis, group)

    def tallies(self, model: ModelT) -> Sequence[Tally]:
        return [tally for each in language_models(model).values() for tally in each.tallies()]

    def prove(self, model: ModelT, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> dict[str, Any]:
        reasons, models = [], language_models(model)
        for prefix, language_model in models.items():
            reason: str | None = "runtime.fast_path is false"
            if self.wants_fast_path:
                reason = self._choose_path(language_model, rehearse, precisions)
            if reason is not None and language_model.sequence_group is not None:
                model_type = language_model.network.config.model_type
                raise UserError(f"parallel.sequence: {model_type} can't be split, because {reason}")
            if reason is not None:
                reasons.append(
                    reason if len(models) == 1 or not prefix else f"for {prefix.removesuffix('.')}, {reason}"
                )
        if not reasons:
            log.info("Fast path: padding-free packing and a chunked loss. It matched the stock model on a test batch.")
            return {"path": "fast"}
        log.info(f"Plain path: samples run one at a time, without packing, because {'; and '.join(reasons)}.")
        return {"path": "plain", "path_reason": "; and ".join(reasons)}

    def _choose_path(self, model: PackedNetwork, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> str | None:
        """A model's `tp_plan` may be wrong about its heads, and packing still be right."""
        choose = partial(choose_path, model, rehearse, precisions, self.longest_sample, self.shares_prompts)
        with_split_heads = choose()
        if with_split_heads is None or not model.stop_splitting_features():
            return with_split_heads
        if (reason := choose()) is None:
            log.warning(
                "parallel.tensor: every rank computes all heads and holds all activations, which the memory forecast "
                f"may not have counted. Splitting the heads failed: {with_split_heads}."
            )
        return reason

    def samples_per_pass(self, model: ModelT) -> int | None:
        return self.max_samples if all(each.fast for each in language_models(model).values()) else 1

    def flops(self, model: ModelT, sizes: Sequence[int], weight: float) -> float:
        return sum(each.flops(sizes, weight) for each in language_models(model).values())
