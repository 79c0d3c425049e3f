"""Dropout whose masks follow from the sample, the position and the call site, however the batch is cut.

A mask is a hash of each element's coordinates, so it needs no generator state, is the same on CPU and CUDA, and any
slice of it can be made alone. A call site is a block's name and the count of dropout calls so far in that block.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.randomness.keys import derive, seeded

_active: ContextVar["KeyedDropout | None"] = ContextVar("keyed_dropout", default=None)


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _mix_high_bits(x: Tensor) -> Tensor:
    """In place. Enough for a comparison with a threshold, which reads the high bits."""
    x *= _int32(0x85EBCA6B)
    x ^= (x >> 15).bitwise_and_(0x1FFFF)  # the shift of an int32 drags its sign along
    x *= _int32(0xC2B2AE35)
    return x


def _mix(x: Tensor) -> Tensor:
    x = _mix_high_bits(x ^ ((x >> 16) & 0xFFFF))
    return x ^ ((x >> 16) & 0xFFFF)


def _coordinates(start: int, count: int, salt: int, device: torch.device) -> Tensor:
    return _mix(_mix(torch.arange(start, start + count, dtype=torch.int32, device=device)) ^ _int32(salt))


def sample_rows(keys: Sequence[int]) -> Tensor:
    """One row key for each sample of a batch."""
    return torch.tensor([_int32(key) for key in keys], dtype=torch.int32)


def token_rows(key: int, length: int) -> Tensor:
    """One row key for each position of a sample."""
    return _mix(_coordinates(0, length, key, torch.device("cpu")) ^ _int32(key >> 32))


def drop(x: Tensor, p: float, site: int, rows: Tensor, axis: int = -2, first_head: int = 0) -> Tensor:
    """Dropout on `x`, whose dimension `axis` runs over `rows`.

    The dimensions before `axis` count as one, the heads, numbered from `first_head`. So [T, W] and [1, T, W] get the
    same mask, and so do [H, T, T] and [1, H, T, T].
    """
    axis %= x.ndim
    heads = _coordinates(first_head, math.prod(x.shape[:axis]), site, x.device)
    bits = heads[:, None] ^ rows
    for depth, size in enumerate(x.shape[axis + 1 :], start=1):
        bits = _mix(bits)[..., None] ^ _coordinates(0, size, derive(site, depth), x.device)
    kept = _mix_high_bits(bits).view(x.shape) >= min(round(p * 2**32), 2**32 - 1) - 2**31
    return (x * kept).mul_(1 / (1 - p) if p < 1 else 0)  # on a CPU, masked_fill takes several times as long


def spelled_out_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None = None,
    dropout: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Attention for what fused kernels can't do: keyed dropout and soft caps. Shapes are [..., heads, length, dim]."""
    if query.ndim > 3 and (groups := query.shape[-3] // key.shape[-3]) > 1:
        key, value = key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3)
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None and mask.dtype == torch.bool:
        mask = scores.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(scores.dtype).min / 2)
    if mask is not None:
        scores = scores + mask
    weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
    return (dropout(weights) if dropout else weights) @ value


class KeyedDropout(TorchFunctionMode):
    """Replaces the dropout that a model calls, as a module, as a function or inside attention.

    `rows` keys dimension `axis` of the model's tensors: samples at 0, or tokens at -2. A tensor of another shape is
    keyed by its coordinates if it belongs to `one_sample`, and otherwise gets stock dropout, which the run reports.
    A random scalar, which is how LayerDrop decides, holds for all samples of the step and so follows from `step_key`.
    """

    def __init__(self, rows: Tensor, axis: int, one_sample: bool, step_key: int = 0) -> None:
        super().__init__()
        self.rows, self.axis, self.one_sample, self.step_key = rows, axis, one_sample, step_key
        self._block, self._calls = "", 0
        self.suspended = False

    @staticmethod
    def current() -> "KeyedDropout | None":
        return _active.get()

    @contextmanager
    def within(self, block: str) -> Iterator[None]:
        """Count call sites from zero under this name. Recomputation enters again, and so finds the same masks."""
        outer = self._block, self._calls
        self._block, self._calls = block, 0
        with ExitStack() as stack:
            if _active.get() is None:
                stack.enter_context(self)
                stack.callback(_active.reset, _active.set(self))
            try:
                yield
            finally:
                self._block, self._calls = outer

    @contextmanager
    def keyed_by(self, rows: Tensor, axis: int) -> Iterator[None]:
        """Let a module that packs its samples say which row is which."""
        outer = self.rows, self.axis
        self.rows, self.axis = rows, axis
        try:
            yield
        finally:
            self.rows, self.axis = outer

    def next_site(self) -> int:
        self._calls += 1
        return derive(self._block, self._calls)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.suspended:
            return func(*args, **kwargs)
        if func is F.dropout:
            x, p = args[0], kwargs["p"]
            if not (p and kwargs["training"]):
                return x
            return x.copy_(self._dropout(x, p)) if kwargs["inplace"] else self._dropout(x, p)
        if func is F.scaled_dot_product_attention and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            return self._attention(*args, **kwargs)
        if func is torch.rand and args in (([],), ((),)) and not kwargs:
            return self._scalar()
        return func(*args, **kwargs)

    @torch.compiler.disable
    def _scalar(self) -> Tensor:
        return torch.tensor(derive(self.step_key, self.next_site()) % 2**24 / 2**24)

    @torch.compiler.disable
    def _dropout(self, x: Tensor, p: float) -> Tensor:
        if x.ndim >= max(abs(self.axis), 1) and x.shape[self.axis] == len(self.rows):
            return drop(x, p, self.next_site(), self.rows, self.axis)
        if self.one_sample:
            return drop(x[None], p, self.next_site(), self.rows[:1], axis=0)[0]
        return torch.dropout(x, p, True)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if is_causal:
            attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
        return spelled_out_attention(query, key, value, attn_mask, scale, dropout=lambda x: self._dropout(x, dropout_p))


@contextmanager
def drawing_from(key: int) -> Iterator[None]:
    """For stock code that runs on one whole sample: all that it draws, in whichever way, follows from `key`."""
    with seeded(key), ExitStack() as stack:
        if (keyed := KeyedDropout.current()) is not None:
            stack.callback(setattr, keyed, "suspended", keyed.suspended)
            keyed.suspended = True
        yield
