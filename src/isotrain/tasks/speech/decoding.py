"""Batched decoding through the stock `generate`, in which no clip's text depends on its batch-mates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from isotrain.tasks.text.architecture import position_limit
from isotrain.tasks.text.network import stop_tokens


def decode(
    network: Any, prompts: Sequence[Tensor], budgets: Sequence[int], beams: int, sharded: bool
) -> list[list[int]]:
    """For each embedded prompt, [length, width], at most its budget of tokens, without the one that ends them."""
    limit = position_limit(network.config)

    def stay_in_table(_: Any, arguments: Any, options: dict[str, Any]) -> None:
        """A finished clip is fed padding until all have finished."""
        if limit is not None and options.get("position_ids") is not None:
            options["position_ids"] = options["position_ids"].clamp(max=limit - 1)

    real = [torch.ones(len(prompt), dtype=torch.long, device=prompt.device) for prompt in prompts]
    embeddings, mask = (pad_sequence(list(each), batch_first=True, padding_side="left") for each in (prompts, real))
    generate = partial(network.generate, inputs_embeds=embeddings, attention_mask=mask)
    with network.register_forward_pre_hook(stay_in_table, with_kwargs=True):
        return within_budgets(network, generate, budgets, 0, beams, sharded)


def within_budgets(
    network: Any, generate: Callable[..., Tensor], budgets: Sequence[int], given: int, beams: int, sharded: bool
) -> list[list[int]]:
    """What `generate` writes after the `given` tokens that each of its rows starts with."""
    stops, most = stop_tokens(network), given + torch.tensor(budgets).repeat_interleave(beams)

    def end_when_spent(written: Tensor, scores: Tensor) -> Tensor:
        only_stop = torch.full_like(scores[0], -torch.inf)
        only_stop[stops[-1]] = 0  # at no cost, or beams would be ranked by how well they happen to end
        return torch.where((most <= written.shape[1]).to(scores.device)[:, None], only_stop, scores)

    written = generate(
        max_new_tokens=max(budgets) + 1,
        num_beams=beams,
        do_sample=False,
        repetition_penalty=1.0,  # a model's own, meant for chat, would drop words that are said twice
        logits_processor=[end_when_spent],
        use_cache=True,
        synced_gpus=sharded,  # ranks that have finished keep gathering weights with the others
    )[:, given:].tolist()
    return [ids[: next((place for place, token in enumerate(ids) if token in stops), len(ids))] for ids in written]
