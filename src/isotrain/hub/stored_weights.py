"""Reads the weights of a checkpoint that aren't stored as the model holds them: quantised ones, and single experts.

transformers would convert them all at once, on every rank. Here each is a recipe for any range of its rows.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from isotrain.kernels import nf4

#: From a key to its tensor, a view of a mapped file. The files are unmapped when the function and its results go.
Fetch = Callable[[str], Tensor]

_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_SINGLE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
# For each fused weight, the ways in which files name its parts.
_EXPERT_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
}


class Recipe(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[Fetch, slice], Tensor]


class UnknownFormat(Exception):
    """transformers may still know it."""


class StoredWeights:
    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        #: Those that are used as they are, as views of their files.
        self.plain: dict[str, Tensor] = {}
        self.recipes: dict[str, Recipe] = {}
        for path in files:
            file = safe_open(path, "pt")
            self._files |= dict.fromkeys(file.keys(), path)
            self.plain |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118

    @cached_property
    def dtype(self) -> torch.dtype:
        """That of the largest unquantised weight. Scales are far smaller."""
        floats = (each for each in self.plain.values() if each.is_floating_point() and each.itemsize > 1)
        return max(floats, key=Tensor.numel).dtype

    def read(self, recipe: Recipe, rows: slice) -> Tensor:
        """Through mappings of its own, so that the pages which it has read don't stay with the process."""
        opened = cache(partial(safe_open, framework="pt"))
        return recipe.make(lambda key: opened(self._files[key]).get_tensor(key), rows)

    def dequantize(self, settings: Mapping[str, Any], is_transposed: Callable[[str], bool]) -> None:
        """`settings` are the config's `quantization_config`. bitsandbytes transposes the weights of GPT-2's layers."""
        for key in list(self.plain):
            if key.endswith(_NF4_STATE):
                self._take_nf4(key.removesuffix(_NF4_STATE), is_transposed)
            elif key.endswith("_scale_inv") and settings["quant_method"] == "fp8":
                self._take_fp8(key.removesuffix("_scale_inv"), settings.get("weight_block_size"))
            elif key.endswith("_blocks") and settings["quant_method"] == "mxfp4":
                self._take_mxfp4(key.removesuffix("_blocks"))
            elif key.endswith("activation_scale"):  # for fp8 matmuls
                del self.plain[key]
        if any(each.is_floating_point() and each.itemsize == 1 for each in self.plain.values()):
            raise UnknownFormat

    def _take_nf4(self, key: str, is_transposed: Callable[[str], bool]) -> None:
        state = json.loads(bytes(self.plain.pop(key + _NF4_STATE).tolist()))
        shape, nested = (
            tuple(state["shape"]),
            [".nested_absmax", ".nested_quant_map"] if "nested_offset" in state else [],
        )
        if missing := [key + suffix for suffix in ["", ".absmax", *nested] if key + suffix not in self.plain]:
            raise ValueError(f"it lacks {missing[0]}")
        codes, scales, *_ = [self.plain.pop(key + suffix) for suffix in ["", ".absmax", *nested]]
        self.plain.pop(f"{key}.quant_map", None)  # the 16 levels, which are always the same
        if (codes.nbytes, len(scales)) != (math.ceil(math.prod(shape) / 2), math.ceil(math.prod(shape) / nf4.BLOCK)):
            raise ValueError(f"{key} is no NF4 matrix of the shape {list(shape)} in blocks of {nf4.BLOCK}")
        make = partial(_from_nf4, key, state, is_transposed(key))
        # In fp32, quantising it again gives the same codes and scales.
        self.recipes[key] = Recipe(shape[::-1] if is_transposed(key) else shape, torch.float32, make)

    def _take_fp8(self, key: str, block: list[int] | None) -> None:
        weight, scales = self.plain.pop(key, None), self.plain.pop(f"{key}_scale_inv")
        if weight is None or weight.dtype != torch.float8_e4m3fn or weight.ndim != 2 or not scales.is_floating_point():
            raise UnknownFormat
        grid = (1, 1) if scales.numel() == 1 else tuple(scales.shape)
        if block is None or grid != tuple(
            math.ceil(size / each) for size, each in zip(weight.shape, block, strict=True)
        ):
            block = [size // count for size, count in zip(weight.shape, grid, strict=True)]
        self.recipes[key] = Recipe(tuple(weight.shape), self.dtype, partial(_from_fp8, key, block))

    def _take_mxfp4(self, key: str) -> None:
        experts, outputs, groups, group_bytes = self.plain.pop(f"{key}_blocks").shape
        del self.plain[f"{key}_scales"]
        self.recipes[key] = Recipe((experts, 2 * groups * group_bytes, outputs), self.dtype, partial(_from_mxfp4, key))

    def fuse_experts(self) -> bool:
        """Stack each layer's experts, with the gate's rows first. Returns whether there were any."""
        layers: dict[str, dict[str, dict[int, str]]] = {}
        for key in [*self.plain, *self.recipes]:
            if found := _SINGLE_EXPERT.fullmatch(key):
                layers.setdefault(found[1], {}).setdefault(found[3], {})[int(found[2])] = key
        fused = [self._fuse_layer(layer, keys) for layer, keys in layers.items()]
        return any(fused)

    def _fuse_layer(self, layer: str, keys: dict[str, dict[int, str]]) -> bool:
        """`keys` are by the part's name and the expert's number. transformers reports an incomplete layer."""
        named = {
            name: next((way for way in ways if keys.keys() >= set(way)), ()) for name, ways in _EXPERT_PARTS.items()
        }
        numbers = range(max(map(len, keys.values())))
        if not all(named.values()) or any(each.keys() != set(numbers) for each in keys.values()):
            return False
        for name, parts in named.items():
            experts = [[self._take(keys[part][number]) for part in parts] for number in numbers]
            first = experts[0][0]
            if any(part.shape != first.shape for expert in experts for part in expert):
                raise ValueError(f"the experts of {layer} have different shapes")
            shape = len(experts), len(parts) * first.shape[0], first.shape[1]
            self.recipes[f"{layer}.{name}"] = Recipe(shape, first.dtype, partial(_stacked, experts))
        return True

    def _take(self, key: str) -> Recipe:
        if key in self.recipes:
            return self.recipes.pop(key)
        tensor = self.plain.pop(key)
        return Recipe(tuple(tensor.shape), tensor.dtype, lambda fetch, rows: fetch(key)[rows])


def _stacked(experts: list[list[Recipe]], fetch: Fetch, rows: slice) -> Tensor:
    own, first = experts[rows], experts[0][0]
    stack = torch.empty(len(own), len(experts[0]), *first.shape, dtype=first.dtype)
    for target, parts in zip(stack, own, strict=True):
        for half, part in zip(target, parts, strict=True):
            half.copy_(part.make(fetch, slice(None)))
    return stack.flatten(1, 2)


def _from_nf4(key: str, state: Mapping[str, Any], transposed: bool, fetch: Fetch, rows: slice) -> Tensor:
    scales = fetch(f"{key}.absmax")
    if "nested_offset" in state:  # double quantisation: the scales are 8-bit codes, with scales of their own
        outer = fetch(f"{key}.nested_absmax").repeat_interleave(state["nested_blocksize"])[: len(scales)]
        scales = fetch(f"{key}.nested_quant_map")[scales.int()] * outer + state["nested_offset"]
    codes, block = fetch(key).view(torch.uint8).flatten(), nf4.BLOCK
    codes = torch.nn.functional.pad(codes, (0, len(scales) * block // 2 - len(codes)))
    matrix = nf4.dequantize(codes, scales.float(), block, state["shape"], torch.float32)
    return (matrix.T if transposed else matrix)[rows]


def _from_fp8(key: str, block: list[int], fetch: Fetch, rows: slice) -> Tensor:
    weight, scales = fetch(key), torch.atleast_2d(fetch(f"{key}_scale_inv").float())
    row_blocks, column_blocks = (torch.arange(size) // each for size, each in zip(weight.shape, block, strict=True))
    return weight[rows].float().mul_(scales[row_blocks[rows]][:, column_blocks])


def _from_mxfp4(key: str, fetch: Fetch, rows: slice) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts = zip(fetch(f"{key}_blocks")[rows].split(1), fetch(f"{key}_scales")[rows].split(1), strict=True)
    return torch.cat([convert_moe_packed_tensors(blocks, scales) for blocks, scales in experts])
