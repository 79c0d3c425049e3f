"""LoRA for Wan, in the file that the stock `load_lora_weights` takes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffusers import WanPipeline
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from isotrain.config import Lora
from isotrain.errors import UserError, brief
from isotrain.tasks.text.lora import add_adapter, agreeing, resolve_lora

FILE = "pytorch_lora_weights.safetensors"
_ATTENTION = ["to_k", "to_out.0", "to_q", "to_v"]


def _file(adapter: str) -> Path:
    return Path(adapter, FILE) if Path(adapter).is_dir() else Path(adapter)


def resolve(settings: Lora) -> Lora:
    if settings.adapter is None:
        return resolve_lora(settings.model_copy(update={"targets": settings.targets or _ATTENTION}), commits={})
    try:
        with safe_open(_file(settings.adapter), "pt") as file:
            noted = json.loads(file.metadata()["lora_adapter_metadata"])
        rank, alpha, targets = (noted[f"transformer.{key}"] for key in ("r", "lora_alpha", "target_modules"))
        if any(noted.get(f"transformer.{key}") for key in ("rank_pattern", "alpha_pattern", "use_rslora")):
            raise ValueError("its scale is not alpha over one rank")
        stored = Lora(rank=rank, alpha=alpha, dropout=noted.get("transformer.lora_dropout", 0), targets=sorted(targets))
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise UserError(
            f"model.lora.adapter: {settings.adapter} is no LoRA file with its settings ({brief(error)})"
        ) from None
    return agreeing(settings, stored)


def adapt(network: Any, settings: Lora, seed: int) -> None:
    add_adapter(network, settings.model_copy(update={"adapter": None}), {}, [], seed, task_type=None)
    trained = {_stored_name(name): p for name, p in network.named_parameters() if p.requires_grad}
    if settings.adapter is None or next(iter(trained.values())).is_meta:
        return
    stored = {name.removeprefix("transformer."): x for name, x in load_file(_file(settings.adapter)).items()}
    for name in sorted(trained.keys() | stored.keys()):
        if name not in trained or name not in stored or trained[name].shape != stored[name].shape:
            raise UserError(f"model.lora.adapter: {settings.adapter} and the model disagree about {name}")
        trained[name].data.copy_(stored[name])


def _stored_name(name: str) -> str:
    return name.replace(".default.", ".")


def write(weights: Mapping[str, Tensor], settings: Lora, folder: Path) -> None:
    noted: dict[str, Any] = {"r": settings.rank, "lora_alpha": settings.alpha, "target_modules": settings.targets}
    noted |= {"rank_pattern": {}, "alpha_pattern": {}}  # diffusers 0.39 expects them
    layers = {_stored_name(name): tensor for name, tensor in weights.items()}
    WanPipeline.save_lora_weights(folder, layers, transformer_lora_adapter_metadata=noted)  # or alpha would be lost
