"""Small corpora that are prepared as large ones are."""

import random
from unittest import mock

import numpy as np

from isotrain.corpus import sharing
from isotrain.data import spans, tables
from tests.running import task_of
from tests.tiny import make_tokenizer, sentence


def small_pieces(workers=1):
    """Patches to start: pieces of 2,000 bytes, on this many forked workers."""
    return [
        mock.patch.multiple(spans, _SMALLEST=2000, _LARGEST=2000),
        mock.patch.object(tables, "_TEXT_PIECE", 300),
        mock.patch.multiple(sharing, _FORKED_BYTES=0, _ROUND_BYTES=5000, worker_count=lambda ranks: workers),
    ]


def documents(count, seed=0):
    rng = random.Random(seed)
    return [sentence(rng, rng.randint(1, 30)) + rng.choice(["", " é", "\n", " 你好"]) for _ in range(count)]


def stream_of(texts):
    """By the stock tokenizer. Its EOS is 0."""
    return np.array([token for ids in make_tokenizer()(texts)["input_ids"] for token in [*ids, 0]])


def examples_of(config, split="train"):
    return task_of(config).examples(split)


def contents(examples):
    return [
        (ids.tolist(), targets.tolist(), answer) for ids, targets, answer in map(examples.tokens, range(len(examples)))
    ]


def joined(examples):
    return [token for ids, _, _ in contents(examples) for token in ids]
