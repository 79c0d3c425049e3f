"""Tiny random instances of real model classes, with a real tokenizer, and data for them."""

import json
import random
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "under", "mat", "river", "quickly", "blue", "and", "summary", "a"]
EOS, BOS = "<eos>", "<bos>"

_LLAMA = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_WIDE_HEADS = _LLAMA | {"head_dim": 8}
FAMILIES = {
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 128}
    | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "opt": {"hidden_size": 24, "word_embed_proj_dim": 20, "ffn_dim": 37, "num_hidden_layers": 2}
    | {"num_attention_heads": 3, "max_position_embeddings": 128, "dropout": 0.0},
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "qwen2": _LLAMA,
    "qwen3": _WIDE_HEADS,
    "mistral": _WIDE_HEADS | {"sliding_window": 5},
    "gemma2": _WIDE_HEADS | {"sliding_window": 7, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _WIDE_HEADS | {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": _LLAMA | {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.3},
    "cohere": _LLAMA | {"logit_scale": 0.4},
    "phi": _LLAMA | {"num_attention_heads": 3, "num_key_value_heads": 3},
    "phi3": _LLAMA,
    "gpt_neox": {name: value for name, value in _LLAMA.items() if name != "num_key_value_heads"}
    | {"num_attention_heads": 3},
    "mixtral": _WIDE_HEADS | {"intermediate_size": 40, "num_local_experts": 3, "num_experts_per_tok": 2},
    "bloom": {"hidden_size": 24, "n_layer": 2, "n_head": 3},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 4},
    "mamba": {"hidden_size": 24, "num_hidden_layers": 2, "state_size": 4},
}
PLAIN_FAMILIES = {"bloom", "mamba"}
DROPOUT = {
    "gpt2": {"attn_pdrop": 0.2, "embd_pdrop": 0.1, "resid_pdrop": 0.3},
    "opt": {"dropout": 0.2, "attention_dropout": 0.1},
    "bloom": {"hidden_dropout": 0.2, "attention_dropout": 0.1},
    "llama": {"attention_dropout": 0.2},
}


@cache
def _trained_backend():
    rng = random.Random(0)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[EOS, BOS], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([sentence(rng, 30) + "\n\n\n" for _ in range(50)], trainer)
    return backend.to_str()


def make_tokenizer(bos=False, added=(), template=None):
    """Byte-level BPE that knows `WORDS`, each with its leading space. Padding is EOS, as with GPT-2."""
    backend = Tokenizer.from_str(_trained_backend())
    if bos:
        backend.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 1)])
    special = {"eos_token": EOS, "pad_token": EOS} | ({"bos_token": BOS} if bos else {})
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)
    tokenizer.add_tokens(list(added), special_tokens=True)
    return tokenizer


def save_model(family, folder, dtype=torch.float32, tokenizer=None, **changes):
    tokenizer = make_tokenizer(**(tokenizer or {}))
    special = {"vocab_size": len(tokenizer), "eos_token_id": 0, "bos_token_id": 1, "pad_token_id": None}
    config = AutoConfig.for_model(family, **(FAMILIES.get(family, _LLAMA) | special | changes))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # zeros, ones and tiny weights would hide errors
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def sentence(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def make_rows(count, seed=0):
    rng = random.Random(seed)
    return [
        {"prompt": sentence(rng, rng.randint(1, 25)) + ": ", "completion": sentence(rng, rng.randint(1, 12))}
        for _ in range(count)
    ]


def with_system_prompts(rows):
    """Two long prefixes that begin alike, and a row in five without any."""
    first = sentence(random.Random(7), 55)
    prefixes = [first, first, " ".join(first.split()[:40]) + " river" * 9, first, ""]
    return [row | {"prompt": f"{prefixes[n % 5]} {row['prompt']}"} for n, row in enumerate(rows)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)
