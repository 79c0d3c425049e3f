"""Preparing in pieces: on any number of cores, ranks and hosts, incrementally, and through kills."""

import builtins
import io
import json
import os
import random
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import isotrain
from isotrain import TrainingError, UserError
from isotrain.commands import data as commands
from isotrain.data.rows import Dialect
from isotrain.data.spans import split_file
from isotrain.data.tables import read_file
from isotrain.lm.tokenizing import RowTokenizer
from tests.pretraining.corpora import contents, documents, examples_of, joined, small_pieces, stream_of
from tests.ranks import Ranks, on_ranks, wait_until
from tests.running import configure, job_file
from tests.tiny import make_rows, write_jsonl


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def in_pieces():
    def start(workers=1):
        for patch in small_pieces(workers):
            stack.enter_context(patch)

    with ExitStack() as stack:
        yield start


def entries(cache):
    """When each was written."""
    return {path.parent.name: path.stat().st_mtime_ns for path in Path(cache).glob("[!.]*/examples.arrow")}


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([".jsonl", ".txt"]), st.sampled_from(["\n", "\r\n"]), st.booleans(), st.integers(0, 99))
def test_a_files_spans_give_its_rows(in_pieces, tmp_path, ending, newline, has_mark, seed):
    in_pieces()
    rng, texts = random.Random(seed), documents(120, seed)
    if ending == ".jsonl":
        odd = ["", "", "", "\n", "\n{bad", '\n{"data": [{"text": "a"}, {"text": "b"}]}', '\r{"text": "c"}']
        texts = [json.dumps({"text": text}, ensure_ascii=False) + rng.choice(odd) for text in texts]
    content = "\ufeff" * has_mark + "\n".join(texts) + rng.choice(["", "\n"])
    (path := tmp_path / f"a{ending}").write_bytes(content.replace("\n", newline).encode())
    spans = split_file(path, None)
    assert len(spans) > 2
    assert [row for span in spans for row in read_file(path, ["text"], Dialect(span=span))] == list(
        read_file(path, ["text"])
    )


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("ending", [".jsonl", ".txt"])
def test_a_file_in_another_encoding_is_read_whole(ending, encoding, in_pieces, tmp_path):
    in_pieces()
    (path := tmp_path / f"a{ending}").write_text('{"text": "the cat"}\n' * 500 + '{"text": "café"}\n', encoding)
    assert split_file(path, None) == []


@pytest.mark.parametrize("workers", [1, 3])
def test_files_of_any_kind_and_size_give_the_stock_tokens_and_one_digest(workers, in_pieces, tiny, tmp_path, cache):
    texts = documents(300)
    rows = [{"text": text} for text in texts]
    whole = examples_of(config := configure(tmp_path, tiny(), "data.max_length=17", rows=rows))
    in_pieces(workers)
    write_jsonl(tmp_path / "part-0.jsonl", rows[:100])
    pq.write_table(pa.Table.from_pylist(rows[100:-1]), tmp_path / "part-1.parquet", row_group_size=9)
    (tmp_path / "part-2.json").write_text(json.dumps(rows[-1:], indent=1))
    config.data.train = f"{tmp_path}/part-*"
    pieces = examples_of(config)
    assert len(entries(cache)) > 10 and joined(pieces) == stream_of(texts).tolist()
    assert (pieces.digest, pieces.rows, contents(pieces)) == (whole.digest, whole.rows, contents(whole))


