"""The settings that hold for every task. A task's config is a subclass of `TaskConfig` that adds its own."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from isotrain.config.fields import (
    Auto,
    Count,
    Fraction,
    Name,
    Natural,
    NonNegative,
    PathName,
    Positive,
    Probability,
    Replaces,
    Section,
    Trait,
    is_section,
)

Precision = Literal["fp32", "bf16", "fp16"]
Split = Literal["train", "validation"]


class Model(Section):
    pretrained: bool = True
    """False takes the model's config and initialises fresh weights."""
    start_from: PathName | None = None
    """A checkpoint, or a run folder's newest one, whose weights the run starts from with a new optimizer."""
    freeze: list[Name] = []
    """[Patterns](config.md#patterns) of parameters not to train."""
    quantize: Annotated[Literal["nf4"] | None, Trait.APPLIES_AFTER_TRAINING] = None
    """Holds the blocks' frozen matrices [in 4 bits](large-models.md#qlora). With `lora`, that is QLoRA."""
    export_dtype: Annotated[Precision, Trait.MAY_CHANGE_ON_RESUME] = "fp32"
    """The type in which the run's `model/` stores its weights. Checkpoints always hold fp32."""
    commits: Annotated[dict[Name, Name], Trait.MAY_CHANGE_ON_RESUME] = {}
    """The [commit](hub.md#revisions) that each hub name stands for. The run records these, and keeps to them."""


class Data(Section):
    shuffle: bool = True
    """Takes the examples in a new order in each epoch."""


class Train(Section):
    batch_size: Count = 8
    """The number of samples in one update, over all processes. Gradient accumulation follows from it."""
    # A resumed run compares its length in steps, whichever of the three gave it.
    steps: Annotated[Count | None, Replaces("epochs"), Replaces("tokens"), Trait.MAY_CHANGE_ON_RESUME] = None
    """The number of updates. Without this, `epochs` or `tokens`, a run has one epoch."""
    epochs: Annotated[Count | None, Replaces("steps"), Replaces("tokens"), Trait.MAY_CHANGE_ON_RESUME] = None
    """The number of passes over the data. An epoch uses every sample once, so its last batch may be short."""
    tokens: Annotated[Count | None, Replaces("steps"), Replaces("epochs"), Trait.MAY_CHANGE_ON_RESUME] = None
    """A [budget of tokens](pretraining.md#the-length-of-a-run), such as `1e10`, which is rounded up to whole steps."""
    branch_from: PathName | None = None
    """Another run's checkpoint, [from which this one goes on](pretraining.md#branching-a-decay) with its optimizer."""
    precision: Annotated[Auto | Precision, Trait.APPLIES_AFTER_TRAINING] = "auto"
    """The [type](config.md#precision) that the forward and backward passes compute in."""
    ema: Fraction | None = None
    """The decay of an exponential moving average of the weights, which is then what is evaluated and exported."""

    @field_validator("tokens", mode="before")
    @classmethod
    def _exponents_are_counts(cls, tokens: Any) -> Any:
        return int(tokens) if isinstance(tokens, float) and tokens.is_integer() else tokens

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [f"train.{key}" for key in ("steps", "epochs", "tokens") if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"set {given[0]} or {given[1]}, not both")
        return self


class ParameterGroup(Section):
    match: Name | Annotated[list[Name], Field(min_length=1)]
    """A [pattern](config.md#patterns) of parameter names, or a list of them."""
    lr: NonNegative | None = None
    """The peak learning rate of these parameters."""
    weight_decay: NonNegative | None = None
    """The weight decay of these parameters."""


