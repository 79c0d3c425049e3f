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
    """The model's hub name or folder."""
    type: Annotated[Name | None, Replaces("name")] = None
    """In place of `name`: a model type such as `llama`, or a size, with fresh weights and no download."""
    revision: Annotated[Name | None, Trait.APPLIES_AFTER_TRAINING] = None
    """A branch, tag or commit of `name` on the hub. Any hub name can also be [pinned](hub.md) as `NAME@REVISION`."""
    overrides: dict[str, Any] = {}
    """Fields of the model's own config to change, such as dropout or sizes."""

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
    """The rank of the LoRA matrices. Default: 8, or the rank of `adapter`."""
    alpha: Positive | None = None
    """The update is scaled by alpha over the rank. Default: twice the rank, or the alpha of `adapter`."""
    dropout: Fraction | None = None
    """Dropout on the inputs of the LoRA matrices. Default: 0, or the dropout of `adapter`."""
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    """The layers to adapt, by name. Default: linear layers and experts, but no output layer, router or tower."""
    use_dora: bool = False
    """Trains DoRA, which learns the length of each output's weights apart from their direction."""
    use_rslora: bool = False
    """Rank-stabilised LoRA: the update is scaled by alpha over the square root of the rank."""
    modules_to_save: list[Name] = []
    """Modules that are trained in full beside the adapter and saved with it, such as `lm_head` or `norm`."""
    adapter: ModelName | None = None
    """A trained adapter to go on with."""


class AdaptableModel(NamedModel):
    lora: Lora | None = None
    """Trains a LoRA adapter in place of the model's weights. `{}` takes the defaults."""

    @model_validator(mode="after")
    def _dora_needs_floats(self) -> Self:
        if self.lora is not None and self.lora.use_dora and self.quantize is not None:
            raise ValueError("model.lora.use_dora: isotrain has no DoRA on a quantised base; leave out one of the two")
        return self


class TransformersModel(AdaptableModel):
    """A model of transformers, with its tokenizer."""

    tokenizer: ModelName | None = None
    """The tokenizer's hub name or folder. Default: the model's; with `type`, one of 256 bytes and an EOS."""
    trust_remote_code: Annotated[bool, Trait.MAY_CHANGE_ON_RESUME, Trait.APPLIES_AFTER_TRAINING, Trait.LOCAL] = False
    """Runs the code that comes with a model."""


class HubData(Section):
    hub: Name
    """The name of a data set on the hub."""
    subset: Name | None = None
    split: Name | None = None
    revision: Name | None = None


Files = Name | Annotated[list[Name], Field(min_length=1)]


class TokenFiles(Section):
    """Shards of tokens, which are read where they are."""

    tokens: Files
    """[Token shards](pretraining.md#token-shards): a file, a pattern or a list of them."""
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None
    """The type of the tokens. A file without a header needs it."""


class Weighted(Section):
    """One source of a mix. Its share of the samples is its share of the weights."""

    source: Files | HubData | TokenFiles
    weight: Positive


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
    Field(description="The [training data](data.md)."),
    Trait.PATH,
    Trait.MAY_CHANGE_ON_RESUME,
    Trait.TRAINING_ONLY,
]
ValidationSource = Annotated[
    T | Annotated[dict[SetName, T], Field(min_length=1)] | None,
    Field(description="The validation data, in the same forms; or [several named sets](evaluating.md#named-sets)."),
    Trait.PATH,
    Trait.MAY_CHANGE_ON_RESUME,
    Replaces("holdout"),
]


class TableData(Data):
    """Rows from files, folders or the hub."""

    train: TrainSource[Source] = None
    validation: ValidationSource[Source] = None
    holdout: Annotated[Annotated[float, Field(gt=0, le=0.5)] | None, Replaces("validation")] = None
    """In place of `validation`: the fraction of the training data to hold out."""
    columns: Annotated[dict[Name, Name], Trait.MAY_CHANGE_ON_RESUME] = {}
    """For each of the task's fields, the name of your column."""
    encoding: Annotated[Name | None, Trait.MAY_CHANGE_ON_RESUME] = None
    """The encoding, such as `cp1251` or `gbk`, of text files that are not in UTF-8, UTF-16 or Windows-1252."""
    max_bad_rows: Annotated[Natural, Trait.MAY_CHANGE_ON_RESUME] = 0
    """How many malformed rows may be skipped."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a sample (default: 1024, for vision 4096, or the model's limit if lower) or a caption (its
    limit, or 300)."""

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
    """What happens to a sample that is longer than `max_length`."""


class MediaData(TableData):
    """Rows that name media files."""

    folder: Annotated[PathName | None, Trait.MAY_CHANGE_ON_RESUME] = None
    """The folder that the paths of media files are relative to. Default: the table's folder."""
    max_broken: Annotated[Natural | None, Trait.MAY_CHANGE_ON_RESUME] = None
    """How many unusable media files of a split may be skipped. Default: 0 recordings or pictures, or 10 clips."""


class DecodingEval(Eval):
    max_new_tokens: Annotated[Count | None, Trait.APPLIES_AFTER_TRAINING] = None
    """The most tokens in an answer. Default: 64; a transcript's limit follows from its recording's length."""


class FastPathRuntime(Runtime):
    fast_path: bool = True
    """Padding-free packing and a chunked loss. False takes the stock forward pass, one sample at a time."""


class EncoderRuntime(Runtime):
    cache_features: Auto | bool = "auto"
    """False runs frozen encoders on the fly. `auto` caches their output if that takes at most half the free disk."""
