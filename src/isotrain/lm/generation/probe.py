"""Decides whether a model may take the cached decoder, and CUDA graphs, by comparing each with the slower way."""

from weakref import WeakKeyDictionary

import numpy as np
import torch

from isotrain.data.feed import to_device
from isotrain.errors import TrainingError, UserError, brief
from isotrain.inference import current_inference
from isotrain.lm.attention import Unsupported
from isotrain.lm.batch import Tokens, pack
from isotrain.lm.generation.decoder import Decoder
from isotrain.lm.generation.prompts import Prompt
from isotrain.lm.generation.sampling import Sampling
from isotrain.lm.model import CausalLM
from isotrain.lm.probe import require_close
from isotrain.randomness.keys import derive, random_words
from isotrain.terminal import log

_problems: WeakKeyDictionary[CausalLM, str | None] = WeakKeyDictionary()
_replay_problems: WeakKeyDictionary[CausalLM, str | None] = WeakKeyDictionary()


def decoding_problem(model: CausalLM) -> str | None:
    """Of a model on the fast path. It is found out once, and all ranks agree on it."""
    if model not in _problems:
        _problems[model] = next(filter(None, current_inference().world.gather(_problem(model))), None)
        if _problems[model] is not None:
            log.warning(f"Generating through the stock generate, one prompt at a time, because {_problems[model]}.")
    return _problems[model]


def may_replay(model: CausalLM) -> bool:
    """Whether a CUDA graph of a token gives what its kernels give one by one. Call it while no weights move."""
    if model.device.type != "cuda" or model.mixers:  # recurrent layers replace their states with new tensors
        return False
    if model not in _replay_problems:
        _replay_problems[model] = _replay_problem(model)
        if _replay_problems[model] is not None:
            log.warning(f"Generating without a CUDA graph, which is slower, because {_replay_problems[model]}.")
    return _replay_problems[model] is None


def _replay_problem(model: CausalLM) -> str | None:
    ids = random_words(derive("replay probe"), 5) % model.vocabulary
    prompts = [Prompt(ids.astype(np.int32), keys=[1, 2], max_new_tokens=[6, 6])]
    eager, replayed = (Decoder(model, prompts, Sampling(2.0), stops=[], may_replay=each) for each in (False, True))
    expected, actual = (np.array([reply.logprobs for reply in each.run(len(ids))]) for each in (eager, replayed))
    if replayed.replay.failure is not None:
        return f"the model can't be captured ({replayed.replay.failure})"
    return None if np.allclose(actual, expected, atol=0.05) else "a graph gave other tokens on a probe"


def _problem(model: CausalLM) -> str | None:
    try:
        _compare(model)
    except Unsupported as reason:
        return str(reason)
    except (UserError, TrainingError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return f"it fails with our cache ({type(error).__name__}: {brief(error)})"
    return None


def _compare(model: CausalLM) -> None:
    """Prompts and replies of uneven lengths. Without stop tokens, every rank makes the same passes."""
    prompts = []
    for length, limits in [(2, [2, 5]), (7, [4, 5])]:
        ids = random_words(derive("decoding probe", length), length) % model.vocabulary
        prompts.append(Prompt(ids.astype(np.int32), [derive(length, limit) for limit in limits], limits))
    # At a high temperature, even a model that is sure of itself writes tokens with different log-probabilities.
    sampling = Sampling(temperature=2.0)
    replies = Decoder(model, prompts, sampling, stops=[], may_replay=False).run(prefill_tokens=16)
    samples = []
    for prompt, reply in zip([each for each in prompts for _ in each.keys], replies, strict=True):
        sample = np.concatenate([prompt.ids, reply.ids]).astype(np.int32)
        samples.append(Tokens(sample, np.arange(len(sample)) >= len(prompt.ids)))
    whole = model.logprobs(to_device(pack(samples, [0] * len(samples)), model.device), None, sampling.temperature)
    decoded = torch.from_numpy(np.concatenate([reply.logprobs for reply in replies]))
    device = model.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    require_close(decoded.double(), whole.double().cpu(), dtype, "a probe of our cache")
