"""Tuning a language model to prefer the chosen reply of each pair."""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from isotrain.config.sections import Split
from isotrain.data.examples import Draw
from isotrain.errors import UserError
from isotrain.reference import NeedsReference
from isotrain.task import Measure
from isotrain.tasks.pairs.examples import PairBatch, PairExamples
from isotrain.tasks.pairs.task import PairTask
from isotrain.tasks.preference.config import PreferenceConfig
from isotrain.tasks.preference.losses import Replies
from isotrain.tasks.preference.mismatched import MismatchedPairs
from isotrain.tasks.preference.module import PreferenceModel
from isotrain.terminal import log
from isotrain.weights.submodel import call_in_root

_OF_BOTH_SIDES = ("margin", "chosen_reward", "rejected_reward", "chosen_logprob", "rejected_logprob")
# KTO's authors advise a ratio of the two classes' total weights within this.
_BALANCE = 4 / 3


class PreferenceTask(PairTask[PreferenceConfig, PreferenceModel], NeedsReference):
    config_class = PreferenceConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.takes_labels = self.config.method.name == "kto"
        self._mismatched: dict[PairExamples, MismatchedPairs] = {}
        #: Set in the copy that builds `method.reference`.
        self._frozen_name: str | None = None

    @classmethod
    def describe(cls) -> str:
        return "task preference"

    def with_defaults(self, config: PreferenceConfig) -> PreferenceConfig:
        return super().with_defaults(config.replace(method=config.method.with_defaults()))

    def examples(self, split: Split) -> PairExamples | None:
        examples, name = super().examples(split), self.config.method.name
        if examples is None:
            return None
        examples.learns_prompt, examples.counts_replies = name == "orpo", name == "kto"
        if name == "kto":
            if len(examples) < 2:
                raise UserError(
                    f"data.{split}: KTO compares each prompt with another row's reply, and there is one row"
                )
            if split == "train":
                self._report_balance(examples)
            mismatched = self._mismatched[examples] = MismatchedPairs(examples, self.row_tokenizer.max_length)
            self._note_longest(split, int(max(examples.lengths.max(), mismatched.lengths.max())))
        return examples

    def _report_balance(self, examples: PairExamples) -> None:
        (good, bad), method = np.count_nonzero(examples.lengths, axis=0).tolist(), self.config.method
        counts = f"data.train: {good:,} good replies and {bad:,} bad ones"
        if (
            not (good and bad)
            or 1 / _BALANCE <= good * method.desirable_weight / (bad * method.undesirable_weight) <= _BALANCE
        ):
            log.info(counts)
        else:
            weight = method.undesirable_weight * bad / good
            log.warning(
                f"{counts}. KTO works best if both kinds have about the same total weight; "
                f"for that, set method.desirable_weight={weight:.3g}"
            )

    def build(self) -> PreferenceModel:
        if self._frozen_name is None:
            model = self.build_language_model(PreferenceModel)
        else:
            model = self.build_frozen_model(self._frozen_name, "method.reference", PreferenceModel)
        model.method, model.has_dropout = self.config.method, bool(self.config.method.dropout)
        return model

    def prepare_whole_step(
        self, model: PreferenceModel, examples: Any, draws: Sequence[Draw], measure: Measure
    ) -> None:
        indices = [draw.index for draw in draws]
        if examples not in self._mismatched:
            supervised = (
                examples.lengths[indices, 0] - 1 if examples.learns_prompt else examples.reply_lengths[indices, 0]
            )
            model.pairs_per_token = len(draws) / int(supervised.sum())
            return
        mismatched = self._mismatched[examples]
        log_ratios = measure(partial(self.reference_values, model), mismatched, draws) - mismatched.reference[indices]
        model.baseline = max(0.0, log_ratios.sum().item() / int(np.count_nonzero(mismatched.lengths[indices])))

    def referenced_examples(self, examples: PairExamples) -> Sequence[PairExamples]:
        if not self.config.method.has_reference:
            return []
        return [examples, self._mismatched[examples]] if examples in self._mismatched else [examples]

    def reference_values(self, model: PreferenceModel, batch: PairBatch) -> Tensor:
        return call_in_root(model, model.reply_logprobs, batch)

    def reference_identity(self, model: PreferenceModel) -> object:
        scales = [each.scaling for each in model.modules() if hasattr(each, "lora_A")]
        return [model.network.config.to_json_string(), scales]

    def affects_reference(self, name: str) -> bool:
        model = (self.trained_config or self.config).model
        has_new_adapter = model.lora is not None and model.lora.adapter is None and model.start_from is None
        return not (has_new_adapter and ".default." in f"{name}.")

    def notes(self) -> dict[str, Any]:
        named = self.config.method.reference
        return super().notes() | {"reference": {"name": named, "checksum": self.reference_checksum}}

    def restore_notes(self, notes: Mapping[str, Any]) -> None:
        super().restore_notes(notes)
        if notes["reference"]["name"] == self.config.method.reference:  # or else the user has named another one now
            self.reference_checksum = notes["reference"]["checksum"]

    def reference_task(self) -> "PreferenceTask | None":
        if self.config.method.reference is None:
            return None
        other = copy.copy(self)
        other._frozen_name = self.config.method.reference
        return other

    def rewards(self, model: PreferenceModel, batch: PairBatch) -> Tensor:
        return model.rewards(Replies(model.reply_logprobs(batch), batch.reference, batch.reply_lengths))

    def step_metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        metrics = {name: total / weight for name, total in sums.items() if not name.startswith(("chosen", "rejected"))}
        sides = [side for side in ("chosen", "rejected") if sums[f"{side}_count"]]  # for KTO, a step may lack one
        means = {
            f"{side}_{name}": sums[f"{side}_{name}"] / sums[f"{side}_count"]
            for name in ("reward", "logprob")
            for side in sides
        }
        if len(sides) == 2:
            metrics["margin"] = means["chosen_reward"] - means["rejected_reward"]
        return metrics | means

    def metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        found = self.step_metrics(sums, weight)
        absent = {name: math.nan for name in _OF_BOTH_SIDES if name not in found}
        return {f"val_{name}": value for name, value in (found | absent).items()}
