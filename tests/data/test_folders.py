"""Each file of a data folder is read or named, and a run's own files are no data."""

from pathlib import Path

import pytest

import isotrain
from isotrain.data import folders
from isotrain.run.folder import RunFolder
from tests.running import assert_same_run, configure, job_file, train_until
from tests.tiny import make_rows, write_jsonl


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        (["contracts.jsonl", "licenses.jsonl", "license_plates.jsonl", "readme_summaries.jsonl"], ["README.md"]),
        (["a.jsonl", "readme.jsonl"], ["LICENSE", "LICENSE-MIT.txt", "README_zh.md", "b.pdf", "deeper/c.jsonl"]),
        (["metadata.jsonl"], ["books.jsonl"]),
        (["train_tickets.jsonl"], ["airlines.jsonl", "buses.jsonl", "test.jsonl"]),
    ],
)
def test_each_file_is_read_or_named(read, left_out, tiny, tmp_path, call):
    for name in [*read, *left_out]:
        (path := tmp_path / "data" / name).parent.mkdir(exist_ok=True)
        write_jsonl(path, [{"prompt": "a", "completion": " cat"}])
    status, shown, said = call("preview", job_file(configure(tmp_path, tiny(), f"data.train={tmp_path}/data")))
    assert status == 0 and f"{len(read)} rows read" in shown + said
    leaving = " ".join(said.split()).partition("leaving out")[2]
    assert [name for name in left_out if name.partition("/")[0] not in leaving] == []


@pytest.mark.parametrize(("source", "output"), [("data", "data"), ("data/**/*.jsonl", "data/runs/x")])
def test_a_run_among_its_data_resumes(source, output, tiny, tmp_path):
    settings = "train.steps=4", "eval.every=1", "eval.samples=1", "eval.max_new_tokens=2"
    isotrain.train(unbroken := configure(tmp_path, tiny(), *settings))
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data/rows.jsonl", make_rows(7))
    config = configure(tmp_path, tiny(), *settings, f"data.train={tmp_path / source}", f"output={tmp_path / output}")
    train_until(config, 2)
    isotrain.train(config)
    assert_same_run(config.output, unbroken.output)


def test_every_file_of_a_run_is_known_as_one(tmp_path):
    run = RunFolder(tmp_path)
    members = [getattr(run, name) for name in dir(RunFolder) if name != "path"]
    assert {member.name for member in members if isinstance(member, Path)} <= folders._RUN_FILES
