"""The base of every task that trains a causal language model on text. A subclass writes `build`, and so its loss."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

import torch
from rich.console import RenderableType
from safetensors.torch import load_file
from torch import Tensor, nn
from typing_extensions import TypeVar

from isotrain.config.parts import TokenFiles
from isotrain.config.sections import Split
from isotrain.data.examples import Examples, RowCounts
from isotrain.data.inputs import InputFormat, Question, Request, lines_of_text
from isotrain.data.rows import BadRow, Row, naming_row
from isotrain.errors import UserError
from isotrain.hub.export import holds_adapter, settings_for_export, under
from isotrain.hub.weight_files import WeightFiles
from isotrain.lm.answering import MAX_NEW_TOKENS, Decoding, TextStream
from isotrain.lm.batch import Tokens
from isotrain.lm.chat_rendering import prints_date
from isotrain.lm.config import LanguageConfig, RandomTokens
from isotrain.lm.conversion import Converter
from isotrain.lm.corpus import Corpus
from isotrain.lm.examples import RandomExamples, TextExamples
from isotrain.lm.generation import Prompt, Sampling, generate_replies
from isotrain.lm.generation.stock import decode_stock
from isotrain.lm.model import CausalLM
from isotrain.lm.packed_task import PackedTask, language_models
from isotrain.lm.preview import preview
from isotrain.lm.questions import INPUT_FIELDS, INPUT_NEEDS, Chat, read_question
from isotrain.lm.schemas import detect
from isotrain.lm.spec import CausalLMSpec, CausalT
from isotrain.lm.tokenizer import BYTE_VOCABULARY, DEFAULT_CHAT_TEMPLATE, read_template
from isotrain.lm.tokenizing import RowTokenizer
from isotrain.lm.vocabulary import stop_tokens
from isotrain.parallel.world import World
from isotrain.randomness.keys import derive
from isotrain.task import ModelT, Rehearse, Sample, save_weights
from isotrain.terminal import log
from isotrain.weights.submodel import call_in_root

LanguageConfigT = TypeVar("LanguageConfigT", bound=LanguageConfig, default=Any)

# Exported beside the language model: the module's other weights, such as those of a head of its own.
_EXTRA_WEIGHTS = Path("extra", "weights.safetensors")
SAMPLE_TOKENS = 64
# Of the kinds of data in a mix, the first of these decides how the model is prompted.
_KINDS = ("chat", "completion", "text", "tokens")


def cross_entropy_metrics(sums: Mapping[str, float], weight: float) -> dict[str, float]:
    loss = sums["loss"] / weight
    perplexity = math.inf if loss > 700 else math.exp(loss)
    return {"val_loss": loss, "val_perplexity": perplexity, "val_accuracy": sums["correct"] / weight}


class LanguageTask(PackedTask[LanguageConfigT, ModelT, Examples]):
    """Making one checks the model's settings and loads its tokenizer, but no weights.

    Its batches are `TokenBatch`es, and a step's weight is its count of targets.
    """

    config_class: ClassVar[Any] = LanguageConfig
    takes_conversations = True
    takes_files = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.config = self.with_defaults(self.config)
        data = self.config.data
        if data.train is None:
            raise UserError("data.train: required")
        self.spec = self.make_spec()
        self.tokenizer = self.spec.tokenizer
        if data.chat_template is not None:  # the run records the template itself, so it doesn't depend on the file
            self.tokenizer.chat_template = read_template(data.chat_template)
            data = data.replace(chat_template=self.tokenizer.chat_template)
        data = data.replace(max_length=self._checked_max_length())
        self.config = self.config.replace(model=self.spec.settings, data=data)
        self.row_tokenizer = self._make_row_tokenizer()
        self.wants_fast_path, self.longest_sample = self.config.runtime.fast_path, self.row_tokenizer.max_length
        self._longest_by_split: dict[Split, int] = {}
        self._kind = "text"
        self._own_rows = RowCounts()

    def with_defaults(self, config: LanguageConfigT) -> LanguageConfigT:
        """A copy with the task's own defaults filled in, before anything is loaded."""
        return config

    def _checked_max_length(self) -> int:
        """`data.max_length`, checked, or its default."""
        return self.spec.max_length(self.config.data.max_length)

    def make_spec(self) -> CausalLMSpec:
        model, needs_tokenizer = self.config.model, not isinstance(self.config.data.train, RandomTokens | TokenFiles)
        return CausalLMSpec(model, self.hub, self.config.seed, model.new_tokens, model.router_loss, needs_tokenizer)

    def _make_row_tokenizer(self) -> RowTokenizer:
        data = self.config.data
        max_length = self.spec.max_length(data.max_length)
        return RowTokenizer(
            self.tokenizer, self.spec.vocabulary, max_length, data.overlong, data.train_on_prompt, data.date
        )

    def build_language_model(self, model_class: type[CausalT] = CausalLM) -> CausalT:  # type: ignore[assignment]
        """The model that the config's `model` section describes, with its adapter and new tokens."""
        return self.spec.build(self.row_tokenizer.chat.stop_tokens if self._kind == "chat" else (), model_class)

    def build_frozen_model(self, name: str, key: str, model_class: type[CausalT] = CausalLM) -> CausalT:  # type: ignore[assignment]
        """A reference or a teacher, from a hub name or a folder. `key` is the setting that named it, for errors.

        It is sharded and offloaded like any other part, but never saved or exported.
        """
        revision = None
        if name == self.config.model.name:  # after training, that setting has become the export's folder
            started_from = (self.trained_config or self.config).model
            name, revision = started_from.name or name, started_from.revision
        return self.spec.build_frozen(name, revision, key, self.longest_sample, model_class)

    def tokenize(self, row: Mapping[str, Any], place: str = "a row") -> Tokens:
        """For data of your own: a row in any shape that `data.train` may have, with its targets marked.

        `place` begins the errors. One of them is a sample that is longer than `data.max_length`.
        """
        parsed = Row(place, row, list(row))
        schema = detect(parsed)
        if _KINDS.index(schema.kind) < _KINDS.index(self._kind):
            self._set_kind(schema.kind)
        said = set(self._own_rows.warnings)
        tokens = self.row_tokenizer.encode_row(schema.kind, schema.apply(parsed), self._own_rows)
        for warning in self._own_rows.warnings.keys() - said:
            log.warning(f"{place}, and perhaps later ones: {warning}.")
        limit = self.row_tokenizer.max_length
        if len(tokens.ids) > limit:
            raise UserError(f"{place}: has {len(tokens.ids)} tokens, and data.max_length is {limit}")
        self.longest_sample = max(self.longest_sample, len(tokens.ids))
        return tokens

    def lists_examples_together(self) -> bool:
        """A subclass's own `examples` may count on rank 0 going first."""
        return type(self).examples is LanguageTask.examples

    def examples(self, split: Split) -> Examples | None:
        source = self.config.data.source(split)
        examples: TextExamples
        if source is None:
            return None
        if isinstance(source, RandomTokens):
            self.spec.check_length(f"data.{split}.random_tokens", source.random_tokens)
            self._check_has_documents([], split)
            examples = RandomExamples(source, self.spec.vocabulary, derive(self.config.seed, "random tokens", split))
        else:
            examples = self._read(split)
        self._note_longest(split, max(examples.length_counts()))
        return examples

    def _note_longest(self, split: Split, length: int) -> None:
        self._longest_by_split[split] = max(length, self._longest_by_split.get(split, 0))
        self.longest_sample = max(self._longest_by_split.values())

    def _read(self, split: Split) -> TextExamples:
        world = self.world if self.lists_examples_together() else World()
        corpus = Corpus(self.config.data, self.config.seed, split, self.spec.vocabulary, world)
        self._prepare_for_kinds(corpus.kinds, split)
        if corpus.has_own_tokens and split == "train" and len(self.tokenizer) == BYTE_VOCABULARY < self.spec.vocabulary:
            advice = "set model.tokenizer to the one that made the tokens"
            if self.config.data.isolate_documents:
                raise UserError(f"data.isolate_documents: the token that ends a document is unknown; {advice}")
            log.warning(f"The model has no tokenizer, so samples and the export use a byte-level one; {advice}.")
        return corpus.examples(self.row_tokenizer)

    def _check_has_documents(self, kinds: Sequence[str], split: Split) -> None:
        if split == "train" and self.config.data.isolate_documents and "text" not in kinds:
            raise UserError(
                "data.isolate_documents: it is for plain text and token shards; other data has one sample in each row"
            )

    def _prepare_for_kinds(self, kinds: Sequence[str], split: Split) -> None:
        self._check_has_documents(kinds, split)
        kind = min([*kinds, "text"], key=_KINDS.index)
        if split == "train":
            self._kind = kind
        if kind == "chat":
            self._prepare_chat()
        elif self.config.data.chat_template is not None and split == "train":
            log.warning("data.chat_template only goes into the export: the training data has no messages.")

    def _prepare_chat(self) -> None:
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = self.spec.processor_chat_template()
        if not self.tokenizer.chat_template:
            log.info("The model has no chat template; using the default one, which the export will carry.")
            self.tokenizer.chat_template = DEFAULT_CHAT_TEMPLATE
        if prints_date(self.tokenizer) and self.config.data.date is None:
            self.config = self.config.replace(data=self.config.data.replace(date=self.first_day))
            self.row_tokenizer = self._make_row_tokenizer()

    def prove(self, model: ModelT, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> dict[str, Any]:
        facts = super().prove(model, rehearse, precisions)
        # The plain path runs each document by itself, so the ranks would meet different numbers of collectives.
        if self.config.data.isolate_documents and self.world.size > 1 and "path_reason" in facts:
            raise UserError(
                "data.isolate_documents: several processes need the fast path (padding-free packing) for it, "
                f"but {facts['path_reason']}. Train in one process, or leave the key out"
            )
        return facts

    def notes(self) -> dict[str, Any]:
        return {"schema": self._kind, **self.spec.notes()}

    def resume_notes(self, notes: Mapping[str, Any]) -> None:
        if "schema" in notes:  # or else another task, or a subclass's own `notes`, has written them
            self.spec.restore_notes(notes)

    def restore_notes(self, notes: Mapping[str, Any]) -> None:
        self.resume_notes(notes)
        self._set_kind(notes.get("schema", "text"))

    def _set_kind(self, kind: str) -> None:
        self._kind = kind
        if kind == "chat":
            self._prepare_chat()

    def preview(self, examples: Examples, split: Split, count: int) -> Iterable[RenderableType]:
        if not isinstance(examples, TextExamples):
            return super().preview(examples, split, count)
        return preview(examples, self.tokenizer, count)

    def samples(self, model: ModelT, examples: Examples) -> Sequence[Sample]:
        if not isinstance(examples, TextExamples):
            return super().samples(model, examples)
        settings, decode, prompts, shown = self.config.eval, self.spec.decode, [], []
        for index in range(min(settings.samples or 0, len(examples))):
            tokens = examples.tokens(index)
            start = max(tokens.answer_start, 1)
            prompt, reference = tokens.ids[:start].tolist(), tokens.ids[start:].tolist()
            limit = self._within_positions(prompt, settings.max_new_tokens or SAMPLE_TOKENS)
            prompts.append(Prompt(prompt, keys=[0], max_new_tokens=[limit]))
            shown.append({"prompt": self.shown_prompt(prompt), "reference": decode(reference)})
        if not prompts:
            return []
        _, trained = self._trained_language_model(model)
        replies = generate_replies(trained, prompts, Sampling(temperature=0.0), root=model)
        return [
            {**sample, "output": decode(reply.without_stop)} for sample, [reply] in zip(shown, replies, strict=True)
        ]

    def shown_prompt(self, ids: Sequence[int]) -> str:
        """For samples. Where a chat template has only special tokens between two turns, a new line starts."""
        if self._kind != "chat":
            return self.spec.decode(list(ids))
        text, special = "", set(self.tokenizer.all_special_ids)
        for _, run in groupby(ids, key=special.__contains__):
            piece = self.spec.decode(list(run))
            is_glued = text and piece and not text.endswith("\n") and not piece.startswith("\n")
            text += f"\n{piece}" if is_glued else piece
        return text

    def _within_positions(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        return int(min(max_new_tokens, (self.spec.position_limit or math.inf) - len(prompt)))

    def generate(
        self,
        model: ModelT,
        prompt: str,
        index: int,
        *,
        max_new_tokens: int = MAX_NEW_TOKENS,
        temperature: float = 0.0,
        top_p: float = 1.0,
        system: str | None = None,
        stream: Callable[[str], None] | None = None,
    ) -> str:
        """`prompt` may also be a list of messages. `stream` gets the answer in pieces, as it is written."""
        options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
        request = Request(prompt, options | {"system": system, "stream": stream}, index, self.generation_key(index))
        return self._answer(model, [request])[0]

    def generate_batch(self, model: ModelT, requests: Sequence[Request]) -> list[Any]:
        if type(self).generate is not LanguageTask.generate:
            return super().generate_batch(model, requests)
        return self._answer(model, requests)

    def _answer(self, model: ModelT, requests: Sequence[Request]) -> list[str]:
        decoding, prompts = Decoding.of(requests[0].options), []
        for request in requests:
            ids = self._prompt_ids(request.given, request.options.get("system"))
            prompts.append(Prompt(ids, [request.key], [self._within_positions(ids, decoding.max_new_tokens)]))
        _, trained = self._trained_language_model(model)
        if decoding.stream is None:
            replies = [reply for [reply] in generate_replies(trained, prompts, decoding.sampling, root=model)]
        else:
            stops = stop_tokens(trained.network)
            stream = TextStream(self.spec.decode, stops, decoding.stream)
            replies = call_in_root(model, decode_stock, trained, prompts, decoding.sampling, stops, None, stream)
            stream.finish()
        return [self.spec.decode(reply.without_stop) for reply in replies]

    def _prompt_ids(self, given: Any, system: str | None = None) -> list[int]:
        if isinstance(given, str) and system is None:
            ids = self.row_tokenizer.prompt_ids(self._kind, given)
        else:
            self.check_has_chat_template()
            ids = self.row_tokenizer.conversation_ids(*Chat.of(given).with_system(system))
        self._check_prompt_length(len(ids))
        return ids

    def check_has_chat_template(self) -> None:
        if not self.tokenizer.chat_template:
            raise UserError(
                "The model has no chat template, so it takes no conversation and no system prompt. It has learnt to "
                "continue plain text: give that with --prompt, or in a column named prompt."
            )

    def _check_prompt_length(self, length: int) -> None:
        limit = self.spec.position_limit
        if limit is not None and length >= limit:
            raise BadRow(f"The prompt's length: {length + 1} is more than the model's {limit} positions")

    def input_format(self) -> InputFormat:
        def parse(row: Row, _: Path) -> Question:
            if self.config.data.holdout and self._kind in ("text", "tokens") and not self.trained_config:
                raise UserError("eval.metrics: plain text has no prompts to answer; give data.validation with some")
            given, reference = read_question(Converter(row), as_chat=self._kind == "chat")
            with naming_row(row):
                self._prompt_ids(given)
            return Question(Request(given), given if isinstance(given, str) else given.messages, reference)

        return InputFormat(parse, INPUT_FIELDS, INPUT_NEEDS, lines_of_text, holds_out_by_source=True)

    def output_ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False).input_ids

    def _trained_language_model(self, model: nn.Module) -> tuple[str, Any]:
        trained = {prefix: each for prefix, each in language_models(model).items() if not each.inference_only}
        if len(trained) != 1:
            raise UserError(
                f"{self.describe()} has {len(trained)} models from build_language_model in its module. "
                "With any number but one, it has to write its own exported_names, export, samples and generate."
            )
        return trained.popitem()

    def exported_names(self, model: ModelT) -> list[str]:
        prefix, trained = self._trained_language_model(model)
        extra = [name for name in super().exported_names(model) if not name.startswith(prefix)]
        return trained.exporter.exported_names(f"{prefix}network.") + extra

    def export(self, model: ModelT, weights: dict[str, Tensor], folder: Path) -> None:
        prefix, trained = self._trained_language_model(model)
        final_folder = Path(self.config.output).expanduser().absolute() / "model"
        self.spec.export(trained, under(prefix, weights), folder, final_folder)
        if extra := {name: tensor for name, tensor in weights.items() if not name.startswith(prefix)}:
            save_weights(extra, folder / _EXTRA_WEIGHTS)

    def weight_files(self, model: ModelT) -> WeightFiles | None:
        if type(self).export is not LanguageTask.export:  # a subclass's own expects all weights
            return None
        prefix, trained = self._trained_language_model(model)
        return trained.exporter.weight_files(f"{prefix}network.", Path())

    @classmethod
    def config_for_export(cls, config: LanguageConfig, folder: Path) -> LanguageConfig:
        model = settings_for_export(config.model, folder).replace(new_tokens=[], router_loss=False)
        return config.replace(model=model, data=config.data.replace(chat_template=None))

    def read_export(self, folder: Path) -> dict[str, Tensor]:
        return load_file(folder / _EXTRA_WEIGHTS) if (folder / _EXTRA_WEIGHTS).is_file() else {}

    def merge(self, exported: Path, folder: Path) -> None:
        if not holds_adapter(exported):
            super().merge(exported, folder)
        exporter = self._trained_language_model(self.build())[1].exporter
        exporter.write_merged(folder, quantized=self.config.model.quantize is not None)
        self.spec.write_companions(exporter, folder)
        if extra := self.read_export(exported):
            save_weights(extra, folder / _EXTRA_WEIGHTS)
