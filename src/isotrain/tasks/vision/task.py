"""Teaching a vision-language model to answer about pictures."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from rich.console import RenderableType
from torch import nn

from isotrain.config.sections import Split
from isotrain.data.examples import Examples
from isotrain.data.feed import to_device
from isotrain.data.media import Media, naming
from isotrain.data.pictures import SUFFIXES, read_picture
from isotrain.errors import UserError
from isotrain.lm.network import PackedNetwork
from isotrain.lm.task import SAMPLE_TOKENS, LanguageTask, cross_entropy_metrics
from isotrain.lm.vocabulary import stop_tokens
from isotrain.task import Attachment, Rehearse
from isotrain.task import Sample as Shown
from isotrain.tasks.vision.batch import PictureInput
from isotrain.tasks.vision.config import VisionConfig
from isotrain.tasks.vision.conversations import question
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
        shown: list[Shown] = []
        settings, decode = self.config.eval, self.spec.decode
        for sample in examples.samples[: settings.samples or 0]:
            ids, start = sample.tokens.ids.tolist(), max(sample.tokens.answer_start, 1)
            prompt = self._tokenizer.until(sample, start)
            output = self._answer(model, prompt, examples.load, settings.max_new_tokens or SAMPLE_TOKENS, 0.0)
            files = [Attachment(".png", partial(_write_thumbnail, picture)) for picture in prompt.pictures]
            pictures = {f"picture {number}" if number > 1 else "picture": each for number, each in enumerate(files, 1)}
            shown.append(
                {**pictures, "prompt": decode(ids[:start]), "reference": decode(ids[start:]), "output": output}
            )
        return shown

    def generate(
        self,
        model: VisionLM,
        prompt: str,
        index: int,
        *,
        image: str | Path | Sequence[str | Path] = (),
        max_new_tokens: int = 256,
        temperature: float = 0.0,
    ) -> str:
        if prompt.lower().endswith(SUFFIXES) and os.path.isfile(prompt):  # noqa: PTH113 (the Path form raises on a long name)
            raise UserError(f"{prompt} is a picture; give it with --image, and the question with --prompt")
        files = [Media(Path(path), "") for path in ([image] if isinstance(image, str | Path) else image)]
        sample = self._tokenizer.prompt(question(prompt, files).row, list(map(self._given_picture, files)))
        self.spec.check_length("The prompt's length", len(sample.tokens.ids) + 1)
        return self._answer(model, sample, self._loader.load, max_new_tokens, temperature)

    def _given_picture(self, media: Media) -> Picture:
        with naming(media):
            layout = self.spec.processor.layout(read_picture(media.path).size)
        if isinstance(layout, str):
            raise UserError(f"{media}: {layout}")
        return Picture(media, "", layout)

    def _answer(
        self, model: VisionLM, prompt: Sample, load: Callable[[Picture], PictureInput], limit: int, temperature: float
    ) -> str:
        batch = to_device(self._loader.batch([prompt], [0], load), self.device)
        limit = self._within_positions(prompt.tokens.ids.tolist(), limit)
        ids = call_in_root(model, model.answer, batch, limit, temperature)
        return self.spec.decode(ids[:-1] if ids[-1] in stop_tokens(model.network) else ids).strip()


def _write_thumbnail(picture: Picture, path: Path) -> None:
    small = picture.read()
    small.thumbnail((_REPORT_PIXELS, _REPORT_PIXELS))
    small.save(path, format="PNG")
