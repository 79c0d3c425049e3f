import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import isotrain
from isotrain import Draw, UserError
from isotrain.tasks.speech.frozen import FrozenAudioEncoder
from isotrain.tasks.speech.scoring import error_counts, error_rates, normalise
from tests.running import job_file, losses, task_of
from tests.sounds import NOISY, save_encoder, sound, write_wav
from tests.tiny import write_jsonl


@pytest.fixture
def own(manifest, tmp_path):
    """A copy of the recordings to change."""
    return shutil.copytree(Path(manifest).parent, tmp_path / "clips")


def examples_of(config):
    (examples := task_of(config).examples("train")).prepare()
    return examples


def test_every_kind_of_source_gives_the_same_examples(job, own, tmp_path):
    rows = [json.loads(line) for line in (own / "metadata.jsonl").read_text().splitlines()]
    sources = [own]
    for file, text in [("audio", "sentence"), ("path", "transcription"), ("audio_filepath", "text")]:
        renamed = [
            {file: f"clips/{row['source']}", text: row["target"], "instruction": row.get("prompt")} for row in rows
        ]
        sources.append(write_jsonl(tmp_path / f"{file}.jsonl", renamed))
    (tmp_path / "hub").mkdir()
    embedded = [
        {"audio": {"bytes": (own / row["source"]).read_bytes(), "path": "gone.wav"}, "source": "a podcast"}
        | {"text": row["target"], "prompt": row.get("prompt")}
        for row in rows
    ]
    pq.write_table(pa.Table.from_pylist(embedded), tmp_path / "hub/train.parquet")
    sources.append(f"{{hub: {tmp_path}/hub}}")
    assert {examples_of(job(f"data.train={source}")).digest for source in sources} == {examples_of(job()).digest}


def test_bad_recordings_are_reported_by_file_and_row_before_training(job, own, tmp_path, call):
    (own / "0.wav").unlink()
    (own / "1.wav").write_bytes(b"")
    (own / "2.wav").write_bytes((own / "2.wav").read_bytes()[:30000])
    write_wav(own / "3.wav", [])
    (own / "4.wav").write_text("not a sound")
    status, _, errors = call("train", path := job_file(job(f"data.train={own}")))
    assert status == 2 and not (tmp_path / "run").exists()
    problems = ["no such file", "the file is empty", "it is cut short", "it has no samples", "it can't be decoded"]
    for number, problem in enumerate(problems):
        assert f"metadata.jsonl, line {number + 1}, field 'source': {own}/{number}.wav: {problem}" in errors
    status, _, errors = call("train", path, "data.max_broken=5")
    assert status == 0 and "7 rows read, 2 kept, 5 dropped (broken file)" in errors


@pytest.mark.parametrize(("family", "bins"), [("whisper", 80), ("whisper", 128), ("wavlm", None)])
def test_positions_line_up_at_every_length_and_a_long_clip_is_whole(family, bins, job, encoder, tiny, tmp_path):
    lengths = [0.001, 0.1, 0.101, 7.77, 30, 35]
    rows = [{"source": str(write_wav(tmp_path / f"{s}.wav", sound(s, 8000), 8000)), "target": "a"} for s in lengths]
    folder = encoder(family, **({"num_mel_bins": bins, "max_source_positions": 1500} if bins else {}))
    settings = f"data.train={write_jsonl(tmp_path / 'long.jsonl', rows)}", f"model.encoder={folder}"
    examples = examples_of(job(*settings, f"model.name={tiny(max_position_embeddings=512)}"))
    utterances = examples.batch([Draw(index, 0) for index in range(6)]).utterances
    expected = [1, 1, 2, 78, 300, 350] if bins else [1, 1, 1, 78, 300, 350]
    assert [each.positions for each in utterances] == [len(each.audio[0]) / 5 for each in utterances] == expected
    assert examples_of(job(*settings)).rows.dropped == {"longer than data.max_length": 2}
    with pytest.raises(UserError, match=r"line 5, field 'source': .* positions, but data\.max_length is 128"):
        examples_of(job(*settings, "data.overlong=error"))


