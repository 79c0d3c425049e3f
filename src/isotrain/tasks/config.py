"""`isotrain.Config`: the settings of all built-in tasks in one class, for users to load and edit.

A run never uses it. It takes a checked copy in the task's own class, where a key of another task is an error.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import PrivateAttr, model_validator

from isotrain.config.fields import ModelName, Name, NonNegative, Positive, Section, Trait, settings_of, value_at
from isotrain.config.parts import Source, TrainSource, ValidationSource
from isotrain.config.sections import TaskConfig
from isotrain.lm.config import LanguageConfig, RandomTokens
from isotrain.tasks.distill.config import DistillConfig, DistillMethod
from isotrain.tasks.post_training import PostTrainingConfig
from isotrain.tasks.preference.config import PreferenceConfig, PreferenceMethod
from isotrain.tasks.reward.config import RewardConfig, RewardMethod
from isotrain.tasks.rl.config import RLConfig, RLEval, RLMethod
from isotrain.tasks.speech.config import (
    SpeechEval,
    SpeechLLMConfig,
    SpeechLLMData,
    SpeechLLMModel,
    SpeechRuntime,
    WhisperConfig,
    WhisperData,
)
from isotrain.tasks.video.config import DiTModel, DiTTaskConfig, Shapes, VideoData, VideoEval, WanConfig
from isotrain.tasks.vision.config import VisionConfig, VisionData, VisionModel

#: For each built-in task, the classes that its kinds of model are checked with.
TASK_CONFIGS: dict[str, list[type[TaskConfig]]] = {
    "text": [LanguageConfig],
    "preference": [PreferenceConfig],
    "reward": [RewardConfig],
    "distill": [DistillConfig],
    "rl": [RLConfig],
    "speech": [SpeechLLMConfig, WhisperConfig],
    "vision": [VisionConfig],
    "video": [DiTTaskConfig, WanConfig],
}


class _Reads(set[str]):
    def __eq__(self, other: object) -> bool:
        return True  # what has been read doesn't make two configs differ


class RecordsReads(Section):
    """Notes which settings are read. That shows what a user's task ignores, if it declares no `config_class`."""

    _reads: _Reads = PrivateAttr(default_factory=_Reads)

    def __getattribute__(self, name: str) -> Any:
        if name in type(self).__pydantic_fields__ and self.__pydantic_private__:
            self.__pydantic_private__["_reads"].add(name)
        return super().__getattribute__(name)

    def has_been_read(self, name: str) -> bool:
        return name in self._reads

    def forget_reads(self) -> None:
        self._reads.clear()


class AnyModel(RecordsReads, VisionModel, SpeechLLMModel, DiTModel):
    unfreeze: list[Literal["encoder", "projector", "language_model"]] = []  # type: ignore[assignment]
    """The parts of the model to train that are otherwise frozen. For speech, list `encoder`, `language_model` or both.
    For vision, list `encoder`, `projector` or both. Default: none."""


class AnyMethod(RecordsReads, PreferenceMethod, RewardMethod, DistillMethod, RLMethod):
    name: Literal["dpo", "ipo", "simpo", "orpo", "kto", "grpo", "rloo"] = "dpo"  # type: ignore[assignment]
    """The [preference loss](post-training.md#preference-tuning), or the [RL algorithm](rl.md#the-loss), which is `grpo`
    or `rloo`. Default: `dpo` for preference tuning, and `grpo` for RL."""
    beta: NonNegative | None = None
    """The method's beta. In preference tuning, it scales the implicit rewards. In distillation, 0 is the forward KL
    divergence and 1 the reverse one. In RL, it is the coefficient of the KL penalty. Default: 0.1 for preference tuning
    (2 for SimPO), 0 for distillation, and 0 for RL (0.05 for RLOO)."""
    reference: Annotated[ModelName | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The frozen reference model of DPO, IPO, KTO or RL's KL penalty, as a hub name or a folder. Default: the model
    that the run starts from."""
    temperature: Positive = 1.0
    """The softmax temperature. In distillation, it divides the logits of the teacher and the student. In RL, it applies
    both to sampling and to the loss."""


class AnyData(RecordsReads, VisionData, SpeechLLMData, WhisperData, VideoData):
    train: TrainSource[Source | RandomTokens | Shapes] = None  # type: ignore[assignment]
    validation: ValidationSource[Source | RandomTokens | Shapes] = None  # type: ignore[assignment]


class AnyEval(RecordsReads, SpeechEval, VideoEval, RLEval):
    pass


class AnyRuntime(RecordsReads, SpeechRuntime):
    pass


class Config(TaskConfig):
    task: Name = "text"
    """The task to train: `text`, `preference`, `reward`, `distill`, `rl`, `speech`, `vision`, `video`, or [your
    own](python.md#your-own-task) as `FILE.py:Class`."""
    model: AnyModel = AnyModel()
    method: AnyMethod = AnyMethod()
    data: AnyData = AnyData()
    eval: AnyEval = AnyEval()
    runtime: AnyRuntime = AnyRuntime()

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_task(cls, tree: Any) -> Any:
        """So that a loaded config shows the rate and the method that the run will have."""
        task = tree.get("task") if isinstance(tree, dict) else None
        own = TASK_CONFIGS.get(task, [TaskConfig])[0] if isinstance(task, str) else TaskConfig
        if own is RLConfig and isinstance(method := tree.get("method") or {}, dict):
            tree = tree | {"method": {"name": RLMethod().name} | method}
        return own.with_learning_rate(tree) if issubclass(own, PostTrainingConfig) else tree

    @model_validator(mode="after")
    def _validators_are_no_readers(self) -> Self:
        for section in (self.model, self.method, self.data, self.eval, self.runtime):
            section.forget_reads()
        return self

    def foreign_keys(self) -> dict[str, bool]:
        """The keys that only other built-in tasks read, and whether each has been changed from its default."""
        own = {key for each in TASK_CONFIGS.get(self.task, [TaskConfig]) for key in settings_of(each)}
        foreign = [key for key in settings_of(Config) if key.count(".") == 1 and key not in own]
        values, defaults = self.model_dump(warnings=False), Config().model_dump()
        return {key: value_at(values, key) != value_at(defaults, key) for key in sorted(foreign)}
