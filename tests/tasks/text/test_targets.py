import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer

from isotrain import UserError
from isotrain.data.examples import RowCounts
from isotrain.data.rows import Row
from isotrain.lm.schemas import detect
from isotrain.lm.tokenizer import DEFAULT_CHAT_TEMPLATE
from isotrain.lm.tokenizing import RowTokenizer
from tests.running import configure, task_of
from tests.tiny import BOS, EOS, make_rows, make_tokenizer, write_jsonl

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
INSTRUCT = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
# Drops the reasoning of every reply but the last, and writes the tags of that one itself.
REASONING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% set parts = m.content.split('</think>') %}"
    "{% if loop.last %}<think>\n{{ parts[0].replace('<think>', '') if parts[1:] else '' }}\n</think>\n{% endif %}"
    "{{ parts[-1] }}{% else %}{{ m.content }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def chat_tokenizer(template):
    return make_tokenizer(bos=True, added=["<|start|>", "<|end|>"], template=template)


def encoded(tokenizer, schema, rows, **settings):
    encoder, counts = RowTokenizer(tokenizer, len(tokenizer), **settings), RowCounts()
    rows, counts.read = [Row("here", row, list(row)) for row in rows], len(rows)
    return list(encoder.encode(schema, [encoder.mark(schema, detect(row).apply(row)) for row in rows], counts)), counts


def targets(tokenizer, sample):
    """The decoded runs of targets."""
    runs = []
    for place in sample.targets.nonzero()[0]:
        runs += [] if sample.targets[place - 1] else [[]]
        runs[-1].append(int(sample.ids[place]))
    return [tokenizer.decode(run) for run in runs]


def conversation(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("the summary: ", "cat sat", " cat sat"),
        ("the summary:", " cat sat", " cat sat"),
        ("the summary:\n", "cat sat", "cat sat"),
        ("the quick", "ly ran", " quickly ran"),
        ("the cat é", "😀 ü", "😀 ü"),
        ("the cat", "", ""),
        ("the cat", f" sat{EOS}", " sat"),
    ],
)
def test_targets_cover_the_completion_and_one_eos(prompt, completion, expected, bos):
    tokenizer = make_tokenizer(bos=bos)
    [sample], _ = encoded(tokenizer, "completion", [{"prompt": prompt, "completion": completion}])
    assert sample.ids.tolist() == [*tokenizer(prompt + completion.removesuffix(EOS))["input_ids"], 0]
    assert targets(tokenizer, sample) == [expected + EOS]


@given(st.text("ab cat\né😀", max_size=12), st.text("ab cat\né😀", max_size=12))
def test_targets_are_the_fewest_tokens_that_cover_the_completion(prompt, completion):
    tokenizer = make_tokenizer(bos=True)
    [sample], _ = encoded(tokenizer, "completion", [{"prompt": prompt, "label": completion}])
    ids = sample.ids[sample.targets].tolist()
    assert tokenizer.decode(ids).endswith(completion + EOS)
    assert not tokenizer.decode(ids[1:]).endswith(completion + EOS)


def test_a_tokenizer_without_offsets_that_adds_its_own_eos():
    tokenizer = ByT5Tokenizer()
    [sample], _ = encoded(tokenizer, "completion", [{"prompt": "né ", "completion": "cat"}])
    assert targets(tokenizer, sample) == ["cat</s>"]


def test_training_on_the_prompt_too():
    tokenizer = make_tokenizer(bos=True)
    [sample], _ = encoded(tokenizer, "completion", [{"prompt": "the cat", "label": " sat"}], train_on_prompt=True)
    assert targets(tokenizer, sample) == ["the cat sat" + EOS]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, ["the cat<|end|>", "assistant<|end|>", "é😀<|end|>"]),
        (INSTRUCT, [f" the cat {EOS}", f" assistant {EOS}", f"é😀 {EOS}"]),
        (DEFAULT_CHAT_TEMPLATE, [f"the cat {EOS}", f"assistant{EOS}", f"é😀{EOS}"]),
    ],
)
def test_chat_targets_are_each_reply_and_its_end(template, expected):
    tokenizer = chat_tokenizer(template)
    # Replies that also stand in a question and in the template's own text, and a question left unanswered.
    messages = conversation("the cat", "the cat ", "and?", "assistant", "a", "é😀", "the end")
    messages.insert(0, {"role": "system", "content": "the cat"})
    [sample], _ = encoded(tokenizer, "chat", [{"messages": messages}])
    assert sample.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert tokenizer.decode(sample.ids[:2]).count(BOS) == 1
    assert targets(tokenizer, sample) == expected


def test_a_template_that_rewrites_earlier_turns():
    tokenizer = chat_tokenizer(REASONING)
    replies = [f"<think>thought {n}</think>reply {n}" for n in range(3)]
    messages = conversation("q0", replies[0], "reply 1", replies[1], "q2", replies[2])
    [sample], _ = encoded(tokenizer, "chat", [{"messages": messages}])
    assert sample.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert targets(tokenizer, sample) == [
        "reply 0<|end|>",
        "reply 1<|end|>",
        "<think>\nthought 2\n</think>\nreply 2<|end|>",
    ]


def test_a_real_template():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = conversation("Hi", "Hello!", "Hello!", "Again?\nYes.")
    [sample], _ = encoded(tokenizer, "chat", [{"messages": messages}])
    assert sample.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert targets(tokenizer, sample) == ["Hello!<|im_end|>", "Again?\nYes.<|im_end|>"]


