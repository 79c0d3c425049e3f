"""Reward models as frozen parts of the task's module, so that they are sharded, offloaded and forecast with it."""

from collections.abc import Sequence
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from isotrain.config.parts import Lora, TransformersModel
from isotrain.data.examples import Draw, Examples, RowCounts
from isotrain.data.rows import Row
from isotrain.errors import TrainingError, UserError
from isotrain.hub.architecture import load_architecture, position_limit
from isotrain.hub.export import holds_adapter, read_adapter_config
from isotrain.hub.location import Hub
from isotrain.hub.network import build_network
from isotrain.inference import current_inference
from isotrain.lm import TokenBatch, Tokens, pack_groups
from isotrain.lm.reward_model import RewardModel, RewardModelSpec, has_score_head, scored_index
from isotrain.lm.tokenizer import try_tokenizer
from isotrain.lm.tokenizing import RowTokenizer
from isotrain.tasks.rl.groups import Group, cut_into_pieces
from isotrain.terminal import log
from isotrain.weights.submodel import Submodel, call_in_root

_KEY = "method.rewards"


class _Batch(NamedTuple):
    #: Packed for a decoder. For an encoder, the padded arguments of its forward pass.
    inputs: Any
    scored: list[int]
    #: How many replies each piece has.
    counts: list[int]


