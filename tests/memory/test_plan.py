"""The forecast, and what `auto` makes of it. Peaks of whole processes are compared in the benchmarks."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import yaml
from torch.profiler import ProfilerActivity, profile

import isotrain
from isotrain.commands.plan import plan
from isotrain.config.sections import bytes_of
from isotrain.data.cache import cached
from isotrain.engine.update import Updater
from isotrain.memory.usage import resident_bytes
from isotrain.planner import search as planning
from tests.ranks import on_ranks
from tests.running import configure, job_file, losses, start, train_until
from tests.tiny import make_rows, write_jsonl

GIB = 2**30
TIED = ["model.overrides.vocab_size=40000", "model.overrides.tie_word_embeddings=true", "data.train.random_tokens=4"]
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}
SMALL = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 8}


def llama(sizes, *overrides, tokens=256):
    tree = {"model": {"type": "llama", "overrides": sizes}, "data": {"train": {"random_tokens": tokens, "rows": 4096}}}
    return isotrain.load_config(tree, overrides)


@pytest.fixture
def fixed_base(monkeypatch):
    """A test's process holds what the tests before it left."""
    monkeypatch.setattr(planning, "resident_bytes", lambda: GIB // 2)


def test_an_8b_llama_on_512_gpus_agrees_with_arithmetic(call, tmp_path):
    config = llama(LLAMA_8B, f"output={tmp_path}/run", "train.batch_size=512", "parallel.zero=3", tokens=8192)
    before = resident_bytes()
    status, output, _ = call(
        "plan", job_file(config), "runtime.device=cuda", "memory.cap=80GiB", "--nproc", 512, "--json"
    )
    facts = json.loads(output)
    layer = 2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336 + 2 * 4096
    parameters = 32 * layer + 2 * 128256 * 4096 + 4096
    assert status == 0 and facts["parameters"] == parameters == 8_030_261_248 and facts["traced"]
    assert facts["model_state_bytes"] == 16 * (parameters + 2 * 256 * 4096) / 512  # 256 rows pad each table's shards
    assert facts["peak_bytes"] == sum(facts["breakdown"].values()) < 80 * GIB and facts["offloaded_bytes"] == 0
    assert resident_bytes() - before < GIB and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_what_cannot_fit_names_the_cap_and_the_process_count_that_would():
    settings = "runtime.device=cuda", "memory.offload=none", "parallel.zero=3", "train.batch_size=64"
    message = str(plan(llama(LLAMA_8B, *settings, "memory.cap=24GiB"), 2).refusal)
    cap, processes = re.search(r"(memory\.cap=\w+)\. Within this one, (\d+) processes", message).groups()
    assert plan(llama(LLAMA_8B, *settings, cap), 2).facts["fits"]
    fit = [plan(llama(LLAMA_8B, *settings, "memory.cap=24GiB"), int(processes) - n).facts["fits"] for n in (0, 1)]
    assert fit == [True, False]


@pytest.mark.parametrize("name", ["train", "plan", "verify"])
def test_a_cap_that_is_too_small_exits_with_2_before_training(name, job, call, tmp_path):
    status, _, errors = call(name, job_file(job("text", "memory.cap=100MiB")))
    assert status == 2 and "The smallest cap that would do is memory.cap=" in errors and not (tmp_path / "run").exists()


def test_auto_gives_up_no_more_than_the_cap_demands(fixed_base):
    free = plan(llama(SMALL, "train.steps=2")).facts
    assert free["choice"] == {"micro_batch_tokens": 2560, "recompute": 0, "offload": "none", "offload_parts": 0}
    smallest = min(each["peak_bytes"] for each in free["alternatives"])
    caps = [int(1.04 * (smallest + share * (free["peak_bytes"] - smallest))) for share in (1, 0.5, 0)]
    ample, middle, tight = (plan(llama(SMALL, "train.steps=2", f"memory.cap={cap}")).facts for cap in caps)
    assert ample["choice"] == free["choice"] != middle["choice"]
    assert all(
        each["fits"] and each["peak_bytes"] < cap for each, cap in zip((ample, middle, tight), caps, strict=True)
    )
    assert middle["offloaded_bytes"] < tight["offloaded_bytes"] and tight["breakdown"]["optimizer"] == 0


def test_the_forecast_grows_with_neither_batch_nor_validation_nor_steps_but_with_the_longest_sample(
    job, fixed_base, tmp_path
):
    def peak(*overrides):
        return plan(llama(SMALL, "checkpoint.enabled=false", "runtime.compile=false", *overrides)).facts["peak_bytes"]

    assert peak("train={batch_size: 40, steps: 2}") == peak(
        "train={batch_size: 512, steps: 9999}", "data.validation.random_tokens=256"
    )
    long = {"prompt": "the cat " * 55, "completion": "a"}
    files = [write_jsonl(tmp_path / f"{n}.jsonl", make_rows(3000) + [long] * n) for n in (0, 1)]
    configs = [job("text", f"data.train={file}", "runtime.micro_batch_tokens=1") for file in files]
    short, longer = (plan(config).facts["breakdown"]["activations"] for config in configs)
    assert longer > 2 * short


def test_samples_that_keep_their_attention_weights_count_beside_longer_ones(tiny, tmp_path):
    def activations(*lengths):
        rows = [{"input_ids": [5 + n % 7] * length} for n, length in enumerate(lengths * 4)]
        settings = "train={steps: 1000, batch_size: 8}", "data.max_length=1280"
        config = configure(tmp_path / str(lengths), tiny(max_position_embeddings=1280), *settings, rows=rows)
        return plan(config).facts["breakdown"]["activations"]

    assert activations(1280, 1000) >= activations(1000) > activations(1280)


def really_allocated(config):
    """The most that the allocator had handed out during a step's passes, by torch's profiler."""
    engine, work = start(config)
    Updater(engine, 1)
    ready = list(engine._loader.batches(work))
    engine._loader.batches = lambda _: ready
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        engine.backward(work, 1.0)
    events = [each for each in recorded.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(torch.tensor([each.nbytes() for each in sorted(events, key=lambda e: e.start_ns())]).cumsum(0)).item()


@pytest.mark.parametrize(
    "settings", [[], ["memory.recompute=4"], ["model.lora.rank=4"], ["runtime.fast_path=false"], TIED]
)
def test_activations_agree_with_the_profiler(settings):
    sizes = SMALL | {"hidden_size": 128, "intermediate_size": 344}
    config = llama(sizes, "train={steps: 1, batch_size: 3, precision: fp32}", *settings)
    assert plan(config).facts["breakdown"]["activations"] == pytest.approx(
        on_ranks(1, really_allocated, config)[0], rel=0.1
    )


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("speech", []),
        ("speech", ["model.unfreeze=[]", "model.projector=qformer", "model.lora.rank=2"]),
        ("video", ["model.diffusion={objective: iddpm, frame_masks: {random: 0.5}}"]),
        ("text", ["model.lora.rank=2", "model.new_tokens=[<a>]", "train.precision=bf16"]),
    ],
)
def test_every_task_is_traced_without_running_an_encoder(task, settings, job, call, tmp_path, monkeypatch):
    monkeypatch.setattr("isotrain.data.features.Encoding.fill", None)
    config = job(task, *settings, "parallel={zero: 3, sequence: 2}")
    status, output, _ = call("plan", job_file(config), "--nproc", 4)
    assert status == 0 and "rough guess" not in output and "4 processes at stage 3" in output
    assert all(word in output for word in ("weights", "gradients", "activations", "checkpoints", "Alternatives"))


