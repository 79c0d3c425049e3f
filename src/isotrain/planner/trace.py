"""What a pass through a module holds, found by running it on tensors that have shapes and no memory.

Of the blocks that are alike only the first runs, so a deep model takes no longer than a shallow one.
"""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from isotrain.kernels.accumulation import accumulating_in_place
from isotrain.kernels.fusing import unfuse_layers
from isotrain.memory.allocator import HEAP_LIMIT_BYTES
from isotrain.planner.fusion import BlockGraph

#: Bytes in small tensors, which come from the heap and stay with the process, and in large ones, which go back.
BytesPair = NDArray[np.float64]
#: From a parameter and its name to the shape and the type in which a forward pass finds it.
FormOf = Callable[[str, Tensor], tuple[torch.Size, torch.dtype]]

# Results up to this many elements are really computed, if their inputs were: masks and indices steer the code.
_REAL_ELEMENTS = 2**18


def bytes_pair(size: float = 0) -> BytesPair:
    return np.array([size, 0.0] if size < HEAP_LIMIT_BYTES else [0.0, size])


@dataclass
class Footprint:
    """Without the parameters and their accumulated gradients."""

    #: The blocks are recomputed in this order, which need not be that of their calls.
    numbers: dict[str, int]
    #: For each block, what it keeps for the backward pass; and its output, which is all it keeps if it is recomputed.
    saved: dict[str, BytesPair] = field(default_factory=dict)
    outputs: dict[str, BytesPair] = field(default_factory=dict)
    #: The most that is held beside what the blocks keep, in each phase. `in_block` counts that block's own.
    after_blocks_forward: BytesPair = field(default_factory=bytes_pair)
    in_block: BytesPair = field(default_factory=bytes_pair)
    after_blocks_backward: BytesPair = field(default_factory=bytes_pair)
    #: False if the module couldn't be traced, and this is a guess from the widths of its layers.
    traced: bool = True

    def phase_peaks(self, recomputed: int) -> list[BytesPair]:
        """The peak of each phase, if the first `recomputed` blocks use gradient checkpointing."""
        numbers, saved, outputs = self._by_block
        is_recomputed = numbers < recomputed
        held = np.where(is_recomputed[:, None], outputs, saved).sum(0)
        last_block = saved[-1] if len(numbers) and not is_recomputed[-1] else bytes_pair()
        return [self.after_blocks_forward + held, self.in_block + held - last_block, self.after_blocks_backward]

    @cached_property
    def _by_block(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """As arrays, in the order of the calls. A search asks for the peaks thousands of times."""
        saved, outputs = (
            np.reshape([each[name] for name in self.saved], (-1, 2)) for each in (self.saved, self.outputs)
        )
        return np.array([self.numbers[name] for name in self.saved]), saved, outputs


class Tracer(TorchDispatchMode):
    """It takes the module over: its parameters become fake, with the shapes and types that `form_of` gives.

    With `compiled`, a block counts for what it would keep under torch.compile. With `keeps_gradients`, a pass finds
    the gradients allocated, as it does without FSDP.
    """

    def __init__(
        self,
        module: nn.Module,
        blocks: Mapping[str, nn.Module],
        form_of: FormOf,
        device: torch.device,
        compiled: bool,
        keeps_gradients: bool,
    ) -> None:
        super().__init__()
        self._device, self._compiled, self._keeps_gradients = device, compiled, keeps_gradients
        self._graph: BlockGraph | None = None
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._module, self._blocks, self._counted = module, blocks, set[int]()
        self._live = self._peak = self._held = bytes_pair()
        uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
        self._tied_shapes = {parameter.shape for parameter, count in uses.items() if count > 1}
        self._replace_tensors(form_of)
        for name, block in blocks.items():
            if compiled:
                unfuse_layers(block)
            block.forward = partial(self._call_block, name, block, block.forward)

    def _replace_tensors(self, form_of: FormOf) -> None:
        fakes: dict[Tensor, Tensor] = {}
        everything = [*self._module.named_parameters(remove_duplicate=False), *self._module.named_buffers()]
        for name, tensor in everything:
            is_parameter = isinstance(tensor, nn.Parameter)
            if tensor not in fakes and (is_parameter or tensor.is_meta):
                with self._fake:
                    shape, dtype = form_of(name, tensor) if is_parameter else (tensor.shape, tensor.dtype)
                    fake = torch.empty(shape, dtype=dtype, device=self._device)
                fakes[tensor] = nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake
                if tensor.requires_grad and not self._keeps_gradients:
                    fakes[tensor].register_post_accumulate_grad_hook(_drop_gradient)
            owner, _, attribute = name.rpartition(".")
            setattr(
                self._module.get_submodule(owner),
                attribute,
                fakes[tensor] if tensor in fakes else tensor.to(self._device),
            )

    def trace(self, forward: Callable[[], Tensor]) -> Footprint:
        """`forward` returns the loss. If that needs a gradient, the backward pass is traced too."""
        with self._fake:
            for parameter in self._module.parameters():
                is_kept = self._keeps_gradients and parameter.requires_grad
                parameter.grad = torch.empty_like(parameter) if is_kept else None
        self._footprint, self._traced_blocks = Footprint(_numbered(self._blocks)), dict[object, tuple[str, Any]]()
        self._phase, self._held = "in_block", self._live
        self._peak = self._start = self._live
        self._in_backward = self._has_met_block = False
        with self, torch.autograd.set_multithreading_enabled(False):
            loss = forward()
            self._traced_blocks.clear()
            self._in_backward = True
            if loss.requires_grad:
                with accumulating_in_place():
                    loss.backward()
        self._start_phase("after_blocks_backward", self._start)
        return self._footprint

    def _start_phase(self, phase: str, held: BytesPair) -> None:
        """Record the peak of the phase that ends. In the next one, `held` bytes belong to earlier blocks."""
        setattr(
            self._footprint, self._phase, np.maximum(getattr(self._footprint, self._phase), self._peak - self._held)
        )
        self._phase, self._held, self._peak = phase, held, self._live

    def _call_block(self, name: str, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        footprint, earlier = self._footprint, self._held
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.requires_grad]
        kind = (
            re.sub(r"\d+", "", name),
            bool(inputs),
            torch.is_grad_enabled(),
            *((p.shape, p.requires_grad) for p in block.parameters()),
        )
        if kind in self._traced_blocks:
            alike, output = self._traced_blocks[kind]
            footprint.saved[name], footprint.outputs[name] = footprint.saved[alike], footprint.outputs[alike]
            return output
        if inputs and not self._has_met_block:
            inputs[0].register_hook(lambda _: self._start_phase("after_blocks_backward", self._start))
        self._has_met_block |= torch.is_grad_enabled()  # a reference model's blocks don't count
        self._start_phase("in_block", earlier)
        self._graph = graph = BlockGraph() if self._compiled else None
        before, output = self._live, forward(*args, **kwargs)
        self._graph = None
        tensors = [x for x in tree_leaves(output) if isinstance(x, Tensor)]
        learning = [x for x in tensors if x.requires_grad]
        footprint.saved[name] = footprint.outputs[name] = bytes_pair()
        if learning:
            footprint.saved[name] = self._live - before
            footprint.outputs[name] = sum((bytes_pair(x.nbytes) for x in tensors), bytes_pair())
            learning[0].register_hook(lambda _: self._start_phase("in_block", earlier))
        self._start_phase("after_blocks_forward", earlier + footprint.saved[name])
        if graph is not None and learning:
            footprint.saved[name] = bytes_pair(graph.saved_bytes(tensors))
        self._traced_blocks[kind] = name, output
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.rand.default and not args[0]:
            return torch.ones(())  # LayerDrop keeps every layer
        if self._in_backward and func is torch.ops.aten.add.Tensor and args[0].shape in self._tied_shapes:
            return args[0]  # autograd sums a tied weight's gradients in place, unless they are fake
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_real, result = not any(isinstance(x, FakeTensor) for x in inputs), None
        if not is_real or not (func.is_view or func._schema.is_mutable or func is torch.ops.aten.lift_fresh.default):
            with ExitStack() as stack:
                if is_real:  # a result whose shape depends on values can't be faked
                    stack.enter_context(suppress(Exception))
                with self._fake:
                    result = func(*args, **kwargs)
        if is_real and all(x.numel() <= _REAL_ELEMENTS for x in tree_leaves(result) if isinstance(x, Tensor)):
            result = func(*args, **kwargs)
        if not func.is_view and not func._schema.is_mutable:
            known = {id(x.untyped_storage()) for x in inputs}
            made = [x for x in tree_leaves(result) if isinstance(x, Tensor) and id(x.untyped_storage()) not in known]
            for tensor in made:
                self._count(tensor.untyped_storage())
            if self._graph is not None:
                self._graph.add(func, (args, kwargs), made)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        def free(key: int, size: BytesPair) -> None:
            self._counted.discard(key)
            self._live = self._live - size

        if id(storage) not in self._counted:
            self._counted.add(id(storage))
            self._live = self._live + bytes_pair(storage.nbytes())
            self._peak = np.maximum(self._peak, self._live)
            weakref.finalize(storage, free, id(storage), bytes_pair(storage.nbytes()))


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


def _numbered(blocks: Mapping[str, nn.Module]) -> dict[str, int]:
    return {name: number for number, name in enumerate(blocks)}


def guess_footprint(module: nn.Module, blocks: Mapping[str, nn.Module], tokens: int, element_bytes: int) -> Footprint:
    """For a module whose shapes depend on values. A matrix keeps about one and a half times its inputs and outputs."""

    def widths(part: nn.Module) -> list[int]:
        return [size for parameter in part.parameters() if parameter.ndim > 1 for size in parameter.shape[-2:]]

    per_width = np.array([tokens * element_bytes, 0.0])
    saved = {name: 1.5 * sum(widths(block)) * per_width for name, block in blocks.items()}
    outputs = {name: min(widths(block), default=0) * per_width for name, block in blocks.items()}
    largest = max((parameter.numel() for parameter in module.parameters()), default=0)
    top = 3 * max(widths(module), default=0) * per_width + bytes_pair(4 * largest)
    return Footprint(
        numbers=_numbered(blocks),
        saved=saved,
        outputs=outputs,
        after_blocks_forward=top,
        in_block=2 * np.max([bytes_pair(), *saved.values()], axis=0),
        after_blocks_backward=2 * bytes_pair(4 * largest),
        traced=False,
    )
