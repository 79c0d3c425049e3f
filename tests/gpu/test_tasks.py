"""Every task through its whole life, on one GPU and on two."""

from pathlib import Path

import pytest
import torch

import isotrain
from isotrain.commands.evaluate import evaluate
from isotrain.commands.export import export
from isotrain.commands.trained import Trained
from isotrain.engine.engine import Engine
from tests import reference
from tests.gpu.jobs import CARDS, MODELS, TASKS
from tests.parallel.test_layouts import layout
from tests.ranks import SIMULATED, on_ranks
from tests.run.test_surroundings import fail_then_finish
from tests.running import lines, losses, mean_loss, start, train_until, verify_each
from tests.tasks.test_probes import FAULTS, assert_is_caught

OFFLOADED = "memory.offload=cpu", "runtime.micro_batch_tokens=60"
WAYS = {
    "plain": [],
    "offloaded": OFFLOADED,
    "compiled": ["runtime.compile=true"],
    "offloaded-compiled": [*OFFLOADED, "runtime.compile=true"],
}
# A real GPU runs every case. The simulated one leaves these to `make test-all`.
WIDE = [pytest.mark.slow] if SIMULATED else []
# Any two settings meet in each task.
COMPILED = [(task, "H100", "offloaded-compiled") for task in TASKS] + [(task, "T4", "compiled") for task in TASKS]
COMPILED += [("lora", "H100", "compiled"), ("dpo", "H100", "offloaded-compiled"), ("reward", "H100", "compiled")]
COMPILED += [("grpo", "H100", "compiled"), ("qlora", "H100", "offloaded-compiled"), ("experts", "H100", "compiled")]
QUICK = [("gpt2", "H100", "offloaded-compiled")]
VARIANTS = ["ipo", "kto", "rloo", "qlora", "muon", "opensora", "tower", "augmented", "prefix"]
CASES = [pytest.param(*case, marks=[] if case in QUICK else WIDE) for case in COMPILED]
CASES += [pytest.param(name, "H100", "plain", marks=WIDE if name in VARIANTS else []) for name in TASKS + MODELS]
CASES += [(task, "T4", "offloaded") for task in TASKS]
CASES += [pytest.param(name, "T4", "offloaded", marks=WIDE) for name in ("dpo", "reward", "distill", "grpo", "qlora")]
CASES += [("muon", "T4", "offloaded")]
SHORT_RUN = "train.steps=4", "train.ema=0.5", "eval.every=4", "eval.samples=1"


def assert_resumes(unbroken, stopped):
    isotrain.train(unbroken)
    train_until(stopped, 2)
    summary = isotrain.train(stopped)
    assert summary["resumed_at"] == [2] and summary["device"] == "cuda" and summary.get("path", "fast") == "fast"
    return summary


def same_losses(config, steps=slice(None)):
    """A real GPU's atomic additions come in any order."""
    near_zero = 1e-4 if config.task == "rl" and not SIMULATED else 0  # its loss is a small difference of terms near 1
    return pytest.approx(losses(config.output)[steps], rel=0 if SIMULATED else 2e-3, abs=near_zero)


@pytest.mark.parametrize(("name", "gpu", "way"), CASES)
def test_verify_resume_evaluate_generate_and_export(name, gpu, way, jobs, card, tmp_path):
    card(gpu)
    settings = f"train.precision={CARDS[gpu]}", *WAYS[way], *SHORT_RUN
    unbroken, config = jobs(name, *settings), jobs(name, *settings)
    verdict = isotrain.verify(config, steps=2)
    assert verdict.passed, str(verdict)

    summary, run = assert_resumes(unbroken, config), Path(config.output)
    # On a real GPU, rounding may tip a sampled token. The steps after a resume share a rollout with those before it.
    compared = slice(None if SIMULATED or config.task != "rl" else config.method.updates)
    assert losses(run)[compared] == same_losses(unbroken, compared)
    assert "without compilation" not in (run / "train.log").read_text()
    assert lines(run, "step", "samples.jsonl")

    own = [f"task={config.task}"] if name == "anchored" else []
    if config.task == "rl":
        assert "stock generate" not in (run / "train.log").read_text()
        assert evaluate(Trained(run, [f"method.rewards={config.method.rewards}"])).keys() == summary["best"].keys()
    else:  # the export holds fp32 weights, where the run held the frozen ones in 16 bits
        assert evaluate(Trained(run, own))["val_loss"] == pytest.approx(summary["best"]["val_loss"], rel=2e-3)
    options = {"out": tmp_path / "out.gif"} if config.task == "video" else {"max_new_tokens": 3}
    answer = isotrain.load_model(run, own)(jobs.prompt(config), **({} if name == "reward" else options))
    assert Path(answer).stat().st_size if config.task == "video" else isinstance(answer, str | float)

    export(Trained(run, own, checkpoint="last"), tmp_path / "model")
    files = [path.relative_to(run / "model") for path in (run / "model").rglob("*.safetensors")]
    assert files and all((tmp_path / "model" / f).read_bytes() == (run / "model" / f).read_bytes() for f in files)


