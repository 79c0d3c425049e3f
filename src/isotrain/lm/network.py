"""A stock decoder of transformers that takes packed batches, whatever its output layer is for."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.hub.export import Exporter
from isotrain.hub.towers import output_layer
from isotrain.lm.attention import PACKED, PACKING_ARGUMENT, Unsupported, packed
from isotrain.lm.batch import TokenBatch
from isotrain.lm.experts import take_experts
from isotrain.lm.flops import FlopCount
from isotrain.lm.last_mlp import take_last_mlp
from isotrain.lm.mixers import take_mixers
from isotrain.lm.packing import Packing
from isotrain.lm.routing import ExpertLoads
from isotrain.lm.tensor_plan import HEAD_SHARD, TensorPlan
from isotrain.parallel.groups import RankGroup
from isotrain.parallel.sequence import SequenceGroup
from isotrain.parallel.shards import Split
from isotrain.parallel.tensor import SplitLinear
from isotrain.randomness.dropout import KeyedDropout
from isotrain.tally import Tally
from isotrain.weights.submodel import Submodel


@dataclass(frozen=True)
class InsertedEmbeddings:
    """Embeddings that take the place of some tokens' own, such as those of projected audio."""

    rows: Tensor  # [tokens]: for each, its row in `embeddings`, or -1
    embeddings: Tensor
    #: [tokens]: how many later tokens each attends to, as those of a picture do in some models.
    sees_ahead: Tensor | None = None


@contextmanager
def _keyed_dropout(batch: TokenBatch, tokens: slice) -> Iterator[None]:
    """Each call of the network counts its dropout sites from zero, so a sample's masks are the same packed or alone."""
    dropout = KeyedDropout.current()
    if dropout is None:
        yield
        return
    with dropout.keyed_by(batch.dropout_keys[tokens], axis=-2), dropout.within(""):
        yield