def test_a_frozen_encoder_runs_once_by_content_without_dropout_or_on_the_fly_alike(job, own, tmp_path, monkeypatch):
    calls, real = [], FrozenAudioEncoder.encode_inputs
    monkeypatch.setattr(
        FrozenAudioEncoder, "encode_inputs", lambda self, *given: calls.append(self) or real(self, *given)
    )
    settings = f"model.encoder={save_encoder('wavlm', tmp_path / 'encoder', 1, **NOISY)}", "train.steps=4"
    isotrain.train(job(*settings, name="cached"))
    examples_of(job(*settings, f"data.train={own}", "data.instruction=other", "seed=4"))
    assert len(calls) == 7
    assert "unkeyed" not in isotrain.train(job(*settings, "runtime.cache_features=false", name="live"))
    assert len(calls) >= 7 + 14 and losses(tmp_path / "cached/run") == losses(tmp_path / "live/run")
    save_encoder("wavlm", tmp_path / "encoder", 2, **NOISY)
    with pytest.raises(UserError, match=r"holds another run: data\.train was"):
        isotrain.train(job(*settings, name="cached"))
    other = examples_of(job(*settings))._processor.frozen
    assert calls.count(other) == 7


def test_preview(job, call, monkeypatch):
    monkeypatch.setattr(FrozenAudioEncoder, "encode", None)
    status, output, _ = call("preview", job_file(job()), "--count", 4)
    assert status == 0 and "⟨5 audio positions⟩<bos>USER: the cat\n ASSISTANT:⟦" in output and "USER: the dog" in output
    assert "0.00 hours in all, median 0.43 s" in output and "█" in output


def test_error_rates_are_sums_over_the_set_after_normalising():
    assert normalise("  It\u2019s ＯＫ—well-known,\tisn't it?") == "its ok well known isnt it"  # noqa: RUF001
    pairs = [("The cat sat.", "the bat sat down"), ("a", ""), ("", "oh")]
    counts = [error_counts(*pair) for pair in pairs]
    sums = {name: sum(each[name] for each in counts) for name in counts[0]}
    assert error_rates(sums) == {"val_wer": 4 / 4, "val_cer": (6 + 1 + 2) / 12}


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [("linear", {"linear1": (2048, 60)}), ("conv", {"conv1d": (12, 12, 5), "linear1": (2048, 12)})],
)
def test_starting_from_a_slam_llm_projector(kind, shapes, job, tmp_path):
    stored = {}
    for name, shape in (shapes | {"linear2": (24, 2048)}).items():
        stored |= {f"{name}.weight": torch.randn(shape).half(), f"{name}.bias": torch.randn(shape[0]).half()}
    torch.save({f"encoder_projector.{name}": x for name, x in stored.items()}, tmp_path / "model.pt")
    settings = f"model.projector_weights={tmp_path}/model.pt", f"model.projector={kind}", "optimizer.lr=0"
    isotrain.train(job(*settings))
    exported = load_file(tmp_path / "run/model/projector.safetensors")
    assert exported.keys() == stored.keys() and all(exported[name].equal(stored[name].float()) for name in stored)
    with pytest.raises(UserError, match=r"has another shape for .*weight \(\[.*\], not \[.*\]\)"):
        isotrain.train(job(*settings, "model.projector_stride=4", name="other"))
    torch.save({"encoder_projector.linear1.weight": Path("an object")}, tmp_path / "model.pt")
    with pytest.raises(UserError, match="can't load tensors"):
        isotrain.train(job(*settings, name="other"))


def test_the_projectors_have_slam_llms_parameter_counts():
    models = isotrain.models
    with torch.device("meta"):
        built = [kind(1280, 4096) for kind in (models.LinearProjector, models.ConvProjector, models.QFormerProjector)]
    assert [sum(p.numel() for p in each.parameters()) for each in built] == [21_501_952, 19_209_472, 20_534_784]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.encoder=null"], "model.encoder: required"),
        (["model.encoder=."], "model.encoder: can't load"),
        (["model.lora={}", "model.unfreeze=[language_model]"], "not both"),
        (["data.overlong=truncate"], "data.overlong: truncate would part audio"),
        (["data.fps=3"], "data.fps: has no meaning for a speech LLM"),
        (["task=text"], "has no meaning for task text"),
    ],
)
def test_bad_settings_exit_with_2(overrides, message, job, call):
    status, _, errors = call("train", job_file(job()), *overrides)
    assert status == 2 and message in errors
