"""Models as folders of `config.json` and safetensors files, here or on the hub."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

Size = Annotated[int, Field(gt=0)]
Probability = Annotated[float, Field(ge=0, le=1)]

_WEIGHTS = "model.safetensors"
# transformers adds these to the configs that it saves. They say nothing about the computation.
_BOOKKEEPING = {"_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version"}


class TransformerConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    hidden_size: Size
    depth: Size
    num_heads: Size
    mlp_ratio: Annotated[float, Field(gt=0)] = 4.0
    in_channels: Size = 4
    caption_channels: Size
    class_dropout_prob: Probability = 0.1

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.hidden_size % 4 or self.hidden_size % (2 * self.num_heads):
            raise ValueError("hidden_size must be a multiple of 4 and of twice num_heads")
        return self


def stored_config(name: str | os.PathLike[str], revision: str | None = None, subfolder: str = "") -> dict[str, Any]:
    values = json.loads(_fetch(name, str(Path(subfolder, "config.json")), revision).read_text(encoding="utf-8"))
    return {key: value for key, value in values.items() if key not in _BOOKKEEPING}


def stored_weights(name: str | os.PathLike[str], revision: str | None = None, stem: str = "model") -> dict[str, Tensor]:
    """Views of the files, in the types that they are stored in."""
    try:
        return load_file(_fetch(name, f"{stem}.safetensors", revision))
    except OSError as absent:
        try:
            index = json.loads(_fetch(name, f"{stem}.safetensors.index.json", revision).read_text(encoding="utf-8"))
        except OSError:
            raise absent from None
    shards = sorted({str(Path(stem).with_name(Path(file).name)) for file in index["weight_map"].values()})
    files = [_fetch(name, shard, revision) for shard in shards]
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def _fetch(name: str | os.PathLike[str], file: str, revision: str | None) -> Path:
    if Path(name).is_dir() or Path(name).is_absolute():
        return Path(name) / file
    from transformers.utils import cached_file  # slow to import

    return Path(cached_file(os.fspath(name), file, revision=revision))


class Pretrained(nn.Module):
    config_class: ClassVar[type[TransformerConfig]]
    #: Named sizes: the fields of the config that differ from its defaults.
    sizes: ClassVar[Mapping[str, Mapping[str, Any]]]
    config: TransformerConfig

    @classmethod
    def from_size(cls, size: str, **overrides: Any) -> Self:
        """Fresh weights, in one of `sizes`."""
        return cls(cls.config_class(**{**cls.sizes[size], **overrides}))

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], revision: str | None = None, **overrides: Any) -> Self:
        """In fp32 and in evaluation mode. `overrides` are fields of the config. Every weight must be there."""
        with torch.device("meta"):
            model = cls(cls.config_class(**(stored_config(name, revision) | overrides)))
        weights = {key: x.to(torch.float32, copy=True) for key, x in stored_weights(name, revision).items()}
        model.load_state_dict(weights, assign=True)
        return model.eval()

    def save_pretrained(self, folder: str | os.PathLike[str], state_dict: Mapping[str, Tensor] | None = None) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        (Path(folder) / "config.json").write_text(self.config.model_dump_json(indent=2) + "\n", encoding="utf-8")
        weights = self.state_dict() if state_dict is None else state_dict
        save_file({key: x.contiguous() for key, x in weights.items()}, Path(folder) / _WEIGHTS, {"format": "pt"})