class Optimizer(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """[`muon`](pretraining.md#muon) updates the blocks' matrices, and leaves all other parameters to AdamW."""
    lr: NonNegative = 1e-4
    """The peak learning rate. The [post-training tasks](post-training.md#defaults) have their own defaults."""
    final_lr: NonNegative = 0.0
    """The learning rate that `linear`, `cosine` and `wsd` would reach one step after the last."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay, on every trained parameter unless a group says otherwise."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """The decay rates of AdamW's first and second moments."""
    eps: Positive = 1e-8
    """AdamW's epsilon, added to the denominator for numerical stability."""
    momentum: Fraction = 0.95
    """Muon's Nesterov momentum."""
    clip: NonNegative | None = 1.0
    """The largest gradient norm; 0 or null turns gradient clipping off."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """How the learning rate falls after the warm-up. [`wsd`](pretraining.md#warm-up-stable-decay) holds it first."""
    warmup: Natural | Fraction = 0
    """The number of warm-up steps, or below 1 their share of the run. As in transformers, the first has the rate 0."""
    decay: Natural | Fraction = 0.1
    """For `wsd`: the number of last steps in which the learning rate falls, or below 1 their share of the run."""
    decay_shape: Literal["linear", "cosine", "1-sqrt"] = "linear"
    """For `wsd`: how the learning rate falls."""
    warmup_shape: Literal["linear", "log"] = "linear"
    """How the learning rate rises during the warm-up."""
    warmup_start: Probability = 0.0
    """The share of the peak learning rate that the warm-up starts from."""
    final_share: Probability = 0.0
    """In place of `final_lr`: the final learning rate as a share of the peak."""
    schedule_steps: Count | None = None
    """The step at which the schedule ends. Default: the run's last step."""
    schedule_style: Literal["transformers", "deepspeed"] = "transformers"
    """`deepspeed` runs a step behind, as DeepSpeed's schedulers do."""
    groups: list[ParameterGroup] = []
    """Groups of parameters with a learning rate or a weight decay of their own."""

    @field_validator("clip", mode="before")
    @classmethod
    def _infinity_is_off(cls, clip: Any) -> Any:
        return None if clip == math.inf else clip

    @model_validator(mode="after")
    def _consistent_rates(self) -> Self:
        if self.final_lr > self.lr:
            raise ValueError(f"optimizer.final_lr ({self.final_lr:g}) is above optimizer.lr ({self.lr:g})")
        if self.final_lr and self.final_share:
            raise ValueError("set optimizer.final_lr or optimizer.final_share, not both")
        for key in ("final_lr", "final_share", "schedule_steps"):
            if getattr(self, key) and self.schedule == "constant":
                raise ValueError(f"optimizer.{key} needs optimizer.schedule linear, cosine or wsd")
        if self.schedule == "wsd" and self.schedule_style == "deepspeed":
            raise ValueError("optimizer.schedule_style: DeepSpeed has no wsd schedule; leave the style out")
        return self

    @model_validator(mode="after")
    def _no_unread_setting(self) -> Self:
        readers = {"momentum": ("name", "muon"), "decay": ("schedule", "wsd"), "decay_shape": ("schedule", "wsd")}
        for key, (choice, reader) in readers.items():
            if getattr(self, key) != type(self).model_fields[key].default and getattr(self, choice) != reader:
                raise ValueError(f"optimizer.{key} needs optimizer.{choice} {reader}")
        return self


class Eval(Section):
    every: Count | None = None
    """Steps between evaluations. Default: ten a run, or fewer if they would take longer than training."""
    at_start: bool = False
    """Also evaluates before step 1. The last step is always evaluated."""
    samples: Natural | None = None
    """How many examples the model answers at each evaluation. Default: 0, unless the task has its own."""
    best_by: Name | None = None
    """The validation metric that chooses the [best model](runs.md#the-best-model). Default: the task's own."""
    greater_is_better: bool | None = None
    """Whether that metric should be high. Default: [by its name](runs.md#the-best-model)."""
    patience: Count | None = None
    """Stops the run [early](evaluating.md#stopping-early) after this many evaluations in a row without a new best
    model. Default: the run never stops early."""
    metrics: Annotated[list[PathName], Trait.APPLIES_AFTER_TRAINING] = []
    """[Metrics of the model's generated outputs](evaluating.md#metrics-of-generated-outputs) on the validation data:
    `exact_match`, `rouge`, `bleu`, `chrf`, or your own as `FILE.py:function`."""


class Checkpoint(Section):
    enabled: bool = True
    """False writes only `model/`, and a stopped run starts again from step 1."""
    every: Count | None = None
    """Steps between checkpoints."""
    minutes: Positive | None = 15.0
    """Minutes between checkpoints. It applies together with `every`."""
    keep: Count = 2
    """How many of the newest checkpoints are kept, beside the best one and the last one before `wsd`'s decay."""
    extend: bool = False
    """Lets a resumed run have more steps than it was started with."""


class Parallel(Section):
    zero: Literal[0, 2, 3] = 2
    """The ZeRO [stage](scaling.md#layouts) of sharding."""
    sequence: Count = 1
    """Sequence parallelism: the number of ranks that split each sample."""
    tensor: Count = 1
    """[Tensor parallelism](large-models.md#tensor-parallelism): the number of ranks that split each matrix."""
    experts: Count = 1
    """[Expert parallelism](large-models.md#expert-parallelism): the number of ranks that share a layer's experts."""
    hybrid: bool | Count = False
    """True shards within each host and replicates across hosts; a number shards within groups of that size."""
    timeout: Positive = 1800.0
    """Seconds that a collective may wait."""


def bytes_of(size: int | str | None) -> int | None:
    """From a count of bytes, or a size such as 3GiB or 500 MB. Anything else gives 0."""
    if size is None or isinstance(size, int):
        return size
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([KMGT])(I?)B", size.strip().upper())
    if found is None:
        return 0
    number, prefix, binary = found.groups()
    base = 1024 if binary else 1000
    return int(float(number) * base ** (1 + "KMGT".index(prefix)))


class Memory(Section):
    cap: Annotated[int | Name | None, Trait.LOCAL] = None
    """The [memory](memory.md) that each process may use, such as `3GiB` or `500MB`. Default: what is free."""
    offload: Annotated[Auto | Literal["none", "cpu", "disk"], Trait.APPLIES_AFTER_TRAINING] = "auto"
    """With `memory.cap`, only as much state is offloaded as is needed to fit. Without, `cpu` or `disk` offloads all."""
    offload_parts: Annotated[Auto | Literal["optimizer"] | Natural, Trait.APPLIES_AFTER_TRAINING] = "auto"
    """How many [parts](memory.md) are offloaded, or `optimizer` for all of the optimizer's state and no more."""
    folder: Annotated[PathName | None, Trait.APPLIES_AFTER_TRAINING, Trait.LOCAL] = None
    """Where `disk` keeps its files. Default: the cache's folder."""
    recompute: Auto | bool | Natural = "auto"
    """Gradient checkpointing: true for all blocks, or their number. `auto` takes as few as fit."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        cap = bytes_of(self.cap)
        if cap is not None and cap < 2**20:
            raise ValueError(f"memory.cap: expected a size with its unit, such as 3GiB or 500MB, got {self.cap!r}")
        if self.offload == "none" and self.offload_parts not in ("auto", 0):
            raise ValueError("memory.offload_parts needs memory.offload cpu or disk")
        return self


class Runtime(Section):
    device: Annotated[Auto | Literal["cpu", "cuda"], Trait.LOCAL] = "auto"
    """`auto` is a GPU, if PyTorch can use one."""
    micro_batch_tokens: Annotated[Auto | Count, Trait.LOCAL] = "auto"
    """Tokens in a rank's micro-batch; a longer sample goes alone. `auto` is the [fastest that fits](memory.md)."""
    compile: Auto | bool = "auto"
    """Runs torch.compile on the blocks that aren't recomputed. `auto` does if the run is long enough to gain."""
    profile: bool = False
    """[Profiles two steps](speed.md#profiling), as `--profile` does."""


class Trackers(Section):
    tensorboard: bool = False
    """Writes [event files](reports.md#trackers) into the run folder."""
    wandb: bool = False
    """Sends metrics, samples and the config to Weights & Biases."""
    project: Name | None = None
    """The project in Weights & Biases. Default: `WANDB_PROJECT`, or `isotrain`."""

    @model_validator(mode="after")
    def _project_needs_wandb(self) -> Self:
        if self.project is not None and not self.wandb:
            raise ValueError("trackers.project needs trackers.wandb true")
        return self


class TaskConfig(Section):
    """To add settings, subclass this with a section of your own, or with a subclass of one of these sections.

    A section that a subclass replaces keeps the traits that it has here.
    """

    task: Name = "custom"
    """A built-in task, or [your own](python.md#your-own-task) as `FILE.py:Class`."""
    output: Annotated[Name, Trait.MAY_CHANGE_ON_RESUME] = "runs/run"
    """The [run folder](runs.md). Default: `runs/` and the name of the config file or the recipe."""
    seed: Annotated[Natural, Trait.APPLIES_AFTER_TRAINING] = 0
    """Fixes the order of the data, dropout and fresh weights."""
    model: Model = Model()
    data: Annotated[Data, Trait.APPLIES_AFTER_TRAINING] = Data()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    eval: Annotated[Eval, Trait.MAY_CHANGE_ON_RESUME] = Eval()
    checkpoint: Annotated[Checkpoint, Trait.MAY_CHANGE_ON_RESUME] = Checkpoint()
    parallel: Annotated[Parallel, Trait.MAY_CHANGE_ON_RESUME, Trait.APPLIES_AFTER_TRAINING, Trait.LOCAL] = Parallel()
    memory: Annotated[Memory, Trait.MAY_CHANGE_ON_RESUME] = Memory()
    runtime: Annotated[Runtime, Trait.MAY_CHANGE_ON_RESUME, Trait.APPLIES_AFTER_TRAINING] = Runtime()
    trackers: Annotated[Trackers, Trait.MAY_CHANGE_ON_RESUME] = Trackers()

    def without_layout(self) -> Self:
        """For work that any number of processes can do, whatever layout will train."""
        return self.replace(parallel=Parallel(timeout=self.parallel.timeout))

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        for base in filter(is_section, cls.__bases__):
            for name, field in base.model_fields.items():  # type: ignore[attr-defined]
                inherited, own = field.annotation, cls.model_fields[name].annotation
                if is_section(inherited) and not (isinstance(own, type) and issubclass(own, inherited)):
                    raise TypeError(f"{cls.__name__}.{name} has to be a subclass of {inherited.__name__}")

    @model_validator(mode="before")
    @classmethod
    def _absent_section_is_empty(cls, tree: Any) -> Any:
        """A bare heading then means the defaults, and an error names the setting that a section requires."""
        if not isinstance(tree, dict):
            return tree
        sections = {name: field for name, field in cls.model_fields.items() if is_section(field.annotation)}
        given = {name: value for name, value in tree.items() if value is not None or name not in sections}
        return {name: {} for name, field in sections.items() if field.is_required()} | given
