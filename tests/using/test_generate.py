"""Answering files, lists and chats, against stock transformers and against one input at a time."""

import csv
import io
import json
import shutil
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

import isotrain
from isotrain.commands.answer_file import answer_file
from isotrain.commands.generator import Generator
from isotrain.commands.trained import Trained
from isotrain.parallel.world import join_world
from tests import reference
from tests.pictures import FAMILIES, configure_vision, conversations, load_stock_vision, save_vision_model, stock_inputs
from tests.ranks import on_ranks
from tests.sounds import configure_speech, save_encoder, save_whisper, write_recordings
from tests.tasks.post_training.jobs import job
from tests.tiny import make_rows, write_jsonl

PROMPTS = [row["prompt"].strip() for row in make_rows(7, seed=3)]


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def stock_answer(run, given):
    tokenizer, model = AutoTokenizer.from_pretrained(f"{run}/model"), reference.load_stock(f"{run}/model")
    text = (
        given
        if isinstance(given, str)
        else tokenizer.apply_chat_template(given, add_generation_prompt=True, tokenize=False)
    )
    ids = tokenizer(text, return_tensors="pt", add_special_tokens=isinstance(given, str)).input_ids
    output = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(output, skip_special_tokens=True)


def turn(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def answer(call, tmp_path):
    def answer(run, source, *options):
        status, _, errors = call(
            "generate", run, "--input", source, "--out", tmp_path / "out.jsonl", "--max-new-tokens", 6, *options
        )
        assert status == 0, errors
        return read(tmp_path / "out.jsonl")

    return answer


def write_table(path, rows):
    if path.suffix == ".jsonl":
        write_jsonl(path, rows)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for values in [list(rows[0]), *(list(row.values()) for row in rows)]:
            book.active.append(values)
        book.save(path)
    else:
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=";").writerows([list(rows[0]), *(row.values() for row in rows)])
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".xlsx", ".parquet"])
def test_each_row_comes_back_with_the_stock_models_answer(suffix, runs, answer, tmp_path):
    rows = [{"Key": f"é{number}", "Prompt": prompt} for number, prompt in enumerate(PROMPTS)]
    expected = [row | {"output": stock_answer(runs["plain"], row["Prompt"])} for row in rows]
    assert answer(runs["plain"], write_table(tmp_path / f"in{suffix}", rows)) == expected
    assert len({row["output"] for row in expected}) > 2


def test_the_shapes_of_a_conversation(runs, answer, tmp_path):
    asked, run = [turn("system", "blue"), turn("user", "the cat\n\nsat")], runs["chat"]
    rows = [
        {"messages": asked},
        {"messages": [*asked, turn("assistant", "a mat")]},
        {"conversations": [{"from": "human", "value": "the cat\n\nsat"}], "system": "blue"},
        {"instruction": "the cat", "input": "sat", "output": "a mat", "system": "blue"},
        {"question": "the cat", "context": "sat", "system": "blue"},
        {"prompt": asked, "chosen": [turn("assistant", "a")], "rejected": [turn("assistant", "b")]},
        {"prompt": "the first turn alone", "messages": [*asked, turn("assistant", "a mat")]},
        {"question": "the cat", "context": "sat", "system": "blue", "answer": {"aliases": []}},
    ]
    answered = answer(run, write_jsonl(tmp_path / "in.jsonl", rows))
    assert [row["output"] for row in answered] == [stock_answer(run, asked)] * 8
    assert answered[3]["original_output"] == "a mat" and answered[1]["messages"] == rows[1]["messages"]
    replaced = answer(run, tmp_path / "in.jsonl", "--system", "the dog ran")
    assert [row["output"] for row in replaced] == [stock_answer(run, [turn("system", "the dog ran"), asked[1]])] * 8


def test_a_text_file_and_renamed_columns(runs, answer, tmp_path):
    (tmp_path / "in.txt").write_bytes("\r\n".join([*PROMPTS[:2], "", PROMPTS[2]]).encode())
    expected = [stock_answer(runs["plain"], prompt) for prompt in PROMPTS[:3]]
    assert [row["output"] for row in answer(runs["plain"], tmp_path / "in.txt")] == expected
    table = write_jsonl(tmp_path / "in.jsonl", [{"Request": PROMPTS[0], "prompt": "other"}])
    [row] = answer(runs["plain"], table, "data.columns.prompt=Request")
    assert row == {"Request": PROMPTS[0], "prompt": "other", "output": expected[0]}


