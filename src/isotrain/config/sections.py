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
    """Whether to load the model's pretrained weights. With `false`, only its config is read, and the weights are
    initialised randomly."""
    start_from: PathName | None = None
    """A checkpoint whose weights the run starts from, with a new optimizer and schedule. A run folder stands for its
    newest checkpoint. Default: not set."""
    freeze: list[Name] = []
    """The parameters that are not trained, as a list of [name patterns](config.md#patterns). Default: none."""
    quantize: Annotated[Literal["nf4"] | None, Trait.APPLIES_AFTER_TRAINING] = None
    """With `nf4`, the frozen weight matrices of the transformer blocks are [quantised to 4
    bits](large-models.md#qlora). Together with `model.lora`, that is QLoRA. Default: no quantisation."""
    export_dtype: Annotated[Precision, Trait.MAY_CHANGE_ON_RESUME] = "fp32"
    """The dtype of the weights in the run's `model/` folder. Checkpoints always hold fp32."""
    commits: Annotated[dict[Name, Name], Trait.MAY_CHANGE_ON_RESUME] = {}
    """The [commit](hub.md#revisions) of each model that comes from the hub, by its name. You needn't set this: the run
    records the commits, and uses the same ones when it resumes. Default: filled in when the run starts."""


class Data(Section):
    shuffle: bool = True
    """Whether the training examples are shuffled again in each epoch."""


class Train(Section):
    batch_size: Count = 8
    """The global batch size: the number of samples in one optimizer step, over all processes. isotrain works out the
    micro-batches and the gradient accumulation from it."""
    # A resumed run compares its length in steps, whichever of the three gave it.
    steps: Annotated[Count | None, Replaces("epochs"), Replaces("tokens"), Trait.MAY_CHANGE_ON_RESUME] = None
    """The number of optimizer steps. Set at most one of `train.steps`, `train.epochs` and `train.tokens`. Default: as
    many as one epoch takes."""
    epochs: Annotated[Count | None, Replaces("steps"), Replaces("tokens"), Trait.MAY_CHANGE_ON_RESUME] = None
    """The number of passes over the training data. An epoch uses every sample once, so its last batch may be smaller.
    Default: 1, unless `train.steps` or `train.tokens` is set."""
    tokens: Annotated[Count | None, Replaces("steps"), Replaces("epochs"), Trait.MAY_CHANGE_ON_RESUME] = None
    """The [number of tokens to train on](pretraining.md#the-length-of-a-run), such as `1e10`. It is rounded up to whole
    steps. Default: not set."""
    branch_from: PathName | None = None
    """A checkpoint of another run, [which this run continues](pretraining.md#branching-a-decay) in its own folder. It
    keeps the optimizer's state and the position in the data. Default: not set."""
    precision: Annotated[Auto | Precision, Trait.APPLIES_AFTER_TRAINING] = "auto"
    """The [precision](config.md#precision) of the forward and backward passes: `fp32`, or mixed precision with `bf16`
    or `fp16`. `auto` picks the one that suits the device."""
    ema: Fraction | None = None
    """The decay of an exponential moving average (EMA) of the weights, such as 0.999. The average is then what is
    evaluated and exported. Default: no average is kept."""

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
    """The parameters in this group, as a [name pattern](config.md#patterns) or a list of patterns."""
    lr: NonNegative | None = None
    """The peak learning rate of this group. Default: `optimizer.lr`."""
    weight_decay: NonNegative | None = None
    """The weight decay of this group. Default: `optimizer.weight_decay`."""


