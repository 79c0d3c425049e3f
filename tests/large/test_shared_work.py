"""No step needs the whole model on one rank: loading, hashing, exporting, `eval` and `generate`."""

import copy
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import isotrain
from isotrain.checkpoints import format as checkpoint_format
from isotrain.commands.evaluate import evaluate
from isotrain.commands.export import export
from isotrain.commands.generate import generate
from isotrain.commands.trained import Trained
from isotrain.engine import exporting
from isotrain.files import checksum
from isotrain.hub.weight_files import WeightFiles
from isotrain.parallel.world import join_world
from isotrain.run import model_folder
from isotrain.weights.deferred import DeferredTensor
from tests import reference
from tests.families import CAUSAL_TYPES, save_tiny
from tests.footage import save_wan
from tests.large.jobs import ROWS, parallel
from tests.large.test_splitting import stored_names
from tests.ranks import on_ranks
from tests.running import command, configure, task_of, train_until
from tests.sounds import configure_speech, save_encoder, write_recordings


def resume_and_use(config):
    """What this rank has hashed and written, and the results of the commands."""
    train_until(config, 2)
    with (
        mock.patch.object(exporting, "FILE_BYTES", 1),
        mock.patch.object(checkpoint_format, "_check_file", wraps=checkpoint_format._check_file) as hashing,
        mock.patch.object(model_folder, "checksum", wraps=checksum) as listing,
        mock.patch.object(WeightFiles, "write", autospec=True, side_effect=WeightFiles.write) as writing,
    ):
        isotrain.train(config)
        work = [call.args[0].name for call in hashing.call_args_list], writing.call_count
        assert sum(call.args[0].suffix == ".safetensors" for call in listing.call_args_list) <= 1
        run, world = Path(config.output), join_world(config)
        export(Trained(run, checkpoint="last", world=world), run.with_name("exported"))
    split = Trained(run, parallel("tensor=2 experts=2"), world=world)
    metrics = [evaluate(each) for each in (split, Trained(run, checkpoint="last", world=world))]
    return work, metrics, list(generate(split, ["the cat"], {"max_new_tokens": 5}))


def test_the_ranks_share_the_hashing_the_export_and_the_commands(tmp_path):
    base = save_tiny("mixtral", tmp_path / "base", num_hidden_layers=3, tie_word_embeddings=True)
    settings = "train.steps=3", "optimizer.lr=1e-3", "eval.every=3"
    one, two = (
        configure(tmp_path / name, base, *settings, *parallel(layout), validation=ROWS)
        for name, layout in [("one", ""), ("two", "experts=2 zero=3")]
    )
    isotrain.train(one)
    (first, metrics, answer), (second, *_) = on_ranks(2, resume_and_use, two)
    for hashed, written in (first, second):
        assert sum(name.endswith(".distcp") for name in hashed) == 1 and written
    assert sorted(first[0] + second[0]) == [".metadata", "__0_0.distcp", "__1_0.distcp", "state.json"]

    expected = reference.load_stock(tmp_path / "one/run/model").state_dict()
    for folder in (tmp_path / "two/run/model", tmp_path / "two/exported"):
        assert len(list(folder.glob("*.safetensors"))) == 4 and stored_names(folder) == stored_names(base)
        torch.testing.assert_close(reference.load_stock(folder).state_dict(), expected, atol=1e-4, rtol=0)
    model = tmp_path / "two/run/model"
    assert all(checksum(model / name) in marks for name, marks in json.loads((model / ".files").read_text()).items())
    assert not list((tmp_path / "two").rglob(".export*"))

    alone = Trained(Path(two.output))
    assert metrics == [pytest.approx(evaluate(alone), rel=1e-5)] * 2
    assert answer == list(generate(alone, ["the cat"], {"max_new_tokens": 5}))


def train_with_small_files(config):
    with mock.patch.object(exporting, "FILE_BYTES", 1):
        isotrain.train(config)


@pytest.mark.slow
def test_a_speech_model_and_wan_are_exported_by_all_ranks_and_used_on_several(models, footage, tmp_path):
    recordings, encoder = write_recordings(tmp_path / "clips"), save_encoder("whisper", tmp_path / "encoder")
    settings = "train.steps=1", "model.unfreeze=[language_model]", f"data.validation={recordings}"
    speech = configure_speech(tmp_path / "speech", recordings, models("qwen3"), encoder, *settings, "parallel.tensor=2")
    data = {"train": footage[0], "validation": footage[0], "buckets": [{"size": "24x8", "frames": 5}], "max_length": 9}
    tree = {
        "task": "video",
        "output": str(tmp_path / "video"),
        "model": {"name": save_wan(tmp_path / "wan")},
        "data": data,
    }
    video = isotrain.load_config(tree, ["train={steps: 1, batch_size: 2}", "eval={samples: 0, sampler_steps: 2}"])
    inputs = [Path(recordings).with_name("0.wav")], ["--prompt", "a", "--out", tmp_path / "a.gif"]
    for config, given in zip((speech, video), inputs, strict=True):
        on_ranks(2, train_with_small_files, config)
        assert list(Path(config.output, "model").rglob("*.safetensors.index.json"))
        best = json.loads(Path(config.output, "summary.json").read_text())["best"]
        result = command("eval", config.output, "--nproc", 2)
        assert json.loads(result.stdout) == pytest.approx(best, rel=1e-4), result.stderr
        answers = [command("generate", config.output, *given, *more) for more in ([], ["--nproc", 2])]
        assert answers[0].stdout == answers[1].stdout != "", answers[1].stderr


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["model.lora={}", "model.quantize=nf4"]])
def test_eval_and_generate_take_nproc(overrides, models, tmp_path):
    isotrain.train(config := configure(tmp_path, models("qwen3_moe"), "train.steps=1", *overrides, validation=ROWS))
    for layout in ([], parallel("tensor=2 experts=2 zero=0")):
        result = command("eval", config.output, *layout, "--nproc", 2)
        assert json.loads(result.stdout) == pytest.approx(evaluate(Trained(Path(config.output))), rel=1e-5)
        arguments = "generate", config.output, "--max-new-tokens", 6, "--temperature", 1
        assert (
            command(*arguments, *layout, "--nproc", 2, input="a").stdout == command(*arguments, "-p", "a").stdout != ""
        )


