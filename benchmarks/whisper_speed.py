"""Whisper's clips per second against Seq2SeqTrainer, whose features are made beforehand."""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import median

from measure import LOSS_TOLERANCE, OUR_ALLOCATOR, Result, measure

MODEL, BATCH, RATE = "openai/whisper-tiny", 4, 1e-5


def run_trainer(manifest: Path, steps: int, micro: int, folder: Path) -> None:
    import torch
    import transformers

    from isotrain.data.audio import read_audio

    processor = transformers.WhisperProcessor.from_pretrained(MODEL)
    processor.tokenizer.set_prefix_tokens("en", "transcribe")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32)
    model.model.encoder.embed_positions.requires_grad_(False)
    samples = []
    for row in map(json.loads, manifest.read_text().splitlines()[: steps * BATCH]):
        mel = processor(read_audio(manifest.parent / row["source"], 16000), sampling_rate=16000, return_tensors="pt")
        samples.append((mel.input_features[0], torch.tensor(processor.tokenizer(row["target"]).input_ids[1:])))

    def collate(group: list) -> dict:
        mels, labels = zip(*group, strict=True)
        return {"input_features": torch.stack(mels), "labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100)}

    def summed(outputs, labels, num_items_in_batch):  # the model's own loss is a mean over the micro-batch
        return (
            torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")
            / num_items_in_batch
        )

    def with_inputs(group: list) -> dict:
        batch = collate(group)
        return batch | {
            "decoder_input_ids": shift(batch["labels"], model.config.pad_token_id, model.config.decoder_start_token_id)
        }

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_log(self, _, state, __, logs, **___):
            if "loss" in logs:
                tokens = sum(1500 + len(labels) for _, labels in samples[(state.global_step - 1) * BATCH :][:BATCH])
                line = {"loss": logs["loss"], "tokens": tokens, "seconds": time.perf_counter() - self.started}
                with (folder / "metrics.jsonl").open("a") as file:
                    print(json.dumps(line), file=file)

    shift = transformers.models.whisper.modeling_whisper.shift_tokens_right
    settings = transformers.Seq2SeqTrainingArguments(
        folder,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=BATCH // micro,
        max_steps=steps,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
    )
    transformers.Seq2SeqTrainer(
        model, settings, with_inputs, samples, compute_loss_func=summed, callbacks=[Clock()]
    ).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--as-peer", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        return run_trainer(options.manifest, options.steps, int(options.as_peer[0]), Path(options.as_peer[1]))

    def peer(micro: int, environment: dict | None = None) -> Result:
        script = [sys.executable, __file__, str(options.manifest), f"--steps={options.steps}", "--as-peer", str(micro)]
        return measure(lambda folder: [*script, str(folder)], environment)

    def ours() -> Result:
        work = [f"data={{train: {options.manifest}, shuffle: false}}", f"optimizer={{lr: {RATE}, schedule: constant}}"]
        work += [f"train={{batch_size: {BATCH}, steps: {options.steps}, precision: fp32}}", "eval.samples=0"]
        return measure(lambda to: [sys.executable, "-m", "isotrain", "train", "whisper", *work, f"output={to}"])

    search = {micro: peer(micro).rate() for micro in (1, 2, 4)}
    best = max(search, key=search.get)
    rounds = [(ours(), peer(best), peer(best, OUR_ALLOCATOR)) for _ in range(options.rounds)]
    print("| | s a step | peak GiB |\n|---|--:|--:|")
    for name, runs in zip(
        ["isotrain", f"Seq2SeqTrainer, micro-batches of {best}", "with our allocator"],
        zip(*rounds, strict=True),
        strict=True,
    ):
        seconds = [sum(step["seconds"] for step in run.steps[1:]) / (options.steps - 1) for run in runs]
        spread = f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"| {name} | {spread} | {runs[0].peak_bytes / 2**30:.1f} |")
    print(f"The losses differ by {(gap := rounds[0][0].loss_gap(rounds[0][1])):.0e}.")
    return sys.exit("The peer doesn't give isotrain's losses") if gap > LOSS_TOLERANCE else None


if __name__ == "__main__":
    main()
