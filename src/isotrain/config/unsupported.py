"""Features that other trainers have and isotrain doesn't, so that asking for one gets that answer."""

import re
from typing import NamedTuple


class Feature(NamedTuple):
    #: It is searched for in `key=value`, in lower case and without `-` and `_`.
    pattern: str
    name: str
    instead: str


FEATURES = [
    Feature(r"=ppo(trainer)?$|\bppo\b.*=|(valuehead|critic).*=", "PPO", "use task=rl with method.name grpo or rloo"),
    Feature(r"=(onlinedpo|xpo|nashmd|cpo|bco|gkd|prm)$", "this post-training method", "see method.name for ours"),
    Feature(
        r"pipeline(parallel|=|\.|stage)|\bpp(size)?=",
        "pipeline parallelism",
        "use parallel.zero=3, and parallel.tensor",
    ),
    Feature(r"context(parallel)|parallel\.(context|ring)|ringatt", "ring attention", "use parallel.sequence"),
    Feature(r"parallel\.zero=1$", "ZeRO stage 1", "use parallel.zero=2, which trains the same model in less memory"),
    Feature(r"fp8|float8|fp4", "training in 8-bit or 4-bit floats", "use train.precision=bf16"),
    Feature(
        r"optim.*=.*(8bit|paged|adafactor|lion|sgd|galore|lamb|shampoo|soap|schedulefree)|galore",
        "optimizers other than AdamW and Muon",
        "to save memory, use memory.offload; a task of your own can bring an UpdateRule",
    ),
    Feature(
        r"quanti[sz].*=.*(int8|8bit|gptq|awq|hqq|int4)|loadin8bit|doublequant|\bqat\b",
        "quantisation other than NF4",
        "use model.quantize=nf4",
    ),
    Feature(
        r"prefixtuning|prompttuning|ptuning|\bia3\b|adalora|\bvera\b|loftq|pissa|loraplus|relora|initloraweights",
        "adapters other than LoRA, DoRA and rsLoRA",
        "use model.lora; for LoRA+, give lora_B its own rate in optimizer.groups",
    ),
    Feature(r"neftune", "NEFTune", "a task of your own can add noise to the embeddings"),
    Feature(r"labelsmoothing", "label smoothing in supervised training", "a task of your own can have that loss"),
    Feature(r"vllm|sglang", "sampling through vLLM or SGLang", "RL samples with its own batched decoder"),
    Feature(r"pushtohub|hubmodelid", "uploading to the hub", "run hf upload on the export"),
    Feature(r"mlflow|comet|neptune|clearml", "trackers other than TensorBoard and Weights & Biases", "use a callback"),
    Feature(r"streaming=", "streaming data", "isotrain prepare tokenises a corpus of any size ahead"),
    Feature(r"device=(mps|xpu|tpu|xla|npu|hpu)", "devices other than CPUs and CUDA GPUs", "use runtime.device=cpu"),
    Feature(
        r"task=(.*classif.*|mlm|ner|seq2seq|embeddings?|retrieval|tts|detection|segmentation)$",
        "this kind of task",
        "a task of your own can train any PyTorch module",
    ),
]


def refusal(key: str, value: object) -> str | None:
    """For a setting that isotrain has refused: the message, if it asks for one of these features."""
    if re.search(r"[./]", str(value)):  # the name of a file or a model asks for nothing
        value = ""
    asked = re.sub(r"[-_]", "", f"{key}={value}".lower())
    for feature in FEATURES:
        if re.search(feature.pattern, asked):
            return f"{key}: isotrain doesn't support {feature.name}; {feature.instead}. See docs/limits.md"
    return None
