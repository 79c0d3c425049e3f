import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import isotrain
from isotrain.cli import main
from isotrain.config.fields import Section
from tests.footage import save_text_encoder, write_footage
from tests.tiny import save_model

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

# The workers share compiled code, though each has a cache of its own for all else.
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(tempfile.gettempdir(), f"isotrain-tests-{os.getuid()}"))

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all that the libraries have imported


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ISOTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def isotrain_changes_no_config(monkeypatch):
    """In every test, and so for every task and command."""
    assign, source = Section.__setattr__, str(Path(isotrain.__file__).parent)

    def assign_unless_from_isotrain(section, name, value):
        caller = sys._getframe(1).f_code
        assert not caller.co_filename.startswith(source) or caller.co_name == "__setattr__", f"it assigns to {name}"
        assign(section, name, value)

    monkeypatch.setattr(Section, "__setattr__", assign_unless_from_isotrain)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("ISOTRAIN_TEST_DATA", "/nonexistent"))
    for candidate in (folder / "data", folder):
        if (candidate / "text").is_dir():
            return candidate
    pytest.skip("ISOTRAIN_TEST_DATA names no data folder")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model of a family."""
    folders = {}

    def folder(family="llama", **changes):
        key = family, repr(changes)
        if key not in folders:
            folders[key] = save_model(family, tmp_path_factory.mktemp(family), **changes)
        return str(folders[key])

    return folder


@pytest.fixture(scope="session")
def footage(tmp_path_factory):
    """A table of clips, and a tiny T5."""
    folder = tmp_path_factory.mktemp("footage")
    return write_footage(folder / "clips"), save_text_encoder("t5", folder / "t5")


@pytest.fixture
def call(monkeypatch, capsys):
    """Runs the command line in this process: (exit status, standard output, standard error)."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["isotrain", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return call
