"""A long text is tokenized a window at a time."""

import random
import re
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

import isotrain
from isotrain.lm import windows
from tests.ranks import on_ranks
from tests.running import configure, task_of
from tests.tiny import make_rows, make_tokenizer, sentence


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_tokens_are_those_of_the_whole_text(seed, bos, monkeypatch):
    monkeypatch.setattr(windows, "_WINDOW_CHARACTERS", 3000)
    rng, tokenizer = random.Random(seed), make_tokenizer(bos)
    odd = ["\n" * 4001, " " * 3500, "the" * 2500, "你好🙂" * 400, "<eos>", "é"]
    text = "".join(sentence(rng, rng.randint(1, 900)) + rng.choice(odd) for _ in range(20))
    expected = tokenizer(text, return_offsets_mapping=True)
    _, (ids, ends) = windows.tokenize(tokenizer, ["a cat", text], special_tokens=True)
    assert ids.tolist() == expected["input_ids"]
    assert list(ends) == [end for _, end in expected["offset_mapping"]]


def test_a_class_that_does_more_than_its_backend_is_asked_itself():
    class Shouting(PreTrainedTokenizerFast):
        def _encode_plus(self, text, **options):
            return super()._encode_plus([each.upper() for each in text], **options)

    assert all(hasattr(PreTrainedTokenizerFast, name) for name in windows.ENCODING_METHODS[:2])
    plain = make_tokenizer()
    [(ids, _)] = windows.tokenize(Shouting(tokenizer_object=plain.backend_tokenizer), ["the cat"], True)
    assert ids.tolist() == plain("THE CAT")["input_ids"]


@pytest.mark.parametrize("splits", [False, True])
def test_the_backend_keeps_no_setting_of_an_earlier_call(splits):
    tokenizer, text = make_tokenizer(), "the cat<eos> sat"
    tokenizer.split_special_tokens = splits
    expected = tokenizer(text)["input_ids"]
    tokenizer(text, max_length=2, truncation=True, padding="max_length", split_special_tokens=not splits)
    assert next(windows.tokenize(tokenizer, [text], True, with_ends=False)).ids.tolist() == expected


def growth_in_tokenising(config):
    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    task = task_of(config)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    assert task.examples("train").rows.kept == 2
    return resident("VmHWM") - before


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's count of the peak")
def test_a_huge_row_stays_within_the_forecast(tiny, tmp_path):
    """In one piece, this row takes the tokenizer about 400 MiB."""
    rows = [{"prompt": sentence(random.Random(0), 600_000), "completion": " cat"}, *make_rows(2)]
    [growth] = on_ranks(1, growth_in_tokenising, config := configure(tmp_path, tiny(), rows=rows))
    assert growth < 80 * 2**20 and isotrain.plan(config)["fits"]
