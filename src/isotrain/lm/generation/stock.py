"""Decodes through the stock `generate`, for a model that the cached decoder can't take. The tokens are still ours."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from isotrain.lm.generation.prompts import Prompt, Reply, cut_replies
from isotrain.lm.generation.sampling import Choice, Sampling, choose, key_words
from isotrain.lm.model import CausalLM


def decode_stock(model: CausalLM, prompt: Prompt, sampling: Sampling, stops: Sequence[int]) -> list[Reply]:
    """The replies to one prompt are one batch, which needs no padding."""
    network, device = model.network, model.device
    keys, choices = key_words(prompt.keys).to(device), list[Choice]()

    def force_choice(_: Tensor, logits: Tensor) -> Tensor:
        position = torch.full((1,), len(choices), device=device)
        choices.append(choose(logits.float(), sampling, keys, position))
        return torch.full_like(logits, -torch.inf).scatter_(1, choices[-1].token[:, None], 0.0)

    ids = torch.as_tensor(prompt.ids, dtype=torch.long).repeat(len(prompt.keys), 1).to(device)
    own_config = network.generation_config
    # The model's own may have a repetition penalty or a minimum length, which would change the distribution.
    network.generation_config = GenerationConfig(eos_token_id=list(stops) or None, pad_token_id=own_config.pad_token_id)
    try:
        with model.stock_path():
            network.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max(prompt.max_new_tokens),
                logits_processor=[force_choice],
                do_sample=False,
                use_cache=True,
                synced_gpus=False,
            )
    finally:
        network.generation_config = own_config
    tokens, logprobs, entropies = (torch.stack(column, dim=1) for column in zip(*choices, strict=True))
    return cut_replies(tokens, logprobs, entropies, prompt.max_new_tokens, stops)
