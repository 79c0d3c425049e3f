"""A task's module, ready on its device, and the passes that run through it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from isotrain.config import Config
from isotrain.data.examples import Draw, Examples
from isotrain.data.feed import Cutter, Work
from isotrain.data.order import validation_draws
from isotrain.dropout import KeyedDropout, sample_rows
from isotrain.engine import hardware
from isotrain.engine.blocks import BlockCall
from isotrain.engine.patterns import matching
from isotrain.errors import TrainingError, UserError
from isotrain.keys import derive, generator_states, seeded
from isotrain.task import Sums, Task
from isotrain.terminal import counted, log
from isotrain.weights import make_fresh, place, units

# Validation is planned this many examples at a time, so that its memory doesn't grow with the set.
_VALIDATION_STRETCH = 4096


class Engine:
    """Building one settles the config's `auto` values for device, precision and micro-batches, in place."""

    def __init__(self, task: Task, config: Config, prove: bool = True) -> None:
        self.task, self.config = task, config
        self.device = hardware.choose_device(config)
        precision = hardware.choose_precision(config, self.device)
        self.dtype = hardware.DTYPES[precision]
        max_tokens = hardware.choose_micro_batch_tokens(config, self.device)
        config.train = config.train.model_copy(update={"precision": precision})
        config.runtime = config.runtime.model_copy(
            update={"device": self.device.type, "micro_batch_tokens": max_tokens}
        )

        with seeded(derive(config.seed, "build")):
            self.model = task.build()
        for parameter in matching(self.model, config.model.freeze, "model.freeze"):
            parameter.requires_grad_(False)
        blocks = task.blocks(self.model)
        with self._explaining_memory():
            for modules in units(self.model, blocks):
                make_fresh(modules, task.initialize, config.seed)
                place(modules, self.device, self.dtype)
        self._calls = [BlockCall(name, block) for name, block in blocks.items()]
        self._set_training(True)

        in_fp32 = all(parameter.dtype == torch.float32 for parameter in self.model.parameters())
        precisions = [torch.float32, self.dtype] if in_fp32 and self.dtype != torch.float32 else [self.dtype]
        self.proof = task.prove(self.model, self._rehearse, precisions) if prove else {}
        self.cutter = Cutter(max_tokens, task.max_samples)
        self._unkeyed_draws_reported = False

    def prepare_training(self, run_flops: float) -> None:
        """Settle recomputation and compilation, which only a backward pass needs."""
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise UserError("model.freeze: nothing is left to train")
        asked, count = self.config.memory.recompute, len(self._calls)
        recomputed = count if asked is True else 0 if asked == "auto" else int(asked)
        if recomputed > count or (asked is True and not count):
            raise UserError(f"memory.recompute: the model has {count} blocks to recompute")
        self.config.memory.recompute = recomputed
        self.config.runtime.compile = hardware.choose_compile(self.config, self.device, run_flops)
        for number, call in enumerate(self._calls):
            call.recompute = number < recomputed
            if self.config.runtime.compile:
                call.compile()

    def backward(self, work: Work, loss_scale: float) -> float:
        """Leave the gradient of the step's mean loss, times `loss_scale`, on the parameters. Returns that loss."""
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        weight = work.weight or 1.0
        with self._explaining_memory():
            for draws, batch in work:
                loss = self._forward(batch, draws, self.dtype, watch=not self._unkeyed_draws_reported)["loss"]
                (loss * (loss_scale / weight)).backward()
                total += loss.detach()
        return total.item() / weight

    def evaluate(self, examples: Examples) -> dict[str, float]:
        """The task's metrics from exact sums over every example."""
        sums: dict[str, Tensor] = {}
        weight = 0.0
        with self.inference(), self._explaining_memory():
            for start in range(0, len(examples), _VALIDATION_STRETCH):
                stretch = range(start, min(start + _VALIDATION_STRETCH, len(examples)))
                work = self.cutter.plan(examples, validation_draws(stretch, self.config.seed))
                weight += work.weight
                for draws, batch in counted(work, "Evaluating, batch"):
                    for name, value in self._forward(batch, draws, self.dtype).items():
                        sums[name] = sums.get(name, 0) + value.double()
        totals = {name: value.item() for name, value in sums.items()}
        return {**self.task.metrics(totals, weight), "val_samples": len(examples)}

    @contextmanager
    def inference(self) -> Iterator[None]:
        """No gradients, no dropout and no trace in the global generators."""
        self._set_training(False)
        try:
            with torch.no_grad(), seeded(derive(self.config.seed, "inference")), self._autocast(self.dtype):
                yield
        finally:
            self._set_training(True)

    def whole_weights(self) -> dict[str, Tensor]:
        """What the task exports, on the CPU and in fp32. The names of a tied parameter share one tensor."""
        state = self.model.state_dict(keep_vars=True)
        chosen = {name: state[name] for name in self.task.exported_names(self.model)}
        whole = {
            tensor: tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
            for tensor in set(chosen.values())
        }
        return {name: whole[tensor] for name, tensor in chosen.items()}

    def _forward(self, batch: Any, draws: Sequence[Draw], dtype: torch.dtype, watch: bool = False) -> Sums:
        keys = [draw.key for draw in draws]
        batch, rows = tree_map_only(Tensor, self._to_device, (batch, sample_rows(keys)))
        dropout = KeyedDropout(rows, axis=0, one_sample=len(draws) == 1)
        # The global generators serve what keyed dropout can't reach, so that the same layout still repeats exactly.
        with seeded(derive(*keys)), self._autocast(dtype), dropout.within("") if self.model.training else nullcontext():
            before = generator_states() if watch else None
            sums = self.model(batch)
            if watch and generator_states() != before:
                self._unkeyed_draws_reported = True
                log.warning(
                    "The model draws random numbers other than by dropout (LayerDrop or router noise, say). "
                    "This run repeats exactly on the same layout, but other micro-batches would draw differently."
                )
        return sums

    @torch.no_grad()
    def _rehearse(self, batch: Any, draws: Sequence[Draw], dtype: torch.dtype) -> Sums:
        return self._forward(batch, draws, dtype)

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda" and not tensor.is_cuda:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor

    def _autocast(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        return nullcontext() if dtype == torch.float32 else torch.autocast(self.device.type, dtype)

    def _set_training(self, training: bool) -> None:
        self.model.train(training)
        for part in self.model.children():  # a wholly frozen part, such as an encoder, keeps its dropout off
            trains = [parameter.requires_grad for parameter in part.parameters()]
            if trains and not any(trains) and not isinstance(part, torch.nn.ModuleList):
                part.eval()

    @contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
                raise
            raise TrainingError(
                f"out of memory. Lower runtime.micro_batch_tokens (now {self.config.runtime.micro_batch_tokens}) or "
                "set memory.recompute=true; neither changes the result. Else lower data.max_length or use model.lora."
            ) from error
