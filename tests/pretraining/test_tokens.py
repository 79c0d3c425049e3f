"""Data that is tokens already: shards, and tables of input_ids."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import isotrain
from isotrain import UserError
from tests import reference
from tests.pretraining.corpora import contents, documents, examples_of, stream_of
from tests.running import assert_same_run, configure, first_step, job_file, task_of, train_until
from tests.tiny import make_rows, write_jsonl

TEXTS = documents(30)
STREAM = stream_of(TEXTS)


def write_llm_c(path, tokens, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + tokens.astype(dtype).tobytes())


def write_megatron(path, tokens, code=8, dtype="<u2"):
    tokens.astype(dtype).tofile(path)
    lengths = np.array([len(each) for each in np.array_split(tokens, 3)], "<i4")
    pointers = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4)
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + np.arange(4).tobytes())


#: The ending, the config's dtype, and the writer.
FORMATS = {
    "nanoGPT": (".bin", "uint16", lambda path, tokens: tokens.astype("<u2").tofile(path)),
    "raw, though named .npy": (".npy", "uint32", lambda path, tokens: tokens.astype("<u4").tofile(path)),
    "NumPy": (".npy", "null", np.save),
    "NumPy, in rows": (".npy", "int32", lambda path, tokens: np.save(path, tokens.astype(">i4").reshape(1, -1))),
    "llm.c": (".bin", "uint16", write_llm_c),
    "llm.c for Llama": (".bin", "null", lambda path, tokens: write_llm_c(path, tokens, 20240801, 7, "<u4")),
    "Megatron": (".bin", "null", write_megatron),
    "Megatron, int32": (".bin", "null", lambda path, tokens: write_megatron(path, tokens, 4, "<i4")),
}


def shards(folder, kind="nanoGPT", stream=STREAM):
    ending, dtype, write = FORMATS[kind]
    folder.mkdir(exist_ok=True)
    for number, tokens in enumerate(np.split(stream, [101, 107])):
        write(folder / f"shard-{number}{ending}", tokens)
    return f"{{tokens: '{folder}/shard-*', dtype: {dtype}}}"


@pytest.mark.parametrize("kind", FORMATS)
def test_shards_give_the_blocks_of_their_text(kind, tiny, tmp_path):
    settings = "data.max_length=23", "data.holdout=0.2"
    text = configure(tmp_path, tiny(), *settings, rows=[{"text": each} for each in TEXTS])
    tokens = configure(tmp_path / "other", tiny(), *settings, f"data.train={shards(tmp_path, kind)}")
    for split in ("train", "validation"):
        assert contents(examples_of(tokens, split)) == contents(examples_of(text, split))


def test_a_run_on_shards_is_that_on_text_and_resumes_after_they_have_moved(tiny, tmp_path):
    settings = "data.max_length=16", "data.shuffle=true", "train.steps=4"
    isotrain.train(text := configure(tmp_path / "a", tiny(), *settings, rows=[{"text": each} for each in TEXTS]))
    train_until(configure(tmp_path / "b", tiny(), *settings, f"data.train={shards(tmp_path / 'first')}"), 2)
    changed = STREAM.copy()
    changed[300] ^= 1
    with pytest.raises(UserError, match=r"data\.train was"):
        isotrain.train(
            configure(tmp_path / "b", tiny(), *settings, f"data.train={shards(tmp_path / 'c', stream=changed)}")
        )
    moved = configure(tmp_path / "b", tiny(), *settings, f"data.train={shards(tmp_path / 'second', 'Megatron')}")
    isotrain.train(moved)
    assert_same_run(moved.output, text.output)


def sparse(path, tokens):
    with path.open("wb") as file:
        file.truncate(2 * tokens)
    return path


def put(path, offset, token):
    with path.open("r+b") as file:
        file.seek(2 * offset)
        file.write(struct.pack("<H", token))


def test_a_token_beyond_the_vocabulary_is_named_when_it_is_read(tiny, tmp_path):
    put(path := sparse(tmp_path / "a.bin", 10**7), 100_003, 9999)
    examples = examples_of(
        configure(tmp_path, tiny(), f"data.train={{tokens: {path}, dtype: uint16}}", "data.max_length=100")
    )
    os.utime(path)
    assert not examples.tokens(999).ids.any()
    with pytest.raises(UserError, match=r"a\.bin, offset 100003 \(byte 200006\): token 9999 is outside"):
        examples.tokens(1000)
    put(path, 10**7 - 1, 5)
    with pytest.raises(UserError, match="has changed while it was in use"):
        examples.tokens(0)


def test_a_hundred_billion_tokens_train_resume_plan_and_show(tiny, tmp_path, call):
    for number in range(20):
        put(sparse(tmp_path / f"{number}.bin", 5 * 10**9), number, 7)
    large = f"{{tokens: '{tmp_path}/*.bin', dtype: uint16}}"
    mix = f"[{{source: {large}, weight: 3}}, {{source: {tmp_path}/train.jsonl, weight: 1}}]"
    config = configure(tmp_path, tiny(), f"data.train={mix}", "data.shuffle=true", validation=make_rows(2, 1))
    train_until(config, 1)
    train_until(config, 2)
    summary = json.loads(Path(config.output, "summary.json").read_text())
    assert summary["order"] == "computed" and summary["steps"] == (10**11 // 128 + 7 + 7) // 8
    assert [source["samples"] for source in summary["sources"]] == [12, 4]
    assert "Lengths of 781,250,007 examples" in call("preview", job_file(config))[1]
    assert isotrain.plan(config)["fits"]


def cut_off(write):
    return lambda path: (write(path, STREAM), os.truncate(path, path.stat().st_size - 2))


@pytest.mark.parametrize(
    ("name", "dtype", "write", "message"),
    [
        ("a.bin", "null", STREAM.astype("<u2").tofile, "has no header, so add its dtype"),
        ("a.bin", "uint32", STREAM[:100].astype("<u2").tofile, r"offset 0 \(byte 0\): token .* Check the dtype"),
        ("a.bin", "uint16", STREAM.astype("<u4").tofile, "its dtype is uint32"),
        ("a.bin", "uint16", lambda path: path.write_bytes(b"abc"), "has 3 bytes, but 2 tokens of uint16 need 4"),
        ("a.bin", "uint16", Path.touch, "is empty"),
        ("a.bin", "null", cut_off(write_llm_c), "bytes, but"),
        ("a.bin", "null", cut_off(write_megatron), "bytes, but"),
        ("a.bin", "null", lambda path: write_megatron(path, STREAM, 7, "<f4"), "no index of Megatron's for integers"),
        ("a.bin", "int32", lambda path: write_megatron(path, STREAM), "says that it holds uint16"),
        ("a.npy", "null", lambda path: np.save(path, STREAM / 2), "holds float64"),
        ("a.npy", "null", lambda path: np.save(path, np.array([[1], [2, 3]], object)), "holds object"),
        ("a.npy", "null", lambda path: np.save(path, np.array([5, -100])), "offset 1 .*token -100"),
        ("a.npy", "null", lambda path: np.save(path, np.ones((3, 4), int).T), "stored by column"),
        ("a.bin.gz", "uint16", Path.touch, "can't be read in place"),
        ("a.jsonl", "null", Path.touch, "name it without `tokens`"),
        ("a", "null", Path.mkdir, "is a folder; name its shards by a pattern"),
    ],
)
def test_a_bad_shard_is_named(name, dtype, write, message, tiny, tmp_path):
    write(tmp_path / name)
    with pytest.raises(UserError, match=rf"{tmp_path / name}.*{message}"):
        examples_of(configure(tmp_path, tiny(), f"data.train={{tokens: {tmp_path / name}, dtype: {dtype}}}"))


def test_shards_are_found_beside_the_config_and_refused_where_they_mean_nothing(tiny, tmp_path):
    shards(tmp_path)
    (job := tmp_path / "job.yaml").write_text(
        f"model: {{name: {tiny()}}}\ndata: {{train: {{tokens: '*.bin', dtype: uint16}}}}"
    )
    assert len(examples_of(isotrain.load_config(job))) == -(-len(STREAM) // 128)
    with pytest.raises(UserError, match="token shards are plain text"):
        examples_of(isotrain.load_config(job, ["task=preference"]))
    with pytest.raises(UserError, match=r"name it as \{tokens: FILE}"):
        examples_of(isotrain.load_config(job, [f"data.train={tmp_path}/shard-0.bin"]))


@pytest.mark.parametrize("form", ["labels", "padded", "mask", "csv", "beside its text"])
def test_a_table_of_tokens_gives_the_stock_loss_and_gradients(form, tiny, tmp_path):
    samples, path, settings = reference.encode(tiny(), make_rows(7)), tmp_path / "a.parquet", []
    rows = [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in samples]
    if form == "padded":
        rows = [
            {key: [0, *row[key], 0] for key in row} | {"attention_mask": [0] + [1] * len(row["labels"]) + [0]}
            for row in rows
        ]
    if form == "mask":
        rows = [
            {"input_ids": row["input_ids"], "completion_mask": [int(n >= 0) for n in row["labels"]]} for row in rows
        ]
    if form == "beside its text":
        rows, settings = [row | {"text": "unused"} for row in rows], ["data.columns.input_ids=input_ids"]
    pq.write_table(pa.Table.from_pylist(rows), path)
    if form == "csv":
        (path := tmp_path / "a.csv").write_text(
            "input_ids;labels\n" + "".join("{input_ids};{labels}\n".format(**r) for r in rows)
        )
    _, loss, gradients = first_step(configure(tmp_path, tiny(), f"data.train={path}", *settings))
    expected = reference.mean_loss(stock := reference.load_stock(tiny()), samples)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-6)
    reference.assert_same_gradients(gradients, reference.gradients(stock))


def test_rows_without_labels_learn_every_token_and_are_counted(tiny, tmp_path):
    rows = [{"input_ids": ids} for ids in ([5, 6, 7], [], [5], list(range(20)))]
    examples = examples_of(config := configure(tmp_path, tiny(), "data.max_length=10", rows=rows))
    assert [each[:2] for each in contents(examples)] == [([5, 6, 7], [False, True, True])]
    assert examples.rows.dropped == {"nothing to predict": 2, "longer than data.max_length": 1}
    assert task_of(config).tokenize(rows[0]).ids.tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 9999]}, "'input_ids': token 9999 at offset 1 is outside"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "'labels': at offset 0 .* not shifted"),
        ({"input_ids": [5, 6], "labels": [5]}, "'labels': it has 1 values for 2 tokens"),
        ({"input_ids": [[5, 6]]}, "'input_ids': expected a list of integers"),
        ({"input_ids": [5, [6]]}, "'input_ids': expected a list of integers"),
        ({"input_ids": [5.5]}, "'input_ids': expected a list of integers"),
        ({"input_ids": 0}, "'input_ids': expected a list of integers"),
        ({"input_ids": None}, "'input_ids': expected a list of integers"),
        ({"input_ids": [5, 6], "attention_mask": [1, 2]}, "'attention_mask': expected zeros and ones"),
        ({"labels": [5]}, "'input_ids': missing"),
    ],
)
def test_a_bad_row_of_tokens_is_named(row, message, tiny, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}, row])
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2, field {message}"):
        examples_of(configure(tmp_path, tiny(), f"data.train={path}"))
