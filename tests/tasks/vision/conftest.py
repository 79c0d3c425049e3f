from functools import cache

import pytest

from tests.pictures import configure_vision, save_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return cache(lambda family: save_vision_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def job(vision_model, tmp_path):
    def job(*overrides, family="idefics3", rows=None, name="job"):
        return configure_vision(tmp_path / name, vision_model(family), *overrides, rows=rows)

    return job
