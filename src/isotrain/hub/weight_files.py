"""A model's weights in several safetensors files with an index, written apart and then put together."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor


class WeightFiles(NamedTuple):
    """Where an export has the weights of the module's part whose names begin with `prefix`."""

    prefix: str
    #: Within the export, without `.safetensors`.
    stem: Path
    #: From weights as that part names them to weights as the files hold them. It gets whole blocks.
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict

    def write(self, weights: Mapping[str, Tensor], path: Path) -> None:
        stored = self.convert({name.removeprefix(self.prefix): tensor for name, tensor in weights.items()})
        save_file({name: tensor.contiguous() for name, tensor in stored.items()}, path, metadata={"format": "pt"})

    def add_files(self, export: Path, files: Sequence[Path]) -> list[Path]:
        """Move these beside the files that the export has, and index them all. Returns their new paths."""
        folder, name = (export / self.stem).parent, self.stem.name
        sources = [*sorted(folder.glob(f"{name}*.safetensors")), *files]
        paths = [folder / f"{name}-{n:05d}-of-{len(sources):05d}.safetensors" for n in range(1, len(sources) + 1)]
        weight_map: dict[str, str] = {}
        for source, path in zip(sources, paths, strict=True):
            shutil.move(source, path)
            with safe_open(path, "pt") as file:
                weight_map |= dict.fromkeys(file.keys(), path.name)
        index = {"metadata": {"total_size": sum(path.stat().st_size for path in paths)}, "weight_map": weight_map}
        (folder / f"{name}.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        return paths[-len(files) :]
