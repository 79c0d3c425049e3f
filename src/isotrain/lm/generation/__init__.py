"""Batched generation, in which no reply depends on its batch-mates or on the rank that writes it."""

from isotrain.lm.generation.batching import generate_own_replies, generate_replies, has_cached_decoder
from isotrain.lm.generation.memory import generation_bytes
from isotrain.lm.generation.prompts import Prompt, Reply
from isotrain.lm.generation.sampling import Sampling

__all__ = [
    "Prompt",
    "Reply",
    "Sampling",
    "generate_own_replies",
    "generate_replies",
    "generation_bytes",
    "has_cached_decoder",
]
