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
    """Special tokens to add to the tokenizer. Their embeddings start as the mean of the others."""
    router_loss: bool = False
    """Adds a mixture's [load-balancing loss](large-models.md#expert-load). The post-training tasks refuse it."""


class RandomTokens(SyntheticData):
    random_tokens: Annotated[int, Field(ge=2)]
    rows: Count = 1024


class LanguageData(TokenData):
    train: TrainSource[Source | RandomTokens] = None  # type: ignore[assignment]
    validation: ValidationSource[Source | RandomTokens] = None  # type: ignore[assignment]
    train_on_prompt: bool = False
    """Makes every token a target, those of the prompt too."""
    isolate_documents: bool = False
    """Stops attention [at the ends of documents](pretraining.md#documents-within-a-block) within a block of text."""
    chat_template: PathName | None = None
    """A Jinja chat template, or a file with one. Default: the tokenizer's."""
    date: Annotated[Name | None, Trait.MAY_CHANGE_ON_RESUME] = None
    """The day, such as `2026-01-31`, that a chat template takes for today. Default: the run's first day."""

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
