import numpy as np
import pytest

from isotrain import Config, UserError, load_config, recipes, train
from isotrain.config.fields import is_section, settings_of
from isotrain.config.loading import dump_config
from isotrain.tasks.config import TASK_CONFIGS
from tests.running import configure
from tests.sounds import save_encoder, write_recordings


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "job.yaml").write_text(text, encoding=encoding)
    return tmp_path / "job.yaml"


@pytest.mark.parametrize("spelling", ["1e-4", "1.0e-4", "0.0001", "1E-4"])
def test_spellings_of_a_float(spelling, tmp_path):
    assert load_config(written(tmp_path, f"optimizer: {{lr: {spelling}}}")).optimizer.lr == 1e-4
    assert load_config({}, [f"optimizer.lr={spelling}"]).optimizer.lr == 1e-4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "optimiser: unknown key; did you mean optimizer?"),
        ("train.batchsize=1", "train.batchsize: unknown key; did you mean train.batch_size?"),
        ("train.lr=1", "train.lr: unknown key; did you mean optimizer.lr?"),
        ("model.lora.rnak=1", "model.lora.rnak: unknown key; did you mean model.lora.rank?"),
        ("data.train={hub: a, spilt: b}", "data.train.spilt: unknown key; did you mean data.train.split?"),
        ("optimizer.groups=[{match: a, rl: 1}]", "optimizer.groups.0.rl: unknown key"),
        ("optimizer.groups=[{lr: 1}]", "optimizer.groups.0.match: required"),
        ("data.train={split: b}", "data.train.hub: required"),
        ("data.train={hub: 3}", "data.train.hub: expected a valid string, got 3"),
        ("data.train={random_tokens: 1}", "data.train.random_tokens: expected greater than or equal to 2"),
        ("train.steps=many", "train.steps: expected a valid integer, got 'many'"),
        ("train.steps=2.5", "train.steps: expected a valid integer"),
        ("train.batch_size=true", "train.batch_size: expected a valid integer"),
        ("train.batch_size=0", "train.batch_size: expected greater than 0"),
        ("train.precision=bf17", "train.precision: expected 'auto'"),
        ("optimizer.lr=.nan", "optimizer.lr: expected"),
        ("optimizer.betas=[0.9]", "optimizer.betas: expected"),
        ("model=gpt2", "model: expected a section of keys, got 'gpt2'"),
        ("train={steps: 1, epochs: 1}", "set train.steps or train.epochs, not both"),
        ("optimizer.final_lr=1", "optimizer.final_lr (1) is above optimizer.lr"),
        ("seed", "seed: an override has the form"),
        ("seed=[1", "seed: '[1' is not a YAML value"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(UserError) as error:
        load_config({}, [override])
    assert str(error.value).startswith(message) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2.*duplicate key"),
        ("seed: 1\n  model: x", "line 2"),
        ("- 1", "a config is a mapping"),
        ("seed: !!python/object/apply:os.getpid []", "can't have the tag"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    with pytest.raises(UserError, match=rf"job\.yaml.*{message}"):
        load_config(written(tmp_path, text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_stays_text(encoding, tmp_path):
    config = load_config(written(tmp_path, "model: {new_tokens: ['${oc.env:HOME}', é, '1e5', 'no']}", encoding))
    assert config.model.new_tokens == ["${oc.env:HOME}", "é", "1e5", "no"]
    assert load_config(written(tmp_path, dump_config(config))) == config


def test_an_override_replaces_its_alternative():
    assert load_config({"train": {"epochs": 2}}, ["train.steps=5"]).train.epochs is None
    assert load_config({"data": {"train": {"hub": "a"}}}, ["data.train=b.csv"]).data.train == "b.csv"


def test_paths_are_found_beside_the_config_or_here(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    for path in ("jobs/a.csv", "a.csv", "b.csv"):
        (tmp_path / path).touch()
    monkeypatch.chdir(tmp_path)
    config = load_config(written(tmp_path / "jobs", "data: {train: [a.csv, b.csv]}"), ["data.validation=a.csv"])
    assert config.data.train == [str(tmp_path / "jobs/a.csv"), str(tmp_path / "b.csv")]
    assert (config.data.validation, config.output) == (str(tmp_path / "a.csv"), "runs/job")


def test_every_recipe_loads():
    assert all(load_config(name).output == f"runs/{name}" for name in recipes.available())
    assert {"demo", "tldr", "chat-lora", "shapes", "stdit3-xl", "dit"} <= recipes.available().keys()


def test_a_config_has_no_variables(tmp_path):
    assert load_config({}, ["data.instruction='a ${ b'"]).data.instruction == "a ${ b"
    (job := tmp_path / "job.yaml").write_text(f"output: {tmp_path}/s${{seed}}\ndata: {{instruction: 'a ${{ b'}}")
    with pytest.raises(UserError, match="a config has no variables"):
        train(load_config(job))


def test_assignments_to_a_loaded_config_count_and_are_checked(tiny, tmp_path):
    config = configure(tmp_path, "another/model", "train.epochs=3")
    config.model.name, config.output, config.model.lora = tiny(), tmp_path / "assigned", {"rank": 2}
    config.train.steps, config.optimizer.betas, config.train.batch_size = 2, (0.8, 0.9), np.int64(3)
    before = config.model_copy(deep=True)
    summary = train(config)
    recorded = load_config(tmp_path / "assigned/config.yaml")
    assert (summary["steps"], recorded.model.lora.alpha, recorded.optimizer.betas) == (2, 4, [0.8, 0.9])
    assert recorded.train.precision == "fp32" and recorded.runtime.micro_batch_tokens != "auto" and config == before

    config.model.encoder = "whisper"
    with pytest.raises(UserError, match=r"model\.encoder: has no meaning for task text"):
        train(config)
    config.model.encoder, config.train.batch_size = None, 0
    with pytest.raises(UserError, match=r"train\.batch_size: expected greater than 0"):
        train(config)


def test_a_config_can_be_assigned_to_another_task(tiny, tmp_path):
    config = configure(tmp_path, tiny(), "train.steps=1")
    config.task, config.data.train = "speech", write_recordings(tmp_path / "clips")
    config.model.encoder = save_encoder("whisper", tmp_path / "encoder")
    assert train(config)["status"] == "finished"


def test_every_setting_of_a_built_in_task_is_in_the_public_config_with_its_default():
    public = settings_of(Config)
    for config_class in (each for classes in TASK_CONFIGS.values() for each in classes):
        for key, setting in settings_of(config_class).items():
            assert setting.traits == public[key].traits, key
            if key not in ("task", "method.name") and not is_section(setting.field.annotation):
                assert setting.field.default == public[key].field.default, key
    for task in ("preference", "rl"):  # each has its own default
        assert Config(task=task).method.name == settings_of(TASK_CONFIGS[task][0])["method.name"].field.default
