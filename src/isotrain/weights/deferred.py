"""Pretrained weights that are no plain view of a file, such as fused experts. They are made when they are needed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_PIECE_ELEMENTS = 2**21


class _Source:
    def __init__(self, read: Callable[[slice], Tensor]) -> None:
        self.read = read
        self.kept: Tensor | None = None


class DeferredTensor(Tensor):
    """The engine reads only the rows that it needs. Any other use reads all and keeps it, so it acts as any tensor."""

    _source: _Source
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, source: _Source) -> "DeferredTensor":
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor._source = source
        return tensor

    def _values(self) -> Tensor:
        if self._source.kept is None:
            self._source.kept = self._source.read(slice(None)).to(self.dtype).contiguous()
        return self._source.kept

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].shape, args[0].dtype, args[0]._source)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    # These don't go through the dispatcher. Saving a tensor needs them.

    def data_ptr(self) -> int:
        return self._values().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._values().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self._values().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain(self._values()).__reduce_ex__(protocol)

    def _plain(self, values: Tensor) -> Tensor:
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._plain(self._values().clone()))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor({list(self.shape)}, {self.dtype})"


def deferred_parameter(shape: Sequence[int], dtype: torch.dtype, read: Callable[[slice], Tensor]) -> nn.Parameter:
    """`read` makes a range of its first dimension."""
    return nn.Parameter(DeferredTensor(shape, dtype, _Source(read)))


def read_part(tensor: Tensor, part: Sequence[slice]) -> Tensor:
    """`tensor[part]`. Of a deferred tensor, no other rows are made, and nothing is kept."""
    if isinstance(tensor, DeferredTensor) and tensor._source.kept is None:
        rows, *others = part
        if not range(len(tensor))[rows]:
            return torch.empty(0, *tensor.shape[1:], dtype=tensor.dtype)[:, *others]
        return tensor._source.read(rows).to(tensor.dtype)[:, *others]
    return tensor.detach()[*part]


def read_pieces(tensor: Tensor, part: Sequence[slice]) -> Iterator[tuple[slice, Tensor]]:
    """The same, in pieces, each with its rows within the part. Deferred experts come a few at a time."""
    rows, size = range(len(tensor))[part[0]], len(tensor)
    if isinstance(tensor, DeferredTensor) and tensor.ndim > 2:
        size = _PIECE_ELEMENTS // tensor.shape[1:].numel()
    for start in range(0, len(rows), max(1, size)):
        own = rows[start : start + max(1, size)]
        yield slice(start, start + len(own)), read_part(tensor, [slice(own.start, own.stop), *part[1:]])


def set_values(parameter: nn.Parameter, values: Tensor) -> None:
    """It stays the same object, so tied weights stay tied."""
    if isinstance(parameter, DeferredTensor):
        torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
    else:
        parameter.data = values
