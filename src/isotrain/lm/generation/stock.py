"""Decodes through the stock `generate`, for what the cached decoder can't take. The tokens are still ours."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from isotrain.lm.generation.prompts import Prompt, Reply, cut_replies
from isotrain.lm.generation.sampling import Choice, Sampling, choose, key_words
from isotrain.lm.model import CausalLM


def padded_left(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_side="left")


def decode_stock(
    model: CausalLM,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    stops: Sequence[int],
    inputs: Mapping[str, Any] | None = None,
    on_token: Callable[[int], None] | None = None,
) -> list[Reply]:
    """All replies, as one batch. Prompts of different lengths are padded, which not every model can take.

    `inputs` are further arguments of the model. `on_token` gets each token of the first reply as it is chosen.
    """
    network, device = model.network, model.device
    keys, choices = key_words([key for prompt in prompts for key in prompt.keys]).to(device), list[Choice]()
    limits = [limit for prompt in prompts for limit in prompt.max_new_tokens]

    def force_choice(_: Tensor, logits: Tensor) -> Tensor:
        position = torch.full((1,), len(choices), device=device)
        choices.append(choose(logits.float(), sampling, keys, position))
        if on_token is not None:
            on_token(int(choices[-1].token[0]))
        return torch.full_like(logits, -torch.inf).scatter_(1, choices[-1].token[:, None], 0.0)

    rows = [torch.as_tensor(prompt.ids, dtype=torch.long) for prompt in prompts for _ in prompt.keys]
    own_config = network.generation_config
    # The model's own may have a repetition penalty or a minimum length, which would change the distribution.
    network.generation_config = GenerationConfig(eos_token_id=list(stops) or None, pad_token_id=own_config.pad_token_id)
    try:
        with model.stock_path():
            network.generate(
                input_ids=padded_left(rows).to(device),
                attention_mask=padded_left(list(map(torch.ones_like, rows))).to(device),
                max_new_tokens=max(limits),
                logits_processor=[force_choice],
                do_sample=False,
                use_cache=True,
                synced_gpus=False,
                **(inputs or {}),
            )
    finally:
        network.generation_config = own_config
    tokens, logprobs, entropies = (torch.stack(column, dim=1) for column in zip(*choices, strict=True))
    return cut_replies(tokens, logprobs, entropies, limits, stops)