def test_a_layout_for_eval_needs_its_processes(call, tmp_path):
    status, _, error = call("eval", tmp_path, "parallel.tensor=2")
    assert status == 2 and "parallel.tensor: groups of 2 don't divide 1 process" in error


def test_deferred_experts_act_as_any_tensor(models, tmp_path):
    """A task of the user's may read, change, copy or save them in its `build`."""
    name = "model.layers.1.mlp.experts.gate_up_proj"
    network = task_of(configure(tmp_path, models("mixtral"))).build().network
    weight, expected = network.get_parameter(name), reference.load_stock(models("mixtral")).get_parameter(name)
    assert isinstance(weight, DeferredTensor) and copy.deepcopy(network).get_parameter(name).equal(expected)
    network.save_pretrained(tmp_path / "saved")
    torch.save(network.state_dict(), tmp_path / "state.pt")
    assert reference.load_stock(tmp_path / "saved").get_parameter(name).equal(expected)
    assert torch.load(tmp_path / "state.pt")[name].equal(expected)
    weight.data[0] *= 2
    assert weight[0].equal(2 * expected[0]) and weight[1:].equal(expected[1:])


@pytest.mark.parametrize("rows", [None, 5])
def test_a_missing_or_misshapen_expert_is_refused(rows, tmp_path):
    file = Path(save_tiny("qwen3_moe", tmp_path / "base"), "model.safetensors")
    weights, key = (
        {name: x.clone() for name, x in load_file(file).items()},
        "model.layers.1.mlp.experts.3.up_proj.weight",
    )
    weight = weights.pop(key)
    save_file(weights | ({key: weight[:rows]} if rows else {}), file)
    with pytest.raises(isotrain.UserError, match=r"^model\.name: "):
        task_of(configure(tmp_path, str(file.parent))).build()


def test_fp8_experts_with_blocks_that_do_not_divide(models, tmp_path):
    folder = Path(save_tiny("qwen3_moe", tmp_path / "base"))
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    floats = dict(weights)
    for name in [name for name in weights if name.endswith("proj.weight")]:
        height, width = weights[name].shape
        scales = torch.rand(-(-height // 12), -(-width // 10)) + 0.5
        weights[name], weights[f"{name}_scale_inv"] = weights[name].to(torch.float8_e4m3fn), scales
        floats[name] = weights[name].float() * torch.kron(scales, torch.ones(12, 10))[:height, :width]
    save_file(floats, folder / "model.safetensors")
    expected = {name: x.clone() for name, x in reference.load_stock(folder).state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    quantisation = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [12, 10]}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | quantisation))
    loaded = task_of(configure(tmp_path, str(folder))).build().network.state_dict()
    assert all(loaded[name].equal(value) for name, value in expected.items())
    assert all(isinstance(value, DeferredTensor) == ("_proj" in name) for name, value in loaded.items())


@pytest.mark.slow
def test_every_mixture_loads_as_in_stock_and_exports_under_its_own_names(tmp_path):
    deferred, wrong = [], {}
    for model_type in CAUSAL_TYPES:
        try:
            base = save_tiny(model_type, tmp_path / model_type)
            model = task_of(configure(tmp_path, base)).build()
        except isotrain.UserError:
            continue
        except Exception:
            assert not (tmp_path / model_type / "tokenizer.json").exists() or not loads_in_stock(tmp_path / model_type)
            continue
        if any(isinstance(parameter, DeferredTensor) for parameter in model.parameters()):
            deferred.append(model_type)
            state = {name: value.clone() for name, value in model.network.state_dict().items()}
            stock = AutoModelForCausalLM.from_pretrained(base)
            model.network.save_pretrained(tmp_path / f"{model_type}-again", state_dict=dict(state))
            if not all(value.equal(stock.state_dict()[name]) for name, value in state.items()):
                wrong[model_type] = "values"
            if names := stored_names(base) - stored_names(tmp_path / f"{model_type}-again"):
                wrong[model_type] = min(names)
    assert not wrong and {"mixtral", "qwen3_moe", "deepseek_v3", "olmoe", "glm4_moe"} <= set(deferred)


def loads_in_stock(folder):
    try:
        AutoModelForCausalLM.from_pretrained(folder).train()(
            torch.arange(2, 40)[None], use_cache=False
        ).logits.sum().backward()
    except Exception:
        return False
    return True
