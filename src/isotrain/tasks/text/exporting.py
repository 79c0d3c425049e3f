"""Writes a model in the forms that stock transformers and PEFT load, and finds it there again."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.config import Config, Lora, Model
from isotrain.hub import Location, locate_model
from isotrain.tasks.notes import read_notes

# An adapter for a model with fresh weights carries that model in this subfolder.
BASE = "base"
_ADAPTER_CONFIG = "adapter_config.json"


def write_model(network: Any, weights: dict[str, Tensor], folder: Path) -> None:
    network.save_pretrained(folder, state_dict=dict(weights), max_shard_size="5GB")
    # save_pretrained notes the type of the first live parameter, which may be a frozen one in 16 bits.
    network.config.dtype = torch.float32
    network.config.save_pretrained(folder)


def exported_names(model: nn.Module, adapted: Any) -> list[str]:
    """PEFT names all that it adds after the adapter. Some adapters also train the base model's biases."""
    if adapted is None:
        return list(model.state_dict())
    biases = adapted.peft_config["default"].bias != "none"
    return [name for name in model.state_dict() if ".default." in f"{name}." or (biases and name.endswith("bias"))]


def write_weights(network: Any, adapted: Any, weights: dict[str, Tensor], config: Config, folder: Path) -> None:
    """The adapter, if there is one, or else the model. `weights` are named as in the module around `network`."""
    weights = {name.removeprefix("network."): tensor for name, tensor in weights.items()}
    if adapted is None:
        write_model(network, weights, folder)
    else:
        _write_adapter(adapted, weights, config, folder)


def _write_adapter(adapted: Any, weights: dict[str, Tensor], config: Config, folder: Path) -> None:
    own_base = Path(config.output).expanduser().absolute() / "model" / BASE
    settings = adapted.peft_config["default"]
    base = locate_model(config.model) if config.model.pretrained else Location(str(own_base))
    settings.base_model_name_or_path, settings.revision = base.name, base.commit
    state = {f"base_model.model.{name}": tensor for name, tensor in weights.items()}
    adapted.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)


def write_companions(network: Any, tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    network.generation_config.save_pretrained(folder)


def merged(adapted: Any) -> Any:
    """The base with the adapter added in. LoRA on one half of a tied pair makes the two differ, so they are untied."""
    network = adapted.get_base_model()
    layers = network.get_input_embeddings(), network.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if any(hasattr(layer, "lora_A") for layer in layers) and embedding.weight is head.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        network.config.tie_word_embeddings = network.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()


def trains_embeddings(settings: Lora) -> bool:
    """Whether an adapter to go on with may know more tokens than its base."""
    if settings.adapter is None or not (path := Path(settings.adapter) / _ADAPTER_CONFIG).is_file():
        return False
    stored = json.loads(path.read_text(encoding="utf-8"))
    return bool(stored.get("trainable_token_indices") or stored.get("modules_to_save"))


def point_at(config: Config, folder: Path) -> str:
    """Make the config name the model that was exported to `folder`. Returns the schema that it was trained on."""
    trained = config.model
    model = Model(name=str(folder), tokenizer=str(folder), freeze=trained.freeze, commits=trained.commits)
    model.trust_remote_code = trained.trust_remote_code
    if (folder / _ADAPTER_CONFIG).is_file():
        model.lora = Lora(adapter=str(folder))
        if trained.pretrained:
            model.name, model.revision, model.overrides = trained.name, trained.revision, trained.overrides
        else:
            model.name = str(folder / BASE)
    config.model, config.data.chat_template = model, None
    notes = read_notes(folder)
    return notes.learnt.get("schema", "text") if notes else "text"
