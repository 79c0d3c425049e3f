"""The typed sections of a config. `task`, `seed`, `model`, `data`, `train` and `optimizer` fix the result."""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime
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
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Lora(Section):
    rank: Count | None = None
    """8, or the adapter's."""
    alpha: Annotated[float, Field(gt=0)] | None = None
    """Twice the rank, or the adapter's."""
    dropout: Fraction | None = None
    """0, or the adapter's."""
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    """Names of layers. Otherwise all linear ones but the output layer."""
    adapter: Name | None = None
    """An adapter to go on with."""


class Compressor(Section):
    type: Literal["raw", "vae", "vqvae"] = "raw"
    """The kind of [autoencoder](video.md#encoders); `raw` is none."""
    name: Name | None = None
    """Its hub name or folder."""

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
    """Rectified flow, whose target is data less noise; or IDDPM, with a learnt variance."""
    timesteps: Literal["uniform", "discrete", "logit-normal"] = "uniform"
    """For flow: how they are drawn."""
    loc: float = 0.0
    """The mean of `logit-normal`."""
    scale: Positive = 1.0
    """Its deviation."""
    shift: Positive | None = None
    """For flow: multiplies the odds of noise. Otherwise 1, or the scheduler's for Wan."""
    transform: bool = False
    """For flow: multiplies the odds of noise by √(pixels · latent frames)/512."""
    transform_scale: Positive = 1.0
    """A further factor on those odds, in training only."""
    frame_masks: dict[FrameMask, Probability] = {}
    """The probability of each [way to give some frames clean](video.md#objectives)."""
    caption_drop: Probability | None = None
    """How often the null caption stands in, which guidance needs. Otherwise the model's 0.1, or 0 for Wan."""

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
    """A hub name or a folder; for video, also a size."""
    type: Name | None = None
    """In place of `name`: a model type such as `llama`, with fresh weights and no download."""
    revision: Name | None = None
    """A branch, tag or commit of `name` on the hub. Any hub name can also be [pinned](hub.md) as `NAME@REVISION`."""
    commits: dict[Name, Name] = {}
    """The [commit](hub.md#revisions) that each hub name stands for. The run fills this in, and keeps to it."""
    pretrained: bool = True
    """False takes the model's config and makes fresh weights."""
    start_from: Name | None = None
    """A checkpoint, or a run folder's newest, whose live weights to start with."""
    overrides: dict[str, Any] = {}
    """Fields of the model's own config, such as dropout or sizes."""
    tokenizer: Name | None = None
    """A hub name or folder. Otherwise the model's; with `type`, 256 bytes and an EOS."""
    new_tokens: list[Name] = []
    """Special tokens to add. Their embeddings start as the mean of the others."""
    freeze: list[Name] = []
    """[Patterns](config.md#patterns) of parameters not to train."""
    lora: Lora | None = None
    """Trains an adapter. `{}` takes the defaults."""
    router_loss: bool = False
    """Adds an expert router's balancing loss, which makes the result depend on the layout."""
    trust_remote_code: bool = False
    """Runs the code that comes with a model."""
    encoder: Name | None = None
    """The [audio encoder](speech.md#the-model): a hub name or a folder."""
    projector: Literal["linear", "conv", "qformer"] = "linear"
    """What turns the encoder's frames into positions."""
    projector_stride: Count = 5
    """The encoder's frames for each position."""
    projector_weights: Name | None = None
    """SLAM-LLM's `model.pt`, or an exported folder, to start from."""
    unfreeze: list[Literal["encoder", "language_model"]] = []
    """What trains beside the projector: `encoder`, `language_model` or both."""
    pad_audio: bool = False
    """Pads each clip to Whisper's 30 s."""
    compressor: Compressor | None = None
    """What turns pixels into latents."""
    text_encoder: Name | None = None
    """A T5 or CLIP model. Otherwise `google/flan-t5-base`."""
    diffusion: Diffusion | None = None
    """The objective."""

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
    """The name of a data set on the hub."""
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
    """The [training data](data.md)."""
    validation: Source | None = None
    """The validation data, in the same forms."""
    holdout: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """In place of `validation`: the fraction of the training data to hold out."""
    columns: dict[Name, Name] = {}
    """Your name for each of our fields."""
    encoding: Name | None = None
    """Such as `cp1251` or `gbk`, for text files that are not in UTF-8, UTF-16 or Windows-1252."""
    max_bad_rows: Natural = 0
    """How many malformed rows to skip."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Tokens in a sample: otherwise 1024, or the model's limit if lower. In a caption: the model's limit, or 300."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What becomes of a longer sample."""
    shuffle: bool = True
    """A new order each epoch."""
    train_on_prompt: bool = False
    """Makes every token a target."""
    chat_template: Name | None = None
    """A Jinja template, or a file with one. Otherwise the tokenizer's."""
    date: Name | None = None
    """The day, such as `2026-01-31`, that a chat template takes for today. Otherwise the run's first day."""
    instruction: Name = "Transcribe speech to text. "
    """For rows without their own."""
    language: Name | None = None
    """For [Whisper](speech.md#whisper-itself), in rows without their own. Otherwise `en`."""
    task: Literal["transcribe", "translate"] | None = None
    """Likewise; otherwise `transcribe`."""
    folder: Name | None = None
    """What the paths of media files are relative to. Otherwise the table's folder."""
    max_broken: Natural | None = None
    """How many unusable media files of a split are skipped. Otherwise 0 for speech, and 10 for video."""
    buckets: Annotated[list[Bucket], Field(min_length=1)] | None = None
    """The [sizes and lengths](video.md#buckets) to train at. Otherwise they follow from the model."""
    fps: Positive | None = None
    """The frame rate of training. Otherwise 8, or 16 for Wan."""
    windows: Count = 4
    """How many windows of a long clip are used."""

    def source(self, split: Split) -> Source | None:
        return self.train if split == "train" or self.holdout else self.validation

    @model_validator(mode="after")
    def _known_encoding_and_date(self) -> Self:
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"data.encoding: expected a name such as cp1251 or gbk, got {self.encoding!r}") from None
        try:
            datetime.fromisoformat(self.date or "2000-01-01")
        except ValueError:
            raise ValueError(f"data.date: expected a day such as 2026-01-31, got {self.date!r}") from None
        return self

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
    """Samples in an update, over all processes."""
    steps: Count | None = None
    """The count of updates. Without this or `epochs`, a run has one epoch."""
    epochs: Count | None = None
    """An epoch uses every sample once, so its last batch may be short."""
    precision: Auto | Literal["fp32", "bf16", "fp16"] = "auto"
    """The [type of the passes](config.md#precision)."""
    ema: Fraction | None = None
    """The decay of a moving average of the weights. It is then what is evaluated and exported."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("set train.steps or train.epochs, not both")
        return self


class ParameterGroup(Section):
    match: Name | Annotated[list[Name], Field(min_length=1)]
    """A [pattern](config.md#patterns), or several."""
    lr: Amount | None = None
    """Their peak rate."""
    weight_decay: Amount | None = None
    """Their decay."""


class Optimizer(Section):
    lr: Amount = 1e-4
    """AdamW's peak rate."""
    final_lr: Amount = 0.0
    """The rate that `linear` and `cosine` would reach one step after the last."""
    weight_decay: Amount = 0.0
    """On every trained parameter, unless a group says otherwise."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """The decays of AdamW's two moments."""
    eps: Annotated[float, Field(gt=0)] = 1e-8
    """Added to the root of the second."""
    clip: Amount | None = 1.0
    """The largest gradient norm; 0 or null turns clipping off."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the rate falls after the warm-up."""
    warmup: Natural = 0
    """Steps of warm-up. As in transformers, the first of them has the rate 0."""
    warmup_shape: Literal["linear", "log"] = "linear"
    """How the rate rises in those."""
    warmup_start: Probability = 0.0
    """The share of the peak rate to start from."""
    final_share: Probability = 0.0
    """In place of `final_lr`: that rate as a share of the peak."""
    schedule_steps: Count | None = None
    """Where the schedule ends. Otherwise with the run."""
    schedule_style: Literal["transformers", "deepspeed"] = "transformers"
    """`deepspeed` runs a step behind, as DeepSpeed's schedulers do."""
    groups: list[ParameterGroup] = []
    """A list of parameters that have a rate or a decay of their own."""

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
    """Steps between evaluations. Otherwise ten a run, or fewer if they would outweigh training. The last has one."""
    at_start: bool = False
    """Also evaluates before step 1."""
    samples: Natural | None = None
    """Answers the first so many validation examples, or else training ones. Otherwise 0, or 2 for video."""
    max_new_tokens: Count | None = None
    """The longest answer. Otherwise 64, or [by the clip](speech.md#evaluation) for speech."""
    beams: Count = 1
    """The width of the search for a transcript."""
    sampler_steps: Count | Name | None = None
    """Otherwise 30 for flow, and 250 for IDDPM."""
    guidance: Amount = 4.0
    """The scale of classifier-free guidance; 1 is none."""


class Checkpoint(Section):
    enabled: bool = True
    """False writes only `model/`, and a stopped run starts again from step 1."""
    every: Count | None = None
    """Steps between saves."""
    minutes: Annotated[float, Field(gt=0)] | None = 15.0
    """Minutes between saves. Both apply."""
    keep: Count = 2
    """The newest ones to keep, beside the best."""
    extend: bool = False
    """Lets a resumed run have more steps."""


class Parallel(Section):
    zero: Literal[0, 2, 3] = 2
    """The [stage](scaling.md#layouts) of sharding."""
    sequence: Count = 1
    """The ranks that split each sample."""
    hybrid: bool | Count = False
    """True shards within each host; a number, within groups of that size."""
    timeout: Annotated[float, Field(gt=0)] = 1800.0
    """Seconds that a collective may wait."""


def bytes_of(size: int | str | None) -> int | None:
    """From a count of bytes, or a size such as 3GiB or 500 MB."""
    if size is None or isinstance(size, int):
        return size
    if not (found := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([KMGT])(I?)B", size.strip().upper())):
        return 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** (1 + "KMGT".index(found[2])))


class Memory(Section):
    cap: int | Name | None = None
    """The [memory](memory.md) of each process, such as `3GiB` or `500MB`. Otherwise what is free."""
    offload: Auto | Literal["none", "cpu", "disk"] = "auto"
    """Under a cap only what must is moved; without one, naming a tier moves all."""
    offload_parts: Auto | Literal["optimizer"] | Natural = "auto"
    """How many parts are moved, or `optimizer` for all of its state and no more."""
    folder: Name | None = None
    """Where `disk` keeps its files. Otherwise in the cache's folder."""
    recompute: Auto | bool | Natural = "auto"
    """True, or how many blocks compute their activations again in the backward pass. `auto` is as few as fit."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (cap := bytes_of(self.cap)) is not None and cap < 2**20:
            raise ValueError(f"memory.cap: expected a size with its unit, such as 3GiB or 500MB, got {self.cap!r}")
        if self.offload == "none" and self.offload_parts not in ("auto", 0):
            raise ValueError("memory.offload_parts needs memory.offload cpu or disk")
        return self


class Runtime(Section):
    device: Auto | Literal["cpu", "cuda"] = "auto"
    """`auto` is a GPU, if PyTorch can use one."""
    micro_batch_tokens: Auto | Count = "auto"
    """Tokens on a rank at a time; a longer sample goes alone. `auto` is the [fastest that fits](memory.md)."""
    compile: Auto | bool = "auto"
    """Compiles the blocks that aren't recomputed. `auto` does if the run is long enough to pay for it."""
    fast_path: bool = True
    """False takes the stock forward pass, one sample at a time."""
    cache_features: Auto | bool = "auto"
    """False runs frozen encoders on the fly. `auto` caches if that takes at most half the free disk."""
    profile: bool = False
    """[Traces two steps](speed.md#profiling), as `--profile` does."""


class Trackers(Section):
    tensorboard: bool = False
    """Writes [event files](reports.md#trackers) into the run folder."""
    wandb: bool = False
    """Sends metrics, samples and the config to Weights & Biases."""
    project: Name | None = None
    """The project there. Otherwise `WANDB_PROJECT`, or `isotrain`."""

    @model_validator(mode="after")
    def _nothing_idle(self) -> Self:
        if self.project is not None and not self.wandb:
            raise ValueError("trackers.project needs trackers.wandb true")
        return self


class Config(Section):
    task: Name = "text"
    """`text`, `speech` or `video`. A key that the task doesn't read is an error."""
    output: Name = "runs/run"
    """The [run folder](runs.md). For a file or a recipe, otherwise `runs/` and its name."""
    seed: Natural = 0
    """Fixes the order, dropout and fresh weights."""
    model: Model = Model()
    data: Data = Data()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    parallel: Parallel = Parallel()
    memory: Memory = Memory()
    runtime: Runtime = Runtime()
    trackers: Trackers = Trackers()

    @field_validator(
        "model",
        "data",
        "train",
        "optimizer",
        "eval",
        "checkpoint",
        "parallel",
        "memory",
        "runtime",
        "trackers",
        mode="before",
    )
    @classmethod
    def _bare_heading_means_defaults(cls, value: object) -> object:
        return {} if value is None else value

    def foreign_keys(self) -> dict[str, bool]:
        """The keys that only other built-in tasks read, and whether each has been changed from its default."""
        changed = {}
        for key in sorted(set().union(*TASK_KEYS.values()) - TASK_KEYS.get(self.task, set())):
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


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys, and their values."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _keys(**sections: str) -> set[str]:
    return {f"{section}.{name}" for section, names in sections.items() for name in names.split()}


#: The keys that only some tasks read.
TASK_KEYS = {
    "text": _keys(
        model="tokenizer new_tokens lora router_loss trust_remote_code",
        data="overlong train_on_prompt chat_template date",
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
