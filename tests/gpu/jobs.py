"""A tiny job for each task, and for each kind of attention. A new task or feature adds its own here."""

from functools import cached_property
from pathlib import Path

import numpy as np

import isotrain
from tests.families import save_tiny
from tests.footage import configure_video, save_opensora, save_text_encoder, save_wan, write_footage
from tests.pictures import configure_vision, save_vision_model
from tests.pretraining.corpora import documents, stream_of
from tests.running import configure
from tests.sounds import configure_speech, save_encoder, save_whisper, write_recordings
from tests.tasks.post_training.jobs import job
from tests.tasks.post_training.plain import make_pairs
from tests.tasks.rl.jobs import VARIETY, make_prompts, rl_job, save_reward_model
from tests.tiny import DROPOUT, make_rows, with_system_prompts

TASKS = ["gpt2", "speech", "whisper", "stdit3", "wan"]
#: Further models of those tasks.
MODELS = [
    "llama",
    "lora",
    "gemma2",
    "mixtral",
    "wavlm",
    "dit",
    "anchored",
    "hybrid",
    "sinks",
    "qlora",
    "muon",
    "opensora",
    "vision",
    "tower",
    "prefix",
    "dora",
    "augmented",
]
SAMPLING = ["grpo", "rloo"]
MODELS += ["dpo", "ipo", "kto", "reward", "distill", *SAMPLING]
#: Each card with the precision that `auto` chooses on it.
CARDS = {"H100": "bf16", "T4": "fp16"}