class Optimizer(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """The optimizer: `adamw` or [`muon`](pretraining.md#muon). Muon updates the weight matrices of the transformer
    blocks, and leaves all other parameters to AdamW."""
    lr: NonNegative = 1e-4
    """The peak learning rate. Default: 1e-4, except in [post-training](post-training.md#defaults). Preference tuning
    and RL use 1e-6 (1e-5 with LoRA), reward models 1e-5 (1e-4 with LoRA), and distillation 5e-5 (2e-4 with LoRA)."""
    final_lr: NonNegative = 0.0
    """The learning rate that the `linear`, `cosine` and `wsd` schedules decay to. They would reach it one step after
    the last."""
    weight_decay: NonNegative = 0.0
    """The decoupled weight decay. It applies to every trained parameter, including biases and norms, unless
    `optimizer.groups` says otherwise."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's two betas, which are the decay rates of its first and second moments."""
    eps: Positive = 1e-8
    """AdamW's epsilon, which is added to the denominator for numerical stability."""
    momentum: Fraction = 0.95
    """The Nesterov momentum of Muon. It needs `optimizer.name: muon`."""
    clip: NonNegative | None = 1.0
    """The maximum gradient norm, for gradient clipping. 0 or `null` turns clipping off."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """The learning rate schedule after the warm-up: `constant`, `linear`, `cosine` or `wsd`.
    [`wsd`](pretraining.md#warm-up-stable-decay) (warm-up, stable, decay) holds the peak rate, and decays only at the
    end."""
    warmup: Natural | Fraction = 0
    """The number of warm-up steps. A value below 1 is a fraction of the run. As in transformers, the first warm-up step
    has a learning rate of 0."""
    decay: Natural | Fraction = 0.1
    """The number of steps at the end of the `wsd` schedule in which the learning rate decays. A value below 1 is a
    fraction of the run."""
    decay_shape: Literal["linear", "cosine", "1-sqrt"] = "linear"
    """The curve along which the `wsd` schedule decays."""
    warmup_shape: Literal["linear", "log"] = "linear"
    """The curve along which the learning rate rises during the warm-up."""
    warmup_start: Probability = 0.0
    """The learning rate that the warm-up starts from, as a fraction of the peak."""
    final_share: Probability = 0.0
    """The final learning rate, as a fraction of the peak. Set this or `optimizer.final_lr`, not both."""
    schedule_steps: Count | None = None
    """The step at which the schedule ends. Any later steps keep the final learning rate. Default: the run's last
    step."""
    schedule_style: Literal["transformers", "deepspeed"] = "transformers"
    """The library whose learning rates are reproduced, `transformers` or `deepspeed`. DeepSpeed's schedulers run one
    step behind."""
    groups: list[ParameterGroup] = []
    """The parameter groups that have their own learning rate or weight decay, as a list. Default: none."""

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
    """The number of steps between evaluations. Default: a tenth of the run, or more if evaluating that often would take
    longer than training."""
    at_start: bool = False
    """Whether to evaluate before the first step too. The model is always evaluated after the last step."""
    samples: Natural | None = None
    """The number of examples for which each evaluation saves the model's output, for you to look at in the report.
    Default: 3 for preference tuning, reward models and RL; 2 for diffusion models; otherwise 0."""
    best_by: Name | None = None
    """The validation metric that chooses the [best model](runs.md#the-best-model). Default: `val_loss`, but
    `val_reward` for RL and `val_wer` for transcription."""
    greater_is_better: bool | None = None
    """Whether a higher value of `eval.best_by` is better. Default: [inferred from the metric's
    name](runs.md#the-best-model)."""
    patience: Count | None = None
    """The patience of [early stopping](evaluating.md#stopping-early): the run ends after this many evaluations in a row
    without a new best model. Default: no early stopping."""
    metrics: Annotated[list[PathName], Trait.APPLIES_AFTER_TRAINING] = []
    """The [metrics to compute on generated outputs](evaluating.md#metrics-of-generated-outputs) for the validation
    data, as a list. Each is `exact_match`, `rouge`, `bleu`, `chrf`, or your own function as `FILE.py:function`.
    Default: none."""


class Checkpoint(Section):
    enabled: bool = True
    """Whether checkpoints are saved. With `false`, the run writes only `model/`, and an interrupted run starts again
    from step 1."""
    every: Count | None = None
    """The number of steps between checkpoints. It applies in addition to `checkpoint.minutes`. Default: not set."""
    minutes: Positive | None = 15.0
    """The number of minutes between checkpoints. `null` turns saving by the clock off."""
    keep: Count = 2
    """The number of most recent checkpoints to keep. The best one is kept too, and so is the last one before the decay
    of a `wsd` schedule."""
    extend: bool = False
    """Whether a resumed run may have more steps than it was started with."""


class Parallel(Section):
    zero: Literal[0, 2, 3] = 2
    """The [ZeRO stage](scaling.md#layouts). `0` shards nothing, as in DDP. `2` shards the optimizer's state and the
    gradients, and `3` also shards the weights, as in FSDP."""
    sequence: Count = 1
    """The degree of sequence parallelism: the number of ranks across which each sample is split."""
    tensor: Count = 1
    """The degree of [tensor parallelism](large-models.md#tensor-parallelism): the number of ranks across which each
    weight matrix is split."""
    experts: Count = 1
    """The degree of [expert parallelism](large-models.md#expert-parallelism): the number of ranks across which each
    layer's experts are split."""
    hybrid: bool | Count = False
    """Whether to use hybrid sharding (HSDP). `true` shards within each host and replicates across hosts. A number
    shards within groups of that many ranks."""
    timeout: Positive = 1800.0
    """The number of seconds that a collective operation within a step may wait for the other ranks."""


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
    """The most [memory](memory.md) that each process may use, such as `3GiB` or `500MB`. That is GPU memory on a GPU,
    and resident memory on a CPU. Default: the process's share of the free memory."""
    offload: Annotated[Auto | Literal["none", "cpu", "disk"], Trait.APPLIES_AFTER_TRAINING] = "auto"
    """The place that optimizer state, weights and gradients are offloaded to: `cpu`, `disk` or `none`. `auto` offloads
    only if that is the fastest way to fit. With `memory.cap`, `cpu` and `disk` offload only as much as is needed to
    fit. Without a cap, they offload all of it."""
    offload_parts: Annotated[Auto | Literal["optimizer"] | Natural, Trait.APPLIES_AFTER_TRAINING] = "auto"
    """The number of [parts](memory.md) to offload. The first parts are the optimizer state of each block and of the
    rest of the model, and the later ones are their weights and gradients. `optimizer` offloads all optimizer state and
    nothing else. `auto` leaves the amount to `memory.offload`."""
    folder: Annotated[PathName | None, Trait.APPLIES_AFTER_TRAINING, Trait.LOCAL] = None
    """The folder for the files of `memory.offload: disk`. Default: isotrain's cache, which is `~/.cache/isotrain` or
    `ISOTRAIN_CACHE`."""
    recompute: Auto | bool | Natural = "auto"
    """The number of transformer blocks that use gradient checkpointing. `true` means all of them and `false` none.
    `auto` checkpoints only as many as are needed to fit in memory."""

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
    """The device to run on, `cpu` or `cuda`. `auto` takes a GPU if PyTorch can use one."""
    micro_batch_tokens: Annotated[Auto | Count, Trait.LOCAL] = "auto"
    """The most tokens in one micro-batch on each rank. A longer sample gets a micro-batch of its own. `auto` picks the
    [fastest size that fits in memory](memory.md)."""
    compile: Auto | bool = "auto"
    """Whether to run `torch.compile` on the transformer blocks, except those with gradient checkpointing. `auto`
    compiles on a GPU, if the run is long enough to make up for the time that compiling takes."""
    profile: bool = False
    """Whether to [profile two steps](speed.md#profiling), as the option `--profile` does."""


class Trackers(Section):
    tensorboard: bool = False
    """Whether to write [TensorBoard event files](reports.md#trackers) into the run folder."""
    wandb: bool = False
    """Whether to send the metrics, the samples and the config to Weights & Biases."""
    project: Name | None = None
    """The name of the project in Weights & Biases. Default: the environment variable `WANDB_PROJECT`, or else
    `isotrain`."""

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
    """The task to train: a built-in one, or [your own](python.md#your-own-task) as `FILE.py:Class`."""
    output: Annotated[Name, Trait.MAY_CHANGE_ON_RESUME] = "runs/run"
    """The [run folder](runs.md), which gets the model, the checkpoints and the logs. Default: `runs/NAME`, where NAME
    is that of the config file or the recipe."""
    seed: Annotated[Natural, Trait.APPLIES_AFTER_TRAINING] = 0
    """The random seed. It fixes the order of the data, the dropout masks and any randomly initialised weights."""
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
