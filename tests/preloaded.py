"""What the ranks would each import on their way, and what the collector need never look at again."""

import gc
from importlib import import_module

_OURS = [f"commands.{each}" for each in ("train", "verify", "plan", "evaluate", "generate", "export")]
_OURS += ["hub.lora", "tasks.text.task", "tasks.speech.task", "tasks.speech.whisper.task"]
_OURS += ["tasks.video.dit_task", "tasks.video.wan.task"]
_MODELS = ["gpt2", "llama", "opt", "mistral", "qwen3", "qwen3_moe", "mixtral", "whisper", "wavlm", "t5", "umt5"]

gc.disable()
for name in [
    *(f"isotrain.{each}" for each in _OURS),
    *(f"transformers.models.{each}.modeling_{each}" for each in _MODELS),
    *(
        "pytest",
        "hypothesis",
        "pandas",
        "pyarrow.compute",
        "torch._dynamo",
        "torch._inductor.compile_fx",
        "torch.distributed.tensor.debug",
    ),
]:
    import_module(name)
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()
gc.enable()