def test_lists_messages_and_seeds_from_python(runs):
    model, sampling = isotrain.load_model(runs["chat"]), {"max_new_tokens": 6, "temperature": 1.0, "top_p": 0.8}
    chats = [[turn("user", prompt)] for prompt in PROMPTS]
    expected = [stock_answer(runs["chat"], chat) for chat in chats]
    assert model(PROMPTS, max_new_tokens=6) == model(chats, max_new_tokens=6) == expected
    assert model(chats[0], max_new_tokens=6) == expected[0] and model([]) == []
    together, one_by_one = model(PROMPTS, seed=0, **sampling), isotrain.load_model(runs["chat"])
    assert together == [one_by_one(prompt, **sampling) for prompt in PROMPTS] != expected
    assert model(PROMPTS, seed=0, **sampling) == together != model(PROMPTS, seed=1, **sampling)
    assert model(PROMPTS, **sampling | {"top_p": 1e-6}) == expected
    pieces = []
    assert model(PROMPTS[0], seed=0, stream=pieces.append, **sampling) == together[0] == "".join(pieces)


def answer_on_ranks(run, source, target):
    world = join_world(isotrain.load_config({}))
    answer_file(Trained(Path(run), world=world), source, target, {"max_new_tokens": 6, "temperature": 1.0})


def test_two_ranks_give_the_same_file(runs, answer, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    on_ranks(2, answer_on_ranks, runs["plain"], source, tmp_path / "two.jsonl")
    assert read(tmp_path / "two.jsonl") == answer(runs["plain"], source, "--temperature", 1)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["in.jsonl"], "--input in.jsonl"),
        (["absent.csv"], "--input absent.csv"),
        (["--input", "absent.csv"], "--input: no such file"),
        (["--input", "in.jsonl", "--out", "in.jsonl"], "is the input"),
        (["--input", "in.jsonl", "--out", "a.csv"], "ends in .jsonl"),
        (["--input", "bad.jsonl", "--out", "a.jsonl"], "bad.jsonl, line 2"),
        (["--input", "long.jsonl", "--out", "a.jsonl"], "long.jsonl, line 1: The prompt's length"),
        (["--input", "in.jsonl", "data.columns.question=Reqest"], "the input has no 'Reqest'"),
        (["--input", "in.jsonl", "data.columns.promt=prompt"], "did you mean prompt"),
        (["--prompt", "a", "--top-p", "0.5"], "add --temperature"),
        (["--prompt", "a", "--system", "b"], "no chat template"),
    ],
)
def test_what_cannot_be_answered_is_named(arguments, said, runs, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a"}])
    write_jsonl(tmp_path / "bad.jsonl", [{"prompt": "a"}, {"other": "b"}])
    write_jsonl(tmp_path / "long.jsonl", [{"prompt": "the cat " * 200}])
    status, output, errors = call("generate", runs["plain"], *arguments)
    assert (status, output) == (2, "") and said in errors and not list(tmp_path.glob("a.*"))


def test_an_interruption_keeps_what_was_answered_and_an_earlier_file(runs, tmp_path, monkeypatch):
    def interrupted(self, requests, options):
        yield "first"
        raise KeyboardInterrupt

    monkeypatch.setattr(Generator, "answers", interrupted)
    source, target = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a"}] * 2), tmp_path / "out.jsonl"
    target.write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        answer_file(Trained(Path(runs["plain"])), source, target, {})
    assert target.read_text() == "earlier" and read(f"{target}.partial") == [{"prompt": "a", "output": "first"}]


def test_a_chat_remembers_its_turns_until_it_is_cleared(runs, call, monkeypatch):
    run, opening = runs["chat"], [turn("system", "blue"), turn("user", "the cat")]
    monkeypatch.setattr("sys.stdin", io.StringIO(f"the cat\n\n{'a dog ' * 200}\nsat\n/clear\nthe cat\n/exit\nnever\n"))
    status, output, errors = call("chat", run, "--system", "blue", "--max-new-tokens", 6)
    first = stock_answer(run, opening)
    second = stock_answer(run, [*opening, turn("assistant", first), turn("user", "sat")])
    assert (status, output) == (
        0,
        isotrain.terminal.printable(f"{first}\n{second}\n{first}\n"),
    ) and "positions" in errors
    assert "no chat template" in call("chat", runs["plain"])[2]


def test_a_reward_model_scores_a_file(tiny, tmp_path, call):
    config = job(tmp_path, "reward", tiny())
    isotrain.train(config)
    status, output, _ = call("generate", config.output, "--input", config.data.train)
    rows, score = list(map(json.loads, output.splitlines())), isotrain.load_model(config.output)
    assert status == 0 and [row["output"] for row in rows] == score([row["prompt"] + row["chosen"] for row in rows])
    whole = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]
    output = call("generate", config.output, "--input", write_jsonl(tmp_path / "whole.jsonl", whole))[1]
    assert [json.loads(line)["output"] for line in output.splitlines()] == [row["output"] for row in rows]


