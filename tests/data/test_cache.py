import pyarrow as pa
import pytest

from isotrain.data.cache import cached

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
