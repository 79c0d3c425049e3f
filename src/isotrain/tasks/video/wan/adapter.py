"""LoRA for Wan, in the file that the stock `load_lora_weights` takes."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from diffusers import WanPipeline
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from isotrain.config.parts import Lora
from isotrain.errors import UserError, brief
from isotrain.hub.loading import check_weights
from isotrain.hub.location import Hub
from isotrain.hub.lora import VARIANTS, add_adapter, resolve_lora, with_stored_settings

FILE = "pytorch_lora_weights.safetensors"
_BEYOND_LORA = re.compile(r"\.(diff|diff_b|dora_scale)$")
_ATTENTION = ["to_k", "to_out.0", "to_q", "to_v"]


def _file(adapter: str) -> Path:
    return Path(adapter, FILE) if Path(adapter).is_dir() else Path(adapter)


def resolve(settings: Lora, hub: Hub) -> Lora:
    for key in VARIANTS:
        if getattr(settings, key):
            raise UserError(
                f"model.lora.{key}: Wan's adapters are plain LoRA, which the stock pipeline loads; leave it out"
            )
    if settings.adapter is None:
        return resolve_lora(settings.replace(targets=settings.targets or _ATTENTION), hub)
    return with_stored_settings(settings, _read(settings.adapter)[0])


def _read(adapter: str) -> tuple[Lora, dict[str, Tensor]]:
    """The settings and the weights. diffusers converts the names and the scales of other trainers' files."""
    file = _file(adapter)
    try:
        with safe_open(file, "pt") as opened:
            metadata = json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "{}"))
        stored = load_file(file)
        if any(_BEYOND_LORA.search(name) and tensor.any() for name, tensor in stored.items()):
            raise ValueError("it is a DoRA, or also changes biases or norms")
        converted = WanPipeline.lora_state_dict(
            {name: x for name, x in stored.items() if not _BEYOND_LORA.search(name)}
        )
        weights = {name.removeprefix("transformer."): tensor for name, tensor in converted.items()}
        return _from_metadata(metadata, weights) if metadata else _from_shapes(weights)
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise UserError(f"model.lora.adapter: {adapter} is no LoRA that can be trained on: {brief(error)}") from None


def _from_metadata(metadata: Mapping[str, Any], weights: dict[str, Tensor]) -> tuple[Lora, dict[str, Tensor]]:
    rank, alpha, targets = (metadata[f"transformer.{key}"] for key in ("r", "lora_alpha", "target_modules"))
    if any(metadata.get(f"transformer.{key}") for key in ("rank_pattern", "alpha_pattern", "use_rslora")):
        return _from_shapes({name: tensor * _scale(name, tensor, metadata) for name, tensor in weights.items()})
    dropout = metadata.get("transformer.lora_dropout", 0)
    return Lora(
        rank=rank,
        alpha=alpha,
        dropout=dropout,
        targets=_layers(weights) if isinstance(targets, str) else sorted(targets),
    ), weights


def _scale(name: str, weight: Tensor, metadata: Mapping[str, Any]) -> float:
    """Where layers differ in scale, each one's is folded into its second matrix."""
    layer, _, matrix = name.partition(".lora_")
    if matrix != "B.weight":
        return 1.0
    alphas, rank = metadata.get("transformer.alpha_pattern") or {}, weight.shape[1]
    alpha = alphas.get(get_pattern_key(list(alphas), layer), metadata["transformer.lora_alpha"])
    return alpha / (rank**0.5 if metadata.get("transformer.use_rslora") else rank)


def _from_shapes(weights: dict[str, Tensor]) -> tuple[Lora, dict[str, Tensor]]:
    """As diffusers takes such a file: at the scale 1. Layers of a lower rank are padded with zeros to the highest."""
    ranks = [len(tensor) for name, tensor in weights.items() if name.endswith(".lora_A.weight")]
    if not ranks:
        raise ValueError("it has no LoRA weights that diffusers knows for Wan")
    rank, padded = max(ranks), {}
    for name, tensor in weights.items():
        if name.endswith(".lora_A.weight"):
            tensor = F.pad(tensor, (0, 0, 0, rank - len(tensor)))
        elif name.endswith(".lora_B.weight"):
            tensor = F.pad(tensor, (0, rank - tensor.shape[1]))
        padded[name] = tensor
    return Lora(rank=rank, alpha=rank, dropout=0, targets=_layers(weights)), padded


def _layers(weights: Mapping[str, Tensor]) -> list[str]:
    return sorted({name.partition(".lora_")[0] for name in weights})


def adapt(network: Any, settings: Lora, hub: Hub, seed: int) -> None:
    add_adapter(network, settings.replace(adapter=None), hub, seed)
    trained = {_stored_name(name): p for name, p in network.named_parameters() if p.requires_grad}
    if settings.adapter is None or next(iter(trained.values())).is_meta:
        return
    _, stored = _read(settings.adapter)
    check_weights(trained, stored, f"model.lora.adapter: {settings.adapter}", exact=True)
    for name in trained:
        trained[name].data.copy_(stored[name])


def _stored_name(name: str) -> str:
    return name.replace(".default.", ".")


def write(weights: Mapping[str, Tensor], settings: Lora, folder: Path) -> None:
    metadata: dict[str, Any] = {"r": settings.rank, "lora_alpha": settings.alpha, "target_modules": settings.targets}
    metadata |= {"rank_pattern": {}, "alpha_pattern": {}}  # diffusers 0.39 expects them
    layers = {_stored_name(name): tensor for name, tensor in weights.items()}
    WanPipeline.save_lora_weights(folder, layers, transformer_lora_adapter_metadata=metadata)  # or alpha would be lost
