"""The useful floating-point operations of a training step: matmuls only, and nothing that is recomputed."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn

from isotrain.weights.quantized import quantized_weights


class FlopCount:
    """A weight costs 2 per token forward, 2 for its input's gradient and, if it is trained, 2 for its own."""

    def __init__(self, network: Any, last_mlp: nn.Module | None, backward: bool) -> None:
        config = network.config.get_text_config()
        only_for_targets = [module for module in (network.get_output_embeddings(), last_mlp) if module is not None]
        target_weights = {parameter for module in only_for_targets for parameter in module.parameters()}
        lookups = {module.weight for module in network.modules() if isinstance(module, nn.Embedding)}
        active_experts = getattr(config, "num_experts_per_tok", None)
        self.per_token = self.per_target = 0.0
        of_experts, codes = _weights_of_experts(network), set[nn.Parameter]()
        for module, weight in quantized_weights(network):
            codes.update(parameter for parameter in module.parameters() if not parameter.is_floating_point())
            *experts, height, width = weight.whole_shape
            cost = height * width * (4 if backward else 2) * ((active_experts or experts[0]) if experts else 1)
            if last_mlp is not None and module in last_mlp.modules():
                self.per_target += cost
            else:
                self.per_token += cost
        for parameter in network.parameters():
            if parameter.ndim < 2 or parameter in codes:
                continue
            cost = parameter.numel() * (2 if not backward else 6 if parameter.requires_grad else 4)
            if parameter in target_weights:
                self.per_target += cost
            elif active_experts and parameter in of_experts:
                self.per_token += cost * active_experts / of_experts[parameter]
            elif parameter not in lookups:
                self.per_token += cost

        # Two matmuls for each query and key that see each other, once forward and twice backward.
        self._per_pair = 12 if backward else 4
        self._width_by_window = _attention_widths(config)

    def __call__(self, lengths: Sequence[int], targets: float) -> float:
        pairs = sum(
            width * _visible_pairs(n, window) for window, width in self._width_by_window.items() for n in lengths
        )
        return self.per_token * sum(lengths) + self.per_target * targets + self._per_pair * pairs


def _weights_of_experts(network: Any) -> dict[nn.Parameter, int]:
    """Each with the number of experts that it holds. An adapter of theirs holds as many."""
    found = {p: len(p) for name, p in network.named_parameters() if p.ndim == 3 and "experts" in name}
    for module in network.modules():
        if hasattr(module, "parameter_name") and module.num_experts > 1:
            found |= dict.fromkeys([*module.lora_A.parameters(), *module.lora_B.parameters()], module.num_experts)
    return found


def _attention_widths(config: Any) -> Counter[int | None]:
    """For each window, the summed width of the heads of all layers that have it."""
    widths: Counter[int | None] = Counter()
    kinds = getattr(config, "layer_types", None)
    for number in range(getattr(config, "num_hidden_layers", None) or 0):
        layer = config.per_layer_config[number] if getattr(config, "is_heterogeneous", False) else config
        heads, window = getattr(layer, "num_attention_heads", None), getattr(layer, "sliding_window", None)
        kind = kinds[number] if kinds else "sliding_attention"
        if heads and kind in ("full_attention", "sliding_attention"):
            head_width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
            widths[window if kind == "sliding_attention" else None] += heads * head_width
    return widths


def _visible_pairs(length: int, window: int | None) -> float:
    reach = min(length, window or length)
    return reach * (reach + 1) / 2 + (length - reach) * reach
