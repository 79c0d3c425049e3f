"""A plain loop that works as SLAM-LLM does: 30 s of padding, the frozen encoder in every step, and padded batches."""

import argparse
import json
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, WhisperFeatureExtractor, WhisperModel

from isotrain.data.audio import read_audio

PROMPT, POSITIONS = "USER: Transcribe speech to text. \n ASSISTANT:", 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "encoder"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("data", "projector", "result"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ("steps", "batch", "micro"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()

    tokenizer, extractor = (
        AutoTokenizer.from_pretrained(options.model),
        WhisperFeatureExtractor.from_pretrained(options.encoder),
    )
    language = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
    encoder = WhisperModel.from_pretrained(options.encoder, dtype=torch.float32).encoder
    linear1, linear2 = nn.Linear(5 * encoder.config.d_model, 2048), nn.Linear(2048, language.config.hidden_size)
    projector = nn.ModuleDict({"linear1": linear1, "linear2": linear2})
    projector.load_state_dict(load_file(options.projector))
    optimizer = torch.optim.AdamW(projector.parameters(), 3e-4, weight_decay=0, fused=True)

    # As if loader workers kept up: decoding, mel features and tokens are not timed.
    samples = []
    for row in map(json.loads, options.data.read_text().splitlines()[: options.steps * options.batch]):
        wave = read_audio(options.data.parent / row["source"], 16000)
        ids = torch.tensor([*tokenizer(PROMPT + row["target"]).input_ids, tokenizer.eos_token_id])
        labels = torch.cat([torch.full((POSITIONS,), -100), ids])
        labels[: POSITIONS + len(tokenizer(PROMPT).input_ids)] = -100
        samples.append((extractor(wave, sampling_rate=16000, return_tensors="pt").input_features[0], ids, labels))

    with options.result.open("w") as result:
        for start in range(0, len(samples), options.batch):
            started, loss = time.perf_counter(), 0.0
            batch = sorted(samples[start : start + options.batch], key=lambda sample: len(sample[1]))
            targets = sum(int((labels != -100).sum()) for *_, labels in batch)
            for first in range(0, len(batch), options.micro):
                mels, ids, labels = zip(*batch[first : first + options.micro], strict=True)
                with torch.no_grad():
                    frames = encoder(torch.stack(mels)).last_hidden_state
                audio = linear2(linear1(frames.reshape(len(mels), POSITIONS, -1)).relu())
                inputs = torch.cat([audio, language.get_input_embeddings()(pad_sequence(ids, batch_first=True))], 1)
                labels = pad_sequence(labels, batch_first=True, padding_value=-100)
                part = language(inputs_embeds=inputs, labels=labels, num_items_in_batch=targets, use_cache=False).loss
                part.backward()
                loss += part.item()
            nn.utils.clip_grad_norm_(projector.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            tokens = sum(len(labels) for *_, labels in batch)
            print(json.dumps({"loss": loss, "tokens": tokens, "seconds": time.perf_counter() - started}), file=result)


if __name__ == "__main__":
    main()
