"""The one loader of pretrained weights. A weight that is missing or has another shape is an error."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.quantizers.quantizers_utils import should_convert_module

from isotrain.config.parts import TransformersModel
from isotrain.errors import UserError, brief
from isotrain.hub.deferred_loading import load_deferred
from isotrain.hub.kernels import NO_HUB_KERNELS
from isotrain.hub.location import Hub, Location
from isotrain.terminal import log
from isotrain.weights.empty import empty_parameters, wants_shapes_only
from isotrain.weights.quantized import keep_floats


@contextmanager
def explaining_load_errors(location: Location, key: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
        raise UserError(f"{key}: can't load the weights of {location.name}: {location.explain(error)}") from None


def load_pretrained(
    model_class: Any, location: Location, key: str, may_lack: Collection[str] = (), advice: str = "", **options: Any
) -> tuple[Any, Mapping[str, Any]]:
    """`from_pretrained` of a class of transformers or diffusers: the model, and the library's report on its weights.

    `key` is the setting that named the model. `may_lack` names weights that the caller initialises itself.
    """
    if not model_class.__module__.startswith("diffusers."):
        # Mismatched shapes are reported below, with their names.
        options = {"trust_remote_code": False, "ignore_mismatched_sizes": True, **NO_HUB_KERNELS, **options}
    with explaining_load_errors(location, key):
        name = None if "state_dict" in options else location.name
        network, report = model_class.from_pretrained(
            name, revision=location.commit, output_loading_info=True, **options
        )
    missing = set(report["missing_keys"]).difference(may_lack)
    mismatched = [entry[0] if isinstance(entry, tuple) else entry for entry in report["mismatched_keys"]]
    _refuse(f"{key}: {location.name}", missing, mismatched, advice)
    return network, report


def check_weights(
    wanted: Mapping[str, Tensor], stored: Mapping[str, Tensor], source: str, advice: str = "", exact: bool = False
) -> None:
    """For weights that are read from a file directly. `source` starts the message, as in "KEY: FILE".

    A stored weight that isn't wanted is a warning, or with `exact` an error.
    """
    mismatched = [name for name in wanted.keys() & stored.keys() if wanted[name].shape != stored[name].shape]
    shapes = [f"{name} ({list(stored[name].shape)}, not {list(wanted[name].shape)})" for name in mismatched]
    _refuse(source, wanted.keys() - stored.keys(), shapes, advice)
    unused = stored.keys() - wanted.keys()
    if unused and exact:
        raise UserError(f"{source} has {_some(unused)}, which the model lacks{advice}")
    _warn_of_unused(source, unused)


def _refuse(source: str, missing: Collection[str], mismatched: Collection[str], advice: str) -> None:
    for problem, names in [("lacks", missing), ("has another shape for", mismatched)]:
        if names:
            raise UserError(f"{source} {problem} {_some(names)}{advice}")


def _warn_of_unused(source: str, names: Collection[str]) -> None:
    if names:
        log.warning(f"{source}: the model doesn't use these weights: {_some(names)}")


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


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
    _warn_of_unused(f"{key}: {location.name}", unused)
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
