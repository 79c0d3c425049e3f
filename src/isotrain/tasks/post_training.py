"""The settings that the post-training tasks have in common."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from isotrain.config.fields import Section, flattened
from isotrain.lm.config import LanguageConfig


class Method(Section):
    dropout: bool | None = None
    """Whether the model's own dropout is on during training. LoRA's dropout is set separately, by `model.lora.dropout`.
    Default: off, unless `model.overrides` sets a dropout probability."""


class PostTrainingConfig(LanguageConfig):
    #: The default of `optimizer.lr`: for all of a model's weights, and for LoRA.
    learning_rates: ClassVar[tuple[float, float]]

    method: Method = Method()

    @model_validator(mode="before")
    @classmethod
    def _own_learning_rate(cls, tree: Any) -> Any:
        return cls.with_learning_rate(tree)

    @classmethod
    def with_learning_rate(cls, tree: Any) -> Any:
        """A config as plain values, with this task's default where it gives no learning rate."""
        optimizer = (tree.get("optimizer") or {}) if isinstance(tree, dict) else None
        if not isinstance(optimizer, dict):
            return tree
        uses_lora = isinstance(tree.get("model"), dict) and tree["model"].get("lora") is not None
        return tree | {"optimizer": {"lr": cls.learning_rates[uses_lora]} | optimizer}

    @model_validator(mode="after")
    def _consistent_model(self) -> Self:
        if self.model.router_loss:
            raise ValueError(f"model.router_loss: task {self.task} doesn't add it; leave it out")
        if self.method.dropout is False and self._overridden_dropouts():
            raise ValueError(f"model.overrides.{self._overridden_dropouts()[0]}: method.dropout turns it off")
        return self

    def _overridden_dropouts(self) -> list[str]:
        return [key for key, value in flattened(self.model.overrides) if "drop" in key and value]

    def with_dropout_defaults(self) -> Self:
        """An adapter that is continued doesn't bring its dropout along."""
        model, dropout = self.model, self.method.dropout
        if model.lora is not None and model.lora.dropout is None:
            model = model.replace(lora=model.lora.replace(dropout=0.0))
        method = self.method.replace(dropout=bool(self._overridden_dropouts()) if dropout is None else dropout)
        return self.replace(model=model, method=method)
