"""The typed sections of a config. `task`, `seed`, `model`, `data`, `train` and `optimizer` fix the result."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Name = Annotated[str, Field(min_length=1)]
Auto = Literal["auto"]
Split = Literal["train", "validation"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Lora(Section):
    """Settings left out come from `adapter`, or else are rank 8, alpha twice that, no dropout, every linear layer."""

    rank: Count | None = None
    alpha: Annotated[float, Field(gt=0)] | None = None
    dropout: Fraction | None = None
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    adapter: Name | None = None


class Compressor(Section):
    type: Literal["raw", "vae", "vqvae"] = "raw"
    name: Name | None = None

    @model_validator(mode="after")
    def _named_unless_raw(self) -> Self:
        if self.name is None and self.type != "raw":
            raise ValueError(f"model.compressor.name: required for {self.type} (a hub name or a folder)")
        if self.name is not None and self.type == "raw":
            raise ValueError("model.compressor.type: with a name, set it to vae or vqvae")
        return self


FrameMask = Literal[
    "quarter_head",
    "quarter_tail",
    "quarter_head_tail",
    "quarter_random",
    "image_head",
    "image_tail",
    "image_head_tail",
    "image_random",
    "interpolate",
    "intepolate",  # as upstream's configs spell it
    "random",
]


class Diffusion(Section):
    objective: Literal["flow", "iddpm"] = "flow"
    timesteps: Literal["uniform", "discrete", "logit-normal"] = "uniform"
    loc: float = 0.0
    scale: Positive = 1.0
    shift: Positive | None = None
    transform: bool = False
    transform_scale: Positive = 1.0
    frame_masks: dict[FrameMask, Probability] = {}
    caption_drop: Probability | None = None

    @model_validator(mode="after")
    def _nothing_idle(self) -> Self:
        for idle, keys, need in [
            (self.objective != "flow", ("timesteps", "shift", "transform"), "objective flow"),
            (self.timesteps != "logit-normal", ("loc", "scale"), "timesteps logit-normal"),
            (not self.transform, ("transform_scale",), "transform true"),
        ]:
            for key in keys:
                if idle and getattr(self, key) != Diffusion.model_fields[key].default:
                    raise ValueError(f"model.diffusion.{key} needs model.diffusion.{need}")
        if sum(self.frame_masks.values()) > 1 + 1e-9:
            raise ValueError("model.diffusion.frame_masks: the probabilities add up to more than 1")
        return self


class Model(Section):
    name: Name | None = None
    type: Name | None = None
    revision: Name | None = None
    pretrained: bool = True
    start_from: Name | None = None
    overrides: dict[str, Any] = {}
    tokenizer: Name | None = None
    new_tokens: list[Name] = []
    freeze: list[Name] = []
    lora: Lora | None = None
    router_loss: bool = False
    trust_remote_code: bool = False
    encoder: Name | None = None
    projector: Literal["linear", "conv", "qformer"] = "linear"
    projector_stride: Count = 5
    projector_weights: Name | None = None
    unfreeze: list[Literal["encoder", "language_model"]] = []
    pad_audio: bool = False
    compressor: Compressor | None = None
    text_encoder: Name | None = None
    diffusion: Diffusion | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.type is not None:
            if self.name is not None:
                raise ValueError("set model.name or model.type, not both")
            if self.pretrained and "pretrained" in self.model_fields_set:
                raise ValueError("model.type has no pretrained weights; use model.name")
            self.pretrained = False
        return self


class HubData(Section):
    hub: Name
    subset: Name | None = None
    split: Name | None = None
    revision: Name | None = None


class RandomTokens(Section):
    random_tokens: Annotated[int, Field(ge=2)]
    rows: Count = 1024


class Shapes(Section):
    shapes: Count


Files = Name | Annotated[list[Name], Field(min_length=1)]


class Weighted(Section):
    """One source of a mix. Its share of the samples is its share of the weights."""

    source: Files | HubData
    weight: Positive


Source = Files | HubData | RandomTokens | Shapes | Annotated[list[Weighted], Field(min_length=1)]


class Bucket(Section):
    """`size` is a resolution such as 240p, the side of a square of the same area, or exactly WIDTHxHEIGHT."""

    size: Count | Name
    frames: Count | Annotated[list[Count], Field(min_length=1)]
    probability: Probability = 1.0
    offered: Probability = 1.0


class Data(Section):
    train: Source | None = None
    validation: Source | None = None
    holdout: Annotated[float, Field(gt=0, le=0.5)] | None = None
    columns: dict[Name, Name] = {}
    max_bad_rows: Natural = 0
    max_length: Annotated[int, Field(ge=2)] | None = None
    overlong: Literal["drop", "truncate", "error"] = "drop"
    shuffle: bool = True
    train_on_prompt: bool = False
    chat_template: Name | None = None
    instruction: Name = "Transcribe speech to text. "
    language: Name | None = None
    task: Literal["transcribe", "translate"] | None = None
    folder: Name | None = None
    max_broken: Natural | None = None
    buckets: Annotated[list[Bucket], Field(min_length=1)] | None = None
    fps: Positive | None = None
    windows: Count = 4

    def source(self, split: Split) -> Source | None:
        return self.train if split == "train" or self.holdout else self.validation

    @model_validator(mode="after")
    def _one_validation(self) -> Self:
        if self.holdout and self.validation is not None:
            raise ValueError("set data.validation or data.holdout, not both")
        if self.holdout and isinstance(self.train, RandomTokens | Shapes):
            raise ValueError("data.holdout: made-up data needs none; give data.validation in the same form")
        if isinstance(self.validation, list) and isinstance(self.validation[0], Weighted):
            raise ValueError("data.validation: every row counts once, so it takes a plain list and no weights")
        return self


class Train(Section):
    batch_size: Count = 8
    steps: Count | None = None
    epochs: Count | None = None
    precision: Auto | Literal["fp32", "bf16", "fp16"] = "auto"
    ema: Fraction | None = None

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("set train.steps or train.epochs, not both")
        return self


class ParameterGroup(Section):
    match: Name | Annotated[list[Name], Field(min_length=1)]
    lr: Amount | None = None
    weight_decay: Amount | None = None


class Optimizer(Section):
    lr: Amount = 1e-4
    final_lr: Amount = 0.0
    weight_decay: Amount = 0.0
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    eps: Annotated[float, Field(gt=0)] = 1e-8
    clip: Amount | None = 1.0
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup: Natural = 0
    warmup_shape: Literal["linear", "log"] = "linear"
    warmup_start: Probability = 0.0
    final_share: Probability = 0.0
    schedule_steps: Count | None = None
    schedule_style: Literal["transformers", "deepspeed"] = "transformers"
    groups: list[ParameterGroup] = []

    @model_validator(mode="after")
    def _consistent_rates(self) -> Self:
        if self.final_lr > self.lr:
            raise ValueError(f"optimizer.final_lr ({self.final_lr:g}) is above optimizer.lr ({self.lr:g})")
        if self.final_lr and self.final_share:
            raise ValueError("set optimizer.final_lr or optimizer.final_share, not both")
        for key in ("final_lr", "final_share", "schedule_steps"):
            if getattr(self, key) and self.schedule == "constant":
                raise ValueError(f"optimizer.{key} needs optimizer.schedule linear or cosine")
        return self


class Eval(Section):
    every: Count | None = None
    at_start: bool = False
    samples: Natural | None = None
    max_new_tokens: Count | None = None
    beams: Count = 1
    sampler_steps: Count | Name | None = None
    guidance: Amount = 4.0


class Checkpoint(Section):
    enabled: bool = True
    every: Count | None = None
    minutes: Annotated[float, Field(gt=0)] | None = 15.0
    keep: Count = 2
    extend: bool = False


class Parallel(Section):
    zero: Literal[0, 2, 3] = 2
    sequence: Count = 1
    hybrid: bool | Count = False
    timeout: Annotated[float, Field(gt=0)] = 1800.0


def bytes_of(size: int | str | None) -> int | None:
    """From a count of bytes, or a size such as 3GiB or 500 MB."""
    if size is None or isinstance(size, int):
        return size
    if not (found := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([KMGT])(I?)B", size.strip().upper())):
        return 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** (1 + "KMGT".index(found[2])))


class Memory(Section):
    cap: int | Name | None = None
    offload: Auto | Literal["none", "cpu", "disk"] = "auto"
    offload_parts: Auto | Literal["optimizer"] | Natural = "auto"
    folder: Name | None = None
    recompute: Auto | bool | Natural = "auto"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (cap := bytes_of(self.cap)) is not None and cap < 2**20:
            raise ValueError(f"memory.cap: expected a size with its unit, such as 3GiB or 500MB, got {self.cap!r}")
        if self.offload == "none" and self.offload_parts not in ("auto", 0):
            raise ValueError("memory.offload_parts needs memory.offload cpu or disk")
        return self


class Runtime(Section):
    device: Auto | Literal["cpu", "cuda"] = "auto"
    micro_batch_tokens: Auto | Count = "auto"
    compile: Auto | bool = "auto"
    fast_path: bool = True
    cache_features: Auto | bool = "auto"


class Config(Section):
    task: Name = "text"
    output: Name = "runs/run"
    seed: Natural = 0
    model: Model = Model()
    data: Data = Data()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    parallel: Parallel = Parallel()
    memory: Memory = Memory()
    runtime: Runtime = Runtime()

    @field_validator(
        "model", "data", "train", "optimizer", "eval", "checkpoint", "parallel", "memory", "runtime", mode="before"
    )
    @classmethod
    def _bare_heading_means_defaults(cls, value: object) -> object:
        return {} if value is None else value

    def foreign_keys(self) -> dict[str, bool]:
        """The keys that only other built-in tasks read, and whether each has been changed from its default."""
        changed = {}
        for key in sorted(set().union(*_TASK_KEYS.values()) - _TASK_KEYS.get(self.task, set())):
            section, name = getattr(self, key.partition(".")[0]), key.partition(".")[2]
            changed[key] = getattr(section, name) != type(section).model_fields[name].default
        return changed

    def own_settings(self) -> dict[str, Any]:
        """As plain values, without the other tasks' defaults."""
        tree = self.model_dump()
        for key, changed in self.foreign_keys().items():
            if not changed:
                del tree[key.partition(".")[0]][key.partition(".")[2]]
        return tree


def _keys(**sections: str) -> set[str]:
    return {f"{section}.{name}" for section, names in sections.items() for name in names.split()}


_TASK_KEYS = {
    "text": _keys(
        model="tokenizer new_tokens lora router_loss trust_remote_code",
        data="overlong train_on_prompt chat_template",
        eval="max_new_tokens",
        runtime="fast_path",
    ),
    "speech": _keys(
        model="tokenizer lora trust_remote_code encoder unfreeze pad_audio "
        "projector projector_stride projector_weights",
        data="overlong instruction language task folder max_broken",
        eval="max_new_tokens beams",
        runtime="fast_path cache_features",
    ),
    "video": _keys(
        model="compressor text_encoder diffusion lora",
        data="folder max_broken buckets fps windows",
        eval="sampler_steps guidance",
        runtime="cache_features",
    ),
}
