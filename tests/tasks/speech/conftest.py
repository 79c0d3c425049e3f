from functools import cache

import pytest

from tests.sounds import configure_speech, save_encoder, write_recordings


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("speech") / "clips")


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return cache(lambda family="whisper", **changes: save_encoder(family, tmp_path_factory.mktemp(family), **changes))


@pytest.fixture
def job(manifest, encoder, tiny, tmp_path):
    def job(*overrides, name=""):
        return configure_speech(tmp_path / name, manifest, tiny(tokenizer={"bos": True}), encoder(), *overrides)

    return job
