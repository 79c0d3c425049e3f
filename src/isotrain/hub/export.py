"""Writes models in the forms that stock transformers and PEFT load, and finds them there again."""

import json
import os
import shutil
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from isotrain.config.parts import Lora, TransformersModel
from isotrain.hub.companions import PROCESSOR_FILES, VOCABULARY_FILES, add_names_of_transformers_4, copy_companions
from isotrain.hub.location import Location
from isotrain.hub.merging import merge_quantized
from isotrain.hub.weight_files import WeightFiles
from isotrain.memory.spill import releasing_pages

M = TypeVar("M", bound=TransformersModel)

#: An adapter for a model with fresh weights carries that model in this subfolder.
BASE = "base"
ADAPTER_CONFIG = "adapter_config.json"
# A link costs nothing, but would follow a file that is overwritten in place. Only small files tend to be.
_LINKED_FROM_BYTES = 2**28


def under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of one part of a module, named as that part names them."""
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


class Exporter:
    """For a model of transformers, alone or with the PEFT model that wraps it."""

    def __init__(self, network: Any, peft_model: Any = None) -> None:
        self.network, self.peft_model = network, peft_model
        #: The weights of towers that have been taken out of the network. A whole model gets them back.
        self.tower_weights: dict[str, Tensor] = {}

    def exported_names(self, prefix: str = "") -> list[str]:
        """PEFT names all that it adds after the adapter. Some adapters also train the base model's biases."""
        names = list(self.network.state_dict())
        if self.peft_model is not None:
            trains_biases = self.peft_model.peft_config["default"].bias != "none"
            names = [name for name in names if ".default." in f"{name}." or (trains_biases and name.endswith("bias"))]
        return [prefix + name for name in names]

    def write(
        self,
        weights: Mapping[str, Tensor],
        folder: Path,
        base: Location | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """The whole model, whose weights have this `dtype`; or else the adapter, which refers to its `base`."""
        if self.peft_model is None:
            self.network.save_pretrained(folder, state_dict={**weights, **self.tower_weights}, max_shard_size="5GB")
            # save_pretrained notes the type of the first live parameter, which may be a frozen one in 16 bits.
            self.network.config.dtype = dtype
            self.network.config.save_pretrained(folder)
            return
        assert base is not None
        settings = self.peft_model.peft_config["default"]
        settings.base_model_name_or_path, settings.revision = base.name, base.commit
        state = {f"base_model.model.{name}": tensor for name, tensor in weights.items()}
        self.peft_model.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # a blank card, with the base's local path

    def weight_files(self, prefix: str, folder: Path) -> WeightFiles | None:
        """The form in which `write` stores a whole model in this folder of the export."""
        if self.peft_model is not None:
            return None
        return WeightFiles(prefix, folder / "model", partial(revert_weight_conversion, self.network))

    def write_companions(
        self, tokenizer: Any, folder: Path, model: Location | None, vocabulary: Location | None
    ) -> None:
        """`model` and `vocabulary` are where the base and the tokenizer came from."""
        tokenizer.save_pretrained(folder)
        if self.network.can_generate():
            self.network.generation_config.save_pretrained(folder)
        if model is not None:
            copy_companions(model, PROCESSOR_FILES, folder)
        if vocabulary is not None:
            copy_companions(vocabulary, VOCABULARY_FILES, folder)
        add_names_of_transformers_4(folder)

    def write_merged(self, folder: Path, quantized: bool = False) -> None:
        """The base with the adapter added in. LoRA on one half of a tied pair makes the two differ, so it unties.

        An adapter that was trained on a `quantized` base is added to that base's values, and the result is in bf16.
        """
        if quantized:
            merge_quantized(self.network, scratch=folder)
        dtype = torch.bfloat16 if quantized else torch.float32
        network = self.network.to(dtype)
        layers = network.get_input_embeddings(), network.get_output_embeddings()
        embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
        if any(hasattr(layer, "lora_A") for layer in layers) and head is not None and embedding.weight is head.weight:
            head.weight = nn.Parameter(head.weight.detach().clone())
            network.config.tie_word_embeddings = network.config.get_text_config().tie_word_embeddings = False
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All adapters are already merged")
            merged = self.peft_model.merge_and_unload()
        with releasing_pages():
            Exporter(merged).write(merged.state_dict() | self.tower_weights, folder, dtype=dtype)


def holds_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def read_adapter_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))


def point_adapter_at_own_base(folder: Path, final_place: Path) -> None:
    """For a copy of an export, in `folder`, that is about to be moved to `final_place`."""
    if holds_adapter(folder) and (folder / BASE).is_dir():
        settings = read_adapter_config(folder) | {"base_model_name_or_path": str(final_place / BASE)}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def settings_for_export(trained: M, folder: Path) -> M:
    """Settings that load the model which a run with the `trained` ones has exported to `folder`."""
    whole = trained.replace(
        name=str(folder),
        type=None,
        revision=None,
        overrides={},
        pretrained=True,
        start_from=None,
        tokenizer=str(folder),
        lora=None,
    )
    if not holds_adapter(folder):
        return whole
    adapted = whole.replace(lora=Lora(adapter=str(folder)))
    if trained.pretrained:
        return adapted.replace(name=trained.name, revision=trained.revision, overrides=trained.overrides)
    return adapted.replace(name=str(folder / BASE))


def link_or_copy(file: Path, target: Path) -> None:
    """For a frozen part's files, which go along with an export."""
    if file.stat().st_size >= _LINKED_FROM_BYTES:
        with suppress(OSError):  # another disk
            os.link(file.resolve(), target)
            return
    shutil.copyfile(file, target)
