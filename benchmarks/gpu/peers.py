"""transformers' Trainer, and a plain loop for video, each at several settings."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GradientCheckpointingLayer, Trainer, TrainerCallback, TrainingArguments

from benchmarks.gpu.cases import LEARNING_RATE, LORA, Case, Setting
from benchmarks.gpu.inputs import CAPTION_WIDTH

# Few enough shapes that cuDNN's plans for them all are soon made.
_PADDED_TO = 32


def _half_precision() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16


def _now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def _timed(setting: Setting, run: Callable[[], tuple[list[float], dict]]) -> dict:
    """`run` gives the time at which each step ended. The first step only warms up."""
    result = {"setting": f"micro-batches of {setting.micro_batch}" + (", compiled" if setting.compiled else "")}
    try:
        ends, facts = run()
        seconds = [end - start for start, end in pairwise(ends)]
        result |= facts | {"seconds": statistics.median(seconds), "range": [min(seconds), max(seconds)]}
    except torch.OutOfMemoryError:
        result["problem"] = "out of memory"
    gc.collect()
    torch.cuda.empty_cache()
    return result


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_, **__) -> None:
        self.ends.append(_now())


def _collate(samples: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Causal attention never looks at padding on the right. So there is no mask, which gives the fastest kernels."""
    width = -(-max(map(len, samples)) // _PADDED_TO) * _PADDED_TO
    labels = torch.stack([F.pad(sample, (0, width - len(sample)), value=-100) for sample in samples])
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def _run_trainer(model, case: Case, setting: Setting, liger: bool, output: Path) -> tuple[list[float], dict]:
    arguments = TrainingArguments(
        output_dir=str(output),
        per_device_train_batch_size=setting.micro_batch,
        gradient_accumulation_steps=case.batch_size // setting.micro_batch,
        max_steps=1 + case.timed_steps,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=_half_precision() == torch.bfloat16,
        fp16=_half_precision() == torch.float16,
        use_liger_kernel=liger,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        logging_first_step=True,
        logging_nan_inf_filter=False,  # it waits for the GPU after each micro-batch
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    arguments._n_gpu = 1  # or it would spread over all the GPUs that it sees
    samples, clock = [torch.tensor(sample) for sample in case.samples()], _Clock()
    trainer = Trainer(model, arguments, data_collator=_collate, train_dataset=samples, callbacks=[clock])
    try:
        trainer.train()
    finally:
        model.zero_grad()
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        trainer.accelerator.free_memory()
    step = samples[: case.batch_size]
    batches = (step[first : first + setting.micro_batch] for first in range(0, len(step), setting.micro_batch))
    padded = sum(_collate(batch)["labels"].numel() for batch in batches)
    return clock.ends, {"first_loss": trainer.state.log_history[0]["loss"], "padding": 1 - sum(map(len, step)) / padded}


def _compile(network) -> None:
    """The blocks and the loss, each alone: that fuses what `torch_compile=True` does, in a tenth of the time."""
    for block in network.modules():
        if isinstance(block, GradientCheckpointingLayer):
            block.compile(dynamic=True)
    network.loss_function = torch.compile(network.loss_function, dynamic=True)


def time_trainer(case: Case, folder: Path, output: Path, settings: list[Setting], liger: bool) -> Iterator[dict]:
    dtype = _half_precision() if case.lora else torch.float32
    model = network = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=dtype, use_cache=False).cuda()
    if case.lora:
        adapter = LoraConfig(
            task_type="CAUSAL_LM", r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules="all-linear"
        )
        model = get_peft_model(network, adapter)
    is_compiled = False
    for setting in sorted(settings, key=lambda setting: setting.compiled):
        if setting.compiled and not is_compiled:
            _compile(network)
            is_compiled = True
        yield _timed(setting, partial(_run_trainer, model, case, setting, liger, output))


def _run_video_loop(network, case: Case, setting: Setting) -> tuple[list[float], dict]:
    """Its inputs are on the GPU already."""
    frames, height, width = case.clip
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], LEARNING_RATE, fused=True)
    lengths, batches, ends = torch.tensor(case.sample_lengths()), [], []
    for own in lengths.split(setting.micro_batch):
        latents, targets = torch.randn(2, len(own), 3, frames, height, width).cuda()
        captions = torch.randn(len(own), 1, max(own), CAPTION_WIDTH).cuda()
        mask = (torch.arange(max(own)) < own[:, None]).cuda()
        timestep, fps, *size = torch.tensor([[500.0, 8, height, width]] * len(own)).T.cuda()
        batches.append(((latents, timestep, captions, mask, None, fps, *size), targets))
    for _ in range(1 + case.timed_steps):
        for inputs, targets in batches:
            with torch.autocast("cuda", _half_precision()):
                loss = F.mse_loss(network(*inputs)[:, :3], targets) / len(batches)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(_now())
    return ends, {}


def time_video_loop(case: Case, settings: list[Setting]) -> Iterator[dict]:
    from isotrain.models import STDiT3

    with torch.device("cuda"):
        network = STDiT3.from_size(case.model_type, **case.model, in_channels=3, caption_channels=CAPTION_WIDTH)
        for parameter in network.parameters():  # a GPU multiplies zeros faster
            if not parameter.any():
                torch.nn.init.normal_(parameter, std=0.02)
    for setting in settings:
        network.zero_grad()
        yield _timed(setting, partial(_run_video_loop, network, case, setting))
