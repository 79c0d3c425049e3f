"""A reference model's values for each example. Runs that take other examples of the same data add to one file."""

from contextlib import suppress

import torch
import xxhash
from safetensors.torch import load, save
from torch import Tensor

from isotrain.caching import cache_folder
from isotrain.files import write_cache_file
from isotrain.terminal import log


class ReferenceCache:
    """A file that is damaged, or can't be written, only costs time. NaN marks a value that isn't known."""

    def __init__(self, key: str) -> None:
        self._path = cache_folder() / "references" / key

    def read(self) -> Tensor | None:
        with suppress(OSError):
            checksum, _, content = self._path.read_bytes().partition(b"\n")
            if checksum == xxhash.xxh3_128_hexdigest(content).encode():
                return load(content)["values"]
            log.warning(f"{self._path} is damaged. It is made again.")
        return None

    def add(self, values: Tensor) -> None:
        """Values that are there already stay, so that the same command gives the same run again."""
        known = self.read()
        content = save({"values": values if known is None else torch.where(known.isnan(), values, known)})
        try:
            write_cache_file(self._path, xxhash.xxh3_128_hexdigest(content).encode() + b"\n" + content)
        except OSError as error:
            log.warning(f"can't write the cache in {self._path.parent} ({error.strerror}); ISOTRAIN_CACHE moves it")
