"""These tests need a CUDA device: a real one, or the simulated one that `-p tests.simcuda` loads."""

import json
import os
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path

import pytest
import torch

from isotrain.kernels import trust
from tests.gpu.jobs import Jobs
from tests.ranks import SIMULATED


def pytest_collection_modifyitems(items):
    """Each worker takes two tests at first. The long ones come early and apart, so that the workers finish together."""
    own = [item for item in items if item.path.parent.name == "gpu"]
    long = [item for item in own if any(word in item.name for word in ("compiled", "=true", "two_ranks", "one_graph"))]
    short = [item for item in own if item not in long]
    interleaved = [item for pair in zip_longest(long, short) for item in pair if item is not None]
    items[:] = [item for item in items if item not in own] + interleaved


def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or -p tests.simcuda")
    if item.get_closest_marker("simulated") and not SIMULATED:
        pytest.skip("only the simulated device counts this")
    if item.get_closest_marker("triton") and (SIMULATED or not trust.has_ampere_features()):
        pytest.skip("needs Triton, on a real GPU of compute capability 8 or more")


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    """Each test gets its own warnings and compiled graphs. On a real GPU, no kernel may have failed its check."""
    monkeypatch.setattr(trust, "_reported", set())
    yield
    torch.compiler.reset()
    torch.cuda.empty_cache()
    assert SIMULATED or not any(trust._problems.values()), trust._problems


@pytest.fixture
def card():
    """Poses as the named card. A real GPU stays what it is, and skips what it has no bf16 for."""
    with ExitStack() as stack:

        def use(name):
            if SIMULATED:
                from tests import simcuda

                stack.enter_context(simcuda.use_card(name))
            elif name == "H100" and not trust.has_ampere_features():
                pytest.skip("needs compute capability 8 or more")

        yield use


@pytest.fixture(scope="session")
def jobs(tiny, tmp_path_factory):
    return Jobs(tiny, tmp_path_factory)


def pytest_runtest_logreport(report):
    """For `make test-gpu`: each outcome as it comes, so that a hang or a crash loses none."""
    path = os.environ.get("GPU_TEST_OUTCOMES")
    if path is None or "PYTEST_XDIST_WORKER" in os.environ or (report.passed and report.when != "call"):
        return
    crash = getattr(report.longrepr, "reprcrash", None)
    outcome = {
        "name": report.nodeid.removeprefix("tests/gpu/"),
        "outcome": report.outcome,
        "message": " ".join(str(crash.message if crash else report.longrepr).split())[:300],
        "notes": [value for name, value in report.user_properties if name == "note"],
    }
    with Path(path).open("a") as file:
        print(json.dumps(outcome), file=file)
