"""The manual's configs and commands, with tiny models and files in the place of those that it names."""

import io
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import isotrain
from isotrain import recipes
from isotrain.cli import main
from isotrain.config.fields import settings_of
from isotrain.parallel.layout import check_layout
from isotrain.parallel.world import join_world
from tests.footage import read_clip
from tests.pictures import conversations, save_vision_model, write_picture
from tests.ranks import on_ranks
from tests.sounds import save_encoder, write_recordings
from tests.tasks.post_training.plain import make_pairs
from tests.tiny import make_rows, write_jsonl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if (words := shlex.split(line, comments=True)) and words[0] in ("isotrain", "torchrun"):
            yield words[words.index("isotrain") + 1 :]


def test_the_reference_is_complete_and_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]().items():
        assert path.read_text() == text, "run python docs/generate.py"
    text = (ROOT / "docs/config.md").read_text()
    assert [key for key in settings_of(isotrain.Config) if key.count(".") == 1 and f"`{key}`" not in text] == []


@pytest.mark.parametrize("name", recipes.available())
def test_every_recipe_loads(name):
    assert isotrain.load_config(name).output == f"runs/{name}"


def test_every_config_loads_and_every_link_leads_somewhere():
    for page in PAGES:
        for config in (each for block in blocks(page, "yaml") for each in yaml.safe_load_all(block)):
            isotrain.load_config(
                {},
                [
                    f"{key}={yaml.dump(value, default_flow_style=True)}".replace("\n...", "")
                    for key, value in config.items()
                ],
            )
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page.name


def run(folder, arguments, ranks=1):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit:
        patch.chdir(folder)
        # The ranks are made here, so the layout is checked against their number.
        patch.setattr("isotrain.cli.ranks.check_layout", lambda settings, *_: check_layout(settings, ranks, ranks))
        patch.setattr("isotrain.cli.ranks.join_ranks", join_world)
        patch.setattr(sys, "argv", ["isotrain", *arguments])
        main()
    assert exit.value.code == 0, arguments


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.stem)
def test_the_commands_of_a_page(page, tiny, footage, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    job = {"model": {"name": tiny(max_position_embeddings=256)}, "data": {"train": "train.jsonl"}}
    for name in ("train.jsonl", "test.jsonl"):
        write_jsonl(tmp_path / name, make_rows(9))
    if page.stem == "speech":
        manifest = Path(write_recordings(tmp_path / "clips"))
        job["model"]["encoder"] = save_encoder("whisper", tmp_path / "encoder")
        job |= {"task": "speech", "data": {"train": str(manifest), "folder": str(manifest.parent)}}
        shutil.copy(manifest, tmp_path / "other.jsonl")
        for name in ("one.wav", "two.mp3"):
            shutil.copy(next(manifest.parent.glob("*.wav")), tmp_path / name)
    if page.stem == "vision":
        job = yaml.safe_load(blocks(page, "yaml")[0])
        job["model"]["name"] = save_vision_model("idefics3", tmp_path / "base")
        write_jsonl(tmp_path / "questions.jsonl", conversations(tmp_path))
        write_picture(tmp_path / "part.png")
    if page.stem == "post-training":
        job |= {
            "task": "preference",
            "data": {"train": write_jsonl(tmp_path / "a.jsonl", make_pairs(9)), "holdout": 0.3},
        }
    if page.stem == "rl":
        (tmp_path / "rewards.py").write_text(blocks(page, "python")[0])
        job = yaml.safe_load(blocks(page, "yaml")[0]) | {"model": job["model"]}
        job["method"] |= {"group": 2, "max_new_tokens": 3}
        write_jsonl(tmp_path / "prompts.jsonl", [{"question": f"the {n}", "answer": n} for n in range(10)])
    if page.stem == "evaluating":
        job = yaml.safe_load(blocks(page, "yaml")[0]) | {"model": job["model"]}
        (tmp_path / "metrics.py").write_text(blocks(page, "python")[0])
        for name in ("news", "code"):
            write_jsonl(tmp_path / f"{name}.jsonl", make_rows(2, seed=len(name)))
    if page.stem == "tutorial":
        for name, text in zip(["faq.csv", "check.csv"], blocks(page, "csv"), strict=True):
            (tmp_path / name).write_text(text)
        own = blocks(page, "yaml")[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", job["model"]["name"])
        (tmp_path / "faq.yaml").write_text(own.replace("epochs: 10", "epochs: 1"))
        monkeypatch.setattr(sys, "stdin", io.StringIO("Is delivery free?\n/exit\n"))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "job.yaml").write_text(yaml.dump(job))
    (tmp_path / "ds_config.json").write_text('{"train_batch_size": 8, "zero_optimization": {"stage": 2}}')
    smaller = {"shapes": [f"model.text_encoder={footage[1]}", "data.train.shapes=4", "data.validation.shapes=1"]}
    smaller["demo"] = [f"model.name={job['model']['name']}", "train.steps=1", "eval.samples=0"]
    smaller["shapes"] += ["train.steps=1", "eval.samples=0", "eval.sampler_steps=2"]

    for arguments in commands(page):
        ranks = 1
        arguments = [re.sub(r"(?<=method\.reference=).*", job["model"]["name"], each) for each in arguments]
        if arguments[0] in ("train", "verify", "generate"):  # how ranks are launched has tests of its own
            arguments += smaller.get(arguments[1], [])
            if "--nproc" in arguments:
                del arguments[(place := arguments.index("--nproc")) : place + 2]
                ranks = 2
        if arguments[0] == "train" and not any(each.startswith("output=") for each in arguments):
            shutil.rmtree(tmp_path / "runs" / Path(arguments[1]).stem, ignore_errors=True)
        if ranks > 1 or "trackers" in str(arguments):
            on_ranks(ranks, run, tmp_path, arguments, ranks)
        else:
            run(tmp_path, arguments)
    assert page.stem != "video" or read_clip(tmp_path / "red.gif").shape[1:] == (24, 24, 3)
