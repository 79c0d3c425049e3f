"""A reward model: transformers' sequence classifier with one label, on packed batches."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from isotrain.config.parts import TransformersModel
from isotrain.errors import UserError
from isotrain.hub.location import Hub
from isotrain.hub.network import build_network
from isotrain.lm.batch import TokenBatch
from isotrain.lm.network import PackedNetwork
from isotrain.lm.spec import CausalLMSpec
from isotrain.weights.empty import shapes_only

RewardModelT = TypeVar("RewardModelT", bound="RewardModel")


def scored_index(ids: NDArray[np.int32], padding_token: int | None) -> int:
    """As in transformers, the last token that isn't the padding token. If that is EOS, a final EOS isn't scored."""
    return int(np.flatnonzero(ids != padding_token).max(initial=0))


def has_score_head(architecture: Any) -> bool:
    """Whether transformers' classifier for this type is a decoder that scores its last token."""
    if type(architecture) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return False
    with torch.device("meta"):
        return hasattr(AutoModelForSequenceClassification.from_config(copy.deepcopy(architecture)), "score")


class RewardModel(PackedNetwork):
    def scores(self, batch: TokenBatch, indices: Sequence[int]) -> Tensor:
        """The scores at these ascending indices of `batch.ids`. The head computes in fp32, so that few scores tie."""
        hidden = self.hidden_states(batch, indices)
        with torch.autocast(hidden.device.type, enabled=False):
            return self._head(hidden.to(self._head.weight.dtype))[:, 0].float()

    def probe_values(self, batch: TokenBatch) -> Tensor:
        hidden = self.hidden_states(batch).float()  # a new head is zero, and would hide any fault
        return (hidden * torch.linspace(-1, 2, hidden.shape[1], device=hidden.device)).mean(1)

    def _cheap_head_input(self, hidden: Tensor) -> Tensor:
        return hidden  # the stock forward pass goes on to pick one of the scores


class RewardModelSpec(CausalLMSpec):
    """From a language model, which gets a head of zeros, or from a reward model."""

    def __init__(self, settings: TransformersModel, hub: Hub, seed: int, new_tokens: Sequence[str] = ()) -> None:
        super().__init__(settings, hub, seed, new_tokens)
        self._check_architecture()
        self.architecture.num_labels = 1
        if self.settings.lora is not None and self.settings.lora.adapter is not None:
            from isotrain.hub.lora import check_has_score_head

            check_has_score_head(self.settings.lora.adapter, hub)
        # An adapter's folder can't change its base's config, so a padding token in that comes first.
        tokenizer, own = self.tokenizer, getattr(self.architecture.get_text_config(), "pad_token_id", None)
        candidates = own, tokenizer.pad_token_id, tokenizer.eos_token_id
        self.pad_token_id: int = next(each for each in candidates if each is not None and 0 <= each < len(tokenizer))
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.pad_token_id)

    def _check_architecture(self) -> None:
        has_head = type(self.architecture) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if has_head:
            with shapes_only():
                has_head = hasattr(self._stock_network(self.architecture), "score")
        if not has_head:
            model_type = self.architecture.model_type
            raise UserError(f"model.name: transformers has no class that scores the last token of a {model_type}")

    def _stock_network(self, architecture: Any) -> Any:
        is_classifier = any(name.endswith("SequenceClassification") for name in architecture.architectures or [])
        auto_class, new_head = AutoModelForSequenceClassification, None if is_classifier else "score.weight"
        return build_network(auto_class, architecture, self.settings, self._hub, "model.name", new_head)

    @property
    def _sets_towers_aside(self) -> bool:
        return True

    def _adapter_task_type(self, network: Any, has_towers: bool) -> str:
        return "SEQ_CLS"

    def build_reward_model(self, model_class: type[RewardModelT]) -> RewardModelT:
        model = self._build(model_class, learnt_stop=None)
        # Only now: an embedding that was built with it would never train that token.
        model.network.config.get_text_config().pad_token_id = self.pad_token_id
        return model