class Jobs:
    """Calling it gives the config of a job, in fp32 and with validation data, in a folder of its own."""

    def __init__(self, tiny, folders):
        self._tiny, self._new_folder = tiny, folders.mktemp

    def __call__(self, name, *overrides):
        config = getattr(self, f"_{name}")(self._new_folder(name))
        return isotrain.load_config(config.model_dump(), ["runtime.device=cuda", *overrides])

    def prompt(self, config):
        """Something to generate from."""
        return Path(self._recordings).with_name("0.wav") if config.task == "speech" else "the cat"

    def _text(self, folder, model, *overrides):
        return configure(
            folder, model, "train.batch_size=5", *overrides, rows=make_rows(11), validation=make_rows(3, 1)
        )

    def _gpt2(self, folder):
        return self._text(folder, self._tiny("gpt2", **DROPOUT["gpt2"]))

    def _llama(self, folder):
        return self._text(folder, self._tiny("mistral"))  # grouped heads and a window, for the variable-length kernel

    def _prefix(self, folder):
        rows, validation = with_system_prompts(make_rows(11)), with_system_prompts(make_rows(3, 1))
        return configure(folder, self._tiny("qwen2"), "train.batch_size=5", rows=rows, validation=validation)

    def _lora(self, folder):
        return self._text(folder, self._tiny("qwen3"), "model.lora={rank: 3, dropout: 0.2}", "model.new_tokens=[<a>]")

    def _dora(self, folder):
        """With a module that is trained in full, named validation sets and a metric of generated outputs."""
        lora = "model.lora={rank: 3, use_dora: true, use_rslora: true, modules_to_save: [lm_head]}"
        sets = f"data.validation={{a: {folder}/validation.jsonl, b: {folder}/train.jsonl}}"
        return self._text(folder, self._tiny("qwen2"), lora, sets, "eval={metrics: [exact_match], max_new_tokens: 2}")

    def _qlora(self, folder):
        """With experts in NF4 too, all of which take every token."""
        model = save_tiny("qwen3_moe", folder / "base", num_experts_per_tok=4)
        return self._text(folder, model, "model.lora={}", "model.quantize=nf4")

    def _experts(self, folder):
        model = save_tiny("qwen3_moe", folder / "base", num_experts_per_tok=4, attention_dropout=0.2)
        return self._text(folder, model, "model.router_loss=true")

    def _muon(self, folder):
        """Pretraining: on token shards, with documents kept apart, and the wsd schedule."""
        np.save(folder / "shard.npy", stream_of(documents(25)))
        data = f"data={{train: {{tokens: {folder}/shard.npy}}, holdout: 0.2, max_length: 30, isolate_documents: true}}"
        optimizer = "optimizer={name: muon, schedule: wsd, warmup: 0.25, decay: 2}"
        return configure(folder, self._tiny("mistral"), "train.batch_size=5", data, optimizer)

    def _anchored(self, folder):
        """A user's own loss, with a frozen reference."""
        task = f"task={Path(__file__).parents[2]}/examples/anchored.py:Anchored"
        return self._text(folder, self._tiny("mistral"), task, f"method.reference={self._tiny('qwen3')}")

    def _hybrid(self, folder):
        """With a tower, too."""
        return self._text(folder, save_tiny("qwen3_5", folder / "base", whole=True))

    def _sinks(self, folder):
        """With adapters on its experts, all of which take every token."""
        return self._text(folder, save_tiny("gpt_oss", folder / "base", num_experts_per_tok=4), "model.lora={}")

    def _post_training(self, folder, task, model, *overrides, **method):
        make = make_rows if task == "distill" else make_pairs
        settings = "train.batch_size=5", "optimizer.lr=1e-4", *overrides
        return job(folder, task, self._tiny(model), *settings, rows=make(11), validation=make(3, 1), **method)

    def _dpo(self, folder):
        return self._post_training(folder, "preference", "mistral", reference=self._tiny("qwen3"), sft_weight=0.2)

    def _ipo(self, folder):
        return self._post_training(folder, "preference", "gemma2", "model.lora={rank: 3, dropout: 0.2}", name="ipo")

    def _kto(self, folder):
        return self._post_training(folder, "preference", "llama", name="kto")

    def _reward(self, folder):
        return self._post_training(folder, "reward", "qwen3", "model.lora.rank=3")

    def _distill(self, folder):
        return self._post_training(folder, "distill", "llama", teacher=self._tiny("mistral", vocab_size=384), beta=0.5)

    def _grpo(self, folder):
        settings = "train.batch_size=3", "optimizer.lr=1e-5"
        return rl_job(folder, self._tiny("mistral"), *settings, validation=make_prompts(2, 1), beta=0.1, updates=3)

    def _rloo(self, folder):
        """With a reward model, and the adapter's base as the reference."""
        rewards = [VARIETY, save_reward_model(folder / "judge")]
        settings = "train.batch_size=3", "optimizer.lr=1e-5", "model.lora={rank: 3, dropout: 0.2}"
        return rl_job(
            folder, self._tiny("qwen3"), *settings, validation=make_prompts(2, 1), name="rloo", rewards=rewards
        )

    def _gemma2(self, folder):
        return self._text(folder, self._tiny("gemma2"))

    def _mixtral(self, folder):
        # All experts take every token: with a choice, rounding could tip a token to another expert.
        return self._text(folder, self._tiny("mixtral", num_experts_per_tok=3))

    @cached_property
    def _recordings(self):
        return write_recordings(self._new_folder("recordings") / "clips")

    def _speech(self, folder, encoder="whisper", *overrides):
        models = self._tiny("qwen3"), save_encoder(encoder, folder / "encoder")
        return configure_speech(folder, self._recordings, *models, f"data.validation={self._recordings}", *overrides)

    def _augmented(self, folder):
        return self._speech(
            folder, "whisper", "data.augment={speeds: [0.9, 1.1], noise_snr: [5, 20], spec_augment: {}}"
        )

    def _wavlm(self, folder):
        return self._speech(folder, "wavlm", "model.unfreeze=[encoder]")

    def _whisper(self, folder):
        data = {"train": self._recordings, "validation": self._recordings}
        tree = {"task": "speech", "model": {"name": save_whisper(folder / "whisper")}, "data": data}
        return isotrain.load_config(tree | {"output": str(folder / "run")}, ["train={precision: fp32, batch_size: 4}"])

    def _vision(self, folder, family="qwen3_vl", *overrides):
        model = save_vision_model(family, folder / "base")
        return configure_vision(folder, model, f"data.validation={folder}/train.jsonl", *overrides)

    def _tower(self, folder):
        return self._vision(folder, "gemma3", "model.unfreeze=[encoder, projector]")

    @cached_property
    def _footage(self):
        folder = self._new_folder("footage")
        return write_footage(folder / "clips"), save_text_encoder("t5", folder / "t5")

    def _stdit3(self, folder, model="stdit3"):
        # One bucket, since each shape is compiled apart.
        data = f"data.validation={self._footage[0]}", "data.buckets=[{size: 10x6, frames: 3}]"
        return configure_video(folder, self._footage, *data, "model.overrides.depth=1", model=model)

    def _opensora(self, folder):
        released = "model.type=null", "model.overrides={}", "model.compressor.type=vae", *save_opensora(folder)
        data = f"data.validation={self._footage[0]}", "data.buckets=[{size: 16x16, frames: 6}]", "data.windows=1"
        return configure_video(folder, self._footage, *released, *data)

    def _dit(self, folder):
        return self._stdit3(folder, "dit")

    def _wan(self, folder):
        data = {"train": self._footage[0], "validation": self._footage[0], "max_length": 90}
        tree = {
            "task": "video",
            "output": str(folder / "run"),
            "model": {"name": save_wan(folder / "wan")},
            "data": data,
        }
        settings = "data.buckets=[{size: 24x8, frames: 5}]", "train={precision: fp32, batch_size: 4}"
        return isotrain.load_config(tree, [*settings, "eval.sampler_steps=2"])
