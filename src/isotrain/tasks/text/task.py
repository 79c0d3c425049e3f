"""Training a causal language model of transformers on completions, conversations or plain text."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import torch
from rich.console import RenderableType
from torch import Tensor, nn

from isotrain.config import Config, RandomTokens, Split
from isotrain.data.examples import Examples
from isotrain.data.reading import Reading
from isotrain.engine.patterns import matching
from isotrain.engine.weights import make_fresh, units
from isotrain.errors import UserError
from isotrain.parallel.sequence import SequenceGroup
from isotrain.randomness.keys import derive
from isotrain.task import Rehearse
from isotrain.tasks.builtin import BuiltinTask, Decoding, on_device
from isotrain.tasks.notes import write_notes
from isotrain.tasks.text import exporting
from isotrain.tasks.text.architecture import fit_to_tokenizer, load_architecture, position_limit
from isotrain.tasks.text.chat import prints_date
from isotrain.tasks.text.encode import Encoder
from isotrain.tasks.text.examples import CachedExamples, MixedExamples, RandomExamples, TextExamples, detect_schemas
from isotrain.tasks.text.flops import FlopCount
from isotrain.tasks.text.module import LanguageModel
from isotrain.tasks.text.network import build_network, grow_vocabulary, set_stop_tokens, start_at_mean, stop_tokens
from isotrain.tasks.text.preview import preview
from isotrain.tasks.text.probe import Wrap, choose_path, expect_path
from isotrain.tasks.text.schemas import FIELDS, SCHEMA_NEEDS
from isotrain.tasks.text.tokenizer import DEFAULT_CHAT_TEMPLATE, load_tokenizer
from isotrain.terminal import log

_DEFAULT_MAX_LENGTH, _DEFAULT_NEW_TOKENS, _SAMPLE_TOKENS = 1024, 256, 64


class TextTask(BuiltinTask):
    """Making one checks the model's settings and loads its tokenizer, but no weights."""

    decoding_options = ("max_new_tokens", "temperature")

    def __init__(self, config: Config, exported: Path | None = None) -> None:
        super().__init__(config)
        if config.data.train is None:
            raise UserError("data.train: required")
        self.schema = "text"
        if exported is not None:
            self.schema = exporting.point_at(config, exported)
        settings = config.model
        if settings.lora is not None:
            from isotrain.tasks.text.lora import resolve_lora  # PEFT takes seconds to import

            settings.lora = resolve_lora(settings.lora, settings.commits)
        self.architecture = load_architecture(settings)
        self.tokenizer = load_tokenizer(config)
        self._old_tokens = len(self.tokenizer)
        if settings.new_tokens:
            self.tokenizer.add_tokens(settings.new_tokens, special_tokens=True)
        if prints_date(self.tokenizer) and config.task == "text":
            config.data.date = config.data.date or date.today().isoformat()
        if settings.type is not None:
            fit_to_tokenizer(self.architecture, self.tokenizer, settings)
        text = self.architecture.get_text_config()
        may_grow = settings.new_tokens or (settings.lora and exporting.trains_embeddings(settings.lora))
        self.vocabulary: int = max(text.vocab_size, len(self.tokenizer)) if may_grow else text.vocab_size
        self.router_loss = self._router_loss(text)
        self.limit = position_limit(self.architecture)
        self._check_length("data.max_length", config.data.max_length or 0)
        config.data.max_length = config.data.max_length or min(self.limit or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)
        self.encoder = Encoder(self.tokenizer, config.data, self.vocabulary)
        self._longest = 0
        self._adapted: Any = None
        self._network: Any = None
        self._flops: FlopCount | None = None

    def _check_length(self, key: str, length: int) -> None:
        if self.limit is not None and length > self.limit:
            raise UserError(f"{key}: {length} is more than the model's {self.limit} positions")

    def _router_loss(self, text: Any) -> float | None:
        coefficient = getattr(text, "router_aux_loss_coef", None)
        if self.config.model.router_loss and not coefficient:
            raise UserError("model.router_loss: the model has no router_aux_loss_coef above 0")
        if self.config.model.router_loss:
            log.warning("The router's balancing loss is on: the result depends on which samples share a micro-batch.")
            return coefficient
        if coefficient is not None:
            log.info("The router's balancing loss is off, since it depends on batch-mates; model.router_loss adds it.")
        return None

    def examples(self, split: Split) -> TextExamples | None:
        source = self.config.data.source(split)
        examples: TextExamples
        if source is None:
            return None
        if isinstance(source, RandomTokens):
            self._check_length(f"data.{split}.random_tokens", source.random_tokens)
            examples = RandomExamples(source, self.vocabulary, derive(self.config.seed, "random tokens", split))
        else:
            sources = detect_schemas(reading := Reading(self.config, split, FIELDS, SCHEMA_NEEDS))
            schema = min(each.kind for schemas in sources for each in schemas.values())  # chat, if any is
            if split == "train":
                self.schema = schema
            if schema == "chat":
                self._prepare_chat()
            elif self.config.data.chat_template is not None and split == "train":
                log.warning("data.chat_template only goes into the export: the training data has no messages.")
            cached = [CachedExamples(reading, schemas, self.encoder) for schemas in sources]
            examples = cached[0] if len(cached) == 1 else MixedExamples(cached, reading.weights)
        self._longest = max(self._longest, int(examples.lengths.max()))
        return examples

    def notes(self) -> dict[str, Any]:
        return {"schema": self.schema}

    def recall(self, notes: Mapping[str, Any]) -> None:
        self.schema = notes["schema"]
        if self.schema == "chat":
            self._prepare_chat()

    def _prepare_chat(self) -> None:
        if not self.tokenizer.chat_template:
            log.info("The model has no chat template; using the default one, which the export will carry.")
            self.tokenizer.chat_template = DEFAULT_CHAT_TEMPLATE
        if self.encoder.chat.end_of_turn is None:
            log.warning("The chat template ends replies with no special token, so generation won't stop there.")

    def build(self) -> LanguageModel:
        model = self._around(self._base())
        settings, new = self.config.model, range(self._old_tokens, len(self.tokenizer))
        has_spare_rows = new and new.start < self.architecture.get_text_config().vocab_size
        if has_spare_rows and settings.pretrained and settings.lora is None:
            start_at_mean(model.network, new, frozen=set(matching(model, settings.freeze, "model.freeze")))
        elif has_spare_rows and settings.pretrained and settings.lora and not settings.lora.adapter:
            from isotrain.tasks.text.lora import start_trained_tokens_at_mean

            start_trained_tokens_at_mean(model.network, new)
        return model

    def skeleton(self) -> LanguageModel:
        settings, architecture = self.config.model, copy.deepcopy(self.architecture)
        grows = architecture.get_text_config().vocab_size < self.vocabulary
        architecture.get_text_config().vocab_size = self.vocabulary
        network = build_network(architecture, settings, empty=True)
        if not settings.pretrained and settings.lora is not None:
            self.built_bytes = 4 * network.num_parameters()
        elif grows or settings.new_tokens or settings.lora is not None:  # the old and the new table; or PEFT's, in fp32
            self.built_bytes = 4 * network.get_input_embeddings().weight.numel() * (3 if grows else 1)
        model = self._around(network)
        if self.config.runtime.fast_path:
            expect_path(model, self._longest or self.encoder.max_length)
        self.max_samples = None if model.fast else 1
        return model

    def fall_back(self, model: nn.Module) -> bool:
        assert isinstance(model, LanguageModel)
        was_fast, self.max_samples = model.fast, 1
        model.use_fast_path(False)
        return was_fast

    def _around(self, network: Any) -> LanguageModel:
        settings, self._network, self._flops = self.config.model, network, None
        end_of_turn = self.encoder.chat.end_of_turn if self.schema == "chat" else self.tokenizer.eos_token_id
        if settings.lora is not None:
            from isotrain.tasks.text.lora import add_adapter

            trained = self.tokenizer.convert_tokens_to_ids(settings.new_tokens)
            # A base model that never stopped at this token may be unable to, with its output layer frozen.
            if self.schema == "chat" and not settings.lora.adapter and end_of_turn not in (None, *stop_tokens(network)):
                trained.append(end_of_turn)
            self._adapted = add_adapter(
                network, settings.lora, settings.commits, sorted(set(trained)), self.config.seed
            )
        set_stop_tokens(network, [self.tokenizer.eos_token_id if end_of_turn is None else end_of_turn])
        return LanguageModel(network, self.router_loss)

    def _base(self) -> Any:
        settings = self.config.model
        if not settings.pretrained:
            self.architecture.get_text_config().vocab_size = self.vocabulary
        network = build_network(self.architecture, settings)
        if not settings.pretrained and settings.lora is not None:  # PEFT needs real weights to adapt
            model = LanguageModel(network, None)
            for modules in units(model, self.blocks(model)):
                make_fresh(modules, network._init_weights, self.config.seed)
        grow_vocabulary(network, self.vocabulary)
        return network

    def initialize(self, module: nn.Module) -> None:
        # The method that each transformers model writes to initialise one of its modules.
        self._network._init_weights(module)

    def split_sequences(self, model: nn.Module, group: SequenceGroup) -> None:
        assert isinstance(model, LanguageModel)
        model.sequence_group = group

    def prove(
        self, model: nn.Module, rehearse: Rehearse, precisions: Sequence[torch.dtype], wrap: Wrap = lambda batch: batch
    ) -> dict[str, Any]:
        assert isinstance(model, LanguageModel)
        reason: str | None = "runtime.fast_path is false"
        if self.config.runtime.fast_path:
            reason = choose_path(model, rehearse, precisions, self._longest or self.encoder.max_length, wrap)
        if reason is not None and model.sequence_group is not None:
            raise UserError(f"parallel.sequence: {self.architecture.model_type} can't be split, because {reason}")
        self.max_samples = None if reason is None else 1
        if reason is None:
            log.info("Fast path: no padding, attention per sample, logits for targets only. It matched on a probe.")
            return {"path": "fast"}
        log.info(f"Plain path: the stock forward pass, one sample at a time, because {reason}.")
        return {"path": "plain", "path_reason": reason}

    def flops(self, model: nn.Module, sizes: Sequence[int], weight: float) -> float:
        self._flops = self._flops or FlopCount(self._network)
        return self._flops(sizes, weight)

    def metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        loss = sums["loss"] / weight
        perplexity = math.inf if loss > 700 else math.exp(loss)
        return {"val_loss": loss, "val_perplexity": perplexity, "val_accuracy": sums["correct"] / weight}

    def samples(self, model: nn.Module, examples: Examples) -> list[dict[str, str]]:
        assert isinstance(examples, TextExamples)
        decoding, shown = Decoding(self.config.eval.max_new_tokens or _SAMPLE_TOKENS), []
        for index in range(min(self.config.eval.samples or 0, len(examples))):
            ids, _, answer = examples.tokens(index)
            prompt, reference = ids[: max(answer, 1)].tolist(), ids[max(answer, 1) :].tolist()
            output = self._continuation(model, prompt, decoding)
            shown.append({"prompt": self.decode(prompt), "reference": self.decode(reference), "output": output})
        return shown

    def generate(self, model: nn.Module, prompt: str, decoding: Decoding, number: int) -> str:
        ids = self.encoder.prompt_ids(self.schema, prompt)
        self._check_length("The prompt's length", len(ids) + 1)
        return self._continuation(model, ids, decoding)

    def _continuation(self, model: nn.Module, prompt: list[int], decoding: Decoding) -> str:
        assert isinstance(model, LanguageModel)
        most = decoding.max_new_tokens or _DEFAULT_NEW_TOKENS
        room = min(most, self.limit - len(prompt)) if self.limit else most
        ids = model.generate(on_device(torch.tensor(prompt), model), room, decoding.temperature or 0)
        return self.decode(ids[:-1] if ids[-1] in stop_tokens(self._network) else ids)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def preview(self, examples: Examples, split: Split, count: int) -> Iterator[RenderableType]:
        assert isinstance(examples, TextExamples)
        return preview(examples, self.tokenizer, count)

    def exported_names(self, model: nn.Module) -> list[str]:
        return exporting.exported_names(model, self._adapted)

    def export(self, model: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
        exporting.write_weights(self._network, self._adapted, weights, self.config, folder)
        if self._adapted is not None and not self.config.model.pretrained:  # nobody else has this base
            base = self._base()
            exporting.write_model(base, base.state_dict(), folder / exporting.BASE)
        exporting.write_companions(self._network, self.tokenizer, folder)
        if self.config.task == "text":  # and not a part of another task's model
            write_notes(folder, self.config, self.notes())

    def merge(self, folder: Path) -> None:
        self.build().float()
        network = exporting.merged(self._adapted)
        exporting.write_model(network, network.state_dict(), folder)
        exporting.write_companions(network, self.tokenizer, folder)
        write_notes(folder, self.config, self.notes())
