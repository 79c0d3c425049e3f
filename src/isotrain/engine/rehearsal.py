"""Passes on made-up batches, with which a task compares its fast path with the stock one. They leave no trace."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from isotrain.data.examples import Draw
from isotrain.parallel.shards import local_tensor
from isotrain.task import Pass, Sums
from isotrain.weights.submodel import call_in_root

if TYPE_CHECKING:
    from isotrain.engine.engine import Engine

# A prime, so that each sum takes from all rows and columns of a matrix.
_FOLDED_LENGTH = 127


class Rehearsal:
    """All ranks get the same results, so that those that round differently still come to the same decision."""

    def __init__(self, engine: "Engine", will_train: bool, forward: Callable[[Any], Sums] | None = None) -> None:
        self._engine, self.will_train = engine, will_train
        self._forward = engine.model if forward is None else partial(call_in_root, engine.model, forward)

    def with_forward(self, forward: Callable[[Any], Sums]) -> "Rehearsal":
        return Rehearsal(self._engine, self.will_train, forward)

    def __call__(self, batch: Any, draws: Sequence[Draw], dtype: torch.dtype) -> Sums:
        engine = self._engine
        with engine.sharding.forward_only(), torch.no_grad():
            sums = engine.forward(self._forward, batch, draws, dtype, step_key=0)
        engine.offload.after_pass()
        return engine.world.on_main(lambda: {name: value.cpu() for name, value in sums.items()})

    def gradients(self, passes: Sequence[Pass], dtype: torch.dtype, leaves: Mapping[str, Tensor]) -> Sums:
        engine = self._engine
        engine.allocate_gradients()
        loss = torch.zeros((), dtype=torch.float64, device=engine.device)
        try:
            with engine.sharding.forward_only():
                for batch, draws in passes:
                    engine.sharding.before_micro_batch(last=True)
                    own = engine.forward(self._forward, batch, draws, dtype, step_key=0)["loss"]
                    engine.backpropagate(own)
                    loss += own.detach()
        finally:
            folded = self._take_gradients(leaves)
        results = {"loss": engine.world.all_reduce_sum(loss).cpu()}
        if folded:
            totals = engine.world.all_reduce_sum(torch.stack([each.to(engine.device) for each in folded.values()]))
            # Copies, since each view would be sent to the other ranks with all of its storage.
            results |= {name: row.clone() for name, row in zip(folded, totals.cpu(), strict=True)}
        return engine.world.on_main(lambda: results)

    def _take_gradients(self, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
        offload, folded = self._engine.offload, {}
        for name, tensor in [*self._engine.model.named_parameters(), *leaves.items()]:
            if tensor.requires_grad and tensor.grad is not None:
                gradient = local_tensor(tensor.grad)
                folded[name] = _fold(gradient)
                gradient.zero_()
                offload.release(offload.unit_of(name))
        return folded


def _fold(tensor: Tensor) -> Tensor:
    """A few sums in the place of a tensor. Their relative error is about the tensor's own."""
    flat = tensor.flatten()
    even = len(flat) - len(flat) % _FOLDED_LENGTH
    folded = flat[:even].view(-1, _FOLDED_LENGTH).sum(0, dtype=torch.float32)
    folded[: len(flat) - even] += flat[even:]
    return folded
