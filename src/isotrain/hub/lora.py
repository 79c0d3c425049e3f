"""LoRA through PEFT: a new adapter, or one to go on with."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, load_peft_weights
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from safetensors import SafetensorError

from isotrain.config.parts import Lora
from isotrain.errors import UserError, brief, suggest
from isotrain.hub.export import holds_adapter, read_adapter_config
from isotrain.hub.location import Hub, Location
from isotrain.hub.lora_targets import describe_adapted, peft_targets
from isotrain.hub_errors import hub_problem
from isotrain.randomness.keys import derive, seeded
from isotrain.terminal import log

_DEFAULT_RANK = 8
_KEY = "model.lora.adapter"


#: The settings that only models of transformers take.
VARIANTS = ("use_dora", "use_rslora", "modules_to_save")


def resolve_lora(settings: Lora, hub: Hub) -> Lora:
    """Every setting filled in, from the defaults or from the adapter, which a given setting must not contradict."""
    if settings.adapter is None:
        rank = settings.rank or _DEFAULT_RANK
        return settings.replace(rank=rank, alpha=float(settings.alpha or 2 * rank), dropout=settings.dropout or 0.0)
    stored = _stored_config(hub.locate(settings.adapter, _KEY))
    for key in VARIANTS:  # the adapter's own config decides these
        given, own = getattr(settings, key), getattr(stored, key)
        # Of a tied pair, PEFT stores only the embedding's name.
        has_other_names = isinstance(given, list) and not set(given) <= set(own or [])
        if given and (not own or (has_other_names and not stored.ensure_weight_tying)):
            raise UserError(f"model.lora.{key}: {given}, but the adapter has {own}; leave the key out")
    targets = None if isinstance(stored.target_modules, str) else sorted(stored.target_modules or []) or None
    return with_stored_settings(
        settings, Lora(rank=stored.r, alpha=stored.lora_alpha, dropout=stored.lora_dropout, targets=targets)
    )


def with_stored_settings(settings: Lora, stored: Lora) -> Lora:
    """The settings of an adapter that is continued. A given one must not contradict them, except for dropout."""
    for key in ("rank", "alpha", "targets"):
        given, own = getattr(settings, key), getattr(stored, key)
        if given is not None and (sorted(given) if key == "targets" else given) != own:
            raise UserError(f"model.lora.{key}: {given}, but the adapter has {own}; leave the key out")
    dropout = stored.dropout if settings.dropout is None else settings.dropout
    return stored.replace(dropout=dropout, adapter=settings.adapter)


def _stored_config(adapter: Location) -> Any:
    try:
        stored = PeftConfig.from_pretrained(adapter.name, revision=adapter.commit)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"model.lora.adapter: can't load {adapter.name}: {adapter.explain(error)}") from None
    if not isinstance(stored, LoraConfig) or getattr(stored, "alora_invocation_tokens", None):
        raise UserError(f"model.lora.adapter: {adapter.name} is not an ordinary LoRA adapter")
    return stored


def uses_dora(settings: Lora, hub: Hub) -> bool:
    return (
        settings.use_dora if settings.adapter is None else _stored_config(hub.locate(settings.adapter, _KEY)).use_dora
    )


def knows_more_tokens(settings: Lora, vocabulary: int, hub: Hub) -> bool:
    """Whether an adapter to go on with was trained on a grown vocabulary. A longer tokenizer alone doesn't say so."""
    if settings.adapter is None or not holds_adapter(Path(settings.adapter)):
        return False
    stored = read_adapter_config(Path(settings.adapter))
    trained = stored.get("trainable_token_indices") or []
    if not trained and not stored.get("modules_to_save"):
        return False
    tokens = [token for each in trained.values() for token in each] if isinstance(trained, dict) else trained
    rows = [len(weight) for weight in _stored_weights(settings.adapter, hub).values() if weight.ndim == 2]
    return any(token >= vocabulary for token in tokens) or any(count > vocabulary for count in rows)


