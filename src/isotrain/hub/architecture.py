"""The transformers config of the model that a run names, with the user's overrides checked and applied."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.utils import is_ninja_available, is_torch_cuda_available

from isotrain.config.parts import TransformersModel
from isotrain.errors import UserError, suggest
from isotrain.hub.export import holds_adapter, read_adapter_config
from isotrain.hub.kernels import drop_hub_kernels
from isotrain.hub.location import Hub
from isotrain.hub.network import is_nf4
from isotrain.hub.overrides import with_overrides
from isotrain.hub.towers import has_whole_class

# Formats that makers release their only checkpoint in, and that are turned into floats as they load.
_DEQUANTISED = ("mxfp4", "fp8")


def load_architecture(settings: TransformersModel, hub: Hub, key: str = "model.name") -> Any:
    """`key` is the setting that named the model, for errors."""
    stock = _stock_config(settings, hub, key)
    quantisation = dict(getattr(stock, "quantization_config", None) or {})
    if quantisation and quantisation.get("quant_method") not in _DEQUANTISED and not is_nf4(quantisation):
        raise UserError(
            f"{key}: {settings.name} is quantised in another form than NF4, fp8 or MXFP4; train its unquantised version"
        )
    architecture = (
        with_overrides(stock, settings.overrides, from_defaults=settings.type is not None)
        if settings.overrides
        else stock
    )
    drop_hub_kernels(architecture, key)
    return architecture


def load_causal_architecture(settings: TransformersModel, hub: Hub, key: str) -> Any:
    architecture = load_architecture(settings, hub, key)
    key = key if settings.type is None else "model.type"
    if settings.overrides.get("output_router_logits"):
        raise UserError("model.overrides.output_router_logits: set model.router_loss instead")
    remote = settings.trust_remote_code and "AutoModelForCausalLM" in getattr(architecture, "auto_map", {})
    is_causal = type(architecture) in MODEL_FOR_CAUSAL_LM_MAPPING or has_whole_class(architecture)
    if architecture.is_encoder_decoder or not (remote or is_causal):
        name = f"{settings.name or settings.type} ({architecture.model_type})"
        raise UserError(f"{key}: {name} is not a causal language model")
    if getattr(architecture, "is_decoder", None) is False and architecture.model_type.endswith(("bert", "berta")):
        raise UserError(
            f"{key}: {architecture.model_type} attends to later tokens; "
            "to train it as a causal language model, set model.overrides.is_decoder=true"
        )
    # Its layers fetch one as they are built, whatever `use_kernels` says.
    fetches_kernel = architecture.model_type == "rwkv" and is_torch_cuda_available() and is_ninja_available()
    if fetches_kernel and not settings.trust_remote_code:
        raise UserError(f"{key}: RWKV downloads a CUDA kernel from the hub; model.trust_remote_code=true runs it")
    return architecture


def _stock_config(settings: TransformersModel, hub: Hub, key: str) -> Any:
    if settings.type is not None:
        if settings.type not in CONFIG_MAPPING:
            raise UserError(
                f"model.type: unknown type {settings.type!r}{suggest(settings.type, CONFIG_MAPPING.keys())}"
            )
        return CONFIG_MAPPING[settings.type]()
    name = settings.name
    if name is None:
        raise UserError("model.name: required (a hub name or a folder), unless model.type makes a fresh model")
    folder = Path(name)
    if holds_adapter(folder) and not (folder / "config.json").is_file():
        base = read_adapter_config(folder).get("base_model_name_or_path")
        if key != "model.name":
            raise UserError(f"{key}: {name} is an adapter; merge it with isotrain export --merge, and name the result")
        raise UserError(f"{key}: {name} is an adapter; set it as model.lora.adapter, with model.name={base}")
    if not folder.exists() and (name.startswith(("/", ".", "~")) or name.partition("@")[0].count("/") > 1):
        raise UserError(f"{key}: no such folder: {name}")
    hint = f"; for fresh weights, write model.type={name}" if name in CONFIG_MAPPING else ""
    location = hub.locate_model(settings, key, hint)
    try:
        return AutoConfig.from_pretrained(
            location.name, revision=location.commit, trust_remote_code=settings.trust_remote_code
        )
    except Exception as error:  # the hub's errors, JSON's, and each config class's own
        if "trust_remote_code" in str(error):
            raise UserError(f"{key}: {name} brings its own code; model.trust_remote_code=true runs it") from None
        place = "the folder" if folder.exists() else "the hub's"
        raise UserError(f"{key}: can't load a model from {place} {name} ({location.explain(error)})") from None


def position_limit(architecture: Any) -> int | None:
    text = architecture.get_text_config()
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def fit_to_tokenizer(architecture: Any, tokenizer: Any, settings: TransformersModel) -> None:
    """A bare type's vocabulary and special tokens are those of some other tokenizer; take ours, unless overridden."""
    values = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    for name, value in values.items():
        if name not in settings.overrides:
            setattr(architecture.get_text_config(), name, value)
