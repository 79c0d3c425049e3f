import re
from pathlib import Path

from isotrain.config_file import _known_keys

DOCS = Path(__file__).parents[1] / "docs"


def test_every_setting_is_documented():
    text = (DOCS / "config.md").read_text()
    assert [key for key in _known_keys() if key.count(".") == 1 and f"`{key}`" not in text] == []


def test_the_example_task_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)[-1], names)
    assert names["summary"]["loss"] < 1e-3
