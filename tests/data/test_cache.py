from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest

import isotrain
from isotrain import UserError
from isotrain.data import cache
from isotrain.data.cache import cached
from isotrain.planner import trace_cache, workload
from tests.running import assert_same_run, configure, task_of, train_until
from tests.tasks.text.test_schemas import texts
from tests.tiny import make_rows, write_jsonl

SCHEMA = pa.schema({"x": pa.int64()})


def test_an_entry_is_built_once_mapped_and_never_half_there(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path))
    built = []

    def prepare(counts):
        built.append(True)
        counts.read += 100_000
        yield pa.record_batch([pa.array(range(100_000))], schema=SCHEMA)
        if len(built) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("key", SCHEMA, prepare)
    cached("key", SCHEMA, prepare)
    allocated = pa.total_allocated_bytes()
    table, counts, *_ = cached("key", SCHEMA, prepare)
    assert pa.total_allocated_bytes() - allocated < 1000
    assert (len(built), len(table), counts.kept) == (2, 100_000, 100_000)

    del table
    file = tmp_path / "key" / "examples.arrow"
    file.write_bytes(file.read_bytes()[:5000])
    assert len(cached("key", SCHEMA, prepare)[0]) == 100_000 and len(built) == 3


def zero_a_page(path):
    with path.open("r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))


DAMAGE = {
    "a page of zeros": lambda entry: zero_a_page(entry / "examples.arrow"),
    "empty notes": lambda entry: (entry / "entry.json").write_text("{}"),
    "no notes": lambda entry: (entry / "entry.json").unlink(),
    "a wrong count": lambda entry: (notes := entry / "entry.json").write_text(notes.read_text().replace("7", "8", 1)),
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again(damage, large, tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_ALWAYS_CHECKED_BYTES", 0 if large else 2**24)

    def prepare(counts):
        counts.read += 7
        yield pa.record_batch([pa.array(range(9000))], schema=SCHEMA)

    digest = cached("key", SCHEMA, prepare).digest
    DAMAGE[damage](tmp_path / "key")
    entry = cached("key", SCHEMA, prepare)
    assert (entry.column("x").tolist(), entry.rows.read, entry.digest) == (list(range(9000)), 7, digest)


def examples_of(config):
    return task_of(config).examples("train")


def test_a_file_that_changes_while_it_is_read_poisons_nothing(tiny, tmp_path, monkeypatch):
    old, new = ([{"prompt": "it was", "completion": word}] for word in (" OLD", " NEW"))
    config, write = configure(tmp_path, tiny(), rows=old), cache._write

    def change_then_write(*arguments):
        write_jsonl(tmp_path / "train.jsonl", new)
        write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"train\.jsonl has changed while"):
        patch.setattr(cache, "_write", change_then_write)
        examples_of(config)
    assert texts(examples_of(configure(tmp_path / "copy", tiny(), rows=old))) == ["it was OLD<eos>"]


def test_a_warm_entry_names_this_runs_file(tiny, tmp_path):
    for name in ("first.jsonl", "second.jsonl"):
        path = write_jsonl(tmp_path / name, [*make_rows(2), {"prompt": "a"}])
        [problem] = examples_of(configure(tmp_path, tiny(), f"data.train={path}", "data.max_bad_rows=1")).rows.skipped
        assert problem.startswith(f"{path}, line 3")


DATED = "\n{% if strftime_now is defined %}{% set today = strftime_now('%d %b %Y') %}{{ today }}{% endif %}"
DATED += "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"


def test_a_template_that_prints_the_date_resumes_on_any_day(tiny, tmp_path, monkeypatch):
    def on(day):
        monkeypatch.setattr("isotrain.commands.job.date", SimpleNamespace(today=lambda: date(2031, 5, day)))
        monkeypatch.setattr(isotrain.Task, "first_day", f"2031-05-0{day}")
        monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / f"cache of day {day}"))

    model, rows = tiny(tokenizer={"template": DATED}), [{"question": "the cat", "answer": "a dog"}]
    unbroken, config = (configure(tmp_path / name, model, "train.steps=3", rows=rows) for name in "ab")
    on(1)
    isotrain.train(unbroken)
    train_until(config, 1)
    on(2)
    isotrain.train(config)
    assert_same_run(config.output, unbroken.output)
    assert texts(examples_of(isotrain.load_config(Path(config.output, "config.yaml"))))[0].startswith("\n01 May 2031")
    assert texts(examples_of(config))[0].startswith("\n02 May 2031")


def test_a_forecast_is_traced_again_after_code_or_a_library_has_changed(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    config, traced, trace = configure(tmp_path, tiny()), [], workload.cached_trace
    monkeypatch.setattr(workload, "cached_trace", lambda path, make: trace(path, lambda: traced.append(path) or make()))

    def is_traced():
        traced.clear()
        isotrain.plan(config)
        return bool(traced)

    source = tmp_path / "isotrain/planner/trace_cache.py"
    source.parent.mkdir(parents=True)
    source.write_text("a = 1")
    monkeypatch.setattr(trace_cache, "__file__", str(source))
    assert is_traced() and not is_traced()
    source.write_text("a = 2")
    assert is_traced()
    monkeypatch.setattr(trace_cache, "_installed", lambda: ["another diffusers"])
    assert is_traced() and not is_traced()
