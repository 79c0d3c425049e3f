"""Named sets, metrics of generated outputs, early stopping, the callback, and scoring a config."""

import json
import os
import signal
from pathlib import Path
from statistics import fmean
from unittest import mock

import pytest
import sacrebleu
import torch
from rouge_score.rouge_scorer import RougeScorer

import isotrain
from isotrain.checkpoints.saver import Saver
from isotrain.commands.text_metrics import BUILTIN_METRICS
from isotrain.config.unsupported import FEATURES
from isotrain.loop import Loop
from tests import reference
from tests.parallel.test_layouts import layout
from tests.ranks import Ranks, on_ranks
from tests.running import assert_same_run, configure, lines, saved_weights
from tests.sounds import configure_speech, save_encoder, write_recordings
from tests.tasks.post_training.jobs import job
from tests.tasks.post_training.plain import make_pairs
from tests.tasks.rl.jobs import make_prompts, rl_job
from tests.tiny import make_rows, write_jsonl

METRICS = """
async def length(completions, weight, **kwargs):
    return [None if w is None else w * len(text) for text, w in zip(completions, weight)]

def several(prompts, references, trainer_state, log_metric):
    log_metric("step", trainer_state.global_step)
    return {"rows": len(prompts), "accuracy": [len(each) for each in references]}

def wrong(completions):
    return "many"

def twice(completions):
    return {"exact_match": 1}

def hungry(completions, absent):
    return 0
"""


def named_sets(folder, make=make_rows):
    sets = {"news": make(5, 1), "code": make(3, 2)}
    files = {name: write_jsonl(folder / f"{name}.jsonl", rows) for name, rows in sets.items()}
    return sets, f"data.validation={json.dumps(files)}"


def test_each_named_set_has_the_stock_models_loss_before_and_after(tiny, tmp_path, call):
    sets, setting = named_sets(tmp_path)
    (tmp_path / "job.yaml").write_text(
        f"model: {{name: {tiny()}}}\noutput: {tmp_path}/run\ntrain: {{steps: 2}}\n"
        "eval: {at_start: true, samples: 1}\n"
        "data: {train: news.jsonl, validation: {news: news.jsonl, code: code.jsonl}}"
    )
    untouched = json.loads(call("eval", tmp_path / "job.yaml")[1])
    assert not (tmp_path / "run").exists()
    summary = isotrain.train(str(tmp_path / "job.yaml"))
    for folder, metrics in [(tiny(), untouched), (tmp_path / "run/model", summary["best"])]:
        model = reference.load_stock(folder)
        expected = {
            name: reference.mean_loss(model, reference.encode(folder, rows)).item() for name, rows in sets.items()
        }
        assert {name: metrics[f"val_{name}_loss"] for name in sets} == pytest.approx(expected, abs=1e-5)
        assert metrics["val_loss"] == pytest.approx(fmean(expected.values()), abs=1e-5) and metrics["val_samples"] == 8
    assert summary["before"] == pytest.approx(untouched)
    assert json.loads(call("eval", tmp_path / "run")[1]) == pytest.approx(summary["best"])
    assert [line["set"] for line in lines(tmp_path / "run", "step", "samples.jsonl")][:2] == ["news", "code"]
    assert "data.validation.code" in call("preview", tmp_path / "job.yaml")[1]

    write_jsonl(tmp_path / "code.jsonl", make_rows(4))
    assert "data.validation.code was 3 examples" in call("train", tmp_path / "job.yaml", setting)[2]
    (tmp_path / "code.jsonl").unlink()
    assert "data.validation.code: no such file" in call("eval", tmp_path / "job.yaml")[2]


