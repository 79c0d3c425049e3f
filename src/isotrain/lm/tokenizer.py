"""The tokenizer of a run, with its chat template."""

from pathlib import Path
from typing import Any

import xxhash
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from isotrain.caching import content_key
from isotrain.config.parts import TransformersModel
from isotrain.errors import UserError, brief
from isotrain.hub.location import Hub, Location, model_reference

# For models without a template. Replies end with the model's own EOS, so there is no new token to learn.
DEFAULT_CHAT_TEMPLATE = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% if tools %}{{ 'Tools:\\n' }}{{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}{{ message['content'] }}"
    "{% for call in message['tool_calls'] or [] %}<call>{{ call['function'] | tojson }}</call>{% endfor %}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
BYTE_VOCABULARY = 257


def byte_tokenizer() -> Any:
    """256 bytes and an EOS, for a model that is made from nothing."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def tokenizer_source(settings: TransformersModel) -> tuple[str, str] | None:
    """The setting that names the tokenizer, and its value."""
    adapter = settings.lora.adapter if settings.lora else None
    if settings.tokenizer is not None:
        return "model.tokenizer", settings.tokenizer
    if adapter is not None and (Path(adapter) / "tokenizer_config.json").is_file():
        return "model.lora.adapter", adapter
    return None if settings.name is None else ("model.name", model_reference(settings))


def load_tokenizer(settings: TransformersModel, hub: Hub, is_needed: bool) -> Any:
    """Unless it `is_needed`, a model without one gets the byte tokenizer."""
    source = tokenizer_source(settings)
    if source is None:
        return byte_tokenizer()
    key, name = source
    tokenizer = try_tokenizer(hub.locate(name, key), settings.trust_remote_code)
    if isinstance(tokenizer, str):
        if key == "model.name" and not is_needed:
            return byte_tokenizer()
        raise UserError(f"{key}: can't load a tokenizer from {name} ({tokenizer}); model.tokenizer can name another")
    if tokenizer.eos_token_id is None:
        raise UserError("model.tokenizer: the tokenizer has no EOS token, so nothing could end a sample")
    return tokenizer


def try_tokenizer(location: Location, trust_remote_code: bool) -> Any:
    """The tokenizer, or a string that says why there is none."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            location.name, revision=location.commit, trust_remote_code=trust_remote_code
        )
        # Where its files are missing, transformers may return a tokenizer that knows only its special tokens.
        if set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids) and len(tokenizer) > 16:
            return tokenizer
        return location.explain(FileNotFoundError("it has no vocabulary"))
    except Exception as error:  # the type depends on the tokenizer class that was guessed
        return location.explain(error)


def read_template(template: str) -> str:
    if "{%" in template or "{{" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"data.chat_template: neither a Jinja template nor a file of one ({brief(error)})") from None


def fingerprint(tokenizer: Any, with_template: bool = True) -> str:
    """A hash of all that decides how text becomes tokens."""
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.no_truncation()  # transformers sets these two anew for each call
        tokenizer.backend_tokenizer.no_padding()
        rules: object = xxhash.xxh3_128_hexdigest(tokenizer.backend_tokenizer.to_str().encode())
    else:
        rules = [type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer("A probe: 1 é.")["input_ids"]]
    template = tokenizer.chat_template if with_template else None
    return content_key(rules, tokenizer.special_tokens_map, template, tokenizer.split_special_tokens)
