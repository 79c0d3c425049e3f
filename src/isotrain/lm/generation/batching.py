"""Shares prompts among ranks and batches, and keeps the ranks of a sharded model from waiting for each other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from isotrain.data.feed import balance
from isotrain.inference import current_inference
from isotrain.lm.generation.decoder import Decoder
from isotrain.lm.generation.memory import cached_tokens, fit_together
from isotrain.lm.generation.probe import decoding_problem, may_replay
from isotrain.lm.generation.prompts import Prompt, Reply
from isotrain.lm.generation.sampling import Sampling
from isotrain.lm.generation.stock import decode_stock
from isotrain.lm.model import CausalLM
from isotrain.lm.probe import rope_depends_on_batch
from isotrain.lm.vocabulary import stop_tokens
from isotrain.parallel.world import World
from isotrain.weights.submodel import call_in_root


def generate_replies(
    model: CausalLM, prompts: Sequence[Prompt], sampling: Sampling, root: nn.Module | None = None
) -> list[list[Reply]]:
    """For each prompt, its replies. Every rank calls it alike, does its share, and gets them all.

    `root` is the task's module, if the language model is only a part of that.
    """
    world = current_inference().world
    together = 1 if model.tensor_group is None else model.tensor_group.size  # neighbours, which decode the same
    shares = balance([cached_tokens([prompt]) for prompt in prompts], world.size // together)
    own = [prompts[number] for number in shares[world.rank // together]]
    replies = call_in_root(model if root is None else root, lambda: generate_own_replies(model, own, sampling))
    by_number: dict[int, list[Reply]] = {}
    for share, of_rank in zip(shares, world.gather(replies)[::together], strict=True):
        by_number |= zip(share, of_rank, strict=True)
    return [by_number[number] for number in range(len(prompts))]


@torch.no_grad()
def generate_own_replies(model: CausalLM, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Reply]]:
    """Every rank calls it at the same time, inside the module's root, with prompts of its own or with none."""
    inference, stops = current_inference(), stop_tokens(model.network)
    replies: list[list[Reply]] = [[] for _ in prompts]
    with inference.keeping_weights(model.network) as weights_stay:
        has_cache = has_cached_decoder(model)
        is_independent = weights_stay and all(layer.group is None for layer in model.experts)
        is_alone = is_independent and model.tensor_group is None
        with _in_lockstep(model, World() if is_independent else inference.world):
            for numbers, batch in _batches(model, prompts, inference.micro_batch_tokens, has_cache):
                if has_cache and not rope_depends_on_batch(model, batch[0].longest):
                    decoder = Decoder(model, batch, sampling, stops, may_replay=is_alone and may_replay(model))
                    written = iter(decoder.run(inference.micro_batch_tokens))
                    del decoder
                else:
                    written = iter(decode_stock(model, batch, sampling, stops))
                for number, prompt in zip(numbers, batch, strict=True):
                    replies[number] += [next(written) for _ in prompt.keys]
    return replies


def has_cached_decoder(model: CausalLM) -> bool:
    """The first call runs a probe, so every rank has to make it, inside the module's root."""
    return model.fast and decoding_problem(model) is None


def _batches(
    model: CausalLM, prompts: Sequence[Prompt], micro_batch_tokens: int, has_cache: bool
) -> Iterator[tuple[list[int], list[Prompt]]]:
    """Prompts of similar lengths, with their numbers. One whose replies don't fit together comes in several parts."""
    numbers: list[int] = []
    batch: list[Prompt] = []
    for number in sorted(range(len(prompts)), key=lambda number: len(prompts[number].ids)):
        prompt, size = prompts[number], len(prompts[number].keys)
        while size > 1 and not fit_together(model, [prompt.with_replies(slice(size))], micro_batch_tokens):
            size = (size + 1) // 2
        for first in range(0, len(prompt.keys), size):
            part = prompt.with_replies(slice(first, first + size))
            if not has_cache or rope_depends_on_batch(model, part.longest):
                yield [number], [part]
                continue
            if batch and not fit_together(model, [*batch, part], micro_batch_tokens):
                yield numbers, batch
                numbers, batch = [], []
            numbers.append(number)
            batch.append(part)
    if batch:
        yield numbers, batch


@contextmanager
def _in_lockstep(model: CausalLM, world: World) -> Iterator[None]:
    """Each forward pass needs the other ranks' weights or experts. So one that has finished makes idle passes."""
    if world.size == 1:
        yield
        return

    def announce_pass(*_: object) -> None:
        world.all_reduce_max(True)

    with model.network.register_forward_pre_hook(announce_pass):
        yield
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    with model.stock_path():
        while world.all_reduce_max(False)[0]:
            model.network(input_ids=token, use_cache=False)
