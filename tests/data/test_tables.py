import csv
import json
from operator import itemgetter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrain import UserError
from isotrain.data.tables import read_file

WANTED = ("prompt", "label")
CELLS = itemgetter("prompt", "label", "unused")
TEXT = st.text("a ,;\t\"'\n\r\\é中😀\u20280", max_size=8) | st.sampled_from(["NA", "null", "007", "1e5"])
ROWS = st.lists(st.fixed_dictionaries({"prompt": TEXT.map("p{}".format), "label": TEXT}), min_size=1, max_size=4)


def read(path):
    return [{name: row.text(name) for name in WANTED} for row in read_file(path, WANTED)]


@given(ROWS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(",;\t"))
def test_every_format_gives_back_the_text(tmp_path_factory, rows, encoding, delimiter):
    folder = tmp_path_factory.mktemp("tables")
    mixed = [row | {"unused": [1, "a", None, {}][number]} for number, row in enumerate(rows)]
    (folder / "a.json").write_text(json.dumps(mixed, ensure_ascii=False, indent=1), encoding)
    (folder / "a.jsonl").write_text("\r\n\n".join(json.dumps(row, ensure_ascii=False) for row in mixed), encoding)
    with (folder / "a.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["Prompt", " label ", "x"], *map(CELLS, mixed)])
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    for path in folder.iterdir():
        assert read(path) == rows, path.name


def test_a_spreadsheets_export(tmp_path):
    (tmp_path / "a.csv").write_bytes("My data;\r\n;\r\nprompt;label\r\ncafé;1,5\r\n;\r\n".encode("cp1252"))
    assert read(tmp_path / "a.csv") == [{"prompt": "café", "label": "1,5"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a", "label": "b"}\n\n{"prompt": "a",\n', "line 3: not valid JSON"),
        ("a.jsonl", b'{"prompt": "a", "label": null}', "line 1, field 'label': expected text, got null"),
        ("a.jsonl", b'{"prompt": "a", "label": "\\ud800"}', "line 1, field 'label': half of a surrogate"),
        ("a.jsonl", b'{"prompt": "a"}', r"line 1, field 'label': missing \(this row has: prompt\)"),
        ("a.jsonl", b'"a"', "line 1: expected an object"),
        ("a.jsonl", b'{"prompt": "\xc3\xa9"}\n{"prompt": "\xff"}', "line 2: not valid UTF-8"),
        ("a.json", b'[{"prompt": "a", "label": "b"}, 3]', "item 2: expected an object"),
        ("a.csv", b'prompt,label\n"a\nb",c\nd,e,f\n', "line 4: 3 fields, but the header has 2"),
        ("a.csv", b'prompt,label\na,"b\n', "line 2: not valid CSV"),
        ("a.csv", b"prompt,label,Label\na,b,c\n", "two columns are named 'label'"),
        ("a.parquet", b"not parquet", "can't be read"),
        ("a.docx", b"", "unknown kind of file"),
    ],
)
def test_an_error_names_the_file_line_and_field(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name)