def test_the_choice_is_recorded_reused_and_changes_nothing(job, fixed_base, monkeypatch):
    free = job("text", "train.steps=4", name="free")
    isotrain.train(free)
    parts = plan(free).facts["breakdown"]
    monkeypatch.setattr(planning, "MARGIN", 0)
    monkeypatch.setattr("isotrain.planner.estimates.MARGIN", 0)
    config = job(
        "text",
        "train.steps=4",
        f"memory.cap={sum(parts.values()) - parts['saving'] - parts['activations'] // 3}",
        name="capped",
    )

    def recorded():
        tree = yaml.safe_load(Path(config.output, "config.yaml").read_text())
        return tree["memory"] | tree["runtime"]

    train_until(config, 2)
    first = recorded()
    assert "auto" not in (first["offload"], first["offload_parts"]) and (
        first["recompute"] or first["micro_batch_tokens"] < 2560
    )
    monkeypatch.setattr(planning, "resident_bytes", lambda: 0)  # there would be room for more now
    isotrain.train(config)
    assert recorded() == first and losses(config.output) == pytest.approx(losses(free.output), abs=1e-5)


class Picky(isotrain.Task, isotrain.Examples):
    """Its shapes depend on its weights' values, and it builds on a layer that it keeps."""

    layer = torch.nn.Linear(3, 3)

    def __len__(self):
        return 8

    def batch(self, draws):
        return torch.ones(len(draws), 3)

    def examples(self, split):
        return self if split == "train" else None

    def build(self):
        class Module(torch.nn.Sequential):
            def forward(self, x):
                return {"loss": (y := self[0](x))[y > y.min().item()].sum()}

        return Module(self.layer)


def test_a_task_that_cannot_be_traced_trains_on_a_guess(tmp_path, capsys):
    config = isotrain.load_config({"output": str(tmp_path / "run"), "memory": {"cap": resident_bytes() + GIB}})
    assert isotrain.train(config, Picky(config))["status"] == "finished" and "rough guess" in capsys.readouterr().err
    assert type(Picky.layer.weight) is torch.nn.Parameter


def test_pages_of_the_cache_leave_memory_once_they_are_read():
    schema = pa.schema({"x": pa.int64()})
    entry = cached("large", schema, lambda _: (pa.record_batch([np.arange(2**18)], schema=schema) for _ in range(16)))

    def resident_kib():
        return int(re.search(r"large/examples.arrow\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())[1])

    assert entry.column("x").sum() == 16 * np.arange(2**18).sum() and resident_kib() == 0
    assert entry.table["x"][5].as_py() == 5 and resident_kib() > 0


@pytest.mark.parametrize(("text", "size"), [("3GiB", 3 * GIB), ("1.5 gib", 1.5 * GIB), ("500MB", 5e8), (2**21, 2**21)])
def test_sizes(text, size):
    assert bytes_of(isotrain.load_config({"memory": {"cap": text}}).memory.cap) == size


@pytest.mark.parametrize("text", ["3", "1.5", "3G", "-1GiB", "lots"])
def test_a_cap_needs_its_unit(text):
    with pytest.raises(isotrain.UserError, match=r"memory\.cap: expected"):
        isotrain.load_config({}, [f"memory.cap={text}"])
