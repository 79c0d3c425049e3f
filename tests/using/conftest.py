import pytest

import isotrain
from tests.running import configure
from tests.tiny import make_rows

QUESTIONS = [{"question": row["prompt"], "answer": row["completion"]} for row in make_rows(9)]


@pytest.fixture(scope="session")
def runs(tiny, tmp_path_factory):
    """A finished run on plain completions, and one on conversations."""
    found = {}
    for name, rows in [("plain", make_rows(9)), ("chat", QUESTIONS)]:
        config = configure(tmp_path_factory.mktemp(name), tiny(max_position_embeddings=256), rows=rows)
        isotrain.train(config)
        found[name] = config.output
    return found
