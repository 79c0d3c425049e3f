"""Runs in the peers' environment: TRL's loss and gradients on a fixed rollout, for each case of a JSON file."""

import json
import runpy
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

work = json.loads(Path(sys.argv[1]).read_text())
replies = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in work["replies"]], batch_first=True)
reward = runpy.run_path(str(Path(__file__).with_name("rewards.py")))["with_gaps"]

for case in work["cases"]:
    model = AutoModelForCausalLM.from_pretrained(work["model"])
    model.generate = lambda input_ids, **_: torch.cat([input_ids, replies], dim=1)
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    settings |= {"output_dir": case["output"] + ".out", "per_device_train_batch_size": len(replies)}
    settings |= {"num_generations": work["group"], "max_completion_length": replies.shape[1], "shuffle_dataset": False}
    arguments = getattr(trl, f"{case['trainer']}Config")(**settings, **case["settings"])
    trainer = getattr(trl, f"{case['trainer']}Trainer")(
        model,
        reward,
        arguments,
        Dataset.from_list(work["rows"]),
        processing_class=AutoTokenizer.from_pretrained(work["model"]),
    )
    if trainer.ref_model is not None:
        trainer.ref_model.load_state_dict(load_file(work["reference"] + "/model.safetensors"), strict=False)
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    inputs = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
    if case["settings"]["num_iterations"] > 1:
        model.load_state_dict(load_file(work["moved"] + "/model.safetensors"), strict=False)
    loss = trainer.compute_loss(model, inputs)
    loss.backward()
    torch.save((loss.item(), {key: p.grad for key, p in model.named_parameters()}), case["output"])
