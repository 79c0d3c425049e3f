"""Splits the weights of a task's language models among ranks, or says which degrees would work."""

from collections.abc import Callable, Collection

from torch import nn

from isotrain.errors import UserError
from isotrain.lm.network import PackedNetwork
from isotrain.lm.tensor_plan import TensorPlan
from isotrain.parallel.groups import RankGroup
from isotrain.parallel.layout import SplitAxis
from isotrain.parallel.shards import Split
from isotrain.terminal import log

_LARGEST_DEGREE = 512


def _experts_problem(model: PackedNetwork, degree: int) -> str | None:
    if degree > 1 and not model.experts:
        return "has no experts that go through the experts interface of transformers"
    uneven = [layer.count for layer in model.experts if layer.count % degree]
    return f"has {uneven[0]} experts in a layer, which {degree} ranks can't share evenly" if uneven else None


def _problems(model: PackedNetwork, axis: SplitAxis) -> Callable[[int], str | None]:
    return TensorPlan(model.network).problem if axis == "tensor" else lambda degree: _experts_problem(model, degree)


def _deciding_models(models: Collection[PackedNetwork], axis: SplitAxis) -> list[PackedNetwork]:
    """Those that have to be split. A frozen teacher or reward model that can't be split stays whole instead."""
    trained = [model for model in models if not model.inference_only]
    with_experts = [model for model in models if model.experts]
    if trained and axis == "experts" and with_experts:
        return [model for model in with_experts if model in trained] or with_experts
    return trained


def can_split(models: Collection[PackedNetwork], axis: SplitAxis, degrees: Collection[int]) -> list[int]:
    """Those of the `degrees` that would work."""
    problems = [_problems(model, axis) for model in _deciding_models(models, axis)]
    return [degree for degree in degrees if not any(problem(degree) for problem in problems)]


def split_weights(models: Collection[PackedNetwork], axis: SplitAxis, group: RankGroup) -> dict[nn.Parameter, Split]:
    splits: dict[nn.Parameter, Split] = {}
    for model in models:
        if axis == "tensor":
            model.join_tensor_group(group)
        problem, name = _problems(model, axis)(group.size), model.network.config.model_type
        if problem is None:
            splits |= model.split_matrices(group) if axis == "tensor" else model.split_experts(group)
        elif model in _deciding_models(models, axis):
            degrees = ", ".join(map(str, can_split(models, axis, range(1, _LARGEST_DEGREE + 1))[:12]))
            raise UserError(f"parallel.{axis}: {name} {problem}. What would work: parallel.{axis}={degrees}")
        elif axis == "tensor" or model.experts:
            log.info(f"parallel.{axis}: the frozen {name} isn't split, because it {problem}.")
    return splits
