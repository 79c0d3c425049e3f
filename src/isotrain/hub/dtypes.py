"""Stores an export's weights in another floating-point type."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from isotrain.errors import UserError
from isotrain.memory.spill import Spill, releasing_pages

# What goes along with an export as it is: frozen encoders, whose files may be links, and a task's own state.
_KEPT_FOLDERS = {"compressor", "text_encoder", "vae"}
_KEPT_FILES = {"state.safetensors"}
_STORED_AS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def converted(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    result = tensor.to(dtype)
    if dtype == torch.float16 and result.isinf().any() and not tensor.isinf().any():
        raise UserError(f"The weight {name} has values that are too large for fp16; export it in bf16.")
    return result


def convert_export(folder: Path, dtype: torch.dtype) -> None:
    """In place. It also corrects what the configs and the indices say of the files."""
    paths = [path for path in folder.rglob("*.safetensors") if path.name not in _KEPT_FILES]
    paths = [path for path in paths if not _KEPT_FOLDERS.intersection(path.relative_to(folder).parts)]
    for path in paths:
        _convert_file(path, dtype)
    for parent in {path.parent for path in paths}:
        if (path := parent / "config.json").is_file():
            _rewrite(path, _with_dtype(json.loads(path.read_bytes()), str(dtype).removeprefix("torch.")))
        for path in parent.glob("*.safetensors.index.json"):
            index = json.loads(path.read_bytes())
            index["metadata"]["total_size"] = sum(
                (parent / name).stat().st_size for name in {*index["weight_map"].values()}
            )
            _rewrite(path, index)


def _convert_file(path: Path, dtype: torch.dtype) -> None:
    """Through a scratch file, so that only one tensor is in memory at a time."""
    with safe_open(path, "pt") as file:
        names, weights = file.keys(), {}
        if not {file.get_slice(name).get_dtype() for name in names} & {*_STORED_AS.values()} - {_STORED_AS[dtype]}:
            return
        spill = Spill(path.parent, "output")
        region = spill.region([2 * path.stat().st_size, *[0] * len(names)])
        with releasing_pages():
            for name in names:
                tensor = converted(name, file.get_tensor(name), dtype)
                weights[name] = region.take(tensor.shape, tensor.dtype).copy_(tensor)
            metadata = file.metadata()
            path.unlink()
            save_file(weights, path, metadata)


def _with_dtype(config: dict[str, object], name: str) -> dict[str, object]:
    """At any depth, since a composite model's parts each have one."""
    return {
        key: name if key in ("dtype", "torch_dtype") else _with_dtype(value, name) if isinstance(value, dict) else value
        for key, value in config.items()
    }


def _rewrite(path: Path, content: object) -> None:
    path.unlink()  # it may be a link
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