def check_has_score_head(adapter: str, hub: Hub) -> None:
    if _stored_config(hub.locate(adapter, _KEY)).task_type != "SEQ_CLS":
        raise UserError(
            f"{_KEY}: {adapter} is a language model's adapter, and has no head that scores. Merge it with "
            "isotrain export --merge, and set model.name to the result"
        )


def adapted_layers(adapter: str, hub: Hub) -> list[str]:
    """The names that a stored adapter's weights have in its base model."""
    return [name.removeprefix("base_model.model.") for name in _stored_weights(adapter, hub)]


def _stored_weights(adapter: str, hub: Hub) -> dict[str, torch.Tensor]:
    location = hub.locate(adapter, _KEY)
    try:
        return load_peft_weights(location.name, device="cpu", revision=location.commit)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"{_KEY}: can't load {adapter}: {location.explain(error)}") from None


def add_adapter(
    network: Any,
    settings: Lora,
    hub: Hub,
    seed: int,
    trained_tokens: Sequence[int] = (),
    task_type: str | None = None,
    excluded: str | None = None,
    towers: Collection[str] = (),
    targets_as_given: bool = False,
) -> Any:
    """Put LoRA layers into `network`, and return PEFT's model around it.

    The rows of `trained_tokens` in the embedding and the output layer train too. `excluded` is a regular expression,
    and `towers` are modules that get no adapters. With `targets_as_given`, PEFT alone decides what the targets mean.
    """
    if settings.adapter is not None:
        adapter = hub.locate(settings.adapter, _KEY)
        if next(network.parameters()).is_meta:  # for the forecast
            return get_peft_model(network, replace(_stored_config(adapter), inference_mode=False))
        return _continue_adapter(network, adapter, settings, trained_tokens)
    names = {module: name for name, module in network.named_modules()}
    targets = {"target_modules": settings.targets or "all-linear"}
    if not targets_as_given:
        targets = peft_targets(network, settings, towers)
    if settings.use_dora and targets.get("target_parameters"):
        raise UserError("model.lora.use_dora: PEFT has no DoRA for experts; name other layers in model.lora.targets")
    in_full = _modules_trained_in_full(network, settings.modules_to_save)
    tokens = None
    if trained_tokens:
        embedding, head = network.get_input_embeddings().float(), network.get_output_embeddings()
        tokens = {names[embedding]: list(trained_tokens)}
        if head is not None and head.float().weight is not embedding.weight:  # PEFT follows a tie itself
            tokens[names[head]] = list(trained_tokens)
        tokens = {name: ids for name, ids in tokens.items() if network.get_submodule(name) not in in_full} or None
    ties_in_full = _has_tied_head(network) and network.get_input_embeddings() in in_full if in_full else False
    assert settings.alpha is not None
    config = LoraConfig(
        task_type=task_type,
        r=settings.rank,
        lora_alpha=int(settings.alpha) if settings.alpha == int(settings.alpha) else settings.alpha,
        lora_dropout=settings.dropout,
        trainable_token_indices=tokens,
        use_dora=settings.use_dora,
        use_rslora=settings.use_rslora,
        modules_to_save=list(settings.modules_to_save) or None,
        ensure_weight_tying=ties_in_full,
        **({"exclude_modules": excluded} | targets),
    )
    try:
        adapted = get_peft_model(network, config)
    except (ValueError, TypeError) as error:
        raise UserError(f"model.lora.targets: {brief(error)}") from None
    _cast_trained_to_fp32(adapted)
    _avoid_copies(adapted)
    for name, module in network.named_modules():
        if isinstance(module, LoraLayer):
            with seeded(derive(seed, "weights", name)):
                module.reset_lora_parameters("default", True)
            if settings.use_dora:
                _measure_magnitude(module)
    log.info(f"LoRA adapts {describe_adapted(network)}")
    return adapted


def _has_tied_head(network: Any) -> bool:
    head = network.get_output_embeddings()
    return head is not None and head.weight is network.get_input_embeddings().weight