def test_named_sets_in_post_training(tiny, tmp_path, call):
    config = job(tmp_path / "dpo", "preference", tiny(), named_sets(tmp_path, make_pairs)[1], "optimizer.lr=1e-2")
    (tmp_path / "job.yaml").write_text(config.model_dump_json())
    untouched, best = json.loads(call("eval", tmp_path / "job.yaml")[1]), isotrain.train(config)["best"]
    assert (
        untouched["val_news_margin"] == pytest.approx(0, abs=1e-5)
        and best["val_news_margin"] != best["val_code_margin"]
    )
    assert json.loads(call("eval", config.output)[1]) == pytest.approx(best, abs=1e-5)
    best = isotrain.train(rl_job(tmp_path / "rl", tiny(), named_sets(tmp_path, make_prompts)[1], "train.steps=1"))[
        "best"
    ]
    assert best["val_reward"] == pytest.approx(fmean([best["val_news_reward"], best["val_code_reward"]]))


def test_the_built_in_metrics_are_their_libraries():
    outputs, references = (
        ["the cat sat on a mat ", "a dog ran far", "no"],
        ["the cat sat on a mat", "the dog ran", "yes"],
    )
    found = {
        name: value for each in BUILTIN_METRICS.values() for name, value in each.compute(outputs, references).items()
    }
    rouge = fmean(
        RougeScorer(["rouge2"]).score(*pair)["rouge2"].fmeasure for pair in zip(references, outputs, strict=True)
    )
    assert (found["exact_match"], found["rouge2"]) == (1 / 3, rouge) and found["rouge1"] == pytest.approx(
        (1 + 4 / 7) / 3
    )
    assert found["bleu"] == sacrebleu.BLEU().corpus_score(outputs, [references]).score > 0
    assert found["chrf"] == sacrebleu.CHRF().corpus_score(outputs, [references]).score > 0


def test_metrics_judge_what_the_exported_model_generates(tiny, tmp_path, call):
    (tmp_path / "metrics.py").write_text(METRICS)
    rows = [row | {"weight": weight} for row, weight in zip(make_rows(4, 1), [1, None, 2, 3], strict=True)]
    metrics = f"eval.metrics=[chrf, {tmp_path}/metrics.py:length, {tmp_path}/metrics.py:several]"
    config = configure(tmp_path, tiny(), metrics, "eval.max_new_tokens=5", "eval.best_by=val_chrf", validation=rows)
    best = isotrain.train(config)["best"]
    outputs = isotrain.load_model(config.output)([row["prompt"] for row in rows], max_new_tokens=5)
    references = [row["completion"] for row in rows]
    assert best["val_chrf"] == sacrebleu.corpus_chrf(outputs, [references]).score
    assert best["val_length"] == fmean(
        row["weight"] * len(text) for row, text in zip(rows, outputs, strict=True) if row["weight"]
    )
    assert (best["val_rows"], best["val_step"], best["val_output_accuracy"]) == (4, 1, fmean(map(len, references)))
    [written] = lines(config.output, "outputs", "samples.jsonl")
    assert [line["output"] for line in lines(config.output, "output", written["outputs"])] == outputs

    _, output, errors = call("eval", config.output)
    assert "val_chrf" in output and "val_length" not in output and "is run only if you name it" in errors
    assert json.loads(call("eval", config.output, metrics)[1])["val_length"] == best["val_length"]


@pytest.mark.parametrize("task", ["text", "preference"])
def test_with_a_holdout_metrics_see_exactly_the_held_out_rows(task, tiny, tmp_path):
    make = make_rows if task == "text" else make_pairs
    mix = [
        {"source": write_jsonl(tmp_path / f"{n}.jsonl", make(count, n)), "weight": 1} for n, count in [(1, 7), (2, 13)]
    ]
    settings = f"data.train={json.dumps(mix)}", "data.holdout=0.25", "train.steps=1", f"task={task}"
    config = configure(tmp_path, tiny(), *settings, "eval={samples: 20, metrics: [exact_match], max_new_tokens: 2}")
    isotrain.train(config)
    written, *samples = lines(config.output, "step", "samples.jsonl")
    judged = [line["prompt"].strip() for line in lines(config.output, "prompt", written["outputs"])]
    assert judged == [sample["prompt"].strip() for sample in samples] and len(judged) > 3


