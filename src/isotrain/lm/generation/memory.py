"""How much is decoded at once, and the memory that this takes."""

from collections.abc import Sequence
from typing import Any

import torch

from isotrain.lm.generation.prompts import Prompt
from isotrain.lm.model import CausalLM

# A cached token takes about this much less than one that is trained on. So a smaller micro-batch, which is what the
# plan has to save memory with, also makes the cache smaller.
_CACHED_PER_MICRO_BATCH_TOKEN = 16
# Each reply has several rows of fp32 logits, which may outweigh the cache of a short one.
_MICRO_BATCH_TOKENS_PER_REPLY, _COPIES_OF_LOGITS = 8, 5


def cached_tokens(prompts: Sequence[Prompt]) -> int:
    longest_prompt = max(len(prompt.ids) for prompt in prompts)
    longest_reply = max(max(prompt.max_new_tokens) for prompt in prompts)
    return len(prompts) * longest_prompt + _reply_count(prompts) * longest_reply


def _reply_count(prompts: Sequence[Prompt]) -> int:
    return sum(len(prompt.keys) for prompt in prompts)


def fit_together(model: CausalLM, prompts: Sequence[Prompt], micro_batch_tokens: int) -> bool:
    # A recurrent layer's states come from one pass over all the prompts.
    if model.mixers and len(prompts) > 1 and len(prompts) * max(len(p.ids) for p in prompts) > micro_batch_tokens:
        return False
    fits_cache = cached_tokens(prompts) <= _CACHED_PER_MICRO_BATCH_TOKEN * micro_batch_tokens
    return fits_cache and _reply_count(prompts) * _MICRO_BATCH_TOKENS_PER_REPLY <= micro_batch_tokens


def cache_elements_per_token(config: Any) -> int:
    """Keys and values, over all layers."""
    heads = getattr(config, "num_attention_heads", None)
    if not heads:
        return 0
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    usual = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_dim = max(usual, getattr(config, "qk_head_dim", None) or 0, getattr(config, "global_head_dim", None) or 0)
    return config.num_hidden_layers * key_heads * (key_dim + (getattr(config, "v_head_dim", None) or key_dim))


def generation_bytes(model: CausalLM, prompts: Sequence[Prompt], micro_batch_tokens: int, dtype: torch.dtype) -> int:
    """At most, for one rank's prompts: the cache, and either the prompts' activations or the logits."""
    config, longest = model.network.config.get_text_config(), max(len(prompt.ids) for prompt in prompts)
    replies = min(_reply_count(prompts), max(1, micro_batch_tokens // _MICRO_BATCH_TOKENS_PER_REPLY))
    alone = max(prompt.longest for prompt in prompts)
    tokens = min(cached_tokens(prompts), max(alone, _CACHED_PER_MICRO_BATCH_TOKEN * micro_batch_tokens))
    at_once = min(len(prompts) * longest, max(longest, micro_batch_tokens))
    if not model.fast:  # each reply has its own copy of the prompt
        replies = min(replies, max(len(prompt.keys) for prompt in prompts))
        tokens, at_once = replies * alone, replies * longest
    width = getattr(config, "hidden_size", 0)
    mlp_width = getattr(config, "intermediate_size", None)
    activations = at_once * (16 * width + 3 * (mlp_width if isinstance(mlp_width, int) else 4 * width) * dtype.itemsize)
    logits = 4 * _COPIES_OF_LOGITS * replies * model.vocabulary
    return tokens * cache_elements_per_token(config) * dtype.itemsize + max(activations, logits)