def _modules_trained_in_full(network: Any, endings: Sequence[str]) -> set[torch.nn.Module]:
    """PEFT would pass over a name that matches nothing. One half of a tied pair brings the other along."""
    modules, found = dict(network.named_modules()), set[torch.nn.Module]()
    for ending in endings:
        matches = {module for name, module in modules.items() if name.endswith(ending)}
        if not matches:
            hint = suggest(ending, {name.rpartition(".")[2] for name in modules})
            raise UserError(f"model.lora.modules_to_save: the model has no module {ending!r}{hint}")
        found |= matches
    if found and _has_tied_head(network):
        tied = {network.get_input_embeddings(), network.get_output_embeddings()}
        found |= tied if found & tied else set()
    return found


def _measure_magnitude(layer: Any) -> None:
    """PEFT measures it in the type that the base is stored in. In 16 bits, DoRA wouldn't start as the base model."""
    weight = layer.get_base_layer().weight
    if weight.ndim == 2 and not weight.is_meta and "default" in layer.lora_A:
        lengths = weight.detach().float().norm(dim=0 if getattr(layer, "fan_in_fan_out", False) else 1)
        layer.lora_magnitude_vector["default"].weight.data.copy_(lengths)


def start_trained_tokens_at_mean(network: Any, new_tokens: range) -> None:
    """For a padded vocabulary. The adapter's rows take the place of the base's, which stay as they are."""
    for layer in network.modules():
        if isinstance(layer, TrainableTokensLayer) and "default" in layer.trainable_tokens_delta:
            rows = [row for row, token in enumerate(layer.token_indices["default"]) if token in new_tokens]
            mean = layer.base_layer.weight.data[: new_tokens.start].mean(0)
            layer.trainable_tokens_delta["default"].data[rows] = mean


def _cast_trained_to_fp32(adapted: Any) -> None:
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def _avoid_copies(adapted: Any) -> None:
    for module in adapted.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # PEFT would copy each input to fp32, and autocast back again
        elif isinstance(module, TrainableTokensLayer):
            module.get_merged_weights = partial(_with_trained_tokens, module)


def _with_trained_tokens(layer: Any, adapters: list[str]) -> torch.Tensor:
    """As PEFT's method, which copies the tokens' numbers to the GPU in a way that waits for it."""
    weight = layer.base_layer.weight
    for name in adapters:
        if name in layer.trainable_tokens_delta:
            tokens = torch.tensor(layer.token_indices[name]).to(weight.device, non_blocking=True)
            weight = weight.index_copy(0, tokens, layer.trainable_tokens_delta[name].to(weight))
    return weight


def _continue_adapter(network: Any, adapter: Location, settings: Lora, trained_tokens: Sequence[int]) -> Any:
    config = _stored_config(adapter)
    config.lora_dropout = settings.dropout
    if trained_tokens and not (config.trainable_token_indices or config.modules_to_save):
        raise UserError("model.new_tokens: the adapter trains no embeddings; merge it and start a new one")
    # PEFT would read the file onto GPU 0, and so open a context there from every rank.
    options = {"revision": adapter.commit, "is_trainable": True, "torch_device": "cpu"}
    try:
        adapted = PeftModel.from_pretrained(network, adapter.name, config=config, **options)
        _cast_trained_to_fp32(adapted)
        _avoid_copies(adapted)
        # Load the weights again: a 16-bit base may have rounded them, and `from_pretrained` reports no missing ones.
        report = adapted.load_adapter(adapter.name, "default", **options)
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
        if (problem := hub_problem(error)) is not None:
            raise UserError(f"model.lora.adapter: can't load {settings.adapter}: {problem}") from None
        raise UserError(f"model.lora.adapter: {settings.adapter} doesn't fit the model: {brief(error)}") from None
    if wrong := [*report.missing_keys, *report.unexpected_keys]:
        raise UserError(f"model.lora.adapter: {settings.adapter} and the model disagree about {wrong[0]}")
    return adapted
