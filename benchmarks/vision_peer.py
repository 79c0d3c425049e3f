"""One timed run of TRL on pictures. It runs in the peers' environment, and shares no code with isotrain."""

import argparse
import json
import time
from pathlib import Path

import torch
from datasets import Dataset, Image
from measure import tune_peer
from text_peer import Clock, trainer_arguments
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer


class WholeClock(Clock):
    """A step's time runs from the end of the one before, so that preparing its pictures counts."""

    def on_train_begin(self, *_, **__) -> None:
        self.started = time.perf_counter()

    def on_step_begin(self, *_, **__) -> None:
        pass

    def tick(self, loss: float) -> None:
        super().tick(loss)
        self.started = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a config of isotrain's, as JSON")
    parser.add_argument("--micro", type=int, default=1)
    options = parser.parse_args()
    work = json.loads(options.work.read_text())
    vars(options).update(work["train"] | work["optimizer"], output=Path(work["output"]), compile=False)

    name = work["model"]["name"]
    processor = AutoProcessor.from_pretrained(name, **work["model"]["processor"])
    # isotrain learns nothing after the token that ends a reply.
    processor.chat_template = processor.chat_template.replace(
        "<end_of_utterance>\n", "<end_of_utterance>{% if message['role'] == 'user' %}{{ '\\n' }}{% endif %}"
    )
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    rows = list(map(json.loads, Path(work["data"]["train"]).read_text().splitlines()))
    settings = trainer_arguments(options) | {"max_length": None, "pad_to_multiple_of": None}
    dataset = Dataset.from_list(rows).cast_column("image", Image())
    SFTTrainer(
        model,
        SFTConfig(**settings),
        train_dataset=dataset,
        processing_class=processor,
        callbacks=[WholeClock([], options)],
    ).train()


if __name__ == "__main__":
    tune_peer()
    main()