def test_the_reference_is_the_answer_that_training_learns(tiny, tmp_path):
    rows = [{"question": row["prompt"], "answer": row["completion"], "label": "easy"} for row in make_rows(3)]
    settings = "eval={metrics: [exact_match], max_new_tokens: 1}", "train.steps=1"
    config = configure(tmp_path, tiny(max_position_embeddings=256), *settings, rows=rows, validation=rows)
    isotrain.train(config)
    [written] = lines(config.output, "outputs", "samples.jsonl")
    references = [line["reference"] for line in lines(config.output, "reference", written["outputs"])]
    assert references == [row["answer"] for row in rows]


def test_metrics_and_named_sets_for_speech(tiny, tmp_path):
    manifest = Path(write_recordings(tmp_path / "clips"))
    manifest.with_name("few.jsonl").write_text("".join(manifest.read_text().splitlines(keepends=True)[3:5]))
    sets = f"data.validation={{all: {manifest}, few: {manifest.with_name('few.jsonl')}}}"
    encoder = save_encoder("whisper", tmp_path / "encoder")
    config = configure_speech(tmp_path, str(manifest), tiny(), encoder, sets, "eval.metrics=[chrf]", "train.steps=1")
    best, run = isotrain.train(config)["best"], config.output
    for line in lines(run, "transcripts", "samples.jsonl"):
        texts = [[each[key] for each in lines(run, "key", line["transcripts"])] for key in ("hypothesis", "reference")]
        assert best.pop(f"val_{line['set']}_chrf") == sacrebleu.corpus_chrf(texts[0], texts[1:]).score
    assert [name for name in best if name.endswith("chrf")] == ["val_chrf"]


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("eval.metrics=[rogue]", "did you mean rouge"),
        ("eval.metrics=[metrics.py:hungry]", "hungry is missing a required argument: 'absent'"),
        ("eval.metrics=[metrics.py:wrong]", "The metric wrong returned 'many'"),
        ("data.validation={a b: train.jsonl}", "letters, digits"),
        ("eval.metrics=[exact_match, metrics.py:twice]", "two metrics are called exact_match"),
        ("data.validation={news: {hub: a/b, splt: c}}", "news.splt: unknown key; did you mean .*split"),
        ("model.nmae=Qwen/Qwen3-8B-FP8", "did you mean model.name"),
        ("data.validation={hub: a/b, splt: c}", "did you mean data.validation.split"),
    ],
)
def test_a_bad_setting_is_found_before_training(setting, said, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "metrics.py").write_text(METRICS)
    with pytest.raises((isotrain.UserError, isotrain.TrainingError), match=said):
        isotrain.train(configure(tmp_path, tiny(), setting, validation=make_rows(2, 1)))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def overfitting(folder, model, *overrides):
    settings = "train={steps: 60, batch_size: 4, precision: fp32}", "optimizer={lr: 0.03, schedule: constant}"
    evaluation = "eval={every: 2, patience: 3}", "checkpoint.every=1"
    return configure(folder, model, *settings, *evaluation, *overrides, rows=make_rows(4), validation=make_rows(5, 1))


def killed(config, when):
    """During a step, or just after the checkpoint of a step has been written."""
    train, save = Loop.train, Saver.save

    def dying_train(self, step):
        if when == ("during", step):
            os.kill(os.getpid(), signal.SIGKILL)
        train(self, step)

    def dying_save(self, **options):
        save(self, **options)
        self.wait()
        if when == ("after", self.state.summary["step"]):
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(Loop, "train", dying_train), mock.patch.object(Saver, "save", dying_save):
        isotrain.train(config)


