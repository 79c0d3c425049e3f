"""Merges a QLoRA adapter a block at a time, so that the model needn't fit the memory."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotrain.kernels import nf4
from isotrain.memory.spill import MappedFiles, Spill
from isotrain.weights.deferred import read_part, set_values
from isotrain.weights.quantized import is_conv1d, quantizable
from isotrain.weights.units import repeated_layers, split_into_units, unit_parameters


def merge_quantized(network: Any, scratch: Path) -> None:
    """Each block gets the values that training computed with, and its adapters. It is then kept in a file, in bf16."""
    spill, files = Spill(scratch, "FOLDER"), MappedFiles()
    *blocks, _ = split_into_units(network, dict(repeated_layers(network)))
    for block in blocks:
        chosen = {block[path].get_parameter(name): block[path] for path, name in quantizable(block)}
        parameters = [parameter for parameter in unit_parameters(block) if parameter.is_floating_point()]
        for parameter in parameters:
            source = read_part(parameter, [slice(None)])
            if parameter not in chosen:
                set_values(parameter, source.float())
            elif is_conv1d(chosen[parameter]):
                set_values(parameter, _through_nf4(source.T).T.contiguous())
            else:
                set_values(parameter, _through_nf4(source))
            files.forget(source)
        adapters: list[Any] = [module for module in block.values() if hasattr(module, "lora_A")]
        for adapter in adapters:
            adapter.merge()
        region = spill.region(2 * parameter.numel() for parameter in parameters)
        for parameter in parameters:
            parameter.data = region.take(parameter.shape, torch.bfloat16).copy_(parameter.data)
        region.release()


def _through_nf4(weight: Tensor) -> Tensor:
    if weight.ndim == 3:
        return torch.stack([_through_nf4(matrix) for matrix in weight])
    return nf4.dequantize(*nf4.quantize(weight, weight.device), weight.shape, torch.float32)
