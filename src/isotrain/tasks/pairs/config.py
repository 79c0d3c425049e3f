"""The settings of a task that trains on pairs."""

from typing import Self

from pydantic import model_validator

from isotrain.config.parts import SyntheticData
from isotrain.tasks.post_training import PostTrainingConfig


class PairConfig(PostTrainingConfig):
    @model_validator(mode="after")
    def _reads_pairs(self) -> Self:
        if self.data.train_on_prompt:
            raise ValueError(f"data.train_on_prompt: has no meaning for task {self.task}, which compares replies")
        if self.eval.max_new_tokens is not None and not self.eval.metrics:
            raise ValueError(f"eval.max_new_tokens: the samples of task {self.task} are scored pairs; leave it out")
        for split in ("train", "validation"):
            if isinstance(getattr(self.data, split), SyntheticData):
                raise ValueError(f"data.{split}: task {self.task} needs pairs, so it can't use random tokens")
        return self
