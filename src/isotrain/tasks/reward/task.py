"""Training a reward model, which gives the chosen reply of each pair the higher score."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from isotrain.config.sections import Split
from isotrain.data.examples import RowCounts
from isotrain.data.feed import to_device
from isotrain.data.inputs import InputFormat, Question, Request
from isotrain.data.rows import Row
from isotrain.errors import UserError
from isotrain.lm import Tokens, pack
from isotrain.lm.conversion import Converter
from isotrain.lm.messages import holds_messages
from isotrain.lm.questions import read_question
from isotrain.lm.reward_model import RewardModel, RewardModelSpec, scored_index
from isotrain.lm.schemas import detect
from isotrain.task import Sums
from isotrain.tasks.pairs.examples import PairBatch, PairExamples
from isotrain.tasks.pairs.schemas import chosen_side
from isotrain.tasks.pairs.task import PairTask
from isotrain.tasks.reward.config import RewardConfig
from isotrain.terminal import log
from isotrain.weights.submodel import call_in_root


class PairedRewardModel(RewardModel):
    centering = 0.0

    def rewards(self, batch: PairBatch) -> Tensor:
        return batch.by_side(self.scores(batch.tokens, batch.scored).double())

    def forward(self, batch: PairBatch) -> Sums:
        chosen, rejected = self.rewards(batch).unbind(1)
        losses = -F.logsigmoid(chosen - rejected - batch.margins) + self.centering * (chosen + rejected).square()
        return {
            "loss": losses.sum(),
            "accuracy": (chosen > rejected).sum(),
            "margin": (chosen - rejected).sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }


class RewardTask(PairTask[RewardConfig, PairedRewardModel]):
    config_class = RewardConfig
    reads_margin = True
    writes_text = False
    spec: RewardModelSpec

    @classmethod
    def describe(cls) -> str:
        return "task reward"

    def make_spec(self) -> RewardModelSpec:
        return RewardModelSpec(self.config.model, self.hub, self.config.seed, self.config.model.new_tokens)

    def examples(self, split: Split) -> PairExamples | None:
        examples = super().examples(split)
        if examples is not None:
            examples.padding_token = self.spec.pad_token_id
        self._target_share = 0.0  # no token reaches a vocabulary's logits
        return examples

    def build(self) -> PairedRewardModel:
        model, method = self.spec.build_reward_model(PairedRewardModel), self.config.method
        model.centering, model.has_dropout = method.centering, bool(method.dropout)
        return model

    def rewards(self, model: PairedRewardModel, batch: PairBatch) -> Tensor:
        return model.rewards(batch)

    def generate(self, model: RewardModel, prompt: str | Sequence[Mapping[str, Any]], index: int) -> float:  # type: ignore[override]
        """The score of a text, or of a conversation, which may be given as JSON."""
        ids = self._ids_to_score(prompt)
        if not len(ids):
            raise UserError("there is no text to score")
        self.spec.check_length("The text's length", len(ids))
        batch = to_device(pack([Tokens(ids, np.zeros(len(ids), dtype=bool))], [0]), self.device)
        return call_in_root(model, model.scores, batch, [scored_index(ids, self.spec.pad_token_id)]).item()

    def input_format(self) -> InputFormat:
        """A row's whole text or conversation is scored. Of a pair, that is the chosen side."""

        def parse(row: Row, _: Path) -> Question:
            prompt, answer = read_question(Converter(chosen_side(row)), as_chat=self._kind == "chat")
            if isinstance(prompt, str):
                whole: Any = prompt + (answer or "")
            else:
                whole = prompt.messages + ([] if answer is None else [{"role": "assistant", "content": answer}])
            return Question(Request(whole), whole)

        return super().input_format()._replace(parse=parse)

    def _ids_to_score(self, given: Any) -> np.ndarray:
        """As in training. A text for a model that has learnt on conversations is taken to have its template already."""
        is_conversation = holds_messages(given)
        if self._kind == "chat" and isinstance(given, str) and not is_conversation:
            ids = self.tokenizer(given, add_special_tokens=False)["input_ids"]
            if set(self.row_tokenizer.chat.stop_tokens).isdisjoint(ids):
                log.warning(
                    "The model has learnt on conversations, and this text isn't one. Give its messages as JSON."
                )
            return np.array(ids, dtype=np.int32)
        if is_conversation and self._kind != "chat":
            log.warning("The model has learnt on plain texts, and scores this conversation in its chat template.")
            self._prepare_chat()
        field = "messages" if is_conversation else "text"
        row, counts = Row("the input", {field: given}, [field]), RowCounts()
        schema = detect(row)
        tokens = self.row_tokenizer.encode_row(schema.kind, schema.apply(row), counts)
        for warning in counts.warnings:
            log.warning(f"The input: {warning}.")
        return tokens.ids
