"""Training a causal language model on completions, conversations or plain text, by cross-entropy."""

from collections.abc import Mapping

from isotrain.config.sections import Split
from isotrain.data.examples import Examples
from isotrain.errors import UserError
from isotrain.lm import CausalLM, LanguageConfig, LanguageTask
from isotrain.lm.schemas import PreferenceRows
from isotrain.lm.task import cross_entropy_metrics


class TextTask(LanguageTask[LanguageConfig, CausalLM]):
    @classmethod
    def describe(cls) -> str:
        return "task text"

    def lists_examples_together(self) -> bool:
        return type(self).examples is TextTask.examples

    def examples(self, split: Split) -> Examples | None:
        try:
            return super().examples(split)
        except PreferenceRows as error:
            how = "set task=preference, and for single replies method.name=kto"
            raise UserError(f"data.{split}: for preference tuning, {how}.\n{error}") from None

    def build(self) -> CausalLM:
        return self.build_language_model()

    def metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        return cross_entropy_metrics(sums, weight)
