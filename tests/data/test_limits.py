"""Strangers' files: each limit holds within 1 GiB and 20 s of processor time, and nothing opens a URL."""

import gzip
import resource
import socket
import struct
import zipfile
import zlib

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isotrain import UserError, load_config
from isotrain.data.audio import measure_audio
from isotrain.data.media import Broken, named_file
from isotrain.data.rows import Row
from isotrain.data.tables import read_file
from isotrain.data.video import measure_video
from tests.data.test_dialects import CLEAN, as_xlsx
from tests.ranks import on_ranks
from tests.sounds import sound, write_wav


def repeated_gzip(start, filler, mebibytes):
    return gzip.compress(start) + gzip.compress(filler * 2**20) * mebibytes


def workbook(path, sheet):
    path.write_bytes(as_xlsx(CLEAN))
    with zipfile.ZipFile(path) as clean:
        members = {name: clean.read(name) for name in clean.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, sheet(content) if name.endswith("sheet2.xml") else content)


def huge_png():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", 16000, 16000, 1, 0, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(bytes(2001 * 16000)))
        + chunk(b"IEND", b"")
    )


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
CASES = {
    "bomb.jsonl.gz": (lambda: repeated_gzip(b"", b"\n", 20_000), "limit for decompression"),
    "line.jsonl.gz": (lambda: repeated_gzip(b'{"prompt": "', b"a", 100), "limit for a row"),
    "item.json.gz": (lambda: repeated_gzip(b'[{"prompt": "', b"a", 100), "limit for a row"),
    "cell.csv.gz": (lambda: repeated_gzip(b'prompt,label\n"', b"a" * 99 + b"\n", 1), "limit for a row"),
    "deep.jsonl": (lambda: b'{"prompt": ' + b"[" * 10**6, "nested deeper than the limit"),
    "deep.json": (lambda: b'[{"prompt": ' + b"[" * 300 + b"]" * 300 + b"}]", "nested deeper than the limit"),
    "laughs.yaml": (LAUGHS.encode, "aliases written out, it passes the limit"),
    "circle.yaml": (lambda: b"a: &a [*a]", "aliases written out, it passes the limit"),
    "deep.yaml": (lambda: b"a: " + b"[" * 10**5, "nested deeper than the limit"),
    "large.yaml": (lambda: b"#" * 2**21, "limit for a config"),
    "object.yaml": (lambda: b"output: !!python/object/apply:pathlib.Path [a]", "can't have the tag"),
    "huge.png": (huge_png, "more than the limit, 134,217,728 pixels"),
}


def messages_under_a_cap(paths):
    used, room = psutil.Process().memory_info().data, 2**30
    resource.setrlimit(resource.RLIMIT_DATA, (used + room, used + room))
    messages = {}
    for path in paths:
        resource.setrlimit(
            resource.RLIMIT_CPU, (int(sum(psutil.Process().cpu_times()[:2])) + 20, resource.RLIM_INFINITY)
        )
        opener = {".yaml": load_config, ".png": measure_video, ".wav": measure_audio}.get(path.suffix)
        with pytest.raises((UserError, Broken)) as refusal:
            opener(path) if opener else [row.text("prompt") for row in read_file(path, ["prompt"])]
        messages[path.name] = str(refusal.value)
    return messages


def test_each_limit_refuses_by_name(tmp_path):
    for name, (make, _) in CASES.items():
        (tmp_path / name).write_bytes(make())
    write_wav(tmp_path / "long.wav", sound(30_000, 1), rate=1)
    write_wav(tmp_path / "fast.wav", sound(1), rate=10**8)
    workbook(tmp_path / "bomb.xlsx", lambda xml: xml + b" " * 2**28)
    workbook(tmp_path / "rows.xlsx", lambda xml: xml.replace(b'<row r="6"', b'<row r="999999999999"'))
    pq.write_table(pa.table({"prompt": ["a" * 2**28]}), tmp_path / "bomb.parquet", compression="zstd")
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * 2000, pa.int32()), ["a b " * 250_000])
    options = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 2**24}
    pq.write_table(pa.table({"prompt": repeated}), tmp_path / "dictionary.parquet", **options)
    expected = {name: message for name, (_, message) in CASES.items()}
    expected |= {"long.wav": "longer than the limit, 6 hours", "fast.wav": "the limit is 768,000"}
    expected |= dict.fromkeys(["bomb.xlsx", "bomb.parquet", "dictionary.parquet"], "limit for decompression")
    expected |= {"rows.xlsx": "limit for a sheet"}
    [messages] = on_ranks(1, messages_under_a_cap, [tmp_path / name for name in expected])
    assert {name: text for name, text in messages.items() if expected[name] not in text} == {}


def test_playlists_and_urls_cause_no_request(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url, real = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts", write_wav(tmp_path / "real.wav", sound(1))
        playlists = [f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"]
        playlists += [f"ffconcat version 1.0\nfile {target}\n" for target in (url, real.name)]
        for text, name in ((text, name) for text in playlists for name in ("a.m3u8", "a.wav", "a.mp4")):
            (tmp_path / name).write_text(text)
            for measure in (measure_audio, measure_video):
                with pytest.raises(Broken):
                    measure(tmp_path / name)
        with pytest.raises(UserError, match="it is a URL, and we open none"):
            named_file(Row("here", {"path": url}, ["path"]), "path", tmp_path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
