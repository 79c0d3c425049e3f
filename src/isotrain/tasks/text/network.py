"""Builds the stock transformers model: pretrained, or with parameters on the meta device to be made fresh."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from isotrain.config import Model
from isotrain.errors import UserError, brief
from isotrain.hub import locate_model
from isotrain.tasks.stock import NO_HUB_KERNELS
from isotrain.terminal import log


def build_network(architecture: Any, settings: Model, empty: bool = False, auto: Any = AutoModelForCausalLM) -> Any:
    architecture = copy.deepcopy(architecture)
    text = architecture.get_text_config()
    options: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
    if getattr(text, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # sdpa has no soft cap
    if getattr(text, "output_router_logits", False):
        text.output_router_logits = False
    pinned = {"code_revision": locate_model(settings).commit} if _fetches_own_code(architecture, settings, auto) else {}
    try:
        with init_empty_weights(include_buffers=False):
            skeleton = auto.from_config(copy.deepcopy(architecture), dtype=torch.float32, **options, **pinned)
    except (ValueError, AssertionError, TypeError, KeyError, ZeroDivisionError) as error:
        raise UserError(f"model.overrides: {architecture.model_type} can't be built so: {brief(error)}") from None
    skeleton.tie_weights()
    return _load(auto, architecture, settings, options, skeleton) if settings.pretrained and not empty else skeleton


def _fetches_own_code(architecture: Any, settings: Model, auto: Any) -> bool:
    """Whether `from_config` will get the class from the model's repository. Only then does it take a revision."""
    reference = getattr(architecture, "auto_map", {}).get(auto.__name__)
    if not settings.trust_remote_code or reference is None or "--" in reference:  # that names another repository
        return False
    registered = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(architecture), None)
    return registered is None or registered.__module__.startswith("transformers.")


def _load(auto: Any, architecture: Any, settings: Model, options: dict[str, Any], skeleton: nn.Module) -> Any:
    """Weights keep the type that they are stored in, as views of their file, until each is put in its place."""
    architecture.dtype = None
    location = locate_model(settings)
    try:
        network, report = auto.from_pretrained(
            location.name,
            config=architecture,
            revision=location.commit,
            dtype="auto",
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are reported below, with their names
            **NO_HUB_KERNELS,
            **options,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"model.name: can't load the weights of {settings.name}: {location.explain(error)}") from None
    mismatched = [entry[0] if isinstance(entry, tuple) else entry for entry in report["mismatched_keys"]]
    for problem, names in [("lacks", report["missing_keys"]), ("has another shape for", mismatched)]:
        if names:
            advice = "check model.overrides, or set model.pretrained=false"
            raise UserError(f"model.name: {settings.name} {problem} {_some(names)}; {advice}")
    if report["unexpected_keys"]:
        log.warning(f"The model doesn't use these weights of {settings.name}: {_some(report['unexpected_keys'])}")
    # Buffers that the model computes, such as Gemma's embedding scale, were rounded to the stored type.
    stored = network.state_dict()
    for name, buffer in skeleton.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, stored[name].to(buffer.dtype) if name in stored else buffer)
    network.config.dtype = torch.float32
    return network


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def grow_vocabulary(network: Any, size: int) -> None:
    """New tokens start as the mean of the old ones, which leaves the model's predictions nearly as they were."""
    known = len(network.get_input_embeddings().weight)
    if size <= known:
        return
    layers = [layer for layer in (network.get_input_embeddings(), network.get_output_embeddings()) if layer is not None]
    for layer in layers:
        layer.float()
    network.resize_token_embeddings(size, mean_resizing=False)
    with torch.no_grad():
        for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
            for parameter in layer.parameters() if layer is not None else []:
                parameter[known:] = parameter[:known].mean(0)


def start_at_mean(network: Any, new_tokens: range, frozen: Collection[nn.Parameter]) -> None:
    """For a padded vocabulary, in which new tokens take rows that were there already."""
    layers = [layer for layer in (network.get_input_embeddings(), network.get_output_embeddings()) if layer is not None]
    for parameter in {parameter for layer in layers for parameter in layer.parameters()}.difference(frozen):
        parameter.data = parameter.data.to(torch.float32, copy=True)  # it may be a view of the model's file
        parameter.data[new_tokens.start : new_tokens.stop] = parameter.data[: new_tokens.start].mean(0)


def stop_tokens(network: Any) -> list[int]:
    listed = network.generation_config.eos_token_id
    return [] if listed is None else [listed] if isinstance(listed, int) else list(listed)


def set_stop_tokens(network: Any, trained: list[int]) -> None:
    """Make `generate` stop at the tokens that end our samples, and find out now whether the result can be saved."""
    generation = network.generation_config
    stops = list(dict.fromkeys(stop_tokens(network) + trained))
    generation.eos_token_id = stops if len(stops) > 1 else stops[0]
    if generation.pad_token_id is None or generation.pad_token_id < 0:
        generation.pad_token_id = stops[0]
    try:
        generation.validate(strict=True)
    except ValueError:
        kept = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        log.warning("transformers would refuse to save the model's generation config; only its token ids are kept")
        network.generation_config = type(generation)(**kept)
