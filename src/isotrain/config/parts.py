"""Settings that several tasks read. A task's sections inherit the ones that apply to it."""

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator
from pydantic_core import PydanticKnownError

from isotrain.config.fields import (
    Auto,
    Count,
    Fraction,
    ModelName,
    Name,
    Natural,
    PathName,
    Positive,
    Replaces,
    Section,
    Trait,
)
from isotrain.config.sections import Data, Eval, Model, Runtime, Split


class NamedModel(Model):
    """A model from the hub, from a folder, or made fresh."""

    name: Annotated[ModelName | None, Replaces("type"), Trait.APPLIES_AFTER_TRAINING] = None
    """The model's name on the Hugging Face hub, or its local folder. Default: none; set this or `model.type`."""
    type: Annotated[Name | None, Replaces("name")] = None
    """The architecture to build with random weights, in place of `model.name`. It is a model type of transformers, such
    as `llama`, or the size of a diffusion model. Nothing is downloaded. Default: not set."""
    revision: Annotated[Name | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The branch, tag or commit of `model.name` on the hub. Any hub name can also be [pinned](hub.md) by writing it as
    `NAME@REVISION`. Default: the main branch."""
    overrides: dict[str, Any] = {}
    """The fields of the model's `config.json` to change, such as its dropout or its number of layers. Default: none."""

    @model_validator(mode="before")
    @classmethod
    def _a_type_has_fresh_weights(cls, tree: Any) -> Any:
        if not isinstance(tree, dict) or tree.get("type") is None:
            return tree
        if tree.get("name") is not None:
            raise ValueError("set model.name or model.type, not both")
        if tree.get("pretrained") is True:
            raise ValueError("model.type has no pretrained weights; use model.name")
        return {"pretrained": False} | tree

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not None and (name == "type" or (name == "name" and self.type is not None)):
            super().__setattr__("pretrained", name == "name")
        super().__setattr__(name, value)


class Lora(Section):
    rank: Count | None = None
    """The rank of the LoRA matrices. Default: 8, or the rank of `model.lora.adapter` if one is given."""
    alpha: Positive | None = None
    """LoRA's alpha. The adapter's update is scaled by alpha divided by the rank. Default: twice the rank, or the alpha
    of `model.lora.adapter` if one is given."""
    dropout: Fraction | None = None
    """The dropout probability on the inputs of the LoRA matrices. Default: 0, or outside post-training the dropout of
    `model.lora.adapter` if one is given."""
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    """The names of the layers to adapt, like PEFT's `target_modules`. Default: those of `model.lora.adapter` if one is
    given. Otherwise all linear layers and experts, except the output layer, the routers and any vision or audio
    tower."""
    use_dora: bool = False
    """Whether to train DoRA, which learns the magnitude of each output's weights separately from their direction."""
    use_rslora: bool = False
    """Whether to use rank-stabilised LoRA, which scales the update by alpha divided by the square root of the rank."""
    modules_to_save: list[Name] = []
    """The modules that are trained in full and saved with the adapter, such as `lm_head` or `norm`. Default: none."""
    adapter: ModelName | None = None
    """The hub name or folder of a trained adapter to continue training. Default: a new adapter."""


class AdaptableModel(NamedModel):
    lora: Lora | None = None
    """The settings of a LoRA adapter, which is then trained in place of the model's own weights. Write `lora: {}` to
    use LoRA with its defaults. Default: no adapter."""

    @model_validator(mode="after")
    def _dora_needs_floats(self) -> Self:
        if self.lora is not None and self.lora.use_dora and self.quantize is not None:
            raise ValueError("model.lora.use_dora: isotrain has no DoRA on a quantised base; leave out one of the two")
        return self


class TransformersModel(AdaptableModel):
    """A model of transformers, with its tokenizer."""

    tokenizer: ModelName | None = None
    """The tokenizer's hub name or folder. Default: the one in the folder of `model.lora.adapter`, or else the model's.
    With `model.type`, a byte-level tokenizer with 256 bytes and an EOS token."""
    trust_remote_code: Annotated[bool, Trait.MAY_CHANGE_ON_RESUME, Trait.APPLIES_AFTER_TRAINING, Trait.LOCAL] = False
    """Whether to run the custom code that comes with a model, as in transformers."""


class HubData(Section):
    hub: Name
    """The name of a data set on the Hugging Face hub."""
    subset: Name | None = None
    """The subset of that data set, which the `datasets` library calls a configuration. Default: the data set's default
    one."""
    split: Name | None = None
    """The split to read, perhaps with a slice, such as `train[:1000]`. Default: `train` for the training data, and
    `validation` for the validation data."""
    revision: Name | None = None
    """The branch, tag or commit of that data set. Default: the main branch."""


Files = Name | Annotated[list[Name], Field(min_length=1)]


class TokenFiles(Section):
    """Shards of tokens, which are read where they are."""

    tokens: Files
    """The [files of tokenised text](pretraining.md#token-shards) to read in place: one file, a glob pattern or a list
    of them."""
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None
    """The integer type of the tokens in those files. A file without a header needs it. Default: read from each file's
    header."""


class Weighted(Section):
    """One source of a mix. Its share of the samples is its share of the weights."""

    source: Files | HubData | TokenFiles
    """One source in a weighted mix. It may be files, a data set on the hub or token shards."""
    weight: Positive
    """The weight of that source. Its share of the samples is this weight divided by the sum of all weights."""


class SyntheticData(Section):
    """Data that a task makes up itself."""


Source = Files | HubData | TokenFiles | Annotated[list[Weighted], Field(min_length=1)]

#: The keys of the forms that a source may have. A mapping with any of them is such a form, and no list of named sets.
SOURCE_KEYS = {"hub", "subset", "split", "revision", "tokens", "dtype", "random_tokens", "rows", "shapes"}


def _not_a_source_key(name: str) -> str:
    if name in SOURCE_KEYS:
        raise PydanticKnownError("extra_forbidden")
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"data.validation: the name of a set is made of letters, digits, _ and -, got {name!r}")
    return name


