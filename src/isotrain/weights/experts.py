"""How transformers holds the experts of a mixture: one module, whose weights have a matrix for each expert."""

from torch import nn

#: The attribute of such a module that holds what computes it, once isotrain has taken that over.
RUNNER = "isotrain_experts"


def is_fused_experts(module: nn.Module) -> bool:
    # transformers gives these two to every module that has its interface for experts.
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def expert_matrices(experts: nn.Module) -> tuple[str, str]:
    """The names of the weights before and after the activation."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
