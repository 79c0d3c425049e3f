"""One timed run of TRL's GRPOTrainer. It runs in the peers' environment, and shares no code with isotrain.

Its generation is one call of the stock `generate` on all replies, which is timed too.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from datasets import Dataset
from measure import tune_peer
from text_peer import trainer_arguments
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def by_number(completions: list, **_) -> list[float]:
    return [float(number % 2) for number in range(len(completions))]


class Clock(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.path, self.generating = path, 0.0

    def on_step_begin(self, *_, **__) -> None:
        self.started = time.perf_counter()

    def on_log(self, args, state, control, logs=None, **_) -> None:
        if "loss" in logs:
            line = {"loss": float(logs["loss"]), "reply_length": float(logs["completions/mean_length"])}
            line |= {"seconds": time.perf_counter() - self.started, "generating": self.generating}
            with self.path.open("a") as file:
                print(json.dumps(line), file=file)


def end_replies_at(lengths: torch.Tensor, eos: int, model, clock: Clock) -> None:
    stock_generate = model.generate

    def generate(input_ids: torch.Tensor, **options) -> torch.Tensor:
        def force_length(written: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            is_last = (lengths == written.shape[1] - input_ids.shape[1] + 1).to(scores.device)
            scores[:, eos] = torch.where(is_last, 1e9, -torch.inf)
            return scores

        started = time.perf_counter()
        output = stock_generate(input_ids=input_ids, logits_processor=[force_length], **options)
        clock.generating = time.perf_counter() - started
        return output

    model.generate = generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a config of isotrain's, as JSON")
    parser.add_argument("--micro", type=int, default=4)
    parser.add_argument("--cache", help="cache_implementation, such as static")
    options = parser.parse_args()
    work = json.loads(options.work.read_text())
    method, rows = work["method"], list(map(json.loads, Path(work["data"]["train"]).read_text().splitlines()))
    vars(options).update(work["train"] | work["optimizer"], output=Path(work["output"]), compile=False)
    options.batch_size *= method["group"]

    tokenizer = AutoTokenizer.from_pretrained(work["model"]["name"])
    model = AutoModelForCausalLM.from_pretrained(work["model"]["name"], dtype=torch.float32)
    clock = Clock(options.output / "metrics.jsonl")
    end_replies_at(torch.tensor([row["lengths"] for row in rows]).flatten(), tokenizer.eos_token_id, model, clock)
    arguments = GRPOConfig(
        **trainer_arguments(options),
        num_generations=method["group"],
        max_completion_length=method["max_new_tokens"],
        cache_implementation=options.cache,
        shuffle_dataset=False,
    )
    prompts = Dataset.from_list([{"prompt": row["prompt"]} for row in rows])
    GRPOTrainer(model, by_number, arguments, prompts, processing_class=tokenizer, callbacks=[clock]).train()


if __name__ == "__main__":
    tune_peer()
    main()
