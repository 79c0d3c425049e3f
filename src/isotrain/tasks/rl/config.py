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
    """The reward itself: a function as `FILE.py:function`, a reward model's folder or hub name, or the name of a
    [built-in reward](rl.md#rewards)."""
    weight: float = 1.0
    """The weight of this reward in the sum of all rewards."""
    name: Name | None = None
    """The name of this reward in the metrics. Default: the name of the function, the model or the built-in reward."""
    column: Name | None = None
    """The column that holds the right answer, for the built-in rewards `exact_match` and `final_number`. Default:
    `answer`."""
    pattern: Name | None = None
    """The regular expression that the built-in reward `regex` looks for in the reply. Default: none; `regex` requires
    it."""
    tokens: Count | None = None
    """The reply length, in tokens, that the built-in reward `length` aims for. Default: none; `length` requires it."""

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
    """The RL [algorithm](rl.md#the-loss)."""
    rewards: Annotated[list[Name | Reward], Trait.PATH, Trait.APPLIES_AFTER_TRAINING] = []
    """The list of [rewards](rl.md#rewards), whose weighted sum scores a reply. Each is either a source alone, or a
    mapping with `source` and further keys. Default: none; it is required."""
    group: Annotated[int, Field(ge=2)] = 8
    """The number of replies that are sampled for each prompt, like TRL's `num_generations`. `train.batch_size` counts
    prompts, not replies."""
    max_new_tokens: Count = 256
    """The maximum number of tokens in a sampled reply."""
    temperature: Positive = 1.0
    """The sampling temperature. The log-probabilities in the loss use it too."""
    top_k: Count | None = None
    """The k of top-k sampling: only this many of the likeliest tokens can be sampled. Default: no limit."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The p of nucleus sampling: only the likeliest tokens whose probabilities add up to this can be sampled."""
    beta: NonNegative | None = None
    """The coefficient of the KL penalty against the reference model. Default: 0 for GRPO, and 0.05 for RLOO."""
    reference: Annotated[ModelName | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The frozen reference model of the KL penalty, as a hub name or a folder. Default: the model that the run starts
    from."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """The way that GRPO [normalises the per-token losses](rl.md#the-loss). `dapo` divides by the number of tokens in
    the step, `grpo` by each reply's own length, and `dr_grpo` by `method.max_new_tokens`."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """The standard deviation that GRPO divides the advantages by: that of the prompt's `group`, that of the whole
    `batch`, or `none`."""
    clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The lower clipping range, like TRL's `epsilon`: the ratio of new to old probability is clipped at 1 minus this.
    It has an effect only if `method.updates` is above 1."""
    clip_high: Positive | None = None
    """The upper clipping range, like TRL's `epsilon_high`: the ratio is clipped at 1 plus this. Default:
    `method.clip`."""
    updates: Count = 1
    """The number of optimizer steps on each batch of sampled replies, like TRL's `num_iterations`."""
    mask_truncated: bool = False
    """Whether to leave out of the loss the replies that reach `method.max_new_tokens` without a stop token."""
    redraws: Natural = 0
    """The number of times that a group whose rewards are all equal may be replaced by the group of another prompt, as
    in DAPO's dynamic sampling."""

    @property
    def reward_settings(self) -> list[Reward]:
        return [Reward(source=each) if isinstance(each, str) else each for each in self.rewards]


class RLEval(DecodingEval):
    group: Annotated[Count | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The number of replies that are sampled for each validation prompt. Default: `method.group`."""
    temperature: Annotated[NonNegative | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The sampling temperature for validation. 0 means greedy decoding. Default: `method.temperature`."""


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
                raise ValueError(f"data.{split}: task rl needs prompts, so it can't use random tokens")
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
