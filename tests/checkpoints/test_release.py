"""What the release e163641 wrote, and the programs that were written against it."""

import json
import runpy
import sys
import tarfile
from pathlib import Path

import pytest

import isotrain
from tests.checkpoints.release import ARCHIVE, JOBS, STEPS, STOPPED_AFTER, configure, weight_sums
from tests.running import lines

INPUTS = {"speech": "sounds/0.wav", "whisper": "sounds/0.wav"}


@pytest.fixture
def release(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def moved_bases(config):
    """The archive is not where it was made, so the frozen parts that an export knows by name are named again."""
    names = {key: getattr(config.model, key) for key in ("name", "encoder", "text_encoder")}
    return [f"model.{key}={name}" for key, name in names.items() if name is not None]


def timeless(line):
    return {name: value for name, value in line.items() if name not in ("seconds", "peak_bytes")}


def comparable(sums):
    """Softmax ignores the keys' bias, so AdamW moves it by rounding alone. On another processor, the release itself
    doesn't reproduce those of STDiT3."""
    return {name: total for name, total in sums.items() if not name.endswith("cross_attn.kv_linear.bias")}


@pytest.mark.parametrize("job", JOBS)
def test_a_stopped_run_exports_and_resumes(job, release, call, monkeypatch):
    monkeypatch.setattr("isotrain.data.order.MOST_LISTED", 0)  # as for data so large that a new run has another order
    config, unbroken = configure(job, f"runs/{job}"), json.loads(Path("unbroken.json").read_text())[job]
    config.runtime.device = "cpu"
    status, _, said = call("export", config.output, "midway", "--checkpoint", "last", *moved_bases(config))
    assert status == 0 and list(Path("midway").rglob("*.safetensors")), said

    summary = isotrain.train(config)
    assert (summary["resumed_at"], summary["step"]) == ([STOPPED_AFTER], STEPS)
    expected = [pytest.approx(timeless(line), rel=1e-4) for line in unbroken["lines"]]
    assert list(map(timeless, lines(config.output, "step"))) == expected
    assert comparable(weight_sums(config.output)) == pytest.approx(comparable(unbroken["weights"]), rel=1e-3)

    assert call("export", config.output, "finished")[0] == 0
    answer = isotrain.load_model("finished")(INPUTS.get(job, "the cat"))
    assert Path(answer).is_file() if config.task == "video" else isinstance(answer, str)


def run_example(name, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    try:
        runpy.run_path(f"examples/{name}", run_name="__main__")
    except SystemExit as exit:
        assert not exit.code


@pytest.mark.parametrize(("command", "result"), [("train", "'finished'"), ("plan", "'fits': True"), ("verify", "PASS")])
def test_its_example_task_runs_unchanged(command, result, release, monkeypatch, capsys):
    run_example("sorting.py", [command, "train.steps=4", "train.precision=fp32"], monkeypatch)
    assert result in capsys.readouterr().out


def test_its_example_of_training_from_python_runs_unchanged(release, tiny, monkeypatch, capsys):
    tiny_run = [f"model.name={tiny(max_position_embeddings=256)}", "train.steps=2", "eval.samples=0"]
    run_example("finetune.py", tiny_run, monkeypatch)
    assert "after step 2" in capsys.readouterr().out
