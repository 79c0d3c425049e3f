"""Teaching a vision-language model to answer about pictures."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from rich.console import RenderableType
from torch import nn

from isotrain.config.sections import Split
from isotrain.data.corpora import media_folder
from isotrain.data.examples import Examples
from isotrain.data.feed import to_device
from isotrain.data.inputs import InputFormat, Question, Request
from isotrain.data.media import Broken, Media
from isotrain.data.pictures import SUFFIXES, read_picture
from isotrain.data.rows import BadRow, Row, naming_row
from isotrain.errors import UserError
from isotrain.inference import current_inference
from isotrain.lm.answering import MAX_NEW_TOKENS, Decoding, TextStream
from isotrain.lm.generation import Prompt
from isotrain.lm.network import PackedNetwork
from isotrain.lm.questions import INPUT_FIELDS, INPUT_NEEDS, Chat
from isotrain.lm.task import SAMPLE_TOKENS, LanguageTask, cross_entropy_metrics
from isotrain.lm.vocabulary import stop_tokens
from isotrain.task import Attachment, Rehearse
from isotrain.task import Sample as Shown
from isotrain.tasks.vision.batch import PictureInput
from isotrain.tasks.vision.config import VisionConfig
from isotrain.tasks.vision.conversations import CAPTIONS, PICTURE_COLUMNS, Conversation, question, read_question
from isotrain.tasks.vision.examples import PictureLoader, VisionExamples
from isotrain.tasks.vision.module import VisionLM
from isotrain.tasks.vision.preview import preview
from isotrain.tasks.vision.probe import fault_with_pictures
from isotrain.tasks.vision.rows import Picture
from isotrain.tasks.vision.spec import VisionSpec
from isotrain.tasks.vision.tokenizing import PictureTokenizer, Sample
from isotrain.tasks.vision.tower import FrozenTower
from isotrain.terminal import log
from isotrain.weights.submodel import call_in_root
from isotrain.weights.units import repeated_layers

_DEFAULT_MAX_LENGTH = 4096
_REPORT_PIXELS = 384
_MICRO_BATCHES_AT_ONCE = 4


class VisionTask(LanguageTask[VisionConfig, VisionLM]):
    config_class = VisionConfig
    spec: VisionSpec

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._set_kind("chat")
        architecture, processor = self.spec.architecture, self.spec.processor
        frozen = None if self.config.model.unfreeze else FrozenTower(self.config, self.hub, architecture, processor)
        self._loader = PictureLoader(architecture, processor, frozen)

    @classmethod
    def describe(cls) -> str:
        return "task vision"

    def make_spec(self) -> VisionSpec:
        return VisionSpec(self.config.model, self.hub, self.config.seed)

    def _checked_max_length(self) -> int:
        default = min(self.spec.position_limit or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)
        return self.spec.max_length(self.config.data.max_length or default)

    @cached_property
    def _tokenizer(self) -> PictureTokenizer:
        return PictureTokenizer(
            self.row_tokenizer, self.spec.processor.placeholder, self.spec.architecture.image_token_id
        )

    def examples(self, split: Split) -> VisionExamples | None:
        if self.config.data.source(split) is None:
            return None
        examples = VisionExamples(self.config, split, self._tokenizer, self._loader)
        if split == "train" and not examples.pictures:
            log.warning("data.train: no row has a picture. If a column has them, name it as data.columns.image.")
        self._note_longest(split, max(len(sample.tokens.ids) for sample in examples.samples))
        return examples

    def preview(self, examples: Examples, split: Split, count: int) -> Iterable[RenderableType]:
        assert isinstance(examples, VisionExamples)
        return preview(examples, self.tokenizer, self.spec.architecture.image_token_id, count)

    def build(self) -> VisionLM:
        return self.build_language_model(VisionLM)

    def blocks(self, model: VisionLM) -> dict[str, nn.Module]:
        of_decoder = set(model.network.get_decoder().modules())
        return {name: layer for name, layer in repeated_layers(model) if layer in of_decoder}

    def _choose_path(self, model: PackedNetwork, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> str | None:
        assert isinstance(model, VisionLM)
        on_text = super()._choose_path(model, rehearse, precisions)
        return on_text or fault_with_pictures(model, self._loader.packer, rehearse, precisions)

    def metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        return cross_entropy_metrics(sums, weight)

    def samples(self, model: VisionLM, examples: Examples) -> list[Shown]:
        assert isinstance(examples, VisionExamples)
        settings, samples = self.config.eval, examples.samples[: self.config.eval.samples or 0]
        prompts = [self._tokenizer.until(sample, max(sample.tokens.answer_start, 1)) for sample in samples]
        decoding = Decoding.of({"max_new_tokens": settings.max_new_tokens or SAMPLE_TOKENS})
        outputs = self._answer_samples(model, prompts, [0] * len(prompts), examples.load, decoding)
        shown: list[Shown] = []
        for sample, prompt, output in zip(samples, prompts, outputs, strict=True):
            ids, start = sample.tokens.ids.tolist(), max(sample.tokens.answer_start, 1)
            files = [Attachment(".png", partial(_write_thumbnail, picture)) for picture in prompt.pictures]
            pictures = {f"picture {number}" if number > 1 else "picture": each for number, each in enumerate(files, 1)}
            texts = {"prompt": self.shown_prompt(ids[:start]), "reference": self.spec.decode(ids[start:])}
            shown.append({**pictures, **texts, "output": output})
        return shown

    def generate(
        self,
        model: VisionLM,
        prompt: str,
        index: int,
        *,
        image: str | Path | Sequence[str | Path] = (),
        max_new_tokens: int = MAX_NEW_TOKENS,
        temperature: float = 0.0,
        top_p: float = 1.0,
        system: str | None = None,
        stream: Callable[[str], None] | None = None,
    ) -> str:
        options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p, "image": image}
        request = Request(prompt, options | {"system": system, "stream": stream}, index, self.generation_key(index))
        return self._answer(model, [request])[0]

    def generate_batch(self, model: VisionLM, requests: Sequence[Request]) -> list[Any]:
        if type(self).generate is not VisionTask.generate:
            return super().generate_batch(model, requests)
        return self._answer(model, requests)

    def input_format(self) -> InputFormat:
        def parse(row: Row, folder: Path) -> Question:
            conversation, reference = read_question(row, folder, self.config.data.caption_prompt)
            with naming_row(row):
                self._prompt(Request(conversation))
            return Question(Request(conversation), conversation.row.values["messages"], reference)

        read_folder = partial(media_folder, suffixes=SUFFIXES, kind="picture")
        fields = [*INPUT_FIELDS, *PICTURE_COLUMNS, *CAPTIONS]
        return InputFormat(parse, fields, [*INPUT_NEEDS, [PICTURE_COLUMNS]], read_folder)

    def _answer(self, model: VisionLM, requests: Sequence[Request]) -> list[str]:
        prompts, keys = list(map(self._prompt, requests)), [request.key for request in requests]
        return self._answer_samples(model, prompts, keys, self._loader.load, Decoding.of(requests[0].options))

    def _prompt(self, request: Request) -> Sample:
        given, image = request.given, request.options.get("image", ())
        if isinstance(given, str) and given.lower().endswith(SUFFIXES) and os.path.isfile(given):  # noqa: PTH113 (the Path form raises on a long name)
            raise UserError(f"{given} is a picture; give it with --image, and the question with --prompt")
        files = [Media(Path(path), "") for path in ([image] if isinstance(image, str | Path) else image)]
        if isinstance(given, Conversation) and files:
            raise UserError("--image: with --input, each row names its own pictures")
        row, pictures = given if isinstance(given, Conversation) else question(given, files)
        chat = Chat(row.values["messages"], row.values.get("tools")).with_system(request.options.get("system"))
        sample = self._tokenizer.prompt(row.with_values(chat._asdict()), list(map(self._given_picture, pictures)))
        self._check_prompt_length(len(sample.tokens.ids))
        return sample

    def _given_picture(self, media: Media) -> Picture:
        try:
            layout = self.spec.processor.layout(read_picture(media.path).size)
        except Broken as problem:
            layout = str(problem)
        if isinstance(layout, str):
            raise BadRow(f"{media.path}: {layout}")
        return Picture(media, "", layout)

    def _answer_samples(
        self,
        model: VisionLM,
        samples: Sequence[Sample],
        keys: Sequence[int],
        load: Callable[[Picture], PictureInput],
        decoding: Decoding,
    ) -> list[str]:
        stream, answers = None, [""] * len(samples)
        if decoding.stream is not None:
            stream = TextStream(self._answer_text, stop_tokens(model.network), decoding.stream)
        lengths = [len(sample.tokens.ids) for sample in samples]
        for numbers in _batches(lengths, decoding.max_new_tokens, current_inference().micro_batch_tokens):
            own, own_keys = [samples[n] for n in numbers], [keys[n] for n in numbers]
            batch, prompts = to_device(self._loader.batch(own, own_keys, load), self.device), []
            for sample, key in zip(own, own_keys, strict=True):
                ids = sample.tokens.ids.tolist()
                prompts.append(Prompt(ids, [key], [self._within_positions(ids, decoding.max_new_tokens)]))
            replies = call_in_root(model, model.answer, batch, prompts, decoding.sampling, stream)
            for number, reply in zip(numbers, replies, strict=True):
                answers[number] = self._answer_text(reply.without_stop)
        if stream is not None:
            stream.finish()
        return answers

    def _answer_text(self, ids: list[int]) -> str:
        return self.spec.decode(ids).strip()


def _batches(lengths: Sequence[int], max_new_tokens: int, micro_batch_tokens: int) -> Iterator[list[int]]:
    """Prompts of similar lengths. Without gradients, a pass has room for several times a micro-batch's tokens."""
    batch: list[int] = []
    for number in sorted(range(len(lengths)), key=lengths.__getitem__):
        if (
            batch
            and (len(batch) + 1) * (lengths[number] + max_new_tokens) > _MICRO_BATCHES_AT_ONCE * micro_batch_tokens
        ):
            yield batch
            batch = []
        batch.append(number)
    if batch:
        yield batch


def _write_thumbnail(picture: Picture, path: Path) -> None:
    small = picture.read()
    small.thumbnail((_REPORT_PIXELS, _REPORT_PIXELS))
    small.save(path, format="PNG")
