"""Tiny random vision-language models with their real processors, data for them, and the stock model's loss."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

import isotrain
from tests.tiny import make_tokenizer, sentence, write_jsonl

FAMILIES = ["idefics3", "llava", "qwen2_5_vl", "qwen3_vl", "gemma3"]
END = "<end>"

_TEXT = {"hidden_size": 32, "intermediate_size": 37, "num_hidden_layers": 3, "head_dim": 8, "pad_token_id": None}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "eos_token_id": 0}
_VIT = {"hidden_size": 12, "intermediate_size": 19, "num_hidden_layers": 2, "num_attention_heads": 3}
_VIT |= {"image_size": 16, "patch_size": 4}
_QWEN = {"hidden_size": 16, "intermediate_size": 19, "depth": 3, "num_heads": 2, "patch_size": 4, "out_hidden_size": 32}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]}}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_TOKENS = {
    "idefics3": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    | {"end_of_utterance_token": "<end_of_utterance>", "global_image_token": "<global-img>"},
    "llava": {"image_token": "<image>"},
    "qwen2_5_vl": _QWEN_TOKENS,
    "qwen3_vl": _QWEN_TOKENS,
    "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
}
_QWEN_PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
_PICTURE = {"idefics3": "<image>", "llava": "<image>\\n", "gemma3": "<start_of_image>"}


def _template(family):
    """As the real ones, LLaVA's puts a turn's pictures first, Gemma's trims, and only Gemma's writes the BOS."""
    picture = "{{ '" + _PICTURE.get(family, _QWEN_PICTURE) + "' }}"
    text = "{{ part['text'] | trim }}" if family == "gemma3" else "{{ part['text'] }}"
    each = "{% for part in message['content'] %}"
    each += "{% if part['type'] == 'image' %}PICTURE{% else %}TEXT{% endif %}{% endfor %}"
    pieces = [(picture, ""), ("", text)] if family == "llava" else [(picture, text)]
    content = "".join(each.replace("PICTURE", one).replace("TEXT", other) for one, other in pieces)
    if family.startswith("qwen"):
        content = "{% if message['content'] is string %}{{ message['content'] }}{% else %}" + content + "{% endif %}"
    return (
        ("{{ bos_token }}" if family == "gemma3" else "")
        + ("{% for message in messages %}{{ message['role'] + ':\\n' }}" + content + "{{ '<end>\\n' }}{% endfor %}")
        + "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
    )


def processor_class(family):
    """Qwen's without the video processor, which needs torchvision."""
    stock = transformers.PROCESSOR_MAPPING[type(AutoConfig.for_model(family))]
    if not family.startswith("qwen"):
        return stock
    return type(stock.__name__, (stock,), {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])})


def _parts(family):
    """The model's settings, its image processor, and the processor's own settings."""
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        model = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VIT, "scale_factor": 2}
        return model, transformers.Idefics3ImageProcessorPil(**sizes), {"image_seq_len": 4}
    if family == "llava":
        model = {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _VIT | {"model_type": "clip_vision_model"},
        }
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        return (
            model,
            images,
            {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        )
    if family == "gemma3":
        text = _TEXT | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
        model = {"text_config": text | {"query_pre_attn_scalar": 8}, "vision_config": _VIT, "mm_tokens_per_image": 4}
        return model, transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16}), {"image_seq_length": 4}
    own = {"window_size": 16, "fullatt_block_indexes": [1]}
    if family == "qwen3_vl":
        own = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1200})
    return {"text_config": _TEXT | _MROPE, "vision_config": _QWEN | own}, images, {}


def save_vision_model(family, folder):
    pytest.importorskip("transformers", minversion="5.27")
    special = {
        "eos_token": "<eos>",
        "pad_token": "<eos>",
        "bos_token": "<bos>",
        "extra_special_tokens": _TOKENS[family],
    }
    backend = make_tokenizer(bos=family in ("llava", "gemma3"), added=[END]).backend_tokenizer
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    settings, images, own = _parts(family)
    processor = processor_class(family)(images, tokenizer, chat_template=_template(family), **own)
    processor.save_pretrained(folder)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _TOKENS[family].items()}
    if family in ("llava", "gemma3"):
        ids = {name.replace("_id", "_index"): number for name, number in ids.items()}
    settings["text_config"] = settings["text_config"] | {"vocab_size": len(tokenizer) + 3, "bos_token_id": 1}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings, **ids))
    with torch.no_grad():  # zeros, ones and tiny weights would hide errors
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


def write_picture(path, size=(24, 17), seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)).save(path)
    return str(path)


def text(words):
    return {"type": "text", "text": words}


def conversations(folder):
    """TRL's rows, with pictures of mixed sizes: one, none, two in a turn, and two in different turns."""
    folder.mkdir(exist_ok=True)
    rng, picture, rows = random.Random(0), {"type": "image"}, []
    sizes = iter([(24, 17), (9, 40), (33, 33), (50, 12), (16, 16), (20, 31)])
    for turns in [["PT"], ["T"], ["PTPT"], ["TP", "T", "PT"], ["T", "T"], ["P"]]:
        messages, files = [], []
        for turn in turns:
            parts = [picture if kind == "P" else text(sentence(rng, rng.randint(1, 6))) for kind in turn]
            reply = [text(sentence(rng, rng.randint(1, 6)))]
            messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": reply}]
            for _ in range(turn.count("P")):
                size = next(sizes)
                files.append(write_picture(folder / f"{size[0]}x{size[1]}.png", size, sum(size)))
        rows.append({"messages": messages, "images": files})
    return rows


def configure_vision(folder, model, *overrides, rows=None):
    folder.mkdir(exist_ok=True)
    table = write_jsonl(folder / "train.jsonl", conversations(folder) if rows is None else rows)
    tree = {"task": "vision", "output": str(folder / "run"), "model": {"name": model}}
    tree |= {"data": {"train": table, "shuffle": False}, "train": {"precision": "fp32", "batch_size": 6}}
    return isotrain.load_config(tree, overrides)


def stock_inputs(processor, messages, files, prompt=False):
    remaining = iter(files)

    def filled(part):
        return part | {"image": Image.open(next(remaining))} if part["type"] == "image" else part

    messages = [turn | {"content": list(map(filled, turn["content"]))} for turn in messages]
    return processor.apply_chat_template(
        messages, add_generation_prompt=prompt, tokenize=True, return_dict=True, return_tensors="pt"
    )


def stock_loss(model, processor, rows):
    """The mean over all replies' tokens, from the stock processor and forward pass, one sample at a time."""
    losses, end = [], processor.tokenizer.convert_tokens_to_ids(END)
    for row in rows:
        inputs = stock_inputs(processor, row["messages"], row["images"])
        ids, logits = inputs["input_ids"][0], model(**inputs, use_cache=False).logits[0]
        for turn in range(1, len(row["messages"]), 2):
            start = stock_inputs(processor, row["messages"][:turn], row["images"], prompt=True)["input_ids"].shape[1]
            stop = ids.tolist().index(end, start) + 1
            losses.append(F.cross_entropy(logits[start - 1 : stop - 1], ids[start:stop], reduction="none"))
    return torch.cat(losses).mean()


def load_stock_vision(family, folder):
    model = AutoModelForImageTextToText.from_pretrained(Path(folder), dtype=torch.float32)
    return model, processor_class(family).from_pretrained(folder)