class PackedNetwork(Submodel, ABC):
    """On the fast path, samples lie end to end, each attends to itself alone, and only the positions before a target
    reach the output layer. On the plain path, each sample gets the stock forward pass.

    In a sequence group each rank computes a shard of the tokens, and still gets the results of the whole batch. In a
    tensor group each rank has all tokens, and takes a share of the targets through the output layer.
    """

    has_fast_path = True

    def __init__(self, network: Any, peft_model: Any = None) -> None:
        super().__init__()
        self.network: Any = network
        self.exporter = Exporter(network, peft_model)
        self.vocabulary: int = network.config.get_text_config().vocab_size
        self.fast = False
        #: False turns the network's own dropout off. An adapter's stays.
        self.has_dropout = True
        self.sequence_group: SequenceGroup | None = None
        self.tensor_group: RankGroup | None = None
        self._paired_layers: list[SplitLinear] = []
        self.last_mlp = take_last_mlp(network)
        self.mixers = take_mixers(network)
        self._stock_attention = network.config._attn_implementation
        self._adapter_dropouts = [each for name, each in network.named_modules() if name.endswith(".lora_dropout")]
        self.experts = take_experts(network)
        self._loads = ExpertLoads(self.experts)

    def initialize(self, module: nn.Module) -> None:
        # The method that each transformers model writes to initialise one of its modules.
        decoder = self.network.get_decoder()
        is_other_model = getattr(decoder, "config", self.network.config) is not self.network.config
        owner = decoder if is_other_model and module in decoder.modules() else self.network
        owner._init_weights(module)

    @cached_property
    def flops(self) -> FlopCount:
        last_mlp = None if self.last_mlp is None else self.last_mlp.module
        return FlopCount(self.network, last_mlp, backward=not self.inference_only)

    def use_fast_path(self, fast: bool) -> None:
        if fast != self.fast:
            self._set_attention(PACKED if fast else self._stock_attention)
            self.fast = fast
            for mixer in self.mixers:
                mixer.is_packed = fast
            for experts in self.experts:
                experts.is_fast = fast
            for layer in self._paired_layers:  # so the probe compares split heads with the stock model's whole ones
                layer.keeps_features_split = fast
            if self.last_mlp is not None:
                self.last_mlp.positions = None

    def _set_attention(self, name: str) -> None:
        self.network.set_attn_implementation(name)

    def join_tensor_group(self, group: RankGroup) -> None:
        self.tensor_group = group
        for experts in self.experts:
            experts.tensor_group = group

    def split_matrices(self, group: RankGroup) -> dict[nn.Parameter, Split]:
        layers = TensorPlan(self.network).apply(group)
        self._paired_layers = [layer for layer, is_paired in layers if is_paired]
        for layer in self._paired_layers:
            layer.keeps_features_split = self.fast
        return {parameter: split for layer, _ in layers for parameter, split in layer.splits.items()}

    def stop_splitting_features(self) -> bool:
        """The matrices stay split, but every rank gets all of their outputs. Returns whether that changes anything."""
        layers, self._paired_layers = self._paired_layers, []
        for layer in layers:
            layer.keeps_features_split = False
        for module in self.network.modules() if layers else []:
            vars(module).pop(HEAD_SHARD, None)
        return bool(layers)

    def split_experts(self, group: RankGroup) -> dict[nn.Parameter, Split]:
        return {parameter: split for layer in self.experts for parameter, split in layer.split(group).items()}

    def tallies(self) -> list[Tally]:
        is_trained = any(parameter.requires_grad for parameter in self.network.parameters())
        return [self._loads] if self.experts and is_trained else []

    @contextmanager
    def stock_path(self) -> Iterator[None]:
        fast = self.fast
        self.use_fast_path(False)
        try:
            yield
        finally:
            self.use_fast_path(fast)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if mode and not self.has_dropout:
            self.network.eval()
            for dropout in self._adapter_dropouts:
                dropout.train()
        return self

    @abstractmethod
    def probe_values(self, batch: TokenBatch) -> Tensor:
        """[targets]: a number for each, with its gradient, by which the two paths can be compared."""

    def hidden_states(self, batch: TokenBatch, indices: Sequence[int] | None = None) -> Tensor:
        """[indices, width]: what the output layer would get at these ascending indices of `batch.ids`.

        By default, they are the positions that predict the targets.
        """
        if indices is not None:
            batch = batch.at(indices)
        with self._gradient_mode():
            if self.fast:
                hidden, own = self._run_batch(batch, None, {})
                return self._join_shards(hidden, own, len(batch.predictors))
            with self._taking_head_input(skip_head=False) as taken:
                for tokens, _ in batch.samples():
                    self._run_stock(batch, tokens, None, {})
            return torch.cat(taken)[batch.predictors]

    @property
    def device(self) -> torch.device:
        """Where it computes. A sharded model knows that only inside the module's root."""
        return self.network.get_input_embeddings().weight.device

    @property
    def _head(self) -> Any:
        return output_layer(self.network)

    def _gradient_mode(self) -> AbstractContextManager[None]:
        return torch.set_grad_enabled(torch.is_grad_enabled() and not self.inference_only)

    def _sum_over_group(self, value: Tensor) -> Tensor:
        """Of what the ranks have computed from their own targets."""
        if self.tensor_group is not None:
            value = self.tensor_group.all_reduce(value)
        return self.sequence_group.sum_for_all(value) if self.fast and self.sequence_group else value

    def _own_share(self, count: int) -> slice:
        """Of this many targets, which every rank of the tensor group has."""
        return slice(0, count) if self.tensor_group is None else self.tensor_group.own(count)

    def _join_shards(self, values: Tensor, own: slice, count: int) -> Tensor:
        """From this rank's rows to all `count` of them."""
        if self.sequence_group is None and self.tensor_group is None:
            return values
        other_dimensions = (0, 0) * (values.ndim - 1)
        return self._sum_over_group(F.pad(values, (*other_dimensions, own.start, count - own.stop)))

    def _run_stock(
        self, batch: TokenBatch, tokens: slice, inserted: InsertedEmbeddings | None, options: dict[str, bool]
    ) -> Any:
        with _keyed_dropout(batch, tokens), self.inserting(inserted, batch, tokens):
            output = self.network(input_ids=batch.ids[None, tokens], use_cache=False, **options)
        self._after_pass(output, tokens.stop - tokens.start)
        return output

    def _after_pass(self, output: Any, tokens: int) -> None:
        """The network has returned this `output`. Of what it ran on, the first `tokens` are no padding."""
        self._loads.add_pass(tokens)

    def _run_batch(
        self, batch: TokenBatch, inserted: InsertedEmbeddings | None, options: dict[str, bool]
    ) -> tuple[Tensor, slice]:
        """The hidden states before this rank's targets, and which of the batch's targets those are."""
        group = self.sequence_group
        if inserted is not None:  # equal ids may then stand for different embeddings
            batch = batch._replace(sharing=None)
        length = len(batch.ids)
        if group is not None:
            batch = batch.padded_to(group.size)  # a model can't run on no tokens
        padding = len(batch.ids) - length
        packing = Packing(batch.lengths, batch.bounds, batch.dropout_keys, group, sharing=batch.sharing)
        if inserted is not None and inserted.sees_ahead is not None:
            packing.sees_ahead = F.pad(inserted.sees_ahead, (0, padding))
        batch = batch.computed()
        tokens = slice(0, len(batch.ids)) if group is None else group.own(len(batch.ids))
        targets = batch.targets_within(tokens)
        predictors = batch.predictors[targets] - tokens.start
        with _keyed_dropout(batch, tokens), self.inserting(inserted, batch, tokens):
            hidden, output = self.run_packed(batch.ids[tokens], batch.positions[tokens], packing, predictors, **options)
        self._after_pass(output, max(0, min(tokens.stop, len(batch.ids) - padding) - tokens.start))
        if self.tensor_group is None:
            return hidden, targets
        own = self._own_share(len(hidden))
        return hidden[own], slice(targets.start + own.start, targets.start + own.stop)

    def run_packed(
        self, ids: Tensor, positions: Tensor, packing: Packing, indices: Tensor | None = None, **options: bool
    ) -> tuple[Tensor, Any]:
        """One call of the network on the fast path: the hidden states at these indices or at all, and its output."""
        ids = ids[None]
        if self.last_mlp is not None:
            self.last_mlp.limit_to(indices, of=ids.numel())
        for_mixers = {PACKING_ARGUMENT: packing} if self.mixers else {}
        # With a mask given, transformers doesn't search the positions for packed samples itself. A hybrid model would
        # wait for the device to look for padding in one of two dimensions.
        mask = torch.ones_like(ids[None] if self.mixers else ids)
        with self._taking_head_input(skip_head=True) as taken, packed(packing):
            output = self.network(
                input_ids=ids,
                position_ids=positions[None],
                attention_mask=mask,
                use_cache=False,
                **for_mixers,
                **options,
            )
        if len(taken) != 1:
            raise Unsupported("it doesn't call its output layer once")
        if self.last_mlp is not None:
            self.last_mlp.restore_in_backward(taken[0])
        return taken[0] if indices is None else taken[0].index_select(0, indices), output

    def inserting(
        self, inserted: InsertedEmbeddings | None, batch: TokenBatch, tokens: slice
    ) -> AbstractContextManager[Any]:
        """Around a call of the network on this range of the batch's tokens."""
        if inserted is None:
            return nullcontext()
        rows = F.pad(inserted.rows, (0, len(batch.ids) - len(inserted.rows)), value=-1)[tokens]

        def replace(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            others = inserted.embeddings.index_select(0, rows.clamp(min=0)).to(embedded.dtype)
            return torch.where(rows[:, None] >= 0, others, embedded)

        return self.network.get_input_embeddings().register_forward_hook(replace)

    def _cheap_head_input(self, hidden: Tensor) -> Tensor:
        return hidden[..., :0, :]

    @contextmanager
    def _taking_head_input(self, skip_head: bool) -> Iterator[list[Tensor]]:
        """Collects what the stock forward pass hands to its output layer, as [tokens, width]."""
        taken: list[Tensor] = []

        def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor | None:
            taken.append(arguments[0].flatten(0, -2))
            return self._cheap_head_input(arguments[0].detach()) if skip_head else None

        with self._head.register_forward_pre_hook(take):
            yield taken
