"""Has the task export its model. The blocks of a large one are gathered and written by all ranks, a file each."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isotrain.config.sections import TaskConfig
from isotrain.engine.engine import Engine
from isotrain.engine.hardware import DTYPES
from isotrain.engine.task_state import export_state
from isotrain.files import checksum, remove, sync
from isotrain.hub.dtypes import convert_export, converted
from isotrain.hub.model_card import Results
from isotrain.hub.notes import write_notes
from isotrain.hub.weight_files import WeightFiles
from isotrain.memory.spill import Arena, Spill, arena_in_memory, releasing_pages
from isotrain.memory.usage import free_host_bytes
from isotrain.parallel.files import sees_main_folder
from isotrain.parallel.shards import Split, full_tensor, holds_first_copy, local_slices, local_tensor
from isotrain.task import Task
from isotrain.write_errors import explaining_write_failure

#: A file takes blocks until it has this size. A model that needs only one such file is written by rank 0 alone.
FILE_BYTES = 2**30
_STAGING = ".export-files"

Weights = dict[str, Tensor]
#: Fills an empty folder with the export, and returns the checksums that it knows of its files.
WriteExport = Callable[[Path], Mapping[Path, str]]


def _exported_tensors(task: Task, model: nn.Module) -> Weights:
    state = model.state_dict(keep_vars=True)
    return {name: state[name] for name in task.exported_names(model)}


def _exported_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def _exported_size(tensor: Tensor) -> int:
    return tensor.numel() * _exported_dtype(tensor).itemsize


def _total_size(weights: Weights) -> int:
    return sum(map(_exported_size, set(weights.values())))


def exported_bytes(task: Task, model: nn.Module) -> int:
    return _total_size(_exported_tensors(task, model))


def scratch_bytes(task: Task, model: nn.Module, processes: int) -> int:
    """The most that an export by several processes holds in scratch files at once."""
    if processes == 1:
        return 0
    rest, files = _divide(task, model, processes)
    sizes = sorted(map(_total_size, files), reverse=True)
    return max(_total_size(rest), sum(sizes[:processes]))


def _divide(task: Task, model: nn.Module, processes: int) -> tuple[Weights, list[Weights]]:
    """What `Task.export` gets, and the content of each file that is written apart from it."""
    chosen, form = _exported_tensors(task, model), task.weight_files(model)
    if processes == 1 or form is None:
        return chosen, []
    uses, files = Counter(chosen.values()), list[Weights]()
    for block in task.blocks(model):
        own = {name: x for name, x in chosen.items() if name.startswith(f"{block}.") and name.startswith(form.prefix)}
        if not own or any(uses[x] > 1 for x in own.values()):  # only the task knows how to write tied weights
            continue
        if not files or _total_size(files[-1]) >= FILE_BYTES:
            files.append({})
        files[-1] |= own
    if len(files) < 2:
        return chosen, []
    apart = {name for file in files for name in file}
    return {name: tensor for name, tensor in chosen.items() if name not in apart}, files


@contextmanager
def gathered_export(engine: Engine, config: TaskConfig, results: Results, scratch: Path) -> Iterator[WriteExport]:
    """Every rank enters this, and rank 0 calls what it yields. `config` is the one that the run has recorded."""
    task, world, form = engine.task, engine.world, engine.task.weight_files(engine.model)
    rest, files = _divide(task, engine.model, world.size)
    staging, dtype = world.on_main(lambda: scratch / _STAGING), DTYPES[config.model.export_dtype]

    def write(weights: Weights, staged: Mapping[Path, str], folder: Path) -> Mapping[Path, str]:
        with releasing_pages():
            task.export(engine.model, weights, folder)
        if dtype != torch.float32:
            convert_export(folder, dtype)
        export_state(task, folder)
        write_notes(folder, config, task.notes(), results)
        moved = form.add_files(folder, list(staged)) if form and staged else []
        return dict(zip(moved, staged.values(), strict=True))

    try:
        staged = _write_files(engine, form, files, staging, dtype) if form and files else {}
        yield partial(write, _gather(engine, {0: rest}, scratch), staged)
    finally:
        if world.is_main:
            remove(staging)


def _write_files(
    engine: Engine, form: WeightFiles, files: list[Weights], folder: Path, dtype: torch.dtype
) -> dict[Path, str]:
    """In rounds, in which each rank that sees the folder gathers one file and writes it. Returns their checksums."""
    world = engine.world

    def make_folder() -> None:
        remove(folder)
        with explaining_write_failure(folder):
            folder.mkdir()

    def write(weights: Weights, path: Path) -> dict[Path, str]:
        if not weights:
            return {}
        with explaining_write_failure(path), releasing_pages():
            form.write({name: converted(name, tensor, dtype) for name, tensor in weights.items()}, path)
            sync(path)
            return {path: checksum(path)}

    world.on_main(make_folder)
    writers = [rank for rank, sees in enumerate(sees_main_folder(world, folder)) if sees]
    checksums: dict[Path, str] = {}
    for first in range(0, len(files), len(writers)):
        by_rank, path = dict(zip(writers, files[first:], strict=False)), folder / f"{first}-{world.rank}.safetensors"
        for written in world.each(partial(write, _gather(engine, by_rank, folder), path)):
            checksums |= written
    return checksums


def _gather(engine: Engine, by_rank: Mapping[int, Weights], scratch: Path) -> Weights:
    """Those that are meant for this rank: whole, on the CPU and in fp32. The names of a tied one share a tensor."""
    world, wanted = engine.world, by_rank.get(engine.world.rank, {})
    values = {tensor: tensor.detach() for tensor in wanted.values()}
    arena: Arena | None = None

    def reserve() -> None:
        nonlocal arena
        if sizes := list(map(_exported_size, _to_copy(values))):
            # On a CPU, the host's memory is what the plan has spent.
            has_room = engine.device.type == "cuda" and 3 * sum(sizes) < free_host_bytes(world.local_size)
            arena = arena_in_memory(sizes) if has_room else Spill(scratch, "output").region(sizes)

    world.each(reserve)  # a full disk stops all ranks together, so that they can still save
    with releasing_pages():
        for rank, weights in by_rank.items():
            names = {tensor: name for name, tensor in weights.items()}
            for tensor in _to_copy(names):
                is_kept = rank == world.rank
                if is_kept and arena is not None:
                    values[tensor] = arena.take(tensor.shape, _exported_dtype(tensor))
                for rows, piece in _pieces(engine, names[tensor], tensor):
                    if is_kept:
                        values[tensor][rows].copy_(piece)
    return {name: values[tensor] for name, tensor in wanted.items()}


def _pieces(engine: Engine, name: str, tensor: Tensor) -> Iterator[tuple[Any, Tensor]]:
    """On every rank, each with its index. A layer's experts may not fit a GPU, so they come in parts."""
    layout, split = engine.layout, engine.splits.get(name)
    if split is None or split != Split("experts", 0):
        yield ..., full_tensor(tensor)
        return
    own, count = local_slices(tensor.shape, layout, split)[0], len(tensor) // layout.experts
    for start in range(0, len(tensor), count):
        piece = torch.zeros(count, *tensor.shape[1:], dtype=torch.float32, device=engine.device)
        if holds_first_copy(layout, split) and start <= own.start < own.stop <= start + count:
            piece[own.start - start : own.stop - start].copy_(local_tensor(tensor))
        engine.world.all_reduce_sum(piece.view(torch.int32))  # one rank has each value, and its bits stay as they are
        yield slice(start, start + count), piece


def _to_copy(tensors: Collection[Tensor]) -> list[Tensor]:
    """Those that can't be written as they are, each once."""
    return [
        x for x in dict.fromkeys(tensors) if isinstance(x, DTensor) or not x.is_cpu or x.dtype != _exported_dtype(x)
    ]
