"""Moves a folder of files between hosts that share no disk."""

import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from isotrain.files import atomic_write, unique_partial
from isotrain.parallel.world import World

_PIECE = 2**26


def _pieces(size: int) -> Iterator[int]:
    return (min(_PIECE, size - start) for start in range(0, size, _PIECE))


def send_files(world: World, paths: list[Path], to: int) -> None:
    dist.send_object_list([[(path.name, path.stat().st_size) for path in paths]], to, world.cpu_group)
    for path in paths:
        with path.open("rb") as file:
            for size in _pieces(path.stat().st_size):
                dist.send(torch.frombuffer(bytearray(file.read(size)), dtype=torch.uint8), to, world.cpu_group)


def receive_files(world: World, folder: Path, sources: Iterable[int]) -> None:
    pieces = (piece for source in sources for piece in _incoming(world, source))
    try:
        for name, content in pieces:
            with (folder / name).open("ab") as file:
                file.write(content)
    except OSError:
        deque(pieces, maxlen=0)  # or the senders would wait for ever
        raise


def _incoming(world: World, source: int) -> Iterator[tuple[str, bytes | memoryview]]:
    listing: list[list[tuple[str, int]]] = [[]]
    dist.recv_object_list(listing, source, world.cpu_group)
    for name, total in listing[0]:
        yield name, b""
        for size in _pieces(total):
            piece = torch.empty(size, dtype=torch.uint8)
            dist.recv(piece, source, world.cpu_group)
            yield name, piece.numpy().data


def share_folder(world: World, folder: Path) -> None:
    """Give each host that lacks `folder` a copy of rank 0's. The path may differ from host to host."""
    lacking = [rank for rank, lacks in enumerate(world.gather(not world.local_rank and not folder.is_dir())) if lacks]
    _copy_folder(world, folder, 0, lacking)
    world.gather(None)


def share_folders(world: World, folders: Sequence[Path]) -> None:
    """Give each host a copy of those that it lacks, from a host that has them."""
    own = None if world.local_rank else [folder.is_dir() for folder in folders]
    hosts = {rank: has for rank, has in enumerate(world.gather(own)) if has is not None}
    for number, folder in enumerate(folders):
        holder = next((rank for rank, has in hosts.items() if has[number]), None)
        if holder is not None:
            _copy_folder(world, folder, holder, [rank for rank, has in hosts.items() if not has[number]])
    world.gather(None)


def _copy_folder(world: World, folder: Path, sender: int, receivers: Sequence[int]) -> None:
    if world.rank == sender:
        for rank in receivers:
            send_files(world, sorted(path for path in folder.iterdir() if path.is_file()), rank)
    elif world.rank in receivers:
        try:
            with atomic_write(folder, unique_partial(folder)) as partial:
                partial.mkdir()
                receive_files(world, partial, [sender])
        except OSError:
            if not folder.is_dir():  # another host on this one's disk may have been quicker
                raise


def sees_main_folder(world: World, folder: Path) -> list[bool]:
    """For each rank, whether `folder` is the very folder that rank 0 has there."""
    if world.size == world.local_size:
        return [True] * world.size

    def leave_mark() -> str:
        name = f".{uuid.uuid4().hex}"
        (folder / name).touch()
        return name

    mark = folder / world.on_main(leave_mark)
    seen = world.gather(mark.exists())
    if world.is_main:
        mark.unlink()
    return seen
