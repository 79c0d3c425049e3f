"""What the ranks would each import on their way, and what the collector need never look at again."""

import gc
from importlib import import_module

_OURS = ["commands.train", "commands.verify", "commands.trained", "tasks.text.task", "tasks.text.lora"]
_OURS += ["tasks.speech.task", "tasks.speech.whisper.task", "tasks.video.wan.task"]
_MODELS = ["gpt2", "llama", "opt", "mistral", "whisper", "wavlm", "t5", "umt5"]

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
