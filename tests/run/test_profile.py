import gzip
import json

import pytest

import isotrain
from isotrain.run.profile import PHASES
from tests.ranks import on_ranks
from tests.running import assert_same_run, configure, job_file


def spans(run):
    with gzip.open(run / "trace.json.gz") as file:
        return [event for event in json.load(file)["traceEvents"] if event.get("cat") == "user_annotation"]


def test_the_phases_add_up_to_the_steps_and_change_nothing(tiny, tmp_path, call):
    isotrain.train(configure(tmp_path / "plain", tiny(), "train.steps=5"))
    status, _, errors = call("train", job_file(configure(tmp_path, tiny(), "train.steps=5")), "--profile")
    assert status == 0 and all(f"  {name} " in errors for name in PHASES) and "trace.json.gz" in errors
    assert_same_run(tmp_path / "run", tmp_path / "plain/run")
    seconds = json.loads((tmp_path / "run/summary.json").read_text())["profile"]
    steps = {span["name"]: span["dur"] / 1e6 for span in spans(tmp_path / "run") if span["name"].startswith("step")}
    assert list(steps) == ["step 3", "step 4"] and 2 * sum(seconds.values()) == pytest.approx(sum(steps.values()), 0.02)
    assert [name for name in PHASES if not seconds[name]] == ["communication", "offload"]


def test_communication_and_offload_show_in_a_run_of_one_step(tiny, tmp_path):
    config = configure(tmp_path, tiny(), "runtime.profile=true", "parallel.zero=3", "memory.offload=disk")
    assert all(on_ranks(2, isotrain.train, config)[0]["profile"][name] > 0 for name in PHASES)
    assert any(span["name"].startswith("FSDP::all_gather") for span in spans(tmp_path / "run"))
