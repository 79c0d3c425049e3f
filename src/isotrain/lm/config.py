"""The settings of a task that trains a causal language model on text."""

from datetime import datetime
from typing import Annotated, Self

from pydantic import Field, model_validator

from isotrain.config.fields import Count, Name, PathName, Trait
from isotrain.config.parts import (
    DecodingEval,
    FastPathRuntime,
    Source,
    SyntheticData,
    TokenData,
    TrainSource,
    TransformersModel,
    ValidationSource,
)
from isotrain.config.sections import TaskConfig


class LanguageModel(TransformersModel):
    new_tokens: list[Name] = []
    """The special tokens to add to the tokenizer. Their embeddings start as the mean of the existing ones. Default:
    none."""
    router_loss: bool = False
    """Whether to add the router's auxiliary [load-balancing loss](large-models.md#expert-load), for a
    mixture-of-experts model. The post-training tasks and RL don't support it."""


class RandomTokens(SyntheticData):
    random_tokens: Annotated[int, Field(ge=2)]
    """The length of each sample of random tokens, for benchmarking a language model without data."""
    rows: Count = 1024
    """The number of samples of random tokens."""


class LanguageData(TokenData):
    train: TrainSource[Source | RandomTokens] = None  # type: ignore[assignment]
    validation: ValidationSource[Source | RandomTokens] = None  # type: ignore[assignment]
    train_on_prompt: bool = False
    """Whether the loss also covers the prompt's tokens. With `false`, it covers only the completion or the assistant's
    turns."""
    isolate_documents: bool = False
    """Whether attention [stops at document boundaries](pretraining.md#documents-within-a-block) when plain text is
    packed into blocks. With `false`, a token sees all earlier tokens of its block."""
    chat_template: PathName | None = None
    """A Jinja chat template, or the path of a file that holds one. Default: the tokenizer's template, or a simple
    built-in one if it has none."""
    date: Annotated[Name | None, Trait.MAY_CHANGE_ON_RESUME] = None
    """The date, such as `2026-01-31`, that is given to a chat template that prints today's date. Default: the day on
    which the run first started."""

    @model_validator(mode="after")
    def _known_date(self) -> Self:
        try:
            datetime.fromisoformat(self.date or "2000-01-01")
        except ValueError:
            raise ValueError(f"data.date: expected a day such as 2026-01-31, got {self.date!r}") from None
        return self


class LanguageConfig(TaskConfig):
    model: LanguageModel = LanguageModel()
    data: LanguageData = LanguageData()
    eval: DecodingEval = DecodingEval()
    runtime: FastPathRuntime = FastPathRuntime()
