import pytest

from tests.footage import configure_video
from tests.running import configure
from tests.sounds import configure_speech, save_encoder, write_recordings
from tests.tiny import DROPOUT, make_rows


@pytest.fixture(scope="session")
def speech_inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    return write_recordings(folder / "clips"), save_encoder("whisper", folder / "encoder")


@pytest.fixture
def job(tiny, footage, speech_inputs, tmp_path):
    def job(task, *overrides, name=""):
        folder, (manifest, encoder) = tmp_path / name, speech_inputs
        if task == "video":
            return configure_video(folder, footage, *overrides)
        if task == "speech":
            return configure_speech(folder, manifest, tiny(), encoder, "model.unfreeze=[encoder]", *overrides)
        model = tiny("gpt2", **DROPOUT["gpt2"])
        return configure(
            folder, model, "train.batch_size=5", *overrides, rows=make_rows(11), validation=make_rows(3, 1)
        )

    return job