SetName = Annotated[str, AfterValidator(_not_a_source_key)]

# A resumed run compares its data by content, so these may change.
T = TypeVar("T")
TrainSource = Annotated[
    T | None,
    Field(
        description="The [training data](data.md): files, a folder, a data set on the hub, or a weighted mix of them. "
        "Default: none; it is required."
    ),
    Trait.PATH,
    Trait.MAY_CHANGE_ON_RESUME,
    Trait.TRAINING_ONLY,
]
ValidationSource = Annotated[
    T | Annotated[dict[SetName, T], Field(min_length=1)] | None,
    Field(
        description="The validation data, in the same forms as `data.train` but without weights. It may also be a "
        "mapping of [several named sets](evaluating.md#named-sets). Default: none, unless `data.holdout` is set."
    ),
    Trait.PATH,
    Trait.MAY_CHANGE_ON_RESUME,
    Replaces("holdout"),
]


class TableData(Data):
    """Rows from files, folders or the hub."""

    train: TrainSource[Source] = None
    validation: ValidationSource[Source] = None
    holdout: Annotated[Annotated[float, Field(gt=0, le=0.5)] | None, Replaces("validation")] = None
    """The fraction of the training data to hold out for validation, at most 0.5. Set this or `data.validation`, not
    both. Default: nothing is held out."""
    columns: Annotated[dict[Name, Name], Trait.MAY_CHANGE_ON_RESUME] = {}
    """The names of your columns, as a mapping from isotrain's name to yours, such as
    `{prompt: German, completion: English}`. Default: the columns are recognised by their usual names."""
    encoding: Annotated[Name | None, Trait.MAY_CHANGE_ON_RESUME] = None
    """The character encoding of the text files, such as `cp1251` or `gbk`. Default: UTF-8, UTF-16 and Windows-1252 are
    detected."""
    max_bad_rows: Annotated[Natural, Trait.MAY_CHANGE_ON_RESUME] = 0
    """The number of malformed rows that may be skipped in each split. Any more stop the run before it trains."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The maximum number of tokens in a sample. In RL it limits the prompt alone, and for a diffusion model the
    caption. Default: 1024 (4096 for vision), or the model's context length if that is less. For a caption, the model's
    own limit, or else 300."""

    def source(self, split: Split) -> Source | SyntheticData | None:
        source = self.train if split == "train" or self.holdout else self.validation
        assert not isinstance(source, dict), "a task is given one of the named sets at a time"
        return source

    @model_validator(mode="after")
    def _known_encoding(self) -> Self:
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"data.encoding: expected a name such as cp1251 or gbk, got {self.encoding!r}") from None
        return self

    @model_validator(mode="after")
    def _one_validation(self) -> Self:
        if self.holdout and self.validation is not None:
            raise ValueError("set data.validation or data.holdout, not both")
        if self.holdout and isinstance(self.source("train"), SyntheticData):
            raise ValueError("data.holdout: made-up data needs none; give data.validation in the same form")
        sets = self.validation.values() if isinstance(self.validation, dict) else [self.validation]
        if any(isinstance(each, list) and isinstance(each[0], Weighted) for each in sets):
            raise ValueError("data.validation: every row counts once, so it takes a plain list and no weights")
        return self


class TokenData(TableData):
    """Rows that become token sequences."""

    overlong: Literal["drop", "truncate", "error"] = "drop"
    """The action for a sample that is longer than `data.max_length`: `drop` it, `truncate` it, or stop with an
    `error`."""


class MediaData(TableData):
    """Rows that name media files."""

    folder: Annotated[PathName | None, Trait.MAY_CHANGE_ON_RESUME] = None
    """The folder that the paths of media files are relative to. Default: the folder of the table that names them."""
    max_broken: Annotated[Natural | None, Trait.MAY_CHANGE_ON_RESUME] = None
    """The number of missing or unreadable media files that may be skipped in each split. Default: 0 for audio and
    pictures, and 10 for the clips of a diffusion model."""


class DecodingEval(Eval):
    max_new_tokens: Annotated[Count | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The maximum number of tokens to generate for each example in an evaluation. Default: 64 for `eval.samples`, and
    256 for `eval.metrics`. RL's validation uses `method.max_new_tokens`, and a transcript's limit grows with the length
    of its recording."""


class FastPathRuntime(Runtime):
    fast_path: bool = True
    """Whether to use padding-free packing and a chunked loss, which isotrain calls the fast path. With `false`, the
    model's own forward pass runs on one sample at a time."""


class EncoderRuntime(Runtime):
    cache_features: Auto | bool = "auto"
    """Whether the outputs of frozen encoders are computed once and cached on disk. With `false`, the encoders run
    during training instead. `auto` caches if that takes at most half of the free disk space."""
