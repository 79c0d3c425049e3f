import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest
from typer.main import get_command

from isotrain import load_config, recipes
from isotrain.cli.app import app
from tests.running import command, lines
from tests.tiny import make_rows, write_jsonl


@pytest.fixture
def job(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "train.jsonl", make_rows(9))
    (tmp_path / "job.yaml").write_text(f"task: text\nmodel:\n  name: {tiny()}\ndata:\n  train: train.jsonl\n")
    return "job.yaml"


def test_train_then_eval_generate_and_export(job, tmp_path, call, monkeypatch):
    result = command("train", job, "data.validation=train.jsonl", "model.lora.rank=2")
    assert result.returncode == 0, result.stderr
    for expected in ["trainable", "Fast path", "step 2/2", "loss", "tokens/s", "TFLOP/s", "GiB", "left", "val_loss"]:
        assert expected in result.stderr and expected in (tmp_path / "runs/job/train.log").read_text()
    assert "\x1b" not in result.stderr and "\r" not in result.stderr
    assert sorted(path.name for path in tmp_path.glob("runs/job/[!.]*")) == [
        "checkpoints",
        "config.yaml",
        "metrics.jsonl",
        "model",
        "report.html",
        "summary.json",
        "train.log",
    ]

    monkeypatch.chdir("runs")
    status, output, _ = call("eval", "job")
    assert (status, json.loads(output)["val_loss"]) == (0, pytest.approx(lines("job", "val_loss")[-1]["val_loss"]))
    greedy, hot = (call("generate", "job", "-p", "a", "--max-new-tokens", "9", "--temperature", t) for t in "09")
    assert greedy[0] == hot[0] == 0 and greedy[1] != hot[1]
    assert call("export", "job", "merged", "--merge")[0] == 0 and (tmp_path / "runs/merged/model.safetensors").exists()
    assert json.loads(call("eval", "merged")[1])["val_loss"] == pytest.approx(json.loads(output)["val_loss"], abs=1e-4)
    for arguments, message in [
        (["export", "job", "merged"], "exists already"),
        (["eval", "."], "not a run folder"),
        (["eval", "job", "optimizer.lr=1"], "optimizer.lr: has no effect"),
    ]:
        status, _, errors = call(*arguments)
        assert status == 2 and message in errors


def test_a_terminal_gets_a_progress_bar(job):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "140", "NO_COLOR": "1"}
    with subprocess.Popen([sys.executable, "-m", "isotrain", "train", job], stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    assert process.returncode == 0 and "━" in shown.decode() and "step 2/2  loss" in shown.decode()
    assert all(phase in shown for phase in (b"Forecasting memory", b"Loading the model", b"Writing the model"))
    assert not re.search(rb"\x1b\[[0-9;]*[1-9][0-9]m", shown)
    assert all(said in shown for said in (b"the last loss was", b"runs/job/model", b"isotrain generate runs/job"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.warmpu=3", "did you mean optimizer.warmup?"),
        ("train.steps=ten", "train.steps: expected a valid integer"),
        ("data.train=trian.jsonl", "no such file: trian.jsonl; did you mean train.jsonl?"),
        ("data.train=columns.jsonl", "columns.jsonl, line 1, field 'completion': missing"),
        ("data.train=other.csv", "found x, y"),
        ("data.train=empty.jsonl", "empty.jsonl is empty"),
        ("data.validation=header.csv", "header.csv is empty"),
        ("model.name=./no/such/model", "model.name: no such folder"),
        ("model.name=.", "model.name: can't load a model"),
        ("model.name=null", "model.name: required"),
        ("task=painting", "task: expected text"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(override, message, job, tmp_path, call):
    files = {"columns.jsonl": '{"prompt": "a"}', "other.csv": "x,y\n1,2", "empty.jsonl": "", "header.csv": "text\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    status, _, errors = call("train", job, override)
    assert status == 2 and errors.count("error: ") == 1 and message in errors.partition("error: ")[2]
    assert not (tmp_path / "runs").exists()


def test_an_unknown_hub_model_in_a_real_process(job):
    result = command("train", job, "model.name=nobody/no-such-model", env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 2
    [message] = result.stderr.splitlines()
    assert message.startswith("error: model.name") and "nobody/no-such-model" in message


def test_preview(job, tmp_path, call):
    rows = [{"prompt": "[red]the\x1b[2J cat: ", "label": "sat"}, {"prompt": "a" + " cat" * 200, "label": "x"}]
    write_jsonl(tmp_path / "train.jsonl", rows)
    status, output, _ = call("preview", job)
    assert status == 0 and "[red]the\\x1b[2J cat:⟦ sat<eos>⟧" in output and "\x1b" not in output
    assert "2 rows read, 1 kept, 1 dropped (longer than data.max_length)" in output and "█" in output
    assert not (tmp_path / "runs").exists()


def test_init_lists_and_copies_recipes(tmp_path, call, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [line.split()[0] for line in call("init")[1].splitlines()] == list(recipes.available())
    assert call("init", "demo")[0] == 0
    assert load_config("demo.yaml").data.train == str(tmp_path / "demo-train.jsonl")
    (tmp_path / "demo.yaml").write_text("mine")
    assert call("init", "demo")[0] == call("init", "nothing")[0] == 2
    assert (tmp_path / "demo.yaml").read_text() == "mine"


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["train", "demo", "misspelt=1"]])
def test_help_and_config_errors_do_not_wait_for_torch(arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "isotrain", *arguments], capture_output=True)
    imported = {line.rpartition(b"|")[2].strip() for line in result.stderr.splitlines()}
    assert b"typer" in imported and b"torch" not in imported


def test_version_examples_and_schema(call):
    assert call("--version")[:2] == (0, f"isotrain {version('isotrain')}\n")
    for name in get_command(app).commands:
        assert f"Example: isotrain {name}" in call(name, "--help")[1]
    schema = json.loads(call("schema")[1])
    assert schema["$defs"]["Optimizer"]["properties"]["lr"]["description"].startswith("The peak learning rate.")


@pytest.mark.parametrize(("typed", "offered"), [("pl", "plan"), ("train de", "demo"), ("train ./j", "./job.yaml")])
def test_shell_completion(typed, offered, job):
    asked = {"_ISOTRAIN_COMPLETE": "complete_bash", "COMP_WORDS": f"isotrain {typed}"}
    assert command(env=os.environ | asked | {"COMP_CWORD": str(len(typed.split()))}).stdout.split() == [offered]
