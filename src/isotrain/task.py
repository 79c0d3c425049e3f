"""What isotrain needs of a task. The built-in tasks and a user's own implement this same class."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol

import torch
from rich.console import RenderableType
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from typing_extensions import TypeVar

from isotrain.config.sections import Split, TaskConfig
from isotrain.config.validation import convert
from isotrain.data.examples import Draw, Examples
from isotrain.data.inputs import InputFormat, Request, plain_prompts
from isotrain.errors import UserError, brief
from isotrain.hub.location import Hub
from isotrain.hub.weight_files import WeightFiles
from isotrain.inference import Measure as Measure
from isotrain.optim.muon import Muon, hidden_matrices
from isotrain.optim.rules import AdamW, UpdateRule
from isotrain.parallel import shards
from isotrain.parallel.groups import RankGroup
from isotrain.parallel.layout import SplitAxis
from isotrain.parallel.sequence import SequenceGroup
from isotrain.parallel.world import World
from isotrain.randomness.keys import derive, seeded
from isotrain.tally import Tally
from isotrain.terminal import log, printable
from isotrain.weights.empty import shapes_only
from isotrain.weights.fresh import reset_parameters
from isotrain.weights.quantized import parameter_count
from isotrain.weights.submodel import Submodel, inference_only_names, submodel_of_parameters, submodels
from isotrain.weights.units import repeated_layers

#: What a module's `forward` returns: scalars that add up over samples, by name.
Sums = dict[str, Tensor]
#: A batch, and its draws.
Pass = tuple[Any, Sequence[Draw]]

T = TypeVar("T")
ConfigT = TypeVar("ConfigT", bound=TaskConfig, default=Any)
ModelT = TypeVar("ModelT", bound=nn.Module, default=Any)
ExamplesT = TypeVar("ExamplesT", bound=Examples, default=Any)

_WEIGHTS_FILE = "model.safetensors"


class Rehearse(Protocol):
    """Runs the module as training would, and leaves no trace."""

    #: False if the model is only to be evaluated, so that its gradients don't matter.
    will_train: bool

    def __call__(self, batch: Any, draws: Sequence[Draw], dtype: torch.dtype) -> Sums:
        """The sums of a forward pass without gradients, computed in `dtype`."""

    def gradients(self, passes: Sequence[Pass], dtype: torch.dtype, leaves: Mapping[str, Tensor]) -> Sums:
        """The "loss" of these passes, and a short vector that stands for the gradient of each trained parameter and of
        each of the `leaves`. All are summed over the ranks."""

    def with_forward(self, forward: Callable[[Any], Sums]) -> "Rehearse":
        """The same, with `forward` in the place of the module's own, to rehearse one of its parts."""


class Attachment(NamedTuple):
    """A file that belongs to a sample, such as a picture. Only the rank that keeps the run folder calls `write`."""

    suffix: str
    write: Callable[[Path], None]


Sample = Mapping[str, str | Attachment]