def test_conversations_without_a_reply_are_counted():
    rows = [{"messages": conversation("a")}, {"messages": []}, {"messages": conversation("a", "b")}]
    samples, counts = encoded(chat_tokenizer(CHATML), "chat", rows)
    assert (len(samples), counts.read, counts.dropped) == (1, 3, {"nothing to predict": 2})


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ([{"role": "robot", "content": "a"}], r"messages\[0\].role"),
        ([{"role": "user", "content": "a"}, {"role": "assistant"}], r"messages\[1\].content"),
        ("hello", "messages"),
    ],
)
def test_a_bad_message_is_named(messages, field):
    with pytest.raises(UserError, match=f"here, field '{field}'"):
        encoded(chat_tokenizer(CHATML), "chat", [{"messages": messages}])


OVERLONG = [
    {"prompt": "a", "completion": " cat"},
    {"prompt": "a", "completion": " cat" * 20},
    {"prompt": "a" + " cat" * 20, "completion": " sat"},
]


def test_each_policy_for_overlong_rows():
    tokenizer = make_tokenizer()
    _, counts = encoded(tokenizer, "completion", OVERLONG, max_length=8)
    assert counts.summary() == {"read": 3, "kept": 1, "shortened": 0, "dropped": {"longer than data.max_length": 2}}
    samples, counts = encoded(tokenizer, "completion", OVERLONG, max_length=8, overlong="truncate")
    assert counts.summary() == {
        "read": 3,
        "kept": 2,
        "shortened": 1,
        "dropped": {"no target within data.max_length": 1},
    }
    assert targets(tokenizer, samples[1]) == [" cat" * 7]  # no EOS where the text didn't end
    with pytest.raises(UserError, match=r"here: 22 tokens, but data\.max_length is 8"):
        encoded(tokenizer, "completion", OVERLONG, max_length=8, overlong="error")


def test_no_row_left_names_the_limit(tiny, tmp_path):
    with pytest.raises(UserError, match=r"2 dropped.*data\.max_length is 8"):
        task_of(configure(tmp_path, tiny(), "data.max_length=8", rows=OVERLONG[1:])).examples("train")


@pytest.mark.parametrize("length", [4, 7, 100])
def test_plain_text_is_cut_into_blocks_with_an_eos_after_each_document(length, tiny, tmp_path):
    tokenizer, texts = make_tokenizer(), ["the cat sat on the mat", "", "a dog", "the river ran quickly and blue"]
    config = configure(tmp_path, tiny(), f"data.max_length={length}", rows=[{"text": text} for text in texts])
    examples = task_of(config).examples("train")
    blocks, counts = list(map(examples.tokens, range(len(examples)))), examples.rows
    assert examples.lengths.tolist() == [len(block.ids) for block in blocks] == (examples.target_counts + 1).tolist()
    pieces = [tokenizer.decode(block.ids) for block in blocks]
    if length == 4:  # only the last EOS is left over
        pieces[-1] = pieces[-1].removeprefix(" blue")
    assert "".join(pieces) == "".join(text + EOS for text in texts if text)
    assert all(len(block.ids) == length for block in blocks[:-1])
    assert all(block.targets.tolist() == [False] + [True] * (len(block.ids) - 1) for block in blocks)
    assert counts.dropped == {"empty text": 1}


def test_a_prompt_for_generation_is_tokenised_as_in_training():
    tokenizer = make_tokenizer(bos=True)
    encoder = RowTokenizer(tokenizer, len(tokenizer))
    for prompt in ["the summary: ", "the summary:\n"]:
        [sample], _ = encoded(tokenizer, "completion", [{"prompt": prompt, "completion": "cat"}])
        assert encoder.prompt_ids("completion", prompt) == sample.ids[~sample.targets].tolist()


def test_the_cache_follows_content_and_not_names(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    rows = [{"messages": conversation("the cat", "sat")}]

    def entries(folder, model, *overrides, rows=rows):
        task_of(configure(tmp_path / folder, model, *overrides, rows=rows)).examples("train")
        return len(list((tmp_path / "cache").glob("*/examples.arrow")))

    copy = shutil.copytree(tiny(), tmp_path / "copy")
    assert entries("a", tiny()) == entries("b", str(copy), "optimizer.lr=1", "seed=3") == 1
    assert entries("a", tiny(), rows=[{"messages": conversation("the cat", "sit")}]) == 2
    assert entries("a", tiny(), "data.max_length=99") == 3
    make_tokenizer(bos=True).save_pretrained(copy)
    assert entries("a", str(copy)) == 4
    template = tmp_path / "template.jinja"
    for count, text in [(5, DEFAULT_CHAT_TEMPLATE + " "), (6, DEFAULT_CHAT_TEMPLATE + "  ")]:
        template.write_text(text)
        assert entries("a", tiny(), f"data.chat_template={template}") == count


def test_a_later_row_without_its_column_is_named(tiny, tmp_path):
    config = configure(tmp_path, tiny())
    write_jsonl(tmp_path / "train.jsonl", [*make_rows(2), {"prompt": "a", "answer": "b"}])
    with pytest.raises(UserError, match=r"train\.jsonl, line 3, field 'completion': missing"):
        task_of(config).examples("train")


def test_random_tokens_fill_the_vocabulary_and_differ(tiny, tmp_path):
    task = task_of(configure(tmp_path, tiny(), "data.train={random_tokens: 100, rows: 50}"))
    examples = task.examples("train")
    rows = [examples.tokens(index).ids.tolist() for index in range(len(examples))]
    assert len(set(map(tuple, rows))) == 50 and {len(row) for row in rows} == {100}
    assert {token for row in rows for token in row} == set(range(task.spec.vocabulary))