def test_early_stopping_is_the_same_after_a_kill_and_on_another_layout(tiny, tmp_path):
    unbroken = overfitting(tmp_path / "unbroken", tiny())
    summary = isotrain.train(unbroken)
    losses = {line["step"]: line["val_loss"] for line in lines(unbroken.output, "val_loss")}
    best, last = min(losses, key=losses.get), summary["step"]
    assert (summary["status"], summary["best_step"], summary["model_step"], last) == ("finished", best, best, best + 6)
    assert 2 < best < 50 and isotrain.train(unbroken) == summary

    for when in [("during", last - 1), ("after", last)]:
        config = overfitting(tmp_path / when[0], tiny())
        with Ranks(1, killed, config, when) as ranks:
            ranks.processes[0].join(120)
            assert ranks.processes[0].exitcode == -signal.SIGKILL
        isotrain.train(config)
        assert_same_run(config.output, unbroken.output)

    [sharded, _] = on_ranks(2, isotrain.train, overfitting(tmp_path / "sharded", tiny(), layout(3)))
    assert (sharded["step"], sharded["best_step"]) == (last, best)
    assert sharded["best"] == pytest.approx(summary["best"], rel=1e-3)
    assert isotrain.train(overfitting(tmp_path / "unbroken", tiny(), "eval.patience=4"))["step"] >= last + 2


def stop_at_step_3(config):
    seen = []
    return isotrain.train(config, callback=lambda line: seen.append(line) or line["step"] == 3), seen


def test_a_callback_gets_every_line_and_can_stop_the_run(tiny, tmp_path):
    unbroken, config, sharded = (overfitting(tmp_path / name, tiny(), "train.steps=5") for name in "abc")
    summary, seen = stop_at_step_3(config)
    assert seen == lines(config.output, "step") and len(seen) == 4
    assert (summary["status"], summary["step"]) == ("stopped", 3) and saved_weights(config.output)
    isotrain.train(unbroken, callback=lambda line: 7)  # only True stops it
    isotrain.train(config)
    assert_same_run(config.output, unbroken.output)
    assert [(summary["step"], len(seen)) for summary, seen in on_ranks(2, stop_at_step_3, sharded)] == [(3, 4), (3, 0)]


def fail_at_step_2(config):
    callback = (lambda line: 1 / (2 - line["step"])) if torch.distributed.get_rank() == 0 else None
    with pytest.raises(isotrain.TrainingError, match="The callback failed: ZeroDivisionError"):
        isotrain.train(config, callback=callback)


def test_a_callbacks_error_reaches_every_rank_and_loses_no_step(tiny, tmp_path):
    config = overfitting(tmp_path, tiny(), "checkpoint.every=50")
    on_ranks(2, fail_at_step_2, config)
    assert [path.name for path in Path(config.output, "checkpoints").iterdir()] == ["step-00000002"]


def test_a_callback_can_stop_before_the_first_step(tiny, tmp_path):
    config = overfitting(tmp_path, tiny(), "eval.at_start=true", "train.steps=2")
    summary = isotrain.train(config, callback=lambda line: True)
    assert (summary["status"], summary["step"]) == ("stopped", 0) and isotrain.train(config)["step"] == 2


@pytest.mark.parametrize(
    ("setting", "feature"),
    [
        ("method.name=ppo", "PPO"),
        ("parallel.pipeline=2", "pipeline parallelism"),
        ("parallel.zero=1", "ZeRO stage 1"),
        ("train.precision=fp8", "8-bit"),
        ("optimizer.name=paged_adamw_8bit", "optimizers other than"),
        ("model.load_in_8bit=true", "other than NF4"),
        ("train.neftune_noise_alpha=5", "NEFTune"),
        ("trackers.mlflow=true", "trackers other than"),
        ("runtime.device=mps", "devices other than"),
        ("task=text-classification", "this kind of task"),
    ],
)
def test_a_feature_that_is_missing_is_called_that(setting, feature, tiny, tmp_path):
    with pytest.raises(isotrain.UserError, match=f"doesn't support .*{feature}") as error:
        isotrain.train(configure(tmp_path, tiny(), setting))
    assert "did you mean" not in str(error.value)


def test_the_page_of_limits_has_a_row_for_each_of_those():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text().partition("## Combinations")[0]
    assert page.count("\n| ") - 1 == len(FEATURES)