class Task(ABC, Generic[ConfigT, ModelT, ExamplesT]):
    """Examples, and a module that returns a summed loss. Only `examples` and `build` must be written.

    A task keeps no model: `build` may be called several times, and every other method is given the model to work on.
    """

    #: The task's settings. Without this, it may read any key of `isotrain.Config`.
    config_class: ClassVar[type[TaskConfig] | None] = None
    #: The most samples that one forward pass can take, if there is a limit.
    max_samples: int | None = None
    #: Multiplies the micro-batch size that `auto` aims for. Raise it if the task's tokens are cheap.
    micro_batch_factor = 1
    #: Whether attention meets only a few shapes. cuDNN's kernels are then used, which build a plan for each shape.
    few_attention_shapes = False
    #: The validation metric that chooses the best model, unless `eval.best_by` does.
    best_by = "val_loss"
    #: Whether that metric should be high. None goes by its name, and an unknown name counts as low.
    greater_is_better: bool | None = None
    #: A metric whose name ends in one of these should be low, or high.
    low_metric_endings: tuple[str, ...] = ("loss", "perplexity", "error", "cross_entropy")
    high_metric_endings: tuple[str, ...] = ("accuracy", "reward", "score", "margin", "f1", "precision", "recall")
    high_metric_endings += ("exact_match", "rouge1", "rouge2", "rougeL", "bleu", "chrf")
    #: The time that one validation example takes, counted in training examples. The default `eval.every` grows with it.
    evaluation_cost = 1
    #: What `generate` takes beside strings, such as `list` for a conversation.
    other_inputs: tuple[type, ...] = ()
    #: Whether `generate` takes a list of messages, and whether a string that it gets may be the name of a file.
    takes_conversations = False
    takes_files = True
    #: Whether `generate` returns text, which `eval.metrics` can judge.
    writes_text = True
    #: Whether `generate` works on the model that a config names, without a run and without having seen any data.
    generates_without_data = False
    #: Set by `eval` and `generate`: the config of the run. `self.config` is then the one that loads its export.
    trained_config: Any = None
    #: In a sequence group: whether each rank returns the sums of the whole batch, and not those of its own shard.
    returns_whole_sums = False
    #: Set by `eval` and `generate`: the keys that the user's own command line has given.
    overridden_keys: frozenset[str] = frozenset()
    #: How many steps in a row get the same draws.
    steps_per_batch = 1
    #: Whether a run without validation data still stops for `samples` ten times, and not only at its end.
    evaluates_without_validation = False
    #: False keeps `state_dict` in checkpoints, and out of the export.
    exports_state = True
    #: Set by `verify`: the results of `sample_once`, by step.
    sampled_steps: dict[int, Any] | None = None
    #: Set by `skeleton`: how much memory `build` allocates, beside empty parameters and views of mapped files.
    built_bytes = 0

    #: Set by the run: its ranks, and where the module computes. Batches are moved there.
    world = World()
    device = torch.device("cpu")
    #: Set by the run: the day on which it first started, for data that depends on the date.
    first_day = date.today().isoformat()

    def __init__(self, config: Any) -> None:
        #: A task with a `config_class` may fill in a default by replacing this with a copy, before or in `examples`.
        self.config: ConfigT = config
        if self.config_class is not None:
            self.given_config = copy.deepcopy(config)
            self.config = convert(config, self.config_class, self.describe())  # type: ignore[assignment]

    @classmethod
    def describe(cls) -> str:
        """What messages call the task."""
        return f"the task {cls.__name__}"

    @cached_property
    def hub(self) -> Hub:
        """Finds models by name. The run records the commit of each, and a resumed run gets the same ones."""
        return self.__hub

    @property
    def hub_commits(self) -> dict[str, str]:
        """What `hub` has found so far."""
        return self.__hub.commits

    @cached_property
    def __hub(self) -> Hub:  # private, so that a subclass may have an attribute `hub` of its own
        return Hub(self.config.model.commits if isinstance(getattr(self, "config", None), TaskConfig) else {})

    # Data

    @abstractmethod
    def examples(self, split: Split) -> ExamplesT | None:
        """The data of a split, or None if there is none. Called before `build`."""

    def lists_examples_together(self) -> bool:
        """If true, all ranks call `examples` at once, and may share its work through `world`. Or rank 0 is first."""
        return False

    def step_examples(self, model: ModelT, examples: ExamplesT, draws: Sequence[Draw], step: int) -> Examples | None:
        """Examples for this step to train on in the place of `draws`, such as replies that the model has just sampled.

        It runs without gradients. Every rank calls it with the same draws, and must return the same examples.
        """
        return None

    def sample_once(self, step: int, sample: Callable[[], T]) -> T:
        """The result of `sample`, which has to be picklable. Under `verify`, every layout gets that of the first, so
        that gradients are compared on the same replies even if rounding would have tipped a token."""
        if self.sampled_steps is None:
            return sample()
        if step not in self.sampled_steps:
            self.sampled_steps[step] = sample()
        return self.sampled_steps[step]

    def generation_bytes(self, model: ModelT, micro_batch_tokens: int, ranks: int, dtype: torch.dtype) -> int:
        """For the memory forecast: what one rank holds beside the model while `step_examples` generates."""
        return 0

    def largest_step_examples(self, examples: ExamplesT) -> Examples | None:
        """For the memory forecast: made-up examples, as many and as long as `step_examples` can return for one step."""
        return None

    def preview(self, examples: ExamplesT, split: Split, count: int) -> Iterable[RenderableType]:
        """For `isotrain preview`: the first `count` examples, as the model will see them."""
        examples.prepare()
        for index in range(min(count, len(examples))):
            yield printable(f"\nExample {index + 1}: {examples.batch([Draw(index, key=0)])!r}")

    def notes(self) -> dict[str, Any]:
        """What the task has learnt from its data, as JSON, so that a trained model can be used without the data."""
        return {}

    def restore_notes(self, notes: Mapping[str, Any]) -> None:
        """Take a run's `notes` in the place of reading the training data."""

    def resume_notes(self, notes: Mapping[str, Any]) -> None:
        """See the `notes` of the checkpoint that is resumed or started from: after `examples`, and before `build`."""

    # The model

    @abstractmethod
    def build(self) -> ModelT:
        """A new module to train, on the CPU. Its `forward(batch)` returns sums over the batch, never means.

        The sum under "loss" is divided by the weight of the whole step and minimised. The others are logged.
        Parameters may be on the meta device; `initialize` then gives them their values.
        """

    def skeleton(self) -> ModelT:
        """The module of `build` with its parameters on the meta device, for the memory forecast, which takes it apart.
        Called on a shallow copy of the task."""
        try:
            with shapes_only():
                model = self.build()
        except UserError:
            raise
        except Exception as error:  # it reads the weights that it makes, as `from_pretrained` does
            log.debug(f"The model can't be built without weights ({brief(error)}), so the forecast loads them.")
            model = self.build()
        in_submodels = submodel_of_parameters(model)
        self.built_bytes = sum(p.nbytes for p in model.parameters() if p not in in_submodels)
        self.built_bytes += sum(submodel.built_bytes for submodel in submodels(model).values())
        if all(parameter.is_meta for parameter in model.parameters()):
            return model
        empty = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
        return copy.deepcopy(model, memo=empty)

    def initialize(self, module: nn.Module) -> None:
        """Fill the parameters that `build` left on the meta device. Called children first, seeded by module name."""
        reset_parameters(module)

    def blocks(self, model: ModelT) -> dict[str, nn.Module]:
        """The repeated layers by name: the units that are sharded, recomputed and compiled."""
        return dict(repeated_layers(model))

    def split_sequences(self, model: ModelT, group: SequenceGroup) -> None:
        """From now on, each rank of `group` gets the same batch, and computes its own shard of the positions."""
        raise UserError(f"parallel.sequence: the task {type(self).__name__} can't split its samples; set it to 1")

    def split_weights(self, model: ModelT, axis: SplitAxis, group: RankGroup) -> Mapping[nn.Parameter, shards.Split]:
        """From now on, each rank of `group` computes with its own part of the parameters that this returns."""
        raise UserError(
            f"parallel.{axis}: {self.describe()} can't split its weights. What would work: parallel.{axis}=1"
        )

    def split_degrees(
        self, model: ModelT, axis: SplitAxis | Literal["sequence"], candidates: Sequence[int]
    ) -> list[int]:
        """For `plan`: the sizes of group, among the `candidates`, that the two methods above take and gain by."""
        splits_sequences = type(self).split_sequences is not Task.split_sequences
        return list(candidates) if axis == "sequence" and splits_sequences else [1]

    def prove(self, model: ModelT, rehearse: Rehearse, precisions: Sequence[torch.dtype]) -> dict[str, Any]:
        """Compare any fast path with the stock one, in each precision, and choose. The result joins the summary."""
        return {}

    def fall_back(self, model: ModelT) -> bool:
        """The skeleton has failed on a fast path. Take the plain one, and say if that has changed anything."""
        return False

    def samples_per_pass(self, model: ModelT) -> int | None:
        """`max_samples`, for a limit that depends on the model or on its path."""
        return self.max_samples

    def flops(self, model: ModelT, sizes: Sequence[int], weight: float) -> float:
        """The useful floating-point operations of training on samples of these sizes and this total weight."""
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        return sum(sizes) * (4 * parameter_count(model) + 2 * trained)

    # Training

    def prepare_whole_step(self, model: ModelT, examples: ExamplesT, draws: Sequence[Draw], measure: Measure) -> None:
        """For a loss that depends on other samples: give the model what holds for all of these draws, such as a count.

        Every rank calls it before a step's first pass, and before an evaluation with the draws of the whole set.
        """

    def tallies(self, model: ModelT) -> Sequence[Tally]:
        """What the module counts as it trains, such as the tokens of each expert."""
        return []

    def update_rule(self, name: str, parameter: nn.Parameter) -> UpdateRule | None:
        """The optimizer of one trained parameter. None is the one that the config names."""
        return None

    def step_metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        """What to log of a training step, from the module's sums other than the loss."""
        return {name: total / weight for name, total in sums.items()}

    def state_dict(self) -> dict[str, Any]:
        """State of the task's own that later steps depend on: tensors and JSON values, the same on every rank."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what `state_dict` returned. Tensors are on the CPU."""

    # Evaluation

    def evaluate_batch(self, model: ModelT, batch: Any) -> Sums:
        """The sums of a validation batch, for a task that measures more there than in training."""
        return model(batch)

    def evaluate_whole_set(self, model: ModelT, examples: ExamplesT, draws: Sequence[Draw]) -> dict[str, float]:
        """Write this for validation metrics that are no sums over batches. Every rank calls it with the same draws."""
        raise NotImplementedError

    def metrics(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        """Validation metrics from the sums over the whole set."""
        return {f"val_{name}": total / weight for name, total in sums.items()}

    def samples(self, model: ModelT, examples: ExamplesT) -> Sequence[Sample]:
        """What the model makes of the first `eval.samples` examples. Every rank calls it alike. A sharded model can be
        entered through `forward`, a method named `generate`, or `isotrain.call_in_root`."""
        if isinstance(getattr(self, "config", None), TaskConfig) and self.config.eval.samples:
            log.warning(f"eval.samples: {self.describe()} has no samples method for these examples.")
        return []

    def predictions(self, examples: ExamplesT) -> Attachment | None:
        """What the evaluation that has just ended made of each example, if the task keeps that."""
        return None

    # The trained model

    def exported_names(self, model: ModelT) -> list[str]:
        """The entries of the state dict that `export` needs."""
        left_out = inference_only_names(model)
        return [name for name in model.state_dict() if name not in left_out]

    def export(self, model: ModelT, weights: dict[str, Tensor], folder: Path) -> None:
        """Write the model in the form that its own ecosystem loads. `weights` are whole, on the CPU, in fp32."""
        save_weights(weights, folder / _WEIGHTS_FILE)

    def weight_files(self, model: ModelT) -> WeightFiles | None:
        """If the ranks may write the blocks of a large model into files of their own. `export` gets the rest."""
        return None

    @classmethod
    def config_for_export(cls, config: Any, folder: Path) -> Any:
        """The config with which `build` loads the model that a run with `config` has exported to `folder`."""
        return config

    def read_export(self, folder: Path) -> dict[str, Tensor] | None:
        """The exported weights that `build` doesn't load itself, by their names in the state dict.

        None if the export can't be read back. `eval` and `generate` then take the run's checkpoint.
        """
        return load_file(folder / _WEIGHTS_FILE) if type(self).export is Task.export else None

    def generate(self, model: ModelT, prompt: str, index: int) -> Any:
        """For `isotrain generate`: the answer, or the name of the file that holds it. `index` counts inputs from 0.

        Keyword-only arguments that an override adds are the options that the command accepts.
        """
        raise UserError(f"task: {self.describe()} has no generate method")

    def generate_batch(self, model: ModelT, requests: Sequence[Request]) -> list[Any]:
        """What `generate` gives for each. Write this to answer several at once."""
        answers = []
        for request in requests:
            with seeded(request.key):
                answers.append(self.generate(model, request.given, request.number, **request.options))
        return answers

    def generation_key(self, index: int) -> int:
        return derive(self.config.seed, "generate", index)

    def input_format(self) -> InputFormat:
        """How `generate --input` and `eval.metrics` read rows. By default, a row has its input under `prompt`."""
        return plain_prompts()

    def output_ids(self, text: str) -> list[int]:
        """The tokens of an answer, for `eval.metrics`."""
        return []

    def merge(self, exported: Path, folder: Path) -> None:
        """For `isotrain export --merge`: write the `exported` adapter, merged into its base, into `folder`."""
        raise UserError("--merge: the run trained no adapter, so there is nothing to merge; leave --merge out")


def exported_names(task: Task, model: nn.Module) -> list[str]:
    """A reference that is built alone is never exported."""
    return [] if isinstance(model, Submodel) and model.inference_only else task.exported_names(model)


def evaluates_whole_set(task: Task) -> bool:
    return type(task).evaluate_whole_set is not Task.evaluate_whole_set


def count_flops(task: Task, model: nn.Module, sizes: Sequence[int], weight: float) -> float:
    """The count only feeds estimates and the progress line, so a rough one will do where the task's own fails."""
    try:
        return task.flops(model, sizes, weight)
    except Exception as error:
        log.debug(f"The FLOPs are counted roughly, from the parameters: {type(error).__name__}: {brief(error)}")
        return Task.flops(task, model, sizes, weight)


def update_rules(task: Task, config: TaskConfig, model: nn.Module) -> dict[str, UpdateRule]:
    """For each trained parameter, by its name."""
    settings, rules = config.optimizer, {}
    adamw, muon = AdamW(settings.betas[0], settings.betas[1], settings.eps), Muon(settings.momentum)
    matrices = hidden_matrices(task.blocks(model).values()) if settings.name == "muon" else set()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rules[name] = task.update_rule(name, parameter) or (muon if parameter in matrices else adamw)
    if settings.name == "muon" and rules and muon not in rules.values():
        raise UserError("optimizer.name: muon updates the matrices of the model's blocks, and none of those is trained")
    return rules


def save_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    """safetensors refuses tensors that share memory, so a tied weight is copied for each further name."""
    seen: set[Tensor] = set()
    distinct = {}
    for name, tensor in weights.items():
        distinct[name] = tensor.clone() if tensor in seen else tensor
        seen.add(tensor)
    path.parent.mkdir(exist_ok=True)
    save_file(distinct, path)
