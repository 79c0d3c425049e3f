"""Whisper in Seq2SeqTrainer. Its features are made beforehand, as if loader workers kept up."""

import argparse
import json
from pathlib import Path

import torch
import transformers
from measure import compile_blocks, tune_peer
from text_peer import PREPARED_STEPS, Clock, trainer_arguments
from transformers.models.whisper.modeling_whisper import shift_tokens_right

from isotrain.data.audio import read_audio


def summed(outputs, labels, num_items_in_batch):
    """The model's own loss is a mean over the micro-batch."""
    total = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return total / num_items_in_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--micro", type=int, required=True)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--compile-blocks", action="store_true")
    options = parser.parse_args()
    work = json.loads(options.work.read_text())
    vars(options).update(work["train"] | work["optimizer"], output=Path(work["output"]))

    name, manifest = work["model"]["name"], Path(work["data"]["train"])
    processor = transformers.WhisperProcessor.from_pretrained(name)
    processor.tokenizer.set_prefix_tokens("en", "transcribe")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    model.model.encoder.embed_positions.requires_grad_(False)
    if options.compile_blocks:
        compile_blocks(model)
    samples = []
    for row in map(json.loads, manifest.read_text().splitlines()[: PREPARED_STEPS * options.batch_size]):
        mel = processor(read_audio(manifest.parent / row["source"], 16000), sampling_rate=16000, return_tensors="pt")
        samples.append((mel.input_features[0], torch.tensor(processor.tokenizer(row["target"]).input_ids[1:])))

    def collate(group: list) -> dict:
        mels, labels = zip(*group, strict=True)
        padded = torch.nn.utils.rnn.pad_sequence(labels, True, -100)
        inputs = shift_tokens_right(padded, model.config.pad_token_id, model.config.decoder_start_token_id)
        return {"input_features": torch.stack(mels), "labels": padded, "decoder_input_ids": inputs}

    settings = transformers.Seq2SeqTrainingArguments(**trainer_arguments(options), remove_unused_columns=False)
    clock = Clock([model.config.max_source_positions + len(labels) for _, labels in samples], options)
    transformers.Seq2SeqTrainer(model, settings, collate, samples, compute_loss_func=summed, callbacks=[clock]).train()


if __name__ == "__main__":
    tune_peer()
    main()
