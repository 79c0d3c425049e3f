"""Which layers of a model tensor parallelism splits, and by which degrees it can, from the model's own `tp_plan`."""

import math
import re
from typing import Any, NamedTuple

from torch import nn

from isotrain.parallel.groups import RankGroup
from isotrain.parallel.shards import chunk
from isotrain.parallel.tensor import COLWISE, ROWWISE, SplitLinear, base_of
from isotrain.weights.quantized import QuantizedLinear
from isotrain.weights.units import repeated_layers

#: Set on an attention module whose heads are split: the rank that says which heads it has.
HEAD_SHARD = "isotrain_head_shard"
# A linear layer with this style stays whole, and may feed the layers that are split.
_WHOLE_STYLES = ("mla_kv_a_proj", "replicate", "replicated_with_grad_allreduce")


class _Part(NamedTuple):
    """An attention module or an MLP, with the style of each of its linear layers."""

    module: Any
    is_attention: bool
    styles: dict[Any, str]

    @property
    def keeps_features_split(self) -> bool:
        """Otherwise, as with a fused query, key and value, each rank gets all features."""
        return set(self.styles.values()).difference(_WHOLE_STYLES) == {"colwise", "rowwise"}

    def layers(self) -> dict[Any, int]:
        """Those to split, each with the dimension of its weight."""
        dims = {"colwise": COLWISE, "rowwise": ROWWISE}
        kinds = {layer: style.partition("_")[0] for layer, style in self.styles.items()}
        return {layer: dims[kind] for layer, kind in kinds.items() if kind in dims}


def _features(layer: Any, dim: int) -> int:
    return base_of(layer).out_features if dim == COLWISE else base_of(layer).in_features


def _gives_each_rank_some(features: int, degree: int) -> bool:
    return len(chunk(range(features), degree, degree - 1)) > 0


class TensorPlan:
    """The embeddings and the output layer aren't split: FSDP shards them, and the ranks share the targets."""

    def __init__(self, network: Any) -> None:
        self._config, plan = network.config.get_text_config(), getattr(network, "tp_plan", None) or {}
        in_blocks = {module for _, block in repeated_layers(network.get_decoder()) for module in block.modules()}
        parts: dict[str, _Part] = {}
        for name, layer in network.named_modules():
            style, parent = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)), name.rpartition(".")[0]
            if style is not None and layer in in_blocks and isinstance(base_of(layer), nn.Linear):
                is_attention = re.search(r"att(n|ention)(\.\d+)?$", parent) is not None
                parts.setdefault(parent, _Part(network.get_submodule(parent), is_attention, {})).styles[layer] = style
        self._parts = [part for part in parts.values() if part.layers()]

    def _head_groups(self) -> int:
        """The most parts into which every attention layer's heads can be cut. 0 if none is cut by heads."""
        counts = []
        for part in self._parts:
            if part.is_attention and part.keeps_features_split:
                width = getattr(part.module, "head_dim", None) or 0
                sizes = [_features(layer, dim) for layer, dim in part.layers().items()]
                is_in_heads = width > 0 and all(size % width == 0 for size in sizes)
                counts += [size // width for size in sizes] if is_in_heads else [self._config.num_attention_heads]
        return math.gcd(*counts)

    def problem(self, degree: int) -> str | None:
        """Why this degree can't work, as it follows the model's name."""
        if degree == 1:
            return None
        layers = [(part, layer, dim) for part in self._parts for layer, dim in part.layers().items()]
        if not layers:
            return "has no tensor-parallel plan for its blocks in transformers"
        if any(getattr(layer, "lora_variant", None) for _, layer, _ in layers):
            return "has a variant of LoRA, such as DoRA, that needs whole matrices"
        if any(type(base_of(layer)).forward is not nn.Linear.forward for _, layer, _ in layers if not _is_nf4(layer)):
            return "has linear layers of its own kind"
        if (groups := self._head_groups()) % degree:
            return f"has {groups} key-value heads, which {degree} ranks can't share evenly"
        narrowest = min(_features(layer, dim) for _, layer, dim in layers)
        if not all(_gives_each_rank_some(_features(layer, dim), degree) for _, layer, dim in layers):
            return f"has a layer of only {narrowest} features, too few for {degree} ranks"
        return None

    def apply(self, group: RankGroup) -> list[tuple[SplitLinear, bool]]:
        """Each split layer, and whether it may keep its features split."""
        split = []
        for part in self._parts:
            if part.is_attention and part.keeps_features_split:
                setattr(part.module, HEAD_SHARD, group.rank)
            split += [
                (SplitLinear(layer, dim, group), part.keeps_features_split) for layer, dim in part.layers().items()
            ]
        return split


def _is_nf4(layer: Any) -> bool:
    return isinstance(base_of(layer), QuantizedLinear)
