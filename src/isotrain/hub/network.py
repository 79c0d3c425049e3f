"""Builds a model of transformers: from its files, with empty weights, or as shapes alone."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.quantizers.quantizers_utils import should_convert_module

from isotrain.config.parts import TransformersModel
from isotrain.errors import UserError, brief
from isotrain.hub.deferred_loading import load_deferred
from isotrain.hub.loading import explaining_load_errors, load_pretrained, warn_of_unused
from isotrain.hub.location import Hub
from isotrain.terminal import log
from isotrain.weights.empty import empty_parameters, wants_shapes_only
from isotrain.weights.quantized import keep_floats


def build_network(
    auto_class: Any, architecture: Any, settings: TransformersModel, hub: Hub, key: str, new_head: str | None = None
) -> Any:
    """A stock model of transformers. Fresh weights are empty. Pretrained ones are views of their files, in the type
    that they are stored in, until the engine puts each in its place.

    `new_head` names a weight that starts as zeros, in the place of the stored output layer.
    """
    architecture = copy.deepcopy(architecture)
    text, quantisation = architecture.get_text_config(), vars(architecture).pop("quantization_config", None)
    options: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
    if getattr(text, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # sdpa has no soft cap
    if getattr(text, "output_router_logits", False):
        text.output_router_logits = False
    pinned = {}
    if _fetches_own_code(auto_class, architecture, settings):
        pinned["code_revision"] = hub.locate_model(settings, key).commit
    try:
        with empty_parameters():
            skeleton = auto_class.from_config(copy.deepcopy(architecture), dtype=torch.float32, **options, **pinned)
    except (ValueError, AssertionError, TypeError, KeyError, ZeroDivisionError) as error:
        raise UserError(f"model.overrides: {architecture.model_type} fails with these: {brief(error)}") from None
    skeleton.tie_weights()
    if not settings.pretrained or wants_shapes_only():
        return _keep_unquantised_layers(skeleton, quantisation)

    architecture.dtype = None
    if quantisation and not (is_nf4(quantisation) and settings.quantize):
        kind = "NF4" if is_nf4(quantisation) else quantisation["quant_method"]
        log.info(f"{key}: the weights are stored in {kind}, and are loaded as floats.")
    location = hub.locate_model(settings, key)
    advice = "; check model.overrides, or set model.pretrained=false" if key == "model.name" else ""
    options |= {"config": architecture, "dtype": "auto"}

    def load(model_class: Any, **changes: Any) -> tuple[Any, Mapping[str, Any]]:
        return load_pretrained(model_class, location, key, [new_head] if new_head else [], advice, **options | changes)

    def load_state(state: dict[str, Tensor], dtype: torch.dtype) -> tuple[Any, Mapping[str, Any]]:
        return load(type(skeleton), config=copy.deepcopy(skeleton.config), state_dict=state, dtype=dtype)

    with explaining_load_errors(location, key):
        loaded = load_deferred(skeleton, location, quantisation, load_state)
    if loaded is None and quantisation:
        if is_nf4(quantisation):
            raise UserError(
                f"{key}: {location.name} has no NF4 weights in safetensors files, though its config says so"
            )
        architecture.quantization_config = dict(quantisation) | {"dequantize": True}
    network, report = loaded or load(auto_class)
    unused = set(report["unexpected_keys"])
    if new_head in report["missing_keys"]:
        network.get_parameter(new_head).data.zero_()
        unused = {name for name in unused if not re.search(r"\b(lm_head|embed_out)\.", name)}
    warn_of_unused(f"{key}: {location.name}", unused)
    _restore_buffers(network, skeleton)
    network.config.dtype = torch.float32
    vars(network.config).pop("quantization_config", None)
    return _keep_unquantised_layers(network, quantisation)


def is_nf4(quantisation: Mapping[str, Any] | None) -> bool:
    """Of a config's `quantization_config`."""
    if not quantisation or quantisation.get("quant_method") != "bitsandbytes":
        return False
    return bool(quantisation.get("load_in_4bit")) and quantisation.get("bnb_4bit_quant_type") == "nf4"


def _keep_unquantised_layers(network: Any, quantisation: Mapping[str, Any] | None) -> Any:
    """Those that the maker of an NF4 checkpoint has left as floats stay so."""
    skipped = quantisation.get("llm_int8_skip_modules") if quantisation and is_nf4(quantisation) else None
    for name, module in network.named_modules() if skipped else []:
        if not should_convert_module(name, skipped):
            keep_floats(module)
    return network


def _fetches_own_code(auto_class: Any, architecture: Any, settings: TransformersModel) -> bool:
    """Whether `from_config` will get the class from the model's repository. Only then does it take a revision."""
    reference = getattr(architecture, "auto_map", {}).get(auto_class.__name__)
    if not settings.trust_remote_code or reference is None or "--" in reference:  # that names another repository
        return False
    registered = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(architecture), None)
    return registered is None or registered.__module__.startswith("transformers.")


def _restore_buffers(network: Any, skeleton: Any) -> None:
    """Buffers that the model computes, such as Gemma's embedding scale, were rounded to the stored type."""
    stored = network.state_dict()
    for name, buffer in skeleton.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, stored[name].to(buffer.dtype) if name in stored else buffer)
