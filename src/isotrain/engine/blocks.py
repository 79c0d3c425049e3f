"""How a repeated layer is called: compiled or not, recomputed or not, and always with its own dropout call sites."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from isotrain.engine.compiling import Compiler
from isotrain.engine.offload import Offload
from isotrain.kernels.fusing import unfuse_layers
from isotrain.randomness.dropout import KeyedDropout
from isotrain.randomness.masks import Salts, block_salts


class BlockRunner:
    """Stands in for one block's `forward`. Unlike a wrapping module, it leaves the names of parameters alone."""

    def __init__(self, name: str, block: nn.Module, offload: Offload, recompute: bool) -> None:
        self.name, self.recompute, self._block = name, recompute, block
        self._offload, self._unit = offload, offload.unit_of(name)
        self._eager: Callable[..., Any] = block.forward
        self._compiled = self._eager
        self._compiler: Compiler | None = None
        self._salts: Salts | None = None
        block.forward = self

    def compile(self, compiler: Compiler, device: torch.device) -> None:
        if self.recompute:  # a recomputation may meet another graph than its forward pass did, which saves other values
            return
        unfuse_layers(self._block)
        self._compiler, self._compiled = compiler, compiler.compile(self._eager)
        # On a CPU the masks stay uncompiled: their hash overflows on purpose, which C++ leaves undefined.
        self._salts = block_salts(self.name, device) if device.type == "cuda" else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        training = torch.is_grad_enabled()
        dropout = KeyedDropout.current()
        # Recomputation happens after the module has left its `keyed_by`, so note what is in force now.
        keying = (dropout.row_keys, dropout.axis) if dropout else None

        def run(forward: Callable[..., Any], *args: Any) -> Any:
            with ExitStack() as stack:
                if dropout and keying:
                    stack.enter_context(dropout.within(self.name, self._salts))
                    stack.enter_context(dropout.keyed_by(*keying))
                return forward(*args, **kwargs)

        self._offload.enter_unit(self._unit, backward=False)
        if training and self.recompute:
            output = checkpoint(run, self._eager, *args, use_reentrant=False)
        elif training and self._compiler is not None:
            output = self._compiler.attempt(lambda: run(self._compiled, *args), lambda: run(self._eager, *args))
        else:
            output = run(self._eager, *args)
        if training and self._offload.watches_passes:
            differentiable = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
            if differentiable:
                differentiable[0].register_hook(lambda _: self._offload.enter_unit(self._unit, backward=True))
        return output
