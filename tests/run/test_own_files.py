"""We delete and overwrite only what we wrote, wherever a folder lies."""

import os
import shutil
from pathlib import Path

import pytest

import isotrain
from isotrain import UserError
from isotrain.commands.export import export as export_model
from isotrain.commands.trained import Trained
from isotrain.files import atomic_write
from isotrain.run import model_folder
from tests.disks import mount_disk, with_own_disks
from tests.running import configure, saved_weights


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    config = configure(tmp_path_factory.mktemp("finished"), tiny(), "train.steps=2", "optimizer.schedule=constant")
    isotrain.train(config)
    return config


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished.output, tmp_path / "run")


@pytest.fixture
def train(finished):
    def train(output, *overrides):
        return isotrain.train(isotrain.load_config(finished.model_dump(), [f"output={output}", *overrides]))

    return train


def extended(steps):
    return f"train.steps={steps}", "checkpoint.extend=true"


def export(run, target):
    export_model(Trained(Path(run)), Path(target))


@pytest.mark.parametrize("also", [[], ["summary.json"], ["config.yaml"], ["summary.json", "config.yaml"]])
def test_a_tidied_run_keeps_its_model(also, run, train):
    shutil.rmtree(run / "checkpoints")
    for name in ["metrics.jsonl", *also]:
        (run / name).unlink()
    before = contents(run)
    for change in ("optimizer.lr=0.5", f"model.name={run}/model"):
        with pytest.raises(UserError, match=r"holds another run|is no run folder"):
            train(run, change)
    assert contents(run) == before


def test_files_added_to_the_model_survive_the_next_export(run, train):
    added = {"README.md": "card", "q4.gguf": "g", ".git/HEAD": "ref", "generation_config.json": "{}"}
    (run / "model/.git").mkdir()
    for name, text in added.items():
        (run / "model" / name).write_text(text)
    old = saved_weights(run)
    train(run, *extended(3))
    added["generation_config.json.yours"] = added.pop("generation_config.json")
    assert {name: (run / "model" / name).read_text() for name in added} == added
    assert not any(weight.equal(old[name]) for name, weight in saved_weights(run).items())


@pytest.mark.parametrize(
    "files",
    [
        {"skipped.jsonl": "mine"},
        {"report.html": "mine"},
        {"summary.json": '{"format_version": 1, "accuracy": 1}', "config.yaml": "a: 1", "model/w.bin": "w"},
    ],
)
def test_another_programs_files_are_left_alone(files, train, tmp_path):
    (tmp_path / "model").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="is no run folder"):
        train(tmp_path)
    assert contents(tmp_path) == before


def test_a_file_added_to_a_checkpoint_outlives_it(run, train):
    (run / "checkpoints/step-00000002/notes.txt").write_text("mine")
    train(run, *extended(4), "checkpoint={every: 1, keep: 1, extend: true}")
    [notes] = (run / "checkpoints").rglob("notes.txt")
    assert list(notes.parent.iterdir()) == [notes]


def test_export_through_a_symlink_and_into_the_working_folder(run, tmp_path, monkeypatch):
    export(run, tmp_path / "plain")
    for name in ("big", "here"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("big")
    export(run, tmp_path / "link")
    monkeypatch.chdir(tmp_path / "here")
    export(run, ".")
    assert (tmp_path / "link").is_symlink() and Path("model.safetensors").is_file()
    assert contents(tmp_path / "big") == contents(tmp_path / "here") == contents(tmp_path / "plain")
    assert len({path.stat().st_mode for path in [*Path().iterdir(), *(run / "model").iterdir()]}) == 1


def test_the_model_and_the_checkpoints_may_be_symlinks(run, train, tmp_path):
    (run / "model").rename(tmp_path / "elsewhere")
    (run / "model").symlink_to(tmp_path / "elsewhere")
    for steps in (3, 4):
        train(run, *extended(steps))
    assert (run / "model").is_symlink() and (tmp_path / "elsewhere/.step").read_text() == "4\n"
    for name in ("scratch", "fresh"):
        (tmp_path / name).mkdir()
    (tmp_path / "fresh/checkpoints").symlink_to(tmp_path / "scratch")
    train(tmp_path / "fresh")
    assert (tmp_path / "scratch/step-00000002").is_dir()


def use_mount_points(config, folder):
    export(config.output, folder / "plain")
    export(config.output, mount_disk(folder / "volume", "9m"))
    assert contents(folder / "volume") == contents(folder / "plain")
    with pytest.raises(UserError, match=r"^can't write \S+: [^(]*No space left on device[^(]*$"):
        export(config.output, mount_disk(folder / "small", "16k"))
    assert not list((folder / "small").iterdir())

    config.output = str(mount_disk(folder / "run", "20m"))
    for name in ("model", "checkpoints"):
        mount_disk(folder / "run" / name, "9m")
    isotrain.train(config)
    isotrain.train(isotrain.load_config(config.model_dump(), extended(3)))
    assert (folder / "run/model/.step").read_text() == "3\n"


def test_mount_points(finished, tmp_path):
    with_own_disks(use_mount_points, finished, tmp_path)


@pytest.mark.parametrize("moves", range(8))
def test_an_export_that_is_cut_off_never_mixes_two_models(moves, tmp_path, monkeypatch):
    def model(step, *names):
        def write(folder):
            for name in (*names, ".step"):
                (folder / name).write_text(step)

        return write

    folder, move, left = tmp_path / "model", shutil.move, iter(range(moves))
    model_folder.write_model(folder, model("1", "a", "b", "old"))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(shutil, "move", lambda *paths: (next(left), move(*paths)))
        model_folder.write_model(folder, model("2", "a", "b", "new"))
    present = [path.read_text() for path in folder.glob("[a-z]*")]
    assert len(set(present)) <= 1 and (len(present) == 3 or not model_folder.holds_whole_model(folder))
    model_folder.finish_writing(folder)
    assert {path.name: path.read_text() for path in folder.glob("[a-z]*")} == dict.fromkeys(["a", "b", "new"], "2")


def test_an_edit_deep_in_the_weights_is_kept(run, train):
    with (weights := run / "model/model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"mine")
    train(run, *extended(3))
    assert weights.with_suffix(".safetensors.yours").read_bytes().endswith(b"mine")


def test_a_symlink_in_a_run_folder_is_not_written_through(run, train, tmp_path, call):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for write in (lambda: call("report", run), lambda: train(run, *extended(3))):
        (run / "report.html").unlink()
        (run / "report.html").symlink_to(notes)
        write()
        assert notes.read_text() == "mine" and not (run / "report.html").is_symlink()


def test_an_atomic_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (target := tmp_path / "a.txt").write_text("old")
    with pytest.raises(OSError), atomic_write(target) as partial:
        partial.write_text("new")
        os.close(-1)
    assert contents(tmp_path) == {Path("a.txt"): b"old"}
