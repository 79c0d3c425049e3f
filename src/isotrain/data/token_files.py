"""Files of tokens, read in place: raw ones, NumPy's, llm.c's and Megatron's."""

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from isotrain.caching import content_key
from isotrain.config.parts import TokenFiles
from isotrain.data.hashing import changed_in_use, lasting_stamp, stamp
from isotrain.data.memos import remembered
from isotrain.data.prefetch import prefetch_map
from isotrain.data.sources import matching
from isotrain.data.store import THREADS
from isotrain.data.streams import kind_of
from isotrain.data.tables import is_table
from isotrain.errors import UserError, brief

_VERSION = 1  # raise it when the same file should give another description
# A larger shard is known by its length and by this many windows of tokens, evenly spread from its start to its end.
_WHOLLY_HASHED_TOKENS, _WINDOWS, _WINDOW_TOKENS = 2**21, 32, 2048
_LLM_C_TYPES, _LLM_C_HEADER_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024
_MEGATRON_HEADER, _MEGATRON_MAGIC = struct.Struct("<9sQBQQ"), b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _Header(NamedTuple):
    dtype: str
    #: The byte at which the tokens start, and their number.
    start: int
    length: int


class Shard:
    def __init__(self, path: Path, vocabulary: int, header: _Header, digest: str = "", file_stamp: str = "") -> None:
        self.path, self.length, self.digest = path, header.length, digest
        self._vocabulary, self._header, self._stamp = vocabulary, header, file_stamp

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Not through a mapping, whose pages would stay in the process, and whose faults would kill it."""
        try:
            if stamp(self.path) != self._stamp:  # a mere touch, as against a scratch disk's purge, does no harm
                now = stamp(self.path)
                size = self._header.start + self.length * np.dtype(self._header.dtype).itemsize
                if self.path.stat().st_size != size or self.compute_digest() != self.digest:
                    raise changed_in_use(self.path)
                self._stamp = now
            with self.path.open("rb", buffering=0) as file:
                return self._checked_tokens(file, start, stop)
        except OSError as error:
            raise UserError(f"{self.path}: can't be read: {error.strerror}") from None

    def _checked_tokens(self, file: BinaryIO, start: int, stop: int) -> NDArray[Any]:
        dtype = np.dtype(self._header.dtype)
        offset, size = self._header.start + start * dtype.itemsize, (stop - start) * dtype.itemsize
        content = os.pread(file.fileno(), size, offset)
        if len(content) < size:
            raise changed_in_use(self.path)
        tokens = np.frombuffer(content, dtype)
        if len(outside := np.flatnonzero((tokens < 0) | (tokens >= self._vocabulary))):
            at = int(outside[0])
            raise UserError(
                f"{self.path}, offset {start + at} (byte {offset + at * dtype.itemsize}): token {tokens[at]} is "
                f"outside the model's vocabulary of {self._vocabulary}. Check the dtype, and that "
                "model.tokenizer is the one that made it"
            )
        return tokens

    def sample(self) -> NDArray[Any]:
        windows = [(0, self.length)]
        if self.length > _WHOLLY_HASHED_TOKENS:
            starts = [n * (self.length - _WINDOW_TOKENS) // (_WINDOWS - 1) for n in range(_WINDOWS)]
            windows = [(start, start + _WINDOW_TOKENS) for start in starts]
        with self.path.open("rb", buffering=0) as file:
            return np.stack([self._checked_tokens(file, *window) for window in windows])

    def compute_digest(self) -> str:
        return content_key(self.length, xxhash.xxh3_128_hexdigest(self.sample().astype("<i4").data))


def open_shards(source: TokenFiles, vocabulary: int, key: str) -> list[Shard]:
    """Nothing is read of files that have been seen before, and not touched since."""
    paths = _shard_paths(source, key)

    def describe(path: Path) -> tuple[_Header, str]:
        try:
            shard = Shard(path, vocabulary, header := _read_header(path, source.dtype, key))
            is_raw = header.start == 0 and _megatron_index(path) is None
            if is_raw and header.dtype == "<u2" and _looks_twice_as_wide(shard.sample()):
                raise UserError(f"{path}: every other token is nearly 0, so its dtype is uint32, and not uint16")
            return header, shard.compute_digest()
        except (OSError, ValueError, struct.error) as error:
            raise UserError(f"{path}: can't be read: {brief(error)}") from None

    try:
        stamps = list(map(lasting_stamp, paths))
        index_stamps = [lasting_stamp(index) for index in map(_megatron_index, paths) if index is not None]
    except OSError as error:
        raise UserError(f"{key}: can't read {error.filename}: {error.strerror}") from None
    memo = content_key(
        _VERSION, source.dtype, vocabulary, [str(path.absolute()) for path in paths], stamps, index_stamps
    )
    described = remembered(memo, lambda: list(prefetch_map(describe, paths, THREADS)))
    return [
        Shard(path, vocabulary, _Header(*header), digest, file_stamp)
        for path, (header, digest), file_stamp in zip(paths, described, stamps, strict=True)
    ]


def _shard_paths(source: TokenFiles, key: str) -> list[Path]:
    paths: list[Path] = []
    for name in [source.tokens] if isinstance(source.tokens, str) else source.tokens:
        if Path(name).is_dir():
            raise UserError(f"{key}: {name} is a folder; name its shards by a pattern, such as {Path(name, '*.bin')}")
        # An index stands for its data, and a pattern may match both.
        paths += dict.fromkeys(
            each.with_suffix(".bin") if each.suffix == ".idx" else each for each in matching(name, key)
        )
    for path in paths:
        if is_table(path):
            raise UserError(f"{key}: {path} is a table or a text; name it without `tokens`, also if it has input_ids")
        if kind_of(path) != path.suffix.lower() or path.suffix.lower() in (".npz", ".pt", ".pkl", ".safetensors"):
            raise UserError(f"{key}: {path} can't be read in place; write its tokens into a .npy or .bin file")
    return paths


def _megatron_index(path: Path) -> Path | None:
    index = path.with_suffix(".idx")
    return index if path.suffix == ".bin" and index.is_file() else None


def _read_header(path: Path, dtype: str | None, key: str) -> _Header:
    size = path.stat().st_size
    with path.open("rb") as file:
        top = file.peek(12)[:12]
        if top.startswith(np.lib.format.MAGIC_PREFIX):
            header = _numpy_header(file)
        elif (index := _megatron_index(path)) is not None:
            header = _megatron_header(index)
        elif len(top) == 12 and (magic := int.from_bytes(top[:4], "little")) in _LLM_C_TYPES:
            header = _Header(_LLM_C_TYPES[magic], _LLM_C_HEADER_BYTES, int.from_bytes(top[8:], "little"))
        elif dtype is None:
            raise UserError(f"{key}: {path} has no header, so add its dtype beside `tokens`; nanoGPT's is uint16")
        else:
            raw = np.dtype(dtype).newbyteorder("<")
            header = _Header(raw.str, 0, math.ceil(size / raw.itemsize))
    stored = np.dtype(header.dtype)
    if dtype is not None and stored.name != dtype:
        raise UserError(
            f"{key}: the dtype is {dtype}, but {path} says that it holds {stored.name}; leave the dtype out"
        )
    if size != (expected := header.start + header.length * stored.itemsize):
        raise UserError(
            f"{path}: it has {size:,} bytes, but {header.length:,} tokens of {stored.name} need {expected:,}"
        )
    if not header.length:
        raise UserError(f"{key}: {path} is empty: it has no tokens")
    return header


def _numpy_header(file: BinaryIO) -> _Header:
    major, _ = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_by_column, dtype = read(file)
    if dtype.kind not in "iu":
        raise ValueError(f"tokens are integers, and it holds {dtype.name}")
    if is_by_column and len(shape) > 1:
        raise ValueError("it is stored by column; save numpy.ascontiguousarray of it")
    return _Header(dtype.str, file.tell(), math.prod(shape))


def _megatron_header(index: Path) -> _Header:
    """After its header come each sequence's length, and then each one's first byte. They lie end to end."""
    with index.open("rb") as file:
        magic, version, code, sequences, _ = _MEGATRON_HEADER.unpack(file.read(_MEGATRON_HEADER.size))
        if (magic, version) != (_MEGATRON_MAGIC, 1) or code not in _MEGATRON_TYPES:
            raise ValueError(f"{index.name} is no index of Megatron's for integers")
        if not 0 < 12 * sequences < index.stat().st_size:
            raise ValueError(f"{index.name} is empty or cut off")
        file.seek(_MEGATRON_HEADER.size + 4 * (sequences - 1))
        [last_length] = struct.unpack("<i", file.read(4))
        file.seek(_MEGATRON_HEADER.size + 12 * sequences - 8)
        [last_start] = struct.unpack("<q", file.read(8))
    dtype = _MEGATRON_TYPES[code]
    return _Header(dtype, 0, last_start // np.dtype(dtype).itemsize + last_length)


def _looks_twice_as_wide(windows: NDArray[Any]) -> bool:
    """Tokens of 32 bits, read as 16, are all within the vocabulary."""
    low, high = windows[0, 0::2], windows[0, 1::2]
    return len(high) >= 64 and high.max() < 4 and np.median(low) >= 4
