"""Training a causal language model on completions, conversations or plain text, by cross-entropy."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from isotrain.config.sections import Split
from isotrain.data.examples import Examples
from isotrain.errors import UserError
from isotrain.lm import CausalLM, LanguageConfig, LanguageTask, TextExamples, prefixes
from isotrain.lm.probe import can_share_prefixes
from isotrain.lm.schemas import PreferenceRows
from isotrain.lm.task import cross_entropy_metrics
from isotrain.task import Rehearse
from isotrain.terminal import log


class TextTask(LanguageTask[LanguageConfig, CausalLM]):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._prefix_sharing, self._data_has_prefixes = prefixes.PrefixSharing(), False

    @classmethod
    def describe(cls) -> str:
        return "task text"

    def lists_examples_together(self) -> bool:
        return type(self).examples is TextTask.examples

    def examples(self, split: Split) -> Examples | None:
        try:
            examples = super().examples(split)
        except PreferenceRows as error:
            how = "set task=preference, and for single replies method.name=kto"
            raise UserError(f"data.{split}: for preference tuning, {how}.\n{error}") from None
        # In plain text, every token is a target.
        if isinstance(examples, TextExamples) and self._kind != "text" and not self.config.data.isolate_documents:
            examples.prefix_sharing = self._prefix_sharing
            if split == "train":
                tried = range(0, len(examples), max(1, len(examples) // prefixes.EXAMPLES_TRIED))
                self._data_has_prefixes = prefixes.suits_data([examples.tokens(index) for index in tried])
        return examples

    def _expects_shared_prefixes(self, model: CausalLM) -> bool:
        """A subclass's own module may do anything with a batch."""
        return self._data_has_prefixes and type(model) is CausalLM and prefixes.suits_model(model)

    def skeleton(self) -> CausalLM:
        model = super().skeleton()
        self._prefix_sharing.is_on = self._expects_shared_prefixes(model)
        return model

    def prove(self, model: CausalLM, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> dict[str, Any]:
        facts = super().prove(model, rehearse, precisions)
        self._prefix_sharing.is_on = self._expects_shared_prefixes(model) and can_share_prefixes(
            model, rehearse, precisions[0], self.longest_sample
        )
        if not self._prefix_sharing.is_on:
            return facts
        log.info("Samples share long prefixes, so each micro-batch computes those only once.")
        return facts | {"shares_prefixes": True}

    def build(self) -> CausalLM:
        return self.build_language_model()

    def metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        return cross_entropy_metrics(sums, weight)
