"""The useful floating-point operations of a training step: matrix products only, and nothing that is recomputed."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from isotrain.tasks.text.last_mlp import LastMlp


class FlopCount:
    """A weight costs 2 per token forward, 2 for its input's gradient and, if it is trained, 2 for its own."""

    def __init__(self, network: Any) -> None:
        config = network.config.get_text_config()
        head = network.get_output_embeddings()
        last = [module for module in network.modules() if module is head or isinstance(module.forward, LastMlp)]
        for_targets = {parameter for module in last for parameter in module.parameters()}
        lookups = {module.weight for module in network.modules() if isinstance(module, nn.Embedding)}
        active = getattr(config, "num_experts_per_tok", None)
        self.per_token = self.per_target = 0.0
        for name, parameter in network.named_parameters():
            cost = parameter.numel() * (6 if parameter.requires_grad else 4) * (parameter.ndim > 1)
            if parameter in for_targets:
                self.per_target += cost
            elif parameter not in lookups:
                routed = active and parameter.ndim == 3 and "experts" in name
                self.per_token += cost * active / len(parameter) if routed else cost
        layers, heads = (getattr(config, name, None) or 0 for name in ("num_hidden_layers", "num_attention_heads"))
        self.width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"] * layers
        self.layers_by_window = [(kinds.count("full_attention"), None), (kinds.count("sliding_attention"), window)]

    def __call__(self, lengths: Sequence[int], targets: float) -> float:
        pairs = sum(count * _visible_pairs(n, window) for count, window in self.layers_by_window for n in lengths)
        # Two products for each query and key that see each other, once forward and twice backward.
        return self.per_token * sum(lengths) + self.per_target * targets + 12 * self.width * pairs


def _visible_pairs(length: int, window: int | None) -> float:
    reach = min(length, window or length)
    return reach * (reach + 1) / 2 + (length - reach) * reach
