"""Writes the model that every contender of a case loads, and the data as isotrain reads it."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.gpu.cases import WORDS, Case

CAPTION_WIDTH = 4096


def write_inputs(case: Case, folder: Path) -> None:
    torch.manual_seed(0)
    vocabulary = ["<end>", *(f"w{number}" for number in range(1, WORDS))]
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder / "model")
    texts = [" ".join(vocabulary[token] for token in sample[:-1]) for sample in case.samples()]
    rows = _write_video_inputs(case, texts, folder) if case.clip else _write_text_inputs(case, texts, folder)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_text_inputs(case: Case, texts: list[str], folder: Path) -> list[dict]:
    config = transformers.AutoConfig.for_model(case.model_type, **case.model, bos_token_id=0, eos_token_id=0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "model", max_shard_size="2GB")
    return [{"prompt": text.partition(" ")[0], "completion": " " + text.partition(" ")[2]} for text in texts]


def _write_video_inputs(case: Case, texts: list[str], folder: Path) -> list[dict]:
    from isotrain.data.video import write_video

    config = transformers.T5Config(vocab_size=WORDS, d_model=CAPTION_WIDTH, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    transformers.T5EncoderModel(config).save_pretrained(folder / "model")
    for number in range(case.batch_size):
        write_video(folder / f"{number}.mp4", torch.randint(256, (3, *case.clip), dtype=torch.uint8), fps=8)
    return [{"path": f"{number % case.batch_size}.mp4", "text": text} for number, text in enumerate(texts)]
