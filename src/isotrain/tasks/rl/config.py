"""The settings of `task: rl`."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from isotrain.config.fields import Count, ModelName, Name, Natural, NonNegative, Positive, Section, Trait
from isotrain.config.parts import DecodingEval, SyntheticData
from isotrain.tasks.post_training import Method, PostTrainingConfig

#: For each built-in reward, the option that it reads.
BUILTIN_REWARDS = {
    "exact_match": "column",
    "final_number": "column",
    "regex": "pattern",
    "valid_json": None,
    "length": "tokens",
}
_USUAL_SAMPLES = 3


def _check_required_option(source: str, value: object) -> None:
    option = BUILTIN_REWARDS.get(source)
    if value is None and option in ("pattern", "tokens"):
        raise ValueError(f"method.rewards: {source} needs the key {option}; write {{source: {source}, {option}: ...}}")


class Reward(Section):
    source: Name
    """`FILE.py:function`, a reward model's folder or hub name, or a [built-in reward](rl.md#rewards)."""
    weight: float = 1.0
    """Its factor in the sum of the rewards."""
    name: Name | None = None
    """What the metrics call it. Default: the function's or the model's name."""
    column: Name | None = None
    """`exact_match` and `final_number`: the column with the right answer. Default: `answer`."""
    pattern: Name | None = None
    """`regex`: the regular expression to look for in the reply."""
    tokens: Count | None = None
    """`length`: the number of tokens to aim for."""

    @model_validator(mode="after")
    def _reads_its_options(self) -> Self:
        own = BUILTIN_REWARDS.get(self.source)
        for option in ("column", "pattern", "tokens"):
            if option != own and getattr(self, option) is not None:
                raise ValueError(f"method.rewards: {option} has no meaning for {self.source}")
        _check_required_option(self.source, own and getattr(self, own))
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"method.rewards: the pattern is not a regular expression: {error}") from None
        return self


class RLMethod(Method):
    name: Literal["grpo", "rloo"] = "grpo"
    """The [algorithm](rl.md#the-loss)."""
    rewards: Annotated[list[Name | Reward], Trait.PATH, Trait.APPLIES_AFTER_TRAINING] = []
    """The [rewards](rl.md#rewards), each as its source alone or with the keys below. They are added up."""
    group: Annotated[int, Field(ge=2)] = 8
    """The replies that are sampled for each prompt. `train.batch_size` counts prompts."""
    max_new_tokens: Count = 256
    """The most tokens in a sampled reply."""
    temperature: Positive = 1.0
    """Divides the logits, in sampling and in the loss."""
    top_k: Count | None = None
    """Samples only among this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Samples only among the likeliest tokens that have this much probability together."""
    beta: NonNegative | None = None
    """The weight of the KL penalty. Default: 0, or 0.05 for RLOO."""
    reference: Annotated[ModelName | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The frozen model of the KL penalty. Default: the one that the run starts from."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """GRPO: what the tokens' losses are [divided by](rl.md#the-loss)."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """GRPO: whose standard deviation the advantages are divided by."""
    clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """How far the ratio of new to old probability may fall below 1, before its gradient is cut."""
    clip_high: Positive | None = None
    """How far it may rise above 1. Default: `clip`."""
    updates: Count = 1
    """How many steps train on each rollout."""
    mask_truncated: bool = False
    """Gives no loss to replies that have reached `max_new_tokens` without a stop token."""
    redraws: Natural = 0
    """How many times a group whose rewards are all equal is replaced by that of another prompt."""

    @property
    def reward_settings(self) -> list[Reward]:
        return [Reward(source=each) if isinstance(each, str) else each for each in self.rewards]


class RLEval(DecodingEval):
    group: Annotated[Count | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The replies to each validation prompt. Default: `method.group`."""
    temperature: Annotated[NonNegative | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The temperature of the validation replies; 0 takes the likeliest tokens. Default: `method.temperature`."""


class RLConfig(PostTrainingConfig):
    learning_rates = (1e-6, 1e-5)

    method: RLMethod = RLMethod()
    eval: RLEval = RLEval()

    @model_validator(mode="after")
    def _can_sample_and_score(self) -> Self:
        if not self.method.rewards:
            raise ValueError("method.rewards: required, as in [rewards.py:correct] or [final_number]")
        for source in self.method.rewards:
            if isinstance(source, str):
                _check_required_option(source, None)
        if self.data.train_on_prompt:
            raise ValueError("data.train_on_prompt: has no meaning for task rl, which learns from its own replies")
        for split in ("train", "validation"):
            if isinstance(getattr(self.data, split), SyntheticData):
                raise ValueError(f"data.{split}: task rl needs prompts, and random tokens are none")
        return self

    @model_validator(mode="after")
    def _method_reads_its_settings(self) -> Self:
        method = self.method
        for key in ("loss_type", "scale_rewards") if method.name == "rloo" else ():
            if getattr(method, key) != getattr(RLMethod(), key):
                raise ValueError(f"method.{key}: has no meaning for rloo; it is for grpo")
        if method.reference is not None and not self._beta:
            raise ValueError("method.reference: only the KL penalty uses it; set method.beta above 0")
        return self

    @property
    def _beta(self) -> float:
        if self.method.beta is not None:
            return self.method.beta
        return 0.05 if self.method.name == "rloo" else 0.0

    def with_defaults(self) -> Self:
        method = self.method.replace(beta=self._beta, clip_high=self.method.clip_high or self.method.clip)
        samples = _USUAL_SAMPLES if self.eval.samples is None else self.eval.samples
        return self.replace(method=method, eval=self.eval.replace(samples=samples)).with_dropout_defaults()
