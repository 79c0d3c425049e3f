"""The settings of `task: distill`."""

from typing import Annotated, Self

from pydantic import model_validator

from isotrain.config.fields import Fraction, ModelName, Positive, Probability, Trait
from isotrain.tasks.post_training import Method, PostTrainingConfig


class DistillMethod(Method):
    teacher: Annotated[ModelName | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The hub name or folder of the frozen [teacher model](post-training.md#distillation). Its tokenizer must have all
    of the student's tokens under the same ids. Default: none; it is required."""
    beta: Probability | None = None
    """The divergence to minimise: 0 is the forward KL divergence, and 1 the reverse one. A value in between gives the
    generalised Jensen-Shannon divergence. Default: 0."""
    temperature: Positive = 1.0
    """The softmax temperature, which divides the logits of both the teacher and the student."""
    sft_share: Fraction = 0.0
    """The fraction of the loss that is the ordinary cross-entropy on the data. The rest is the divergence from the
    teacher."""


class DistillConfig(PostTrainingConfig):
    learning_rates = (5e-5, 2e-4)

    method: DistillMethod = DistillMethod()

    @model_validator(mode="after")
    def _has_teacher(self) -> Self:
        if self.method.teacher is None:
            raise ValueError("method.teacher: required (a hub name or a folder)")
        return self