@pytest.mark.parametrize("split", ["train", "validation"])
def test_samples_in_pieces_are_held_out_and_counted_as_in_one(split, in_pieces, tiny, tmp_path, monkeypatch):
    rows = [{"prompt": "a"} if number % 21 == 7 else row for number, row in enumerate(make_rows(200))]
    config = configure(tmp_path, tiny(), "data={holdout: 0.3, max_length: 30, max_bad_rows: 10}", rows=rows)
    config.data.train = str(tmp_path / "train.jsonl")
    whole = examples_of(config, split)
    in_pieces(2)
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "other"))
    pieces = examples_of(config, split)
    assert (
        len(entries(tmp_path / "other")) > 5
        and whole.rows.skipped
        and whole.rows.dropped["longer than data.max_length"]
    )
    assert (pieces.digest, pieces.rows, contents(pieces)) == (whole.digest, whole.rows, contents(whole))
    lengths = sorted((len(ids) for ids, _, _ in contents(whole)), reverse=True)
    shown = pieces.lengths[list(pieces.representatives(20))].tolist()
    assert shown[:20] == lengths[:20] and set(shown) == set(lengths)


def test_bad_rows_count_over_all_pieces_and_are_named_by_their_place_in_the_file(in_pieces, tiny, tmp_path):
    in_pieces(3)
    rows = [
        {"text": None if number in (150, 250, 290) else text} for number, text in enumerate(documents(300), start=1)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=20)
    config = configure(tmp_path, tiny(), rows=rows)
    for name, unit in [("train.jsonl", "line"), ("a.parquet", "row")]:
        for limit, number in [(0, 150), (2, 290), (1, 250)]:
            config.data.train, config.data.max_bad_rows = str(tmp_path / name), limit
            with pytest.raises(UserError, match=f"{name}, {unit} {number}, field 'text'"):
                examples_of(config)


def test_a_new_shard_costs_only_itself_and_a_warm_start_opens_no_data(tiny, tmp_path, cache, monkeypatch):
    def start():
        opened.clear()
        return isotrain.prepare(config)

    def noting(path, *arguments, **options):
        opened.append(str(path))
        return real_open(path, *arguments, **options)

    for number in range(1, 5):
        write_jsonl(tmp_path / f"shard-{number}.jsonl", [{"text": text} for text in documents(9, number)])
    config = configure(
        tmp_path, tiny(), f"data.train={tmp_path}/shard-*.jsonl", "data.holdout=0.2", "data.max_length=16"
    )
    opened, real_open = [], io.open
    monkeypatch.setattr(io, "open", noting)
    monkeypatch.setattr(builtins, "open", noting)
    assert start()["train"]["rows"]["read"] == 36 and len(before := entries(cache)) == 4

    write_jsonl(tmp_path / "shard-0.jsonl", [{"text": "a new one"}])
    assert start()["train"]["rows"]["read"] == 37
    assert {Path(name).name for name in opened if "shard-" in name} == {"shard-0.jsonl"}
    assert len(entries(cache)) == 5 and before.items() <= entries(cache).items()

    start()
    assert opened and not [name for name in opened if "shard-" in name or name.endswith((".arrow", "entry.json"))]
    config.data.max_length, config.data.max_bad_rows = 12, 3
    start()
    assert not [name for name in opened if "shard-" in name] and len(entries(cache)) == 5


def test_a_piece_that_is_deleted_or_damaged_is_made_again(in_pieces, tiny, tmp_path, cache):
    in_pieces()
    config = configure(tmp_path, tiny(), rows=[{"text": text} for text in documents(100)])
    expected, (first, second, *_) = contents(examples_of(config)), entries(cache)
    shutil.rmtree(cache / first)
    (cache / second / "examples.arrow").write_bytes(b"ARROW1")
    for memo in list(cache.glob("memos/*"))[::2]:
        memo.write_text(memo.read_text().replace("1", "2"))
    assert contents(examples_of(config)) == expected


def test_a_large_corpus_is_compared_with_its_validation_by_its_files(tiny, tmp_path, caplog, monkeypatch, call):
    monkeypatch.setattr(commands, "_MOST_COMPARED_TOKENS", 10)
    rows = [{"text": text} for text in documents(9)]
    status, _, said = call("prepare", job_file(configure(tmp_path, tiny(), rows=rows, validation=rows)))
    assert status == 0 and "validation.jsonl is also in data.train" in said


