"""Dropout whose masks follow from the sample, the position and the call site, however the batch is cut."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.kernels.explicit_attention import explicit_attention
from isotrain.randomness.keys import derive, seeded
from isotrain.randomness.masks import MOST_DEPTHS, MOST_INDICES, MOST_SITES, Salts, Site, drop, site_key

_active: ContextVar["KeyedDropout | None"] = ContextVar("keyed_dropout", default=None)


class KeyedDropout(TorchFunctionMode):
    """Replaces the dropout that a model calls, as a module, as a function or inside attention.

    `row_keys` keys dimension `axis` of the model's tensors: samples at 0, or tokens at -2. A tensor of another shape is
    keyed by its coordinates if it belongs to `one_sample`, and otherwise gets stock dropout, which the run reports.
    A random scalar, which is how LayerDrop decides, holds for all samples of the step and so follows from `step_key`.
    """

    def __init__(self, row_keys: Tensor, axis: int, one_sample: bool, step_key: int = 0) -> None:
        super().__init__()
        self.row_keys, self.axis, self.one_sample, self.step_key = row_keys, axis, one_sample, step_key
        self._block, self._calls = "", 0
        self._salts: Salts | None = None
        self._first_column = 0
        self.suspended = False

    @staticmethod
    def current() -> "KeyedDropout | None":
        return _active.get()

    @contextmanager
    def within(self, block: str, salts: Salts | None = None) -> Iterator[None]:
        """Count call sites from zero under this name. Recomputation enters again, and so finds the same masks.

        With the block's `salts`, its dropout can be compiled along with the rest of it.
        """
        outer = self._block, self._calls, self._salts
        self._block, self._calls, self._salts = block, 0, salts
        with ExitStack() as stack:
            if _active.get() is None:
                stack.enter_context(self)
                stack.callback(_active.reset, _active.set(self))
            try:
                yield
            finally:
                self._block, self._calls, self._salts = outer

    @contextmanager
    def keyed_by(self, row_keys: Tensor, axis: int) -> Iterator[None]:
        """Let a module that packs its samples say which row is which."""
        outer = self.row_keys, self.axis
        self.row_keys, self.axis = row_keys, axis
        try:
            yield
        finally:
            self.row_keys, self.axis = outer

    @contextmanager
    def from_column(self, first: int) -> Iterator[None]:
        """For uncompiled dropout on some of a tensor's last dimension: it gets that part of the whole one's mask."""
        self._first_column = first
        try:
            yield
        finally:
            self._first_column = 0

    def next_site(self, largest_size: int) -> Site:
        """For a mask that has no dimension longer than `largest_size`, apart from its row_keys."""
        if self._compiles(largest_size):
            assert self._salts is not None
            self._calls += 1
            return Salts(self._salts.values[self._calls - 1], self._salts.mixed_indices)
        return self._next_site_key()

    def _compiles(self, largest_size: int) -> bool:
        has_salt = self._salts is not None and self._calls < MOST_SITES
        return torch.compiler.is_compiling() and has_salt and largest_size <= MOST_INDICES

    @torch.compiler.disable
    def _next_site_key(self) -> int:
        self._calls += 1
        return site_key(self._block, self._calls)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.suspended:
            return func(*args, **kwargs)
        if func is F.dropout:
            return self._functional_dropout(*args, **kwargs)
        if func is F.scaled_dot_product_attention and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            return self._attention(*args, **kwargs)
        if func is torch.rand and args in (([],), ((),)) and not kwargs:
            return self._scalar()
        return func(*args, **kwargs)

    @torch.compiler.disable
    def _scalar(self) -> Tensor:
        return torch.tensor(derive(self.step_key, self._next_site_key()) % 2**24 / 2**24)

    def _functional_dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not (p and training):
            return input
        return input.copy_(self._dropout(input, p)) if inplace else self._dropout(input, p)

    def _is_keyed(self, x: Tensor) -> bool:
        return x.ndim >= max(abs(self.axis), 1) and x.shape[self.axis] == self.row_keys.shape[0]

    def _dropout(self, x: Tensor, p: float) -> Tensor:
        if torch.compiler.is_compiling() and self._is_keyed(x) and x.ndim <= MOST_DEPTHS:
            axis = self.axis % x.ndim
            largest_size = max([math.prod(x.shape[:axis]), *x.shape[axis + 1 :]])
            if self._compiles(largest_size):
                return drop(x, p, self.next_site(largest_size), self.row_keys, axis)
        return self._eager_dropout(x, p)

    @torch.compiler.disable
    def _eager_dropout(self, x: Tensor, p: float) -> Tensor:
        if self._is_keyed(x):
            return drop(x, p, self._next_site_key(), self.row_keys, self.axis, first_column=self._first_column)
        if self.one_sample:
            return drop(x[None], p, self._next_site_key(), self.row_keys[:1], 0, first_column=self._first_column)[0]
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
        return explicit_attention(query, key, value, attn_mask, scale, dropout=lambda x: self._dropout(x, dropout_p))


@contextmanager
def drawing_from(key: int) -> Iterator[None]:
    """For stock code that runs on one whole sample: all that it draws, in whichever way, follows from `key`."""
    with seeded(key), ExitStack() as stack:
        if (keyed := KeyedDropout.current()) is not None:
            stack.callback(setattr, keyed, "suspended", keyed.suspended)
            keyed.suspended = True
        yield
