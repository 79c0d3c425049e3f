"""Loads a model whose quantised weights and experts are read only when the engine places them, a part at a time.

transformers still matches the names and reports what is missing. It gets a placeholder for each of those weights.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from isotrain.hub.location import Location
from isotrain.hub.stored_weights import Recipe, StoredWeights, UnknownFormat
from isotrain.weights.deferred import deferred_parameter
from isotrain.weights.experts import is_fused_experts

#: `from_pretrained` on a state dict, in a type: the network, and the report on its weights.
Load = Callable[[dict[str, Tensor], torch.dtype], tuple[Any, Mapping[str, Any]]]


def load_deferred(
    skeleton: Any, location: Location, quantisation: Mapping[str, Any] | None, load: Load
) -> tuple[Any, Mapping[str, Any]] | None:
    """None if the stock loader does as well, or knows a format that we don't."""
    experts = [module for module in skeleton.modules() if is_fused_experts(module)]
    stacks_rows = bool(experts) and all(map(_has_gate_above_up, experts))
    files = _weight_files(location) if quantisation or stacks_rows else []
    if not files:
        return None
    try:
        stored = _open(files, skeleton, quantisation)
    except UnknownFormat:
        return None
    has_fused = stacks_rows and stored.fuse_experts()
    if not stored.recipes:
        return None
    dtype = stored.dtype
    placeholders = {key: _placeholder(recipe, dtype) for key, recipe in stored.recipes.items()}
    network, report = load(stored.plain | placeholders, dtype)
    if not _replace_placeholders(network, stored, placeholders):
        stored = _open(files, skeleton, quantisation)
        values = {key: stored.read(recipe, slice(None)) for key, recipe in stored.recipes.items()}
        network, report = load(stored.plain | values, dtype)
    elif has_fused:  # it has noted that the experts needed no fusing, and would export them fused
        network._weight_conversions = None
    _restore_origin(network, location)
    return network, report


def _has_gate_above_up(experts: Any) -> bool:
    return experts.has_gate and not experts.is_transposed and getattr(experts, "is_concatenated", True)


def _open(files: list[Path], skeleton: Any, quantisation: Mapping[str, Any] | None) -> StoredWeights:
    stored = StoredWeights(files)
    if quantisation:
        transposed = {name.rpartition(".")[2] for name, each in skeleton.named_modules() if isinstance(each, Conv1D)}
        stored.dequantize(quantisation, is_transposed=lambda key: key.split(".")[-2] in transposed)
    return stored


def _weight_files(location: Location) -> list[Path]:
    def find(name: str) -> str | None:
        with suppress(OSError):  # the stock loader then explains
            return cached_file(location.name, name, revision=location.commit)
        return None

    if (single := find(SAFE_WEIGHTS_NAME)) is not None:
        return [Path(single)]
    if (index := find(SAFE_WEIGHTS_INDEX_NAME)) is None:
        return []
    return list(map(Path, get_checkpoint_shard_files(location.name, index, revision=location.commit)[0]))


def _placeholder(recipe: Recipe, dtype: torch.dtype) -> Tensor:
    """One value in memory, by whose address it is found again."""
    return torch.full((), torch.nan, dtype=dtype).expand(recipe.shape)


def _replace_placeholders(network: Any, stored: StoredWeights, placeholders: Mapping[str, Tensor]) -> bool:
    """False if transformers has converted one, as it does where a model joins several stored weights."""
    recipes = {tensor.data_ptr(): stored.recipes[key] for key, tensor in placeholders.items()}
    mapped = {tensor.data_ptr() for tensor in stored.plain.values()}
    deferred: dict[Tensor, torch.nn.Parameter] = {}
    for name, parameter in list(network.named_parameters(remove_duplicate=False)):
        recipe = recipes.get(parameter.data_ptr())
        if recipe is not None and recipe.shape == parameter.shape:
            if parameter not in deferred:
                deferred[parameter] = deferred_parameter(recipe.shape, recipe.dtype, partial(stored.read, recipe))
            owner, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(owner), attribute, deferred[parameter])
        elif parameter.data_ptr() not in mapped and parameter.isnan().any():
            return False
    stored.plain.clear()  # or the recipes would keep the files mapped
    return True


def _restore_origin(network: Any, location: Location) -> None:
    """What `from_pretrained` takes from a model's name."""
    network.name_or_path = network.config.name_or_path = location.name
    if network.can_generate():
        with suppress(OSError):
            network.generation_config = GenerationConfig.from_pretrained(location.name, revision=location.commit)
