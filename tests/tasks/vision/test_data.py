"""Rows with pictures, as users write them."""

import base64
import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import isotrain
from isotrain.data.media import Broken
from isotrain.data.pictures import read_picture
from isotrain.lm.tokenizing import RowTokenizer
from isotrain.tasks.vision.conversations import question
from isotrain.tasks.vision.tokenizing import PictureTokenizer
from tests.pictures import text, write_picture
from tests.running import job_file, task_of

ASKED, REPLY = "Describe this picture.", "a blue cat"


def chat(content, reply=REPLY):
    return [{"role": "user", "content": content}, {"role": "assistant", "content": reply}]


def read(config):
    return task_of(config).examples("train")


def test_every_spelling_gives_the_same_sample(job, tmp_path):
    (tmp_path / "job").mkdir()
    file = Path(write_picture(tmp_path / "job/a.png"))
    data_url = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()
    turns = [{"from": "human", "value": f"<image>\n{ASKED}"}, {"from": "gpt", "value": REPLY}]
    spellings = [
        {"messages": chat([{"type": "image"}, text(ASKED)]), "images": ["a.png"]},
        {"image": "a.png", "conversations": turns},
        {"messages": chat(f"<image>{ASKED}"), "images": [str(file)]},
        {"messages": chat(ASKED), "image": "a.png"},
        {"messages": chat([{"type": "image", "image": f"file://{file}"}, text(ASKED)])},
        {"messages": chat([{"type": "image_url", "image_url": {"url": data_url}}, text(ASKED)])},
        {"prompt": chat([{"type": "image"}, text(ASKED)])[:1], "completion": chat("")[1:], "images": ["a.png"]},
        {"prompt": ASKED, "completion": REPLY, "image": "a.png"},
        {"question": ASKED, "answer": REPLY, "image": "a.png"},
        {"instruction": f"<image>{ASKED}", "output": REPLY, "images": ["a.png"]},
        {"messages": [{"role": "user", "content": ASKED, "images": ["a.png"]}, chat("")[1]]},
        {"image": "a.png", "caption": REPLY},
        {"file_name": "a.png", "text": REPLY},
    ]
    found = [read(job(rows=[row])) for row in spellings]
    found.append(
        read(job("data.columns={image: image_path, caption: alt}", rows=[{"image_path": "a.png", "alt": REPLY}]))
    )

    stored = {
        "images": [{"bytes": file.read_bytes(), "path": None}],
        "messages": chat([{"type": "image"}, text(ASKED)], [text(REPLY)]),
    }
    pq.write_table(pa.Table.from_pylist([stored]), tmp_path / "stored.parquet")
    with (tmp_path / "job/sheet.csv").open("w", encoding="utf-8-sig", newline="") as sheet:
        csv.writer(sheet).writerows([["Images", "Messages"], ['["a.png"]', json.dumps(chat(ASKED))]])
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/b.PNG").write_bytes(file.read_bytes())
    (tmp_path / "folder/b.txt").write_text(REPLY + "\n")
    found += [
        read(job(f"data.train={tmp_path}/{name}", rows=[])) for name in ("stored.parquet", "job/sheet.csv", "folder")
    ]
    for examples in found:
        assert examples.fingerprints() == found[0].fingerprints() and not examples.rows.warnings
    assert len(found[0].pictures) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat("<image> the cat")}, "field 'images': the text has 1 placeholders, and this has 0 pictures"),
        ({"messages": chat("<image>"), "images": ["a.png"] * 2}, "the text has 1 placeholders, and this has 2"),
        ({"messages": chat("a", "<image>"), "image": "a.png"}, "a reply has a picture"),
        ({"messages": chat("a"), "image": "http://127.0.0.1:9/a.png"}, "field 'image': it is a URL"),
        ({"messages": chat("a"), "image": "absent.png"}, "field 'image': .*absent.png: no such file"),
        ({"messages": chat("a"), "image": "cut.png"}, "field 'image': .*cut.png: it can't be read"),
        ({"messages": chat("a"), "image": "train.jsonl"}, "it is no picture"),
        ({"messages": chat("a"), "image": "thin.png"}, "thin.png: the processor refuses 300x1 pixels"),
        ({"messages": chat("a"), "image": 3}, "expected the name of a picture's file"),
        ({"messages": chat("<|image_pad|>"), "image": "a.png"}, "comes 2 times, since the text has it too"),
    ],
)
def test_a_bad_row_is_named_or_skipped(row, message, job, tmp_path):
    (tmp_path / "job").mkdir()
    whole = Path(write_picture(tmp_path / "job/a.png")).read_bytes()
    (tmp_path / "job/cut.png").write_bytes(whole[: len(whole) // 2])
    write_picture(tmp_path / "job/thin.png", (300, 1))
    rows = [{"messages": chat("the cat"), "image": "a.png"}, row]
    with pytest.raises(isotrain.UserError, match=f"train.jsonl, line 2.*{message}"):
        read(job(rows=rows, family="qwen2_5_vl"))
    counts = read(job("data.max_bad_rows=1", "data.max_broken=1", rows=rows, family="qwen2_5_vl")).rows
    assert (counts.read, counts.kept, len(counts.skipped)) == (2, 1, 1)


def test_an_overlong_sample_is_named_and_no_picture_is_cut(job, tmp_path):
    file = write_picture(tmp_path / "a.png")
    rows = [{"messages": chat("<image>a") + chat("<image>the"), "images": [file, file]}, {"messages": chat("a")}]
    whole = read(job(rows=rows, family="llava"))
    limit = f"data.max_length={whole.batch([isotrain.Draw(0, 0)]).starts[1] + 3}"
    [skipped] = read(job(limit, rows=rows, family="llava")).rows.skipped
    assert "train.jsonl, line 1" in skipped and "32 of them for pictures" in skipped
    cut = read(job(limit, "data.overlong=truncate", rows=rows, family="llava"))
    batch = cut.batch([isotrain.Draw(0, 0)])
    assert cut.rows.shortened == len(batch.pictures) == 1 and (batch.rows >= 0).sum() == 16


def test_nothing_of_a_row_is_ignored_in_silence(job, tmp_path):
    files = [write_picture(tmp_path / f"{seed}.png", seed=seed) for seed in (0, 1)]
    parts = [{"type": "image", "index": 1, "max_pixels": 9}, {"type": "image", "index": 0}]
    examples = read(job(rows=[{"messages": chat(parts), "images": files, "image_2": files[0]}]))
    assert [str(picture.media.path) for picture in examples.samples[0].pictures] == files[::-1]
    assert [warning.partition(" isn't")[0] for warning in examples.rows.warnings] == [
        "a picture's max_pixels",
        "the column image_2",
    ]
    assert read(job(rows=[{"image": files[0], "caption": each} for each in ("a", " ")])).rows.kept == 1
    with pytest.raises(isotrain.UserError, match="text may be a caption or a question"):
        read(job(rows=[{"image": files[0], "text": "What is it?", "answer": "a cat"}]))


def test_the_first_word_after_an_added_bos_begins_as_the_tokenizer_begins_it():
    """Llama's tokenizer puts a space before a text, but not after a BOS that is written in it."""
    backend = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "▁a": 2, "a": 3, "?": 4}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    prompt = PictureTokenizer(RowTokenizer(tokenizer, 5), "<image>", 9).prompt(question("a", []).row, [])
    assert (
        prompt.tokens.ids.tolist()
        == tokenizer("a")["input_ids"]
        != tokenizer("<s>a", add_special_tokens=False)["input_ids"]
    )


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    upright = Image.open(write_picture(tmp_path / "upright.png"))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    assert read_picture(tmp_path / "turned.png").tobytes() == upright.tobytes()
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert read_picture(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert read_picture(tmp_path / "deep.png").getpixel((0, 0)) == (100, 100, 100)
    upright.save(tmp_path / "moving.gif", append_images=[upright.rotate(180)])
    with pytest.raises(Broken, match="several frames"):
        read_picture(tmp_path / "moving.gif")


def test_bad_settings_are_named(job, tiny):
    for setting, message in [
        ("model.processor.do_image_spliting=false", "model.processor.do_image_spliting: .*do_image_splitting"),
        ("model.processor.size=wide", "model.processor: "),
        ("model.unfreeze=[language_model]", "model.unfreeze"),
        ("model.pretrained=false", "model.pretrained: task vision starts from a pretrained model"),
        (f"model.name={tiny()}", "task vision takes models of the types .* not llama"),
    ]:
        with pytest.raises(isotrain.UserError, match=message):
            task_of(job(setting))


def test_a_model_that_would_ignore_cached_features_is_refused(job, monkeypatch):
    config = job(family="llava")
    monkeypatch.setattr("transformers.LlavaForConditionalGeneration.forward", lambda self, **kwargs: None)
    with pytest.raises(isotrain.UserError, match="vision needs a later transformers"):
        task_of(config)


def test_preview_shows_the_pictures(job, call):
    status, output, _ = call("preview", job_file(job(family="llava")))
    assert status == 0 and "24x17, 16 tokens" in output.replace("\n", "") and "▒" in output and "<end>⟧" in output
