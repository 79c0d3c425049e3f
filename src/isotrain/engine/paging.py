"""Goes through the trained parameters and their optimizer state in chunks, so that offloaded state is never all in
memory at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from isotrain.engine.offload import Offload, Part
from isotrain.optim.groups import Hyperparameters
from isotrain.optim.rules import UpdateRule
from isotrain.parallel.shards import Split, local_tensor

# The most elements of offloaded parameters in one chunk, unless the update rule needs them whole.
_CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True)
class Group:
    """What the parameters of a chunk have in common."""

    rule: UpdateRule = field(hash=False)  # a user's rule may be a dataclass, which has no hash
    hyperparameters: Hyperparameters
    #: How many ranks hold each of their elements.
    replicas: int
    #: How they are split among ranks, if the rule needs them whole.
    split: Split


class Entry(NamedTuple):
    """A parameter, or a flat piece of this rank's shard of one."""

    weight: Tensor
    gradient: Tensor
    state: dict[str, Tensor]

    def flat_shard(self) -> "Entry":
        state = {name: local_tensor(tensor).view(-1) for name, tensor in self.state.items()}
        return Entry(local_tensor(self.weight).view(-1), local_tensor(self.gradient).view(-1), state)

    def piece(self, start: int, stop: int) -> "Entry":
        state = {name: tensor[start:stop] for name, tensor in self.state.items()}
        return Entry(self.weight[start:stop], self.gradient[start:stop], state)


@dataclass(frozen=True)
class Chunk:
    """Entries as parallel lists, in the form that the group's rule takes."""

    group: Group
    weights: list[Tensor]
    gradients: list[Tensor]
    state: dict[str, list[Tensor]]

    @classmethod
    def of(cls, group: Group, entries: Sequence[Entry]) -> "Chunk":
        state = {name: [entry.state[name] for entry in entries] for name in entries[0].state}
        return cls(group, [entry.weight for entry in entries], [entry.gradient for entry in entries], state)

    @property
    def local(self) -> "Chunk":
        """With this rank's shards in the place of any DTensors."""
        if self.group.rule.elementwise:
            return self
        state = {name: list(map(local_tensor, tensors)) for name, tensors in self.state.items()}
        return Chunk(self.group, list(map(local_tensor, self.weights)), list(map(local_tensor, self.gradients)), state)


class Pager:
    def __init__(self, offload: Offload, groups: Mapping[str, Group], entries: Mapping[str, Entry]) -> None:
        """Both mappings are by the parameters' names."""
        self._offload = offload
        # By the unit if its optimizer state is offloaded, and under None if not.
        self._entries: dict[int | None, dict[Group, list[Entry]]] = {}
        for name, group in groups.items():
            unit = offload.unit_of(name)
            key = unit if offload.rules.offloads(unit, "optimizer") else None
            self._entries.setdefault(key, {}).setdefault(group, []).append(entries[name])

    @cached_property
    def _chunks(self) -> dict[int | None, list[Chunk]]:
        """Made once: thousands of views take the host as long as a small model's step takes a GPU."""
        chunks: dict[int | None, list[Chunk]] = {unit: [] for unit in self._entries}
        for unit, groups in self._entries.items():
            for group, entries in groups.items():
                for members in _chunk_members(entries, group.rule.elementwise, is_offloaded=unit is not None):
                    chunks[unit].append(Chunk.of(group, members))
        return chunks

    def chunks(self, *parts: Part) -> Iterator[Chunk]:
        """An offloaded chunk's pages are released after its use. Meanwhile these `parts` of the next unit are read."""
        for unit, following in pairwise([*self._chunks, None]):
            if following is not None:
                self._offload.read_ahead(following, parts)
            for chunk in self._chunks[unit]:
                yield chunk
                if unit is not None:
                    self._offload.release(unit)

    @contextmanager
    def state_beside_weights(self, chunk: Chunk) -> Iterator[Chunk]:
        """The chunk with its state on the weights' device. State that is elsewhere is copied there and back."""
        device = chunk.weights[0].device
        staged = {name: [x.to(device, non_blocking=True) for x in tensors] for name, tensors in chunk.state.items()}
        yield replace(chunk, state=staged)
        for name, tensors in chunk.state.items():
            for home, copy in zip(tensors, staged[name], strict=True):
                if home is not copy:
                    local_tensor(home).copy_(local_tensor(copy), non_blocking=self._offload.rules.pinned)


def _chunk_members(entries: Sequence[Entry], elementwise: bool, is_offloaded: bool) -> list[list[Entry]]:
    if not elementwise:
        return [[entry] for entry in entries] if is_offloaded else [list(entries)]
    shards = [shard for shard in map(Entry.flat_shard, entries) if len(shard.weight)]
    if not is_offloaded:
        return [shards] if shards else []
    chunks: list[list[Entry]] = []
    room = 0
    for shard in shards:
        for start in range(0, len(shard.weight), _CHUNK_ELEMENTS):
            piece = shard.piece(start, start + _CHUNK_ELEMENTS)
            if len(piece.weight) > room:
                chunks.append([])
                room = _CHUNK_ELEMENTS
            chunks[-1].append(piece)
            room -= len(piece.weight)
    return chunks