@pytest.mark.parametrize("kind", ["llm", "whisper"])
def test_recordings_in_batches(kind, tiny, answer, tmp_path):
    manifest = write_recordings(tmp_path / "clips")
    config = configure_speech(tmp_path, manifest, tiny(), save_encoder("whisper", tmp_path / "encoder"))
    if kind == "whisper":
        tree = {"task": "speech", "output": config.output, "data": {"train": manifest}}
        config = isotrain.load_config(tree, [f"model.name={save_whisper(tmp_path / 'whisper')}"])
    isotrain.train(config)
    model, files = isotrain.load_model(config.output), sorted((tmp_path / "clips").glob("*.wav"))
    alone = [model(file, max_new_tokens=6) for file in files]
    assert model(files, max_new_tokens=6) == alone and len(set(alone)) > 1
    with_own_prompt = {"instruction": "the dog"} if kind == "llm" else {}
    expected = [*alone[:3], model(files[3], max_new_tokens=6, **with_own_prompt), *alone[4:]]
    assert answer(config.output, manifest) == [
        row | {"output": text} for row, text in zip(read(manifest), expected, strict=True)
    ]
    with_bad_row = write_jsonl(tmp_path / "clips/bad.jsonl", [read(manifest)[0] | {"language": "elvish"}])
    if kind == "whisper":
        with pytest.raises(isotrain.UserError, match=r"bad\.jsonl, line 1"):
            answer_file(Trained(Path(config.output)), with_bad_row, None, {})
    Path(with_bad_row).unlink()
    Path(manifest).rename(tmp_path / "clips/README.txt")
    assert answer(config.output, tmp_path / "clips") == [
        {"path": file.name, "output": text} for file, text in zip(files, alone, strict=True)
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_pictures_in_batches(family, answer, tmp_path):
    config = configure_vision(tmp_path, save_vision_model(family, tmp_path / "base"))
    isotrain.train(config)
    model, processor = load_stock_vision(family, f"{config.output}/model")

    def stock(messages, files):
        inputs = stock_inputs(processor, messages, files, prompt=True)
        output = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return processor.tokenizer.decode(output, skip_special_tokens=True).strip()

    rows = conversations(tmp_path)
    outputs = [row["output"] for row in answer(config.output, config.data.train)]
    assert outputs == [stock(row["messages"][:-1], row["images"]) for row in rows]
    if family == "idefics3":
        (tmp_path / "pictures").mkdir()
        picture = shutil.copy(rows[0]["images"][0], tmp_path / "pictures")
        asked = [turn("user", [{"type": "image"}, {"type": "text", "text": "the cat"}])]
        [row] = answer(config.output, tmp_path / "pictures", "data.caption_prompt=the cat")
        assert row == {"path": Path(picture).name, "output": stock(asked, [picture])}
        assert isotrain.load_model(config.output)(asked, image=picture, max_new_tokens=6) == row["output"]