class EncoderClassifier(Submodel):
    """A model that reads a prompt and a reply in both directions, such as DeBERTa."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def scores(self, inputs: dict[str, Tensor], _: Sequence[int]) -> Tensor:
        return self.network(**inputs).logits[:, 0].float()


class Judge:
    """A reward model before it is built, and the way in which it reads a prompt with a reply."""

    def __init__(self, source: str, hub: Hub, trust_remote_code: bool) -> None:
        self.source, self._hub = source, hub
        self._settings = _settings_for(source, trust_remote_code)
        self._architecture = load_architecture(self._settings, hub, _KEY)
        is_classifier = any(each.endswith("SequenceClassification") for each in self._architecture.architectures or [])
        if self._settings.lora is None and not (is_classifier and self._architecture.num_labels == 1):
            raise UserError(f"{_KEY}: {source} is no reward model: that is a sequence classifier with one label")
        self._spec, self._has_warned = None, False
        if has_score_head(self._architecture):
            self._spec = RewardModelSpec(self._settings, hub, seed=0)
            self.tokenizer = self._spec.tokenizer
            self._row_tokenizer = RowTokenizer(self.tokenizer, self._spec.vocabulary)
        else:
            self.tokenizer = try_tokenizer(hub.locate(source, _KEY), trust_remote_code)
            if isinstance(self.tokenizer, str):
                raise UserError(f"{_KEY}: can't load a tokenizer from {source} ({self.tokenizer})")
        limit = position_limit(self._architecture) or self.tokenizer.model_max_length
        self.limit: int = limit if self._spec else min(limit, self.tokenizer.model_max_length)

    @property
    def reads_conversations(self) -> bool:
        return self._spec is None or bool(self.tokenizer.chat_template)

    def build(self) -> RewardModel | EncoderClassifier:
        model: RewardModel | EncoderClassifier
        if self._spec is not None:
            model = self._spec.build_reward_model(RewardModel)
        else:
            auto_class = AutoModelForSequenceClassification
            model = EncoderClassifier(build_network(auto_class, self._architecture, self._settings, self._hub, _KEY))
        model.inference_only = True
        return model.requires_grad_(False).eval()

    def score(self, root: nn.Module, model: Any, groups: Sequence[Group], one_by_one: bool) -> NDArray[np.float64]:
        """For all replies in turn. Every rank calls it alike, and computes a share."""
        pieces, width = [], len(groups[0].replies)
        for group in groups:
            encoded = [self._encode(group, number) for number in range(width)]
            shared = 0 if self._spec is None else len(commonprefix([each["input_ids"] for each in encoded]))
            lengths = [len(each["input_ids"]) - shared for each in encoded]
            pieces += [[encoded[n] for n in piece] for piece in cut_into_pieces(shared, lengths, one_by_one)]

        def scores_by_piece(batch: _Batch) -> Tensor:
            scores = model.scores(batch.inputs, batch.scored).split(batch.counts)
            return torch.stack([F.pad(each, (0, width - len(each))) for each in scores])

        measure, examples = current_inference().measure, _Texts(pieces, self.tokenizer, self._spec)
        assert measure is not None
        padded = measure(
            partial(call_in_root, root, scores_by_piece), examples, [Draw(n, 0) for n in range(len(pieces))]
        )
        scores = torch.cat([row[: len(piece)] for row, piece in zip(padded, pieces, strict=True)]).double().numpy()
        if len(bad := np.flatnonzero(~np.isfinite(scores))):
            place = groups[bad[0] // width].question.place
            raise TrainingError(f"The reward model {self.source} returned {scores[bad[0]]} for a reply to {place}")
        return scores

    def _encode(self, group: Group, number: int) -> dict[str, list[int]]:
        """A decoder reads what `task: reward` trains on. An encoder gets the prompt and the reply as a pair."""
        prompt, place, reply = group.question.prompt, group.question.place, group.texts[number]
        if self._spec is None:
            asked = prompt if isinstance(prompt, str) else "\n\n".join(turn["content"] for turn in prompt)
            encoded = dict(self.tokenizer(asked, reply, verbose=False))
        elif isinstance(prompt, str):
            row = Row(place, {"text": group.whole_texts[number]}, ["text"])
            encoded = {"input_ids": self._row_tokenizer.encode_row("text", row, RowCounts()).ids.tolist()}
        else:
            messages = [*prompt, {"role": "assistant", "content": reply}]
            text = self._row_tokenizer.chat.render(messages, tools=group.question.tools)
            encoded = {"input_ids": self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]}
        if len(encoded["input_ids"]) > self.limit:
            # Not an error: a reply's text may have more tokens here than it was sampled with, at any time in a run.
            self._warn_of_shortening(place)
            encoded = {name: values[:1] + values[1 - self.limit :] for name, values in encoded.items()}
        return encoded

    def _warn_of_shortening(self, place: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{_KEY}: {place} with its reply is longer than the {self.limit} positions of {self.source}. "
                "It scores only the end of such a text."
            )


def _settings_for(source: str, trust_remote_code: bool) -> TransformersModel:
    if not holds_adapter(Path(source)):
        return TransformersModel(name=source, trust_remote_code=trust_remote_code)
    stored = read_adapter_config(Path(source))
    if stored.get("task_type") != "SEQ_CLS":
        raise UserError(f"{_KEY}: {source} is a language model's adapter, and no reward model")
    return TransformersModel(
        name=stored["base_model_name_or_path"],
        revision=stored.get("revision"),
        tokenizer=source,
        lora=Lora(adapter=source),
        trust_remote_code=trust_remote_code,
    )


class _Texts(Examples):
    """Each example is a piece of a group."""

    def __init__(self, pieces: list[list[dict[str, list[int]]]], tokenizer: Any, spec: RewardModelSpec | None) -> None:
        self._pieces, self._tokenizer, self._spec = pieces, tokenizer, spec

    def __len__(self) -> int:
        return len(self._pieces)

    def size(self, draw: Draw) -> int:
        texts = [each["input_ids"] for each in self._pieces[draw.index]]
        shared = 0 if self._spec is None else len(commonprefix(texts))
        return sum(map(len, texts)) - (len(texts) - 1) * shared

    def batch(self, draws: Sequence[Draw]) -> _Batch:
        pieces = [self._pieces[draw.index] for draw in draws]
        counts = list(map(len, pieces))
        if self._spec is None:
            texts = [each for piece in pieces for each in piece]
            return _Batch(dict(self._tokenizer.pad(texts, padding_side="right", return_tensors="pt")), [], counts)
        groups = [[self._up_to_scored_token(each["input_ids"]) for each in piece] for piece in pieces]
        batch: TokenBatch = pack_groups(groups, [0] * len(groups))
        ends = np.cumsum(batch.lengths) - 1
        return _Batch(batch, ends.tolist(), counts)

    def _up_to_scored_token(self, ids: list[int]) -> Tokens:
        """A sample never shares its last token with another, so each gets a score of its own."""
        assert self._spec is not None
        whole = np.array(ids, np.int32)
        kept = whole[: scored_index(whole, self._spec.pad_token_id) + 1]
        return Tokens(kept, np.zeros(len(kept), bool))
