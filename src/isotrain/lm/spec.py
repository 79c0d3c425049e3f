"""A causal language model before it is built: its architecture, tokenizer and adapter settings, checked."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from typing_extensions import TypeVar

from isotrain.config.parts import TransformersModel
from isotrain.errors import UserError
from isotrain.hub.architecture import fit_to_tokenizer, load_causal_architecture, position_limit
from isotrain.hub.companions import read_processor_chat_template, update_added_tokens
from isotrain.hub.export import BASE, Exporter, under
from isotrain.hub.location import Hub, Location
from isotrain.hub.network import build_network, is_nf4
from isotrain.hub.towers import auto_class_for, detach_towers, find_towers, has_whole_class
from isotrain.lm.model import CausalLM
from isotrain.lm.network import PackedNetwork
from isotrain.lm.tokenizer import load_tokenizer, tokenizer_source, try_tokenizer
from isotrain.lm.vocabulary import grow_vocabulary, set_stop_tokens, start_at_mean, stop_tokens
from isotrain.terminal import log
from isotrain.weights.empty import shapes_only, wants_shapes_only
from isotrain.weights.fresh import initialize_empty
from isotrain.weights.patterns import name_matches
from isotrain.weights.units import repeated_layers, split_into_units

NetworkT = TypeVar("NetworkT", bound=PackedNetwork)
CausalT = TypeVar("CausalT", bound=CausalLM, default=CausalLM)

_DEFAULT_MAX_LENGTH = 1024
_BUILD_VERSION = 3


class CausalLMSpec:
    """Making one loads the model's config and tokenizer, but no weights. It builds any number of models."""

    def __init__(
        self,
        settings: TransformersModel,
        hub: Hub,
        seed: int,
        new_tokens: Sequence[str] = (),
        router_loss: bool = False,
        needs_tokenizer: bool = True,
    ) -> None:
        self._hub, self._seed, self._new_tokens = hub, seed, list(new_tokens)
        if settings.lora is not None:
            from isotrain.hub.lora import knows_more_tokens, resolve_lora, uses_dora  # PEFT takes seconds to import

            settings = settings.replace(lora=resolve_lora(settings.lora, hub))
        self.architecture = load_causal_architecture(settings, hub, "model.name")
        is_stored_in_nf4 = settings.pretrained and is_nf4(getattr(self.architecture, "quantization_config", None))
        if is_stored_in_nf4 and settings.lora is not None:
            settings = settings.replace(quantize="nf4")
        if settings.quantize is not None and settings.lora is not None and uses_dora(settings.lora, hub):
            raise UserError("model.lora: isotrain has no DoRA on a quantised base; use a base in 16 or 32 bits")
        #: With the adapter's settings filled in.
        self.settings = settings
        self.tokenizer = load_tokenizer(settings, hub, needs_tokenizer)
        old_tokens = len(self.tokenizer)
        if new_tokens:
            self.tokenizer.add_tokens(self._new_tokens, special_tokens=True)
        self._added_ids = range(old_tokens, len(self.tokenizer))
        if settings.type is not None:
            fit_to_tokenizer(self.architecture, self.tokenizer, settings)
        text = self.architecture.get_text_config()
        self._stored_vocabulary: int = text.vocab_size
        may_grow = bool(new_tokens)
        if not may_grow and settings.lora is not None and len(self.tokenizer) > text.vocab_size:
            may_grow = knows_more_tokens(settings.lora, text.vocab_size, hub)
        self.vocabulary: int = max(text.vocab_size, len(self.tokenizer)) if may_grow else text.vocab_size
        self.position_limit = position_limit(self.architecture)
        self._router_loss = _router_loss_coefficient(text, router_loss)
        # Version 1 built a multimodal model through the causal class, and let PEFT adapt its towers and routers.
        # Before version 3, the router's loss was that of each micro-batch.
        self._build_version = _BUILD_VERSION

    def notes(self) -> dict[str, Any]:
        return {"build_version": self._build_version}

    def restore_notes(self, notes: Mapping[str, Any]) -> None:
        """Build the model as the run that wrote these notes did, so that its weights have the same names."""
        self._build_version = notes.get("build_version", 1)
        if self._router_loss and self._build_version < 3:
            log.warning(
                "model.router_loss: the load-balancing loss is now computed over the whole step. "
                "The isotrain that started this run computed it for each micro-batch."
            )

    def processor_chat_template(self) -> str | None:
        """Some multimodal checkpoints have their template only among the processor's files."""
        if self.settings.name is None or not has_whole_class(self.architecture):
            return None
        return read_processor_chat_template(self._hub.locate_model(self.settings))

    def check_length(self, key: str, length: int) -> None:
        if self.position_limit is not None and length > self.position_limit:
            raise UserError(f"{key}: {length} is more than the model's {self.position_limit} positions")

    def max_length(self, asked: int | None) -> int:
        """`data.max_length`, checked, or its default."""
        if asked is None:
            return min(self.position_limit or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)
        self.check_length("data.max_length", asked)
        return asked

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def build(self, chat_stops: Sequence[int] = (), model_class: type[CausalT] = CausalLM) -> CausalT:  # type: ignore[assignment]
        """`chat_stops` are the tokens with which a chat template ends a reply, and then a tool call."""
        model = self._build(partial(model_class, router_loss=self._router_loss), chat_stops[0] if chat_stops else None)
        set_stop_tokens(model.network, list(chat_stops) or [self.tokenizer.eos_token_id])
        return model

    def _build(self, wrap: Callable[[Any, Any], NetworkT], learnt_stop: int | None) -> NetworkT:
        settings, network, peft_model = self.settings, self._base_network(), None
        built_bytes = self._built_bytes(network)
        towers = find_towers(network) if self._sets_towers_aside else {}
        frozen = self._frozen_parts(towers)
        for part in frozen.values():
            part.requires_grad_(False)
        if settings.lora is not None:
            from isotrain.hub.lora import add_adapter

            trained = set(self.tokenizer.convert_tokens_to_ids(self._new_tokens))
            # A base model that never stopped at this token may be unable to, with its output layer frozen.
            if not settings.lora.adapter and learnt_stop is not None and learnt_stop not in stop_tokens(network):
                trained.add(learnt_stop)
            peft_model = add_adapter(
                network,
                settings.lora,
                self._hub,
                self._seed,
                sorted(trained),
                self._adapter_task_type(network, has_towers=bool(towers)),
                towers=frozen,
                targets_as_given=self._build_version == 1,
            )
        self._start_spare_rows_at_mean(network)
        tower_weights = self._set_aside(network, towers)
        if settings.pretrained and settings.lora is None and _has_prediction_head(self.architecture):
            log.info("transformers doesn't load the multi-token prediction head, so the export won't have it.")
        model = wrap(network, peft_model)
        model.exporter.tower_weights = tower_weights
        model.pretrained, model.built_bytes = settings.pretrained, built_bytes
        return model

    def _frozen_parts(self, towers: dict[str, nn.Module]) -> dict[str, nn.Module]:
        return towers

    def _set_aside(self, network: Any, towers: dict[str, nn.Module]) -> dict[str, Tensor]:
        """Returns the weights that it has taken out of the network."""
        if towers:
            log.info(f"Training on text doesn't use {', '.join(towers)}, so they are frozen and exported unchanged.")
        # Fresh towers stay, since they have to be initialised.
        return detach_towers(network, towers) if self.settings.pretrained else {}

    def _adapter_task_type(self, network: Any, has_towers: bool) -> str | None:
        # Without a task, PEFT notes the model's class. With one, it would load the adapter into the causal class.
        is_causal_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(network.config), None) is type(network)
        return None if has_towers and not is_causal_class else "CAUSAL_LM"

    @property
    def _sets_towers_aside(self) -> bool:
        return self._build_version > 1 and self._adapter_fits_whole_model

    @cached_property
    def _adapter_fits_whole_model(self) -> bool:
        """False for an adapter to go on with that was trained on the text-only class, or that adapts a tower."""
        adapter = self.settings.lora.adapter if self.settings.lora else None
        if adapter is None or not has_whole_class(self.architecture):
            return True
        from isotrain.hub.lora import adapted_layers

        with shapes_only():
            auto_class = auto_class_for(self.architecture, text_only=False)
            network = build_network(auto_class, self.architecture, self.settings, self._hub, "model.name")
        detach_towers(network, find_towers(network))
        leaves = tuple(f"{name}." for name, module in network.named_modules() if list(module.parameters(recurse=False)))
        return all(name.startswith(leaves) for name in adapted_layers(adapter, self._hub))

    def _stock_network(self, architecture: Any) -> Any:
        auto_class = auto_class_for(architecture, text_only=not self._sets_towers_aside)
        return build_network(auto_class, architecture, self.settings, self._hub, "model.name")

    def _base_network(self) -> Any:
        settings, architecture = self.settings, copy.deepcopy(self.architecture)
        if not settings.pretrained or wants_shapes_only():
            architecture.get_text_config().vocab_size = self.vocabulary
        network = self._stock_network(architecture)
        if not settings.pretrained and settings.lora is not None and not wants_shapes_only():
            # PEFT needs real weights to adapt. They are seeded by the names that they have in a `CausalLM`.
            named = nn.ModuleDict({"network": network})
            for unit in split_into_units(named, dict(repeated_layers(named))):
                initialize_empty(unit, network._init_weights, self._seed)
        grow_vocabulary(network, self.vocabulary)
        return network

    def _built_bytes(self, network: Any) -> int:
        settings = self.settings
        if not settings.pretrained and settings.lora is not None:
            return 4 * network.num_parameters()
        embedding_bytes = 4 * network.get_input_embeddings().weight.numel()
        if self._stored_vocabulary < self.vocabulary:  # the old table, the new one, and a copy
            return 3 * embedding_bytes
        return embedding_bytes if self._new_tokens or settings.lora is not None else 0  # a copy in fp32

    def _start_spare_rows_at_mean(self, network: Any) -> None:
        """In a padded vocabulary, new tokens take rows that were there already."""
        settings, added = self.settings, self._added_ids
        if not added or added.start >= self._stored_vocabulary or not settings.pretrained or wants_shapes_only():
            return
        if settings.lora is None:
            named = network.named_parameters("network", remove_duplicate=False)
            frozen = {p for name, p in named if any(name_matches(name, pattern) for pattern in settings.freeze)}
            start_at_mean(network, added, frozen)
        elif not settings.lora.adapter:
            from isotrain.hub.lora import start_trained_tokens_at_mean

            start_trained_tokens_at_mean(network, added)

    def build_frozen(
        self, name: str, revision: str | None, key: str, longest: int, model_class: type[CausalT]
    ) -> CausalT:
        """Another pretrained model, for inference only, that reads this one's tokens in samples up to `longest`."""
        shared = {"trust_remote_code": self.settings.trust_remote_code, "quantize": self.settings.quantize}
        settings = TransformersModel(name=name, revision=revision).replace(**shared)
        architecture = load_causal_architecture(settings, self._hub, key)
        tokenizer = try_tokenizer(self._hub.locate_model(settings, key), settings.trust_remote_code)
        has_own_tokenizer = not isinstance(tokenizer, str)
        if not has_own_tokenizer:
            log.warning(f"{key}: {name} has no tokenizer to compare, so it is taken to have the trained model's.")
        if has_own_tokenizer and not self.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items():
            hint = "; it also needs the tokens of model.new_tokens" if self._new_tokens else ""
            raise UserError(f"{key}: {name} has another tokenizer than the model that is trained{hint}")
        if architecture.get_text_config().vocab_size < min(len(self.tokenizer), self.vocabulary):
            raise UserError(f"{key}: {name} has a smaller vocabulary than the model that is trained")
        limit = position_limit(architecture)
        if limit is not None and limit < longest:
            raise UserError(f"{key}: {name} has {limit} positions, and a sample has {longest}; lower data.max_length")
        network = build_network(auto_class_for(architecture, text_only=False), architecture, settings, self._hub, key)
        detach_towers(network, find_towers(network))
        model = model_class(network)
        model.inference_only = True
        return model.requires_grad_(False).eval()

    def export(self, model: PackedNetwork, weights: Mapping[str, Tensor], folder: Path, final_folder: Path) -> None:
        """`weights` are named as in `model`. The files in `folder` will be moved to `final_folder`."""
        settings = self.settings
        base = self._hub.locate_model(settings) if settings.pretrained else Location(str(final_folder / BASE))
        model.exporter.write(under("network.", weights), folder, base)
        if settings.lora is not None and not settings.pretrained:  # nobody else has this base
            network = self._base_network()
            Exporter(network).write(network.state_dict(), folder / BASE)
        self.write_companions(model.exporter, folder)

    def write_companions(self, exporter: Exporter, folder: Path) -> None:
        base = None if self.settings.name is None else self._hub.locate_model(self.settings)
        source = tokenizer_source(self.settings)
        vocabulary = None if source is None else self._hub.locate(source[1], source[0])
        exporter.write_companions(self.tokenizer, folder, base, vocabulary)
        if self._new_tokens:
            update_added_tokens(self.tokenizer, folder)


def _has_prediction_head(architecture: Any) -> bool:
    text = architecture.get_text_config()
    return any(getattr(text, name, 0) for name in ("mtp_num_hidden_layers", "num_nextn_predict_layers"))


def _router_loss_coefficient(text_config: Any, asked: bool) -> float | None:
    coefficient = getattr(text_config, "router_aux_loss_coef", None)
    if asked and not coefficient:
        raise UserError("model.router_loss: the model has no router_aux_loss_coef above 0")
    if asked:
        log.info("The router's balancing loss is on. Each step runs once more, without gradients, to count its tokens.")
        return coefficient
    if coefficient is not None:
        log.info("The router's balancing loss is off; model.router_loss adds it, for one more forward pass a step.")
    return None
