"""Reward functions, built-in rewards and reward models; and the data that reaches them."""

import json
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import isotrain
from isotrain import TrainingError, UserError
from isotrain.tasks.rl.builtin_rewards import as_reward_function
from isotrain.tasks.rl.config import Reward
from isotrain.tasks.rl.rewards import Rewards
from tests.parallel.test_layouts import layout
from tests.ranks import on_ranks
from tests.running import assert_same_run, job_file, lines, start, task_of
from tests.tasks.post_training.jobs import job
from tests.tasks.post_training.plain import make_pairs
from tests.tasks.post_training.test_against_trl import TEMPLATE
from tests.tasks.rl.jobs import VARIETY, make_prompts, rl_job, save_reward_model
from tests.tasks.text.test_spellings import turn
from tests.tiny import make_tokenizer

FUNCTIONS = """
import asyncio, functools, json
from pathlib import Path
import torch

Path(__file__).with_name("ran").touch()

def record(trainer_state, log_metric, log_extra, **given):
    with Path(__file__).with_name("calls.jsonl").open("a") as file:
        print(json.dumps(given | {"step": trainer_state.global_step}), file=file)
    given["Level"].clear()
    log_metric("checked", 2)
    log_extra("number", range(len(given["prompts"])))
    return torch.arange(len(given["prompts"]))

started = []

async def first(completions, Level):
    started.append(asyncio.get_running_loop())
    while len(started) % 2:  # it can only end if the other one runs meanwhile
        await asyncio.sleep(0.001)
    assert len(set(started)) == 1
    return [level and True for level in Level]

async def second(completions, **_):
    started.append(asyncio.get_running_loop())
    return [None] * len(completions)

def fragile(completion_ids, answer, trainer_state, **_):
    if trainer_state.global_step and Path(__file__).with_name("broken").exists():
        1 / ("5" not in answer)
    return [sum(ids) % 17 / 17 for ids in completion_ids]

def for_each_reply(judge):
    @functools.wraps(judge)
    def batched(completions, answer, **_):
        return map(judge, completions, answer)
    return batched

@for_each_reply
def decorated(text, right):
    return None if right == "1" else torch.tensor([len(text)])

def too_few(**_): return [1.0]
def one_number(**_): return 1.0
def text(answer, **_): return ["good" if each == "2" else 1 for each in answer]
def not_a_number(answer, **_): return [float("nan") if each == "2" else 1 for each in answer]
async def fails_later(answer, **_): return [{"0": 1, "1": 1}[each] for each in answer]
def needs_solution(completions, solution, **_): return []
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    return tmp_path / "functions.py"


def test_functions_get_what_trl_gives_them(tiny, tmp_path, file):
    rows = [{"prompt": [turn("user", f"the {n}")], "Level": n or None} for n in range(3)]
    rows[2]["tags"] = {"a": [1.5]}
    rewards = [f"{file}:record", {"source": f"{file}:first", "weight": -10}, f"{file}:second"]
    model = tiny(tokenizer={"template": TEMPLATE})
    config = rl_job(
        tmp_path, model, "train={batch_size: 2, steps: 2}", "eval.samples=1", rows=rows, rewards=rewards, group=2
    )
    isotrain.train(config)

    call = json.loads((tmp_path / "calls.jsonl").read_text().splitlines()[0])
    assert call.keys() == {"prompts", "completions", "completion_ids", "Level", "tags", "step"} and call["step"] == 0
    assert call["prompts"] == [rows[n]["prompt"] for n in (0, 0, 1, 1)]
    assert call["Level"] == [None, None, 1, 1] and call["tags"] == [None] * 4
    tokenizer = AutoTokenizer.from_pretrained(model)
    for [message], ids in zip(call["completions"], call["completion_ids"], strict=True):
        without_stop = ids[:-1] if ids[-1] % 8 == 0 and ids[-1] < 280 else ids
        assert message == turn("assistant", tokenizer.decode(without_stop, skip_special_tokens=True))
    step = lines(config.output)[0]
    assert step["reward"] == (0 + 1 + 2 + 3 - 10 - 10) / 4 and step["checked"] == 2
    assert [step[f"rewards/{name}/mean"] for name in ("record", "first", "second")] == [1.5, 1, None]
    assert lines(config.output, "best", "samples.jsonl")[0]["best number"] == "1"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("too_few", "too_few returned 1 values for 12 replies, the first to .*line 1;"),
        ("one_number", "one_number returned 1.0 for 12 replies"),
        ("text", "text returned 'good' for a reply to .*train.jsonl, line 3;"),
        ("not_a_number", "not_a_number returned nan for a reply to .*line 3;"),
        ("fails_later", r"fails_later failed on .*line 3: KeyError: '2' \(.*functions.py, line \d+\)"),
    ],
)
def test_nonsense_names_the_function_and_the_row(name, message, tiny, tmp_path, file):
    with pytest.raises(TrainingError, match=message):
        start(rl_job(tmp_path, tiny(), rewards=[f"{file}:{name}"]))


def test_a_decorated_function_works_and_replies_without_a_reward_are_reported(tiny, tmp_path, file):
    isotrain.train(config := rl_job(tmp_path, tiny(), "train.steps=1", rewards=[f"{file}:decorated"]))
    [step] = lines(config.output)
    assert step["unscored"] == 0.25 and step["reward"] > 1
    assert "train.jsonl, line 2 has no reward" in Path(config.output, "train.log").read_text()


def fail_and_go_on(unbroken, config, flag):
    isotrain.train(unbroken)
    flag.touch()
    with pytest.raises(TrainingError, match=r"The reward fragile failed on .*train.jsonl, line 6: ZeroDivisionError"):
        isotrain.train(config)
    flag.unlink(missing_ok=True)
    return isotrain.train(config)["resumed_at"]


def test_a_function_that_raises_stops_all_ranks_after_saving(tiny, tmp_path, file):
    unbroken, config = (rl_job(tmp_path / name, tiny(), layout(3), rewards=[f"{file}:fragile"]) for name in "ab")
    assert on_ranks(2, fail_and_go_on, unbroken, config, tmp_path / "broken") == [[1], [1]]
    assert_same_run(config.output, unbroken.output)


def test_opening_a_run_runs_no_reward_code(tiny, tmp_path, file, call):
    rewards = [{"source": f"{file}:fragile", "weight": 2}, "exact_match"]
    config = rl_job(tmp_path, tiny(), "train.steps=1", validation=make_prompts(2, 1), rewards=rewards)
    best = isotrain.train(config)["best"]["val_reward"]
    file.write_text(FUNCTIONS + "\n# so that it would be imported anew")
    (tmp_path / "ran").unlink()
    for source in ([], ["--checkpoint", "last"]):
        status, _, error = call("eval", config.output, *source)
        assert status == 2 and "run only if you name it" in error
        assert call("generate", config.output, "--prompt", "the", "--max-new-tokens", 2, *source)[0] == 0
    assert not (tmp_path / "ran").exists()
    [advice] = shlex.split(error.rpartition("Add ")[2].replace("\n", ""))
    assert json.loads(call("eval", config.output, advice)[1])["val_reward"] == pytest.approx(best)


@pytest.mark.parametrize(
    ("settings", "reply", "answer", "expected"),
    [
        ({"source": "exact_match"}, " Paris\n", "Paris", 1),
        ({"source": "exact_match"}, "paris", "Paris", 0),
        ({"source": "exact_match"}, "0", [1, 0], 1),
        ({"source": "exact_match"}, "", None, None),
        ({"source": "final_number"}, "3 and 4 make 1,234.50.", "Add them.\n#### 1234.5", 1),
        ({"source": "final_number"}, "It is -7", 7, 0),
        ({"source": "final_number"}, "10-7", 7, 1),
        ({"source": "final_number"}, "Of 1,2,3 it is \\boxed{0.00001}", 1e-5, 1),
        ({"source": "final_number"}, "12, or 13", 12, 0),
        ({"source": "final_number"}, "It is .5", 0.5, 1),
        ({"source": "final_number"}, "So...5", 5, 1),
        ({"source": "final_number"}, "-$5", -5, 1),
        ({"source": "exact_match"}, "420", 420.0, 1),
        ({"source": "exact_match"}, "true", True, 1),
        ({"source": "final_number"}, "no idea", 0, 0),
        ({"source": "regex", "pattern": "(?s)^<think>.*</think>"}, "<think>a\nb</think> c", None, 1),
        ({"source": "regex", "pattern": "^b"}, "ab", None, 0),
        ({"source": "valid_json"}, '```json\n{"a": [1]}\n```', None, 1),
        ({"source": "valid_json"}, "7", None, 0),
        ({"source": "valid_json"}, "[NaN]", None, 0),
        ({"source": "valid_json"}, "[" * 10**5, None, 0),
        ({"source": "length", "tokens": 4}, "", None, -0.25),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_built_in_rewards(settings, reply, answer, expected):
    function = as_reward_function(Reward(**settings))
    for completion in (reply, [turn("assistant", reply)]):
        assert function(completions=[completion], completion_ids=[[5, 6, 0]], Answer=[answer]) == [expected]


def first_scores(config):
    found, score = [], Rewards.score

    def recording(rewards, groups, *others):
        found.append((groups, score(rewards, groups, *others)))
        return found[-1][1]

    with mock.patch.object(Rewards, "score", recording):
        start(config)
    return found[0]


def test_reward_models_give_their_own_scores(tiny, tmp_path):
    """An adapter from `task: reward`, one with other tokens, and an encoder."""
    settings = "model.lora.rank=2", "train.steps=2", "optimizer.lr=0.05", "eval.samples=0"
    isotrain.train(trained := job(tmp_path / "adapter", "reward", tiny(), *settings, rows=make_pairs(7)))
    other = save_reward_model(tmp_path / "other", "gpt2", tokenizer={"bos": True})
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 20}
    architecture = AutoConfig.for_model("bert", **sizes, vocab_size=400, num_labels=1, initializer_range=0.5)
    encoder = AutoModelForSequenceClassification.from_config(architecture).eval()
    encoder.save_pretrained(tmp_path / "encoder")
    make_tokenizer().save_pretrained(tmp_path / "encoder")

    sources = [f"{trained.output}/model", other, str(tmp_path / "encoder")]
    groups, scores = first_scores(rl_job(tmp_path, tiny("qwen3"), "runtime.micro_batch_tokens=60", rewards=sources))
    pairs = [(group.question.prompt, text) for group in groups for text in group.texts]
    from_run, stock = isotrain.load_model(trained.output), AutoModelForSequenceClassification.from_pretrained(other)
    tokenizer = AutoTokenizer.from_pretrained(other)
    with torch.no_grad():
        expected = {
            "run": [from_run(prompt + reply) for prompt, reply in pairs],
            "other": [stock(**tokenizer(f"{p}{r}<eos>", return_tensors="pt")).logits.item() for p, r in pairs],
            "encoder": [encoder(**make_tokenizer()(*pair, return_tensors="pt")).logits.item() for pair in pairs],
        }
    for name, values in expected.items():
        assert scores.by_name[name].flatten() == pytest.approx(values, abs=1e-4) and len(set(values)) > 6


def test_a_reward_model_reads_a_conversation_in_its_own_template(tiny, tmp_path):
    judge = save_reward_model(tmp_path / "judge", tokenizer={"template": TEMPLATE.replace(":", " says ")})
    rows = [{"question": "the cat", "system": "a dog"}]
    [group], scores = first_scores(rl_job(tmp_path, tiny(tokenizer={"template": TEMPLATE}), rows=rows, rewards=[judge]))
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(judge), AutoTokenizer.from_pretrained(judge)
    for text, score in zip(group.texts, scores.total[0], strict=True):
        messages = [turn("system", "a dog"), turn("user", "the cat"), turn("assistant", text)]
        assert score == pytest.approx(
            model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item(), abs=1e-4
        )


@pytest.mark.parametrize(
    ("content", "overrides", "prompt", "columns"),
    [
        ('{"prompt": "the cat ", "completion": "a"}', [], "the cat", {"completion": "a"}),
        ('{"Problem": "2+2", "answer": 4}', [], "user:2+2<eos>assistant:", {"Problem": "2+2", "answer": 4}),
        ('{"instruction": "a", "input": "b"}', [], "user:a\n\nb<eos>assistant:", {"input": "b", "instruction": "a"}),
        (
            "q;gold\nthe;7\n",
            ["data.columns={question: q, answer: gold}"],
            "user:the<eos>assistant:",
            {"answer": "7", "gold": "7", "q": "the", "question": "the"},
        ),
        ('{"prompt": "the cat sat on a mat"}', ["data.max_length=2", "data.overlong=truncate"], " a mat", {}),
    ],
)
def test_the_shapes_of_prompts(content, overrides, prompt, columns, tiny, tmp_path):
    (path := tmp_path / ("a.jsonl" if content[0] == "{" else "a.csv")).write_text(content)
    task = task_of(rl_job(tmp_path, tiny(tokenizer={"template": TEMPLATE}), f"data.train={path}", *overrides))
    question = task.examples("train").question(0)
    assert (task.tokenizer.decode(question.ids), question.columns) == (prompt, columns)


def test_a_conversation_loses_its_last_reply_with_a_warning(tiny, tmp_path):
    rows = [{"messages": [turn("user", "the"), turn("assistant", "cat")]}]
    examples = task_of(rl_job(tmp_path, tiny(tokenizer={"template": TEMPLATE}), rows=rows)).examples("train")
    question = examples.question(0)
    assert question.prompt == [turn("user", "the")] and question.columns["answer"] == "cat"
    assert "left out" in str(examples.rows.warnings)


@pytest.mark.parametrize(
    ("method", "rows", "message"),
    [
        ({"rewards": []}, None, "method.rewards: required"),
        ({"rewards": ["final_numbr"]}, None, "did you mean final_number"),
        ({"rewards": ["regex"]}, None, "regex needs the key pattern"),
        ({"rewards": [{"source": "regex", "pattern": "("}]}, None, "not a regular expression"),
        ({"rewards": [{"source": "valid_json", "tokens": 3}]}, None, "tokens has no meaning for valid_json"),
        ({"rewards": [{"source": "exact_match", "column": "gold"}]}, None, "column gold, and data.train has answer"),
        ({"rewards": [VARIETY, VARIETY]}, None, "two are called variety"),
        ({"rewards": ["FILE:fragil"]}, None, "no function named fragil; did you mean fragile"),
        ({"rewards": ["FILE"]}, None, "names no function"),
        ({"rewards": ["FILE:needs_solution"]}, None, "needs_solution is missing a required argument: 'solution'"),
        ({"rewards": ["MODEL"]}, None, "is no reward model"),
        ({"name": "dpo"}, None, "method.name: expected 'grpo' or 'rloo'"),
        ({"name": "rloo", "loss_type": "grpo"}, None, "method.loss_type: has no meaning for rloo"),
        ({"reference": "MODEL"}, None, "method.reference: only the KL penalty uses it"),
        ({"max_new_tokens": 127}, None, "method.max_new_tokens: a prompt and 127 new tokens are more than"),
        ({}, [{"text": "a"}], "line 1: expected a column named prompt"),
        ({}, [{"prompt": "a"}, {"prompt": " "}], "line 2, field 'prompt': is empty"),
        ({}, [{"prompt": "a"}, {"prompt": [turn("user", "a")]}], "line 2, field 'prompt': expected text"),
        ({}, [{"prompt": "a", "completions": 1}], "field 'completions': reward functions get an argument of that name"),
    ],
)
def test_a_mistake_is_named_before_the_model_is_loaded(method, rows, message, tiny, tmp_path, file):
    method = json.loads(json.dumps(method).replace("FILE", str(file)).replace("MODEL", tiny()))
    with pytest.raises(UserError, match=message):
        task_of(rl_job(tmp_path, tiny(), rows=rows, **method)).examples("train")


def test_a_rewards_file_is_found_beside_the_config(tiny, tmp_path, file):
    path = job_file(rl_job(tmp_path, tiny(), rewards=["functions.py:fragile", {"source": "functions.py:text"}]))
    first, second = isotrain.load_config(path).method.reward_settings
    assert (first.source, second.source) == (f"{file}:fragile", f"{Path(file)}:text")
