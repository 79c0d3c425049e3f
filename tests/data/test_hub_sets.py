"""Data sets on a mock of the hub, on the loopback interface."""

import io
import json
import os
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from isotrain import UserError
from isotrain.config.parts import HubData
from isotrain.data.sources import open_source
from tests.running import command, configure, job_file
from tests.tiny import write_jsonl

COMMIT, WANTED = "c" * 40, ["prompt", "label"]


def shard(name, count=3):
    table = pa.table({"prompt": [name] * count, "label": [str(n) for n in range(count)]})
    pq.write_table(table, content := io.BytesIO())
    return content.getvalue()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        name = path.partition("/resolve/")[2].partition("/")[2]
        entries = [{"type": "file", "path": each, "size": len(files[each]), "oid": "0"} for each in files]
        status, headers = 200, {"X-Repo-Commit": COMMIT}
        if self.command == "POST":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            body = json.dumps([entry for entry in entries if entry["path"] in asked]).encode()
        elif name in files:
            body = files[name]
            self.server.fetched += [name] if self.command == "GET" and name != "README.md" else []
        elif "/tree/" in path:
            body = json.dumps(entries).encode()
        elif path.startswith("/api/datasets/us/set"):
            body = json.dumps({"id": "us/set", "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]})
            body = body.encode()
        else:
            status, body, headers = 404, b"", headers | {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for key, value in (headers | {"ETag": sha1(body).hexdigest(), "Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_POST = do_HEAD

    def log_message(self, *arguments):
        pass


def test_only_the_shards_that_are_needed_are_fetched_and_they_then_serve_offline(tiny, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    names = ["train-0", "train-1", "other-0", "other-1", "other-2", "test-0", "unused-0"]
    splits = [{"split": split, "path": f"{split}-*.parquet"} for split in ("train", "other", "test", "unused")]
    subsets = [{"config_name": "default", "data_files": splits}]
    card = f"---\nconfigs: {json.dumps(subsets)}\n---\n"
    server.files, server.fetched = {f"{name}.parquet": shard(name) for name in names} | {"README.md": card.encode()}, []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    data = "data.train={hub: us/set, split: 'train+test[-1:]'}", "data.validation={hub: us/set, split: 'other[1:5]'}"
    job = job_file(configure(tmp_path, tiny(), *data))
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
    environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    try:
        online = command("preview", job, env=environment)
    finally:
        server.shutdown()
        server.server_close()
    assert online.returncode == 0, online.stderr
    assert "7 rows read" in online.stdout and "4 rows read" in online.stdout and "other-0⟦1<eos>⟧" in online.stdout
    assert set(server.fetched) == {f"{name}.parquet" for name in names if name not in ("other-2", "unused-0")}

    environment |= {
        "HF_HOME": str((tmp_path / "hf").rename(tmp_path / "moved")),
        "ISOTRAIN_CACHE": str(tmp_path / "new"),
    }
    offline = command("preview", job, env=environment | {"HF_HUB_OFFLINE": "1"})
    assert offline.stdout == online.stdout, offline.stderr


def test_an_unreachable_hub_serves_the_files_of_the_last_time(repository, tmp_path, monkeypatch, caplog):
    import datasets

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    load = datasets.load_dataset_builder
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_, **__: load(repository, "shards"))
    names = [part.name for part in open_source(HubData(hub="us/set"), "train")]
    monkeypatch.setattr(datasets, "load_dataset_builder", mock.Mock(side_effect=RuntimeError("503")))
    assert [part.name for part in open_source(HubData(hub="us/set"), "train")] == names and "(503)" in caplog.text


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """`datasets` reads a folder that is laid out like a hub repository in the same way."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "repository").mkdir()
    subsets = []
    for subset in "ab":
        files = [{"split": split, "path": f"{subset}-{split}.jsonl"} for split in ("train", "valid")]
        subsets.append({"config_name": subset, "data_files": files})
        for file in files:
            write_jsonl(folder / file["path"], [{"prompt": file["path"], "label": str(n)} for n in range(4)])
    files = [{"split": split, "path": f"?-{split}.jsonl"} for split in ("train", "valid")]
    subsets.append({"config_name": "shards", "data_files": files})
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(subsets)}\n---\n")
    return str(folder)


@pytest.mark.parametrize("split", ["valid", "valid[1:]", "valid[:2]+train[1:3]", "valid[-3:]", "train[:50%]", "all"])
@pytest.mark.parametrize("subset", ["b", "shards"])
def test_a_split_has_the_rows_that_datasets_gives(subset, split, repository):
    import datasets

    parts = open_source(HubData(hub=repository, subset=subset, split=split), "validation")
    assert [row.values for part in parts for row in part.rows(WANTED)] == list(
        datasets.load_dataset(repository, subset, split=split)
    )


def test_a_converted_split_needs_no_other(repository, tmp_path):
    (tmp_path / "repository/b-train.jsonl").write_text("{ this can't be read")
    [part] = open_source(HubData(hub=repository, subset="b", split="valid[-1:]"), "validation")
    assert [row.values for row in part.rows(WANTED)] == [{"prompt": "b-valid.jsonl", "label": "3"}]


def test_subsets_revisions_and_wrong_names(repository, monkeypatch):
    import datasets

    revisions, load = [], datasets.load_dataset_builder
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda *a, **k: revisions.append(k["revision"]) or load(*a, **k)
    )
    [part] = open_source(HubData(hub=repository, subset="b", revision="v2"), "train")
    [other] = open_source(HubData(hub=repository, subset="a"), "train")
    assert next(other.rows(WANTED)).text("prompt") == "a-train.jsonl"
    assert revisions == ["v2", None] and part.digest != other.digest
    with pytest.raises(UserError, match=r"data\.train\.hub.*'c'"):
        open_source(HubData(hub=repository, subset="c"), "train")
    with pytest.raises(UserError, match=r"no split 'validation'.* It has train, valid"):
        open_source(HubData(hub=repository, subset="a"), "validation")


def test_a_data_set_that_needs_another_package_names_it(repository, monkeypatch):
    import datasets

    def load_dataset(*_, **__):
        raise datasets.exceptions.DatasetGenerationError("An error occurred") from ImportError("install 'torchcodec'")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(UserError, match=rf"torchcodec.*hf download {repository} --repo-type dataset"):
        open_source(HubData(hub=repository, subset="a", split="train[:50%]"), "train")
