"""How a repeated layer is called: compiled or not, recomputed or not, and always with its own dropout call sites."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from isotrain.engine.offload import Offload
from isotrain.randomness.dropout import KeyedDropout

# On a CPU, GELU's tanh is three times as fast by way of `exp`.
_COMPILER_OPTIONS: dict[str, Any] = {"cpp.use_decompose_tanh": True}


class BlockCall:
    """Stands in for one block's `forward`. Unlike a wrapping module, it leaves the names of parameters alone."""

    def __init__(self, name: str, block: nn.Module, offload: Offload) -> None:
        self.name, self.recompute = name, False
        self._offload, self._unit = offload, offload.unit_of(name)
        self._eager: Callable[..., Any] = block.forward
        self._training = self._eager
        block.forward = self

    def compile(self) -> None:
        # Between graphs, dynamo would compile the mode's dispatcher as a frame of its own, with guards that can't tell
        # `x.shape` from `x.dtype`. This stops that, and it is still traced as part of a block.
        torch._dynamo.eval_frame.skip_code(KeyedDropout.__torch_function__.__code__)
        # Blocks share their code, so one compilation serves them all, at every length.
        self._training = torch.compile(self._eager, dynamic=True, options=_COMPILER_OPTIONS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        training = torch.is_grad_enabled()
        # Compiled, a recomputation may meet another graph than its forward pass did, which saves other values.
        forward = self._training if training and not self.recompute else self._eager
        dropout = KeyedDropout.current()
        rows = (dropout.rows, dropout.axis) if dropout else None

        def run(*args: Any) -> Any:
            with ExitStack() as stack:
                if dropout and rows:
                    stack.enter_context(dropout.within(self.name))
                    stack.enter_context(dropout.keyed_by(*rows))
                return forward(*args, **kwargs)

        self._offload.visit(self._unit, backward=False)
        output = checkpoint(run, *args, use_reentrant=False) if self.recompute and training else run(*args)
        if training and self._offload.watches_passes:
            for tensor in [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad][:1]:
                tensor.register_hook(lambda _: self._offload.visit(self._unit, backward=True))
        return output