def gradients_on(device, config):
    config = config.model_copy(deep=True)
    config.runtime.device = device
    engine, work = start(config, randomise_zeros=True)
    loss = mean_loss(engine.backward(work, 1.0))
    return loss, {name: grad.cpu() for name, grad in reference.gradients(engine.model).items() if grad is not None}


@pytest.mark.parametrize("name", TASKS + MODELS)
def test_in_fp32_a_gpu_gives_the_gradients_of_a_cpu(name, jobs):
    """Dropout masks, noise and fresh weights included."""
    config = jobs(name)
    (loss, gradients), (expected_loss, expected) = gradients_on("cuda", config), gradients_on("cpu", config)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    reference.assert_same_gradients(gradients, expected)


@pytest.mark.parametrize("name", FAULTS)
def test_the_probe_and_verify_catch_a_planted_fault(name, jobs):
    assert_is_caught(jobs(name), FAULTS[name])


def test_an_error_in_a_pass_saves_offloaded_state(jobs):
    unbroken, config = (jobs("gpt2", *OFFLOADED, *SHORT_RUN) for _ in range(2))
    isotrain.train(unbroken)
    assert fail_then_finish(config, Engine, "backward", 3) == [2]
    assert losses(config.output) == same_losses(unbroken)


def verify_and_resume(to_verify, unbroken, stopped):
    verdicts = verify_each(to_verify)
    assert_resumes(unbroken, stopped)
    return verdicts


@pytest.mark.parametrize(
    ("gpu", "settings"),
    [
        pytest.param("H100", [layout(3, 2)], id="split"),
        pytest.param("T4", [layout(2)], id="stage2", marks=WIDE),
        pytest.param("H100", [layout(3), *OFFLOADED], id="stage3-offloaded", marks=WIDE),
        pytest.param("T4", [layout(0), *OFFLOADED], id="stage0-offloaded", marks=WIDE),
    ],
)
def test_two_ranks(gpu, settings, jobs, card):
    """Over NCCL if there are two GPUs. Otherwise the ranks share one, over gloo."""
    card(gpu)
    settings = f"train.precision={CARDS[gpu]}", *settings
    names = [
        name
        for name in [*TASKS, "lora", "dpo", "ipo", "kto", "reward", "distill", "grpo", "muon"]
        if name != "whisper" or layout(3, 2) not in settings
    ]
    unbroken, stopped = (jobs("gpt2", *settings, *SHORT_RUN) for _ in range(2))
    configs = [jobs(name, *settings) for name in names]
    verdicts = on_ranks(2, verify_and_resume, configs, unbroken, stopped, on_gpus=True)[0]
    assert not {name: str(verdict) for name, verdict in zip(names, verdicts, strict=True) if not verdict.passed}
    assert losses(stopped.output) == same_losses(unbroken)


@pytest.mark.parametrize(
    ("size", "gpu", "settings"),
    [
        pytest.param(2, "H100", [], id="two_ranks"),
        pytest.param(2, "T4", ["parallel.zero=0", *OFFLOADED], id="two_ranks-offloaded", marks=WIDE),
        pytest.param(2, "H100", ["runtime.compile=true"], id="two_ranks-compiled", marks=WIDE),
        pytest.param(4, "H100", ["parallel.zero=3", "parallel.sequence=2", *OFFLOADED], id="four_ranks", marks=WIDE),
    ],
)
def test_tensor_and_expert_groups(size, gpu, settings, jobs, card):
    card(gpu)
    tensor = f"train.precision={CARDS[gpu]}", "parallel.tensor=2", *settings
    both = *tensor, "parallel.experts=2"
    configs = [jobs("experts", *both), jobs("qlora", *both)]
    configs += [jobs(name, *tensor) for name in (["lora", "dpo", "grpo", "muon"] if settings or not SIMULATED else [])]
    unbroken, stopped = (jobs("experts", *both, *SHORT_RUN) for _ in range(2))
    verdicts = on_ranks(size, verify_and_resume, configs, unbroken, stopped, on_gpus=True)[0]
    assert not [str(verdict) for verdict in verdicts if not verdict.passed]
    assert losses(stopped.output) == same_losses(unbroken)


def test_a_run_on_a_gpu_is_evaluated_on_a_cpu_in_the_cpus_own_precision(jobs, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    config = jobs("lora", "train.precision=fp16", "train.steps=2")
    isotrain.train(config)
    on_cpu = ["runtime.device=cpu"]
    for checkpoint in (None, "last"):
        results = [
            evaluate(Trained(Path(config.output), on_cpu + asked, checkpoint))
            for asked in ([], ["train.precision=fp32"], ["train.precision=fp16"])
        ]
        assert results[0] == results[1] != results[2]
