"""The speech task on every layout, stopped and resumed, and in use."""

import json
import shutil
from pathlib import Path

import pytest

import isotrain
from tests.parallel.test_layouts import layout
from tests.ranks import Ranks, on_ranks, wait_until
from tests.running import assert_same_run, lines, steps_done, verify_each
from tests.sounds import NOISY
from tests.tiny import DROPOUT, write_jsonl


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (2, [layout(2), "runtime.micro_batch_tokens=50"]),
        (2, [layout(3, 2), "memory.recompute=true"]),
        pytest.param(4, [layout(3, 2), "model.projector=qformer"], marks=pytest.mark.slow),
        pytest.param(3, [layout(2, 3), "model.projector=conv"], marks=pytest.mark.slow),
        pytest.param(4, [layout(3), "train.batch_size=3"], marks=pytest.mark.slow),
        pytest.param(2, [layout(0), "runtime.cache_features=false"], marks=pytest.mark.slow),
        pytest.param(2, [layout(3), "train.precision=bf16"], marks=pytest.mark.slow),
        pytest.param(2, [layout(3, 2), "runtime.compile=true"], marks=pytest.mark.slow),
    ],
)
def test_verify_passes(size, settings, job, encoder, tiny):
    parts = [
        [],
        [f"model.encoder={encoder('wavlm', **NOISY)}", "model.unfreeze=[encoder]", "model.lora={dropout: 0.2}"],
        [f"model.encoder={encoder(dropout=0.2, encoder_layerdrop=0.3)}", "model.unfreeze=[encoder, language_model]"],
    ]
    parts[2].append(f"model.name={tiny('gpt2', **DROPOUT['gpt2'])}")
    for verdict in on_ranks(size, verify_each, [job(*each, *settings) for each in parts])[0]:
        assert verdict.passed, str(verdict)


def test_a_killed_run_with_an_unfrozen_wavlm_resumes_bit_identically(job, encoder, manifest):
    settings = f"model.encoder={encoder('wavlm', **NOISY)}", "model.unfreeze=[encoder]", layout(3), "train.steps=9"
    settings += f"data.validation={manifest}", "eval={every: 5, max_new_tokens: 3}", "checkpoint.every=2"
    unbroken, killed = (job(*settings, "optimizer.lr=3e-3", name=name) for name in "ab")
    assert "unkeyed" not in on_ranks(2, isotrain.train, unbroken)[0]
    with Ranks(2, isotrain.train, killed):
        wait_until(lambda: steps_done(killed.output) >= 6)
    assert on_ranks(2, isotrain.train, killed)[0]["resumed_at"]
    assert_same_run(killed.output, unbroken.output)
    assert len({Path(run.output, "model/encoder/model.safetensors").read_bytes() for run in (killed, unbroken)}) == 1


def train_each(configs):
    return [isotrain.train(config)["best"] for config in configs]


def test_wer_and_transcripts_are_equal_on_one_two_and_four_processes(job, manifest, tiny, tmp_path):
    """On 4, a rank has no clip. Transcripts end at different steps, the longest at the model's last position."""
    rows = [json.loads(line) for line in Path(manifest).read_text().splitlines()][1:4]
    validation = write_jsonl(tmp_path / "three.jsonl", rows)
    settings = f"data.validation={validation}", f"data.folder={Path(manifest).parent}", "train.steps=1"
    settings += f"model.name={tiny('gpt2', n_positions=56)}", "optimizer.lr=0", "eval.samples=1"
    found = {}
    for size, zero, sequence in [(1, 2, 1), (2, 3, 2), (4, 3, 1)]:
        configs = [job(*settings, layout(zero, sequence), f"eval.beams={n}", name=f"{size}-{n}") for n in (1, 2)]
        metrics = on_ranks(size, train_each, configs)[0]
        found[size] = (
            metrics,
            [lines(each.output, "key", "samples/step-00000001-transcripts-1.jsonl") for each in configs],
        )
    metrics, transcripts = found[1]
    assert [line["key"] for line in transcripts[0]] == ["clip1", "clip2", "clip3"] and metrics[0]["val_cer"] > 0
    assert metrics[0]["val_wer"] == sum(x["word_errors"] for x in transcripts[0]) / sum(
        x["words"] for x in transcripts[0]
    )
    for size in (2, 4):
        assert found[size] == ([pytest.approx(each, abs=1e-5) for each in metrics], transcripts)


@pytest.mark.parametrize("tuned", [["model.unfreeze=[encoder, language_model]"], ["model.lora.rank=16"]])
def test_it_learns_to_transcribe_and_the_export_does_too(tuned, job, manifest, tmp_path, call, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = f"data.validation={manifest}", "train={steps: 90, batch_size: 7, precision: fp32}", "eval.every=30"
    summary = isotrain.train(job(*tuned, *settings, "optimizer.lr=1e-2", "optimizer.warmup=5"))
    rates = {line["step"]: line["val_wer"] for line in lines("run", "val_wer")}
    assert summary["best"]["val_wer"] == 0 and summary["best_step"] == min(rates, key=rates.get)

    rows = [json.loads(line) for line in Path(manifest).read_text().splitlines()]
    files = [Path(manifest).with_name(row["source"]) for row in rows]
    test = write_jsonl(tmp_path / "test.jsonl", [{"audio": str(files[2]), "text": rows[2]["target"].upper() + " dog!"}])
    status, output, errors = call("eval", "run", f"data.validation={test}", "--checkpoint", "last")
    assert (status, json.loads(output)["val_wer"]) == (0, pytest.approx(1 / 9)) and "run/samples/eval-" in errors
    assert call("export", "run", "exported")[0] == 0
    shutil.rmtree("run")
    assert call("generate", "exported", *files[:3], "--beams", 2)[1].splitlines() == [row["target"] for row in rows[:3]]
    assert isotrain.load_model("exported")(files[3], instruction="the dog") == rows[3]["target"]
    status, _, errors = call("generate", "exported", "absent.wav")
    assert status == 2 and "absent.wav: it can't be read" in errors


def test_by_default_only_the_projector_trains_and_is_exported(job, tmp_path):
    config = job()
    assert isotrain.train(config)["trainable_parameters"] == 61 * 2048 + 2049 * 24
    exported = {path.name for path in tmp_path.glob("run/model/[!.]*")}
    assert exported == {"README.md", "isotrain.json", "projector.safetensors"}
    named = json.loads((tmp_path / "run/model/isotrain.json").read_text())["config"]["model"]
    assert (named["name"], named["encoder"], named["pad_audio"]) == (config.model.name, config.model.encoder, False)


@pytest.mark.slow
def test_the_digits(shared_data, tmp_path):
    digits = shared_data / "speech/digits"
    settings = f"output={tmp_path}", f"data.train={digits}/train.jsonl", f"data.validation={digits}/test.jsonl"
    isotrain.train(isotrain.load_config("asr", settings))
    last = lines(tmp_path, "val_wer")[-1]
    assert (last["step"], last["val_samples"]) == (150, 300) and last["val_wer"] <= 0.03
