import json
import shutil
from pathlib import Path

import pytest

from tests.footage import configure_video
from tests.running import configure
from tests.sounds import configure_speech, save_encoder, write_recordings
from tests.tiny import make_rows, write_jsonl

MARKUP = '</script><img src=x onerror="document.title=1"><b>&amp;{{ 7 }}'
MARKUP_NAME = '<img src=x onerror="document.title=1"><b>'


@pytest.fixture(scope="session")
def job_of(tiny, footage, tmp_path_factory):
    """A task's config, with markup in a text, a file's name, the folder's name and a config value."""

    def job_of(task, *overrides):
        folder = tmp_path_factory.mktemp(task)
        common = ["train.steps=4", "eval.every=2", "eval.samples=2", f"output='{folder / MARKUP_NAME}'", *overrides]
        if task == "text":
            held = [{"prompt": MARKUP, "completion": " the cat"}, *make_rows(2, seed=1)]
            return configure(folder, tiny(), f"model.new_tokens=['{MARKUP_NAME}<i>']", *common, validation=held)
        table = Path(write_recordings(folder / "clips") if task == "speech" else footage[0])
        rows = [json.loads(line) for line in table.read_text().splitlines()][1:3]
        file, text = ("source", "target") if task == "speech" else ("path", "text")
        rows = [row | {file: str(table.parent / row[file])} for row in rows]
        rows[0] |= {file: str(shutil.copy(rows[0][file], folder / f"{MARKUP_NAME}.media")), text: MARKUP}
        common.append(f"data.validation={write_jsonl(folder / 'held.jsonl', rows)}")
        if task == "video":
            return configure_video(folder, footage, "data.max_length=20", *common)
        encoder = save_encoder("whisper", folder / "encoder")
        return configure_speech(folder, str(table), tiny(), encoder, "eval.max_new_tokens=4", *common)

    return job_of
