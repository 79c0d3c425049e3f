"""The model's own processor, used for one picture at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from torch import Tensor

from isotrain.caching import content_key
from isotrain.data.store import Store
from isotrain.errors import UserError, brief, suggest
from isotrain.hub.location import Location

_LAYOUTS = "picture layouts 1"  # raise it when the same size should give another layout
_OF_THE_TEXT = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets"}

Size = tuple[int, int]


class Layout(NamedTuple):
    """What the processor makes of any picture of one size."""

    #: It takes the place of the picture's placeholder. Of its tokens, `tokens` stand for features.
    text: str
    tokens: int
    pixel_shape: list[int]
    #: In the models that have one: the patches in time, height and width.
    grid: list[int] | None


class PictureProcessor:
    def __init__(self, location: Location, architecture: Any, options: Mapping[str, Any]) -> None:
        self._feature_token: int = architecture.image_token_id
        self._stock, self._options = _load(location, architecture, {}), options
        if options:
            self._check_names(options)
            self._stock = _load(location, architecture, options)
        #: What a chat template writes for a picture.
        self.placeholder: str = self._stock.image_token
        self.chat_template = self._stock.chat_template
        backend = type(self._stock.image_processor).__name__
        self.identity = content_key(backend, self._stock.to_json_string(), options, self._feature_token)
        if isinstance(problem := self.layout((96, 64)), str):
            raise UserError(f"{'model.processor' if options else 'model.name'}: on a trial picture, {problem}")

    def _check_names(self, options: Mapping[str, Any]) -> None:
        images = self._stock.image_processor
        known = {*self._stock.to_dict(), *images.to_dict(), *images.valid_kwargs.__annotations__}
        for name in options.keys() - known:
            hint = suggest(name, known) or f"; it has {', '.join(sorted(known))}"
            raise UserError(f"model.processor.{name}: the model's processor has no such option{hint}")

    def _process(self, picture: Image.Image, **options: Any) -> Any:
        return self._stock(images=[[picture]], text=[self.placeholder], **options)

    def inputs(self, picture: Image.Image) -> dict[str, Tensor]:
        """The arguments of the model's `get_image_features`."""
        processed = self._process(picture, return_tensors="pt")
        return {name: value for name, value in processed.items() if name not in _OF_THE_TEXT}

    def layout(self, size: Size) -> Layout | str:
        """Or why there is none."""
        try:
            processed = self._process(Image.new("RGB", size), return_text_replacement_offsets=True)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            return f"the processor refuses {size[0]}x{size[1]} pixels: {brief(error)}"
        [[replaced]] = processed["text_replacement_offsets"]
        pixels, grids = processed["pixel_values"], processed.get("image_grid_thw")
        return Layout(
            text=replaced["replacement"],
            tokens=list(processed["input_ids"][0]).count(self._feature_token),
            pixel_shape=[len(pixels), *torch.as_tensor(pixels[0]).shape],
            grid=None if grids is None else grids[0].tolist(),
        )

    def layouts(self, sizes: Sequence[Size]) -> dict[Size, Layout | str]:
        """From the cache, since each takes as long as resizing a picture."""

        def made(items: Sequence[int]) -> Iterator[bytes]:
            return (json.dumps(self.layout(sizes[item])).encode() for item in items)

        store = Store([_LAYOUTS, self.identity], [content_key(size) for size in sizes])
        store.fill_shards(made, "Measuring, picture size")
        stored = {size: json.loads(store[item]) for item, size in enumerate(sizes)}
        return {size: each if isinstance(each, str) else Layout(*each) for size, each in stored.items()}

    def save(self, folder: Path) -> None:
        """Over the base model's own files, of which the video processor's part stays."""
        _update(folder / "processor_config.json", json.loads(self._stock.to_json_string()))
        self._stock.image_processor.save_pretrained(folder)
        # Only from here does an option win over the defaults of the processor's class, as it has in training.
        _update(folder / "tokenizer_config.json", self._options)


def _update(file: Path, values: Mapping[str, Any]) -> None:
    stored = json.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
    file.write_text(json.dumps({**stored, **values}, indent=2, ensure_ascii=False), encoding="utf-8")


def _load(location: Location, architecture: Any, options: Mapping[str, Any]) -> Any:
    stock = transformers.PROCESSOR_MAPPING[type(architecture)]
    # A video processor would need torchvision.
    parts = [name for name in stock.get_attributes() if name != "video_processor"]
    without_video: Any = type(stock.__name__, (stock,), {"get_attributes": classmethod(lambda _: list(parts))})
    try:
        return without_video.from_pretrained(
            location.name, revision=location.commit or "main", trust_remote_code=False, **options
        )
    except Exception as error:  # the hub's errors, JSON's, and each processor's own
        key = "model.processor" if options else "model.name"
        raise UserError(f"{key}: can't load the processor of {location.name}: {location.explain(error)}") from None
