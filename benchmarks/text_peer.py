"""One timed run of a peer. It runs in the peers' environment, and shares no code with isotrain."""

import argparse
import itertools
import json
import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from measure import compile_blocks, tune_peer
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

ON_GPU = torch.cuda.is_available()
PREPARED_STEPS = 100 if ON_GPU else 12


def read_samples(work: dict, tokenizer, split: str = "train") -> list[dict]:
    """Each step's samples, sorted by length within the step: that keeps the losses and saves the most padding."""
    path, batch = Path(work["data"][split]), work["train"]["batch_size"]
    if path.suffix == ".txt":
        length = work["data"]["max_length"]
        ids = tokenizer(path.read_text()[: 5 * PREPARED_STEPS * batch * length], verbose=False)["input_ids"]
        blocks = (ids[start : start + length] for start in range(0, PREPARED_STEPS * batch * length, length))
        return [{"input_ids": block, "labels": block} for block in blocks]
    samples = []
    with path.open(encoding="utf-8") as file:
        for row in map(json.loads, itertools.islice(file, PREPARED_STEPS * batch)):
            encoded = tokenizer(row["prompt"] + row["label"], return_offsets_mapping=True)
            ids, ends = encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
            labels = [token if end > len(row["prompt"]) else -100 for token, end in zip(ids, ends, strict=True)]
            samples.append({"input_ids": [*ids, tokenizer.eos_token_id], "labels": [*labels, tokenizer.eos_token_id]})
    by_step = (samples[start : start + batch] for start in range(0, len(samples), batch))
    return [sample for step in by_step for sample in sorted(step, key=lambda sample: len(sample["input_ids"]))]


def collate(samples: list[dict]) -> dict[str, torch.Tensor]:
    def padded(rows: list[list[int]], value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)

    return {
        "input_ids": padded([sample["input_ids"] for sample in samples], 0),
        "attention_mask": padded([[1] * len(sample["input_ids"]) for sample in samples], 0),
        "labels": padded([sample["labels"] for sample in samples], -100),
    }


class Clock(TrainerCallback):
    def __init__(self, lengths: list[int], options) -> None:
        self.lengths, self.options = iter(lengths), options

    def on_step_begin(self, *_, **__) -> None:
        self.started = time.perf_counter()

    def tick(self, loss: float) -> None:
        tokens = sum(itertools.islice(self.lengths, self.options.batch_size))
        if os.environ.get("RANK", "0") == "0":
            with (self.options.output / "metrics.jsonl").open("a") as file:
                line = {"loss": loss, "tokens": tokens, "seconds": time.perf_counter() - self.started}
                print(json.dumps(line), file=file)

    def on_log(self, args, state, control, logs=None, **_) -> None:
        if "loss" in logs:
            self.tick(float(logs["loss"]))


def trainer_arguments(options) -> dict:
    return {
        "output_dir": str(options.output),
        "per_device_train_batch_size": options.micro,
        "gradient_accumulation_steps": options.batch_size // options.micro,
        "max_steps": options.steps,
        "learning_rate": options.lr,
        "lr_scheduler_type": "constant",
        "max_grad_norm": options.clip,
        "optim": "adamw_torch_fused",
        "train_sampling_strategy": "sequential",
        "torch_compile": options.compile,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": not ON_GPU,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def run_trainer(model, tokenizer, samples, options, clock) -> None:
    arguments = TrainingArguments(**trainer_arguments(options))
    Trainer(model, arguments, data_collator=collate, train_dataset=samples, callbacks=[clock]).train()


def run_trl(model, tokenizer, samples, options, clock) -> None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    arguments = SFTConfig(**trainer_arguments(options), padding_free=options.padding_free, max_length=None)
    dataset = Dataset.from_list(samples)
    SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer, callbacks=[clock]).train()


def run_deepspeed(model, tokenizer, samples, options, clock) -> None:
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29611"}
    os.environ.update(alone | dict(os.environ))
    import deepspeed

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    deepspeed.init_distributed("nccl" if ON_GPU else "gloo")
    config = {
        "train_batch_size": options.batch_size,
        "train_micro_batch_size_per_gpu": options.micro,
        "gradient_clipping": options.clip,
        "zero_optimization": {"stage": options.zero, **json.loads(options.zero_options)},
    }
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, weight_decay=0, fused=True)
    engine, *_ = deepspeed.initialize(model=model.train(), optimizer=optimizer, config=config)
    if options.compile:
        engine.compile()
    for start in range(0, len(samples), options.batch_size):
        clock.on_step_begin()
        step = samples[start : start + options.batch_size]
        targets = sum(label != -100 for sample in step for label in sample["labels"][1:])
        groups = [step[first : first + options.micro] for first in range(0, options.batch_size, options.micro)]
        total = torch.zeros((), device=engine.device)
        for group in groups[rank::ranks]:
            batch = {name: tensor.to(engine.device) for name, tensor in collate(group).items()}
            labels = F.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
            logits = engine(**batch).logits
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / targets
            engine.backward(loss * len(groups))  # DeepSpeed averages over micro-batches and ranks
            engine.step()
            total += loss.detach()
        torch.distributed.all_reduce(total)
        clock.tick(total.item())


@torch.no_grad()
def log_validation_loss(model, samples: list[dict], folder: Path) -> None:
    """In training mode, which here has no dropout. In the other, bitsandbytes computes in bf16 on some CPUs."""
    if not samples:
        return
    total = targets = 0
    for sample in samples:
        count = sum(label != -100 for label in sample["labels"][1:])
        batch = {name: tensor.to(model.device) for name, tensor in collate([sample]).items()}
        total, targets = total + count * model.train()(**batch).loss.item(), targets + count
    folder.mkdir(exist_ok=True)
    with (folder / "metrics.jsonl").open("a") as file:
        print(json.dumps({"val_loss": total / targets}), file=file)


def main() -> None:
    peers = {"trainer": run_trainer, "trl": run_trl, "deepspeed": run_deepspeed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("work", type=Path, help="a config of isotrain's, as JSON")
    parser.add_argument("--micro", type=int, default=1)
    parser.add_argument("--zero", type=int, default=0)
    parser.add_argument("--zero-options", default="{}")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--compile-blocks", action="store_true")
    parser.add_argument("--padding-free", action="store_true")
    options = parser.parse_args()

    work = json.loads(options.work.read_text())
    vars(options).update(work["train"] | work["optimizer"], output=Path(work["output"]))

    name, overrides = work["model"]["name"], work["model"].get("overrides", {})
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    if "quantize" in work["model"]:
        overrides["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        overrides["device_map"] = "cuda" if ON_GPU else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False, **overrides)
    if "lora" in work["model"]:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, work["model"]["lora"]["adapter"], is_trainable=True)
    if options.compile_blocks:
        compile_blocks(model)
    samples = read_samples(work, tokenizer)
    validation = read_samples(work, tokenizer, "validation") if "validation" in work["data"] else []
    log_validation_loss(model, validation, options.output)
    peers[options.peer](
        model, tokenizer, samples, options, Clock([len(sample["input_ids"]) for sample in samples], options)
    )
    log_validation_loss(model, validation, options.output)


if __name__ == "__main__":
    tune_peer()
    main()