def test_prepare_needs_no_weights_no_gpu_and_not_the_runs_layout(tiny, tmp_path, call, cache):
    model = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = configure(tmp_path, str(model), "runtime.device=cuda", "parallel.tensor=8")
    status, _, said = call("prepare", job_file(config))
    assert status == 0 and "7 rows read" in said and len(entries(cache)) == 1 and not Path(config.output).exists()


def prepare_on_rank(config, workers, per_host=None, pause=0.0):
    """Hosts have caches of their own. Returns what this rank then finds, without making anything."""
    if per_host is not None:
        host, local_rank = divmod(dist.get_rank(), per_host)
        cache = f"{os.environ['ISOTRAIN_CACHE']}-{host}"
        os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(per_host), ISOTRAIN_CACHE=cache)
        config.data.train = config.data.train.format(host=host)
    for patch in small_pieces(workers):
        patch.start()
    encode = RowTokenizer.encode_documents
    RowTokenizer.encode_documents = lambda *arguments: time.sleep(pause) or encode(*arguments)
    isotrain.prepare(config)
    RowTokenizer.encode_documents = None
    return joined(examples_of(config))


@pytest.mark.parametrize("data_is_shared", [True, False])
def test_hosts_share_the_work_and_each_gets_all_of_it(data_is_shared, tiny, tmp_path):
    texts = documents(300)
    config = configure(tmp_path, tiny(), rows=[{"text": text} for text in texts])
    if not data_is_shared:
        for host in (0, 1):
            shutil.copy(tmp_path / "train.jsonl", tmp_path / f"copy-{host}.jsonl")
        config.data.train = str(tmp_path / "copy-{host}.jsonl")
    assert on_ranks(4, prepare_on_rank, config, 2, 2) == [stream_of(texts).tolist()] * 4
    made = [{path.stem for path in tmp_path.glob(f"cache-{host}/*.lock")} for host in (0, 1)]
    assert min(map(len, made)) > 3 and not made[0] & made[1]
    if not data_is_shared:
        write_jsonl(tmp_path / "copy-1.jsonl", [{"text": "another"}])
        with pytest.raises(UserError, match="rank 2 finds other examples"):
            on_ranks(4, prepare_on_rank, config, 1, 2)


def assert_kills_change_nothing(seed, kills, model, folder, cache):
    rng, texts = random.Random(seed), documents(150 * kills, seed)
    config, done = configure(folder, model, rows=[{"text": text} for text in texts]), {}
    for _ in range(kills):
        with Ranks(rng.randint(1, 3), prepare_on_rank, config, rng.randint(1, 3), None, 0.05) as ranks:
            wait_until(lambda done=done, ranks=ranks: len(entries(cache)) > len(done) or not ranks.alive(), pause=0.002)
            time.sleep(rng.uniform(0, 0.1))
            workers = [
                child for each in ranks.processes if each.is_alive() for child in psutil.Process(each.pid).children()
            ]
        wait_until(lambda workers=workers: all(map(is_gone, workers)), timeout=10)
        assert done.items() <= entries(cache).items()
        done = entries(cache)
    assert on_ranks(rng.randint(1, 3), prepare_on_rank, config, 2)[-1] == stream_of(texts).tolist()
    assert done.items() <= entries(cache).items() and not list(cache.glob(".*"))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
def test_killed_at_random_moments_on_any_number_of_processes(seed, tiny, tmp_path, cache):
    assert_kills_change_nothing(seed, 8 if seed else 3, tiny(), tmp_path, cache)


def test_a_killed_worker_is_an_error_and_no_wait(in_pieces, tiny, tmp_path, monkeypatch):
    in_pieces(2)
    monkeypatch.setattr(RowTokenizer, "encode_documents", lambda *_: psutil.Process().kill())
    with pytest.raises(TrainingError, match="was killed"):
        examples_of(configure(tmp_path, tiny(), rows=[{"text": text} for text in documents(100)]))
