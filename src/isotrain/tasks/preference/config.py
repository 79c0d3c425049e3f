"""The settings of `task: preference`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from isotrain.config.fields import ModelName, NonNegative, Positive, Trait
from isotrain.tasks.pairs.config import PairConfig
from isotrain.tasks.post_training import Method

# The settings that not every method reads.
_READ_BY = {
    "reference": ("dpo", "ipo", "kto"),
    "label_smoothing": ("dpo", "simpo"),
    "sft_weight": ("dpo", "ipo", "simpo"),
    "gamma": ("simpo",),
    "desirable_weight": ("kto",),
    "undesirable_weight": ("kto",),
}


class PreferenceMethod(Method):
    name: Literal["dpo", "ipo", "simpo", "orpo", "kto"] = "dpo"
    """The [preference loss](post-training.md#preference-tuning) to train with."""
    beta: Positive | None = None
    """The beta of the loss, which scales the implicit rewards. In DPO, a higher value keeps the model closer to the
    reference. Default: 0.1, or 2 for SimPO."""
    reference: Annotated[ModelName | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The frozen reference model of DPO, IPO and KTO, as a hub name or a folder. Default: the model that the run starts
    from."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The label smoothing of DPO and SimPO: the assumed probability that a pair is labelled the wrong way round."""
    sft_weight: NonNegative = 0.0
    """The weight of a supervised loss that is added to DPO, IPO or SimPO. That loss is the mean cross-entropy per token
    of the chosen replies."""
    gamma: NonNegative | None = None
    """SimPO's target margin between the rewards of the chosen and the rejected reply. Default: half of
    `method.beta`."""
    desirable_weight: Positive = 1.0
    """The weight in KTO's loss of the replies that are labelled as good."""
    undesirable_weight: Positive = 1.0
    """The weight in KTO's loss of the replies that are labelled as bad."""

    @property
    def has_reference(self) -> bool:
        return self.name in _READ_BY["reference"]

    def with_defaults(self) -> Self:
        beta = self.beta or (2.0 if self.name == "simpo" else 0.1)
        return self.replace(beta=beta, gamma=beta / 2 if self.name == "simpo" and self.gamma is None else self.gamma)


class PreferenceConfig(PairConfig):
    learning_rates = (1e-6, 1e-5)

    method: PreferenceMethod = PreferenceMethod()

    @model_validator(mode="after")
    def _method_reads_its_settings(self) -> Self:
        for key, names in _READ_BY.items():
            if self.method.name not in names and getattr(self.method, key) != getattr(PreferenceMethod(), key):
                raise ValueError(f"method.{key}: has no meaning for {self.method.name}; it is for {', '.join(names)}")
        return self
