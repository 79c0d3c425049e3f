"""`model.quantize`, against bitsandbytes and against the dequantised model in stock PEFT."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from safetensors.torch import load_file, save_file

import isotrain
from isotrain import UserError
from isotrain.commands.evaluate import evaluate
from isotrain.commands.export import export
from isotrain.commands.trained import Trained
from isotrain.kernels import nf4
from isotrain.weights.quantized import quantized_weights
from tests import reference
from tests.footage import save_wan
from tests.large.jobs import CUT, ROWS, stock_gradients
from tests.ranks import on_ranks
from tests.running import assert_same_run, configure, engine_of, first_step, task_of, train_until, verify_each
from tests.sounds import configure_speech, save_encoder, save_whisper, write_recordings
from tests.tasks.post_training.test_against_trl import PYTHON

CPU, IDS, NF4 = torch.device("cpu"), torch.arange(2, 30)[None], "model.quantize=nf4"
needs_peers = pytest.mark.skipif(not PYTHON.exists(), reason="run make .venv-peers/installed for bitsandbytes")


def peer(*arguments):
    subprocess.run([PYTHON, Path(__file__).with_name("bitsandbytes_peer.py"), *map(str, arguments)], check=True)


def through_nf4(matrix):
    """By the definition: in each block, the nearest level."""
    levels, rounded = torch.tensor(nf4.LEVELS), []
    for block in matrix.flatten().split(64):
        scale = block.abs().max()
        rounded.append(levels[(block[:, None] / scale - levels).abs().argmin(1)] * scale)
    return torch.cat(rounded).view(matrix.shape)


def dequantized_stock(folder):
    model = reference.load_stock(folder)
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            weight.data = torch.stack([through_nf4(expert) for expert in weight.data])
        elif ".h." in name and weight.ndim == 2:
            weight.data = through_nf4(weight.data.T).T.contiguous()
        elif name.endswith("proj.weight"):
            weight.data = through_nf4(weight.data)
    return model


def sample_matrices():
    def values(*shape):
        numbers = torch.arange(1, torch.Size(shape).numel() + 1)
        return ((numbers * numbers * 7919 % 65521 - 32760) / 32768).view(shape)  # exact, so the same on any machine

    levels = torch.tensor(nf4.LEVELS)
    ties = torch.cat([(levels[1:] + levels[:-1]) / 2, levels, torch.zeros(33 + 64)])[None]
    return {"odd": values(37, 25), "long": values(700, 576), "bf16": values(64, 96).bfloat16(), "ties": ties}


def trimmed(matrix):
    """As bitsandbytes has them: without the zeros that fill the last block."""
    codes, scales, _ = nf4.quantize(matrix, CPU)
    return codes[: (matrix.numel() + 1) // 2], scales


def digest(tensors):
    return xxhash.xxh3_64_hexdigest(b"".join(each.numpy().tobytes() for each in tensors))


#: Of what bitsandbytes 0.51 makes of `sample_matrices`. The next test checks that.
RECORDED = "c23fdc5d5b3e44b2"


def test_the_codes_are_those_recorded_from_bitsandbytes():
    assert digest(each for matrix in sample_matrices().values() for each in trimmed(matrix)) == RECORDED


@pytest.mark.slow
@needs_peers
def test_the_codes_equal_bitsandbytes_bit_for_bit(tmp_path):
    from huggingface_hub import hf_hub_download

    real = load_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M", "model.safetensors"))
    matrices = sample_matrices() | {name: weight for name, weight in real.items() if name.endswith("proj.weight")}
    matrices |= {"fp16": torch.randn(129, 67).half(), "tiny": torch.randn(3, 64) * 1e-40}
    save_file(matrices, tmp_path / "in.safetensors")
    peer("quantize", tmp_path / "in.safetensors", tmp_path / "out.safetensors")
    peer("check_our_call_of_its_kernel")
    theirs = load_file(tmp_path / "out.safetensors")
    for name, matrix in matrices.items():
        assert all(map(torch.equal, trimmed(matrix), (theirs[f"{name}/codes"], theirs[f"{name}/scales"]))), name
    assert digest(theirs[f"{name}/{part}"] for name in sample_matrices() for part in ("codes", "scales")) == RECORDED


@given(st.data(), st.integers(1, 9), st.sampled_from([1, 6, 37, 48, 64, 192]))
def test_any_part_of_a_matrix_keeps_its_values(data, height, width):
    matrix, cut = sample_matrices()["long"][:height, :width], []
    for size in (height, width):
        start = data.draw(st.integers(0, size - 1))
        cut.append(data.draw(st.sampled_from([slice(0, size), slice(start, size), slice(0, start + 1)])))
    part = nf4.submatrix(nf4.quantize(matrix, CPU), matrix.shape, *cut)
    assert nf4.dequantize(*part, matrix[*cut].shape, torch.float32).equal(through_nf4(matrix)[*cut])
    assert [each.shape for each in nf4.empty_submatrix(matrix.shape, *cut)[:2]] == [each.shape for each in part[:2]]


def train_adapter(folder, base, *overrides):
    config = configure(
        folder, base, "model.lora={}", NF4, "train.steps=2", "optimizer.lr=2e-2", *overrides, validation=ROWS
    )
    summary = isotrain.train(config)
    return Path(config.output), summary


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_gradients_the_adapter_and_the_merged_model_are_those_of_the_dequantised_base(name, models, tmp_path):
    base = models(name)
    run, summary = train_adapter(tmp_path / "first", base)
    assert summary["parameters"] - summary["trainable_parameters"] == reference.load_stock(base).num_parameters()
    stock = PeftModel.from_pretrained(dequantized_stock(base), run / "model", is_trainable=True)
    loss = reference.mean_loss(stock, reference.encode(base, ROWS)).item()
    assert [summary["best"]["val_loss"], evaluate(Trained(run))["val_loss"]] == pytest.approx([loss] * 2, abs=1e-5)

    config = configure(tmp_path, base, f"model.lora.adapter={run / 'model'}", NF4, *CUT, rows=ROWS)
    engine, _, gradients = first_step(config)
    expected = stock_gradients(base, model=stock.get_base_model())
    reference.assert_same_gradients({f"network.{key}": value for key, value in gradients.items()}, expected)
    floats = [key for key, p in engine.model.named_parameters() if p.is_floating_point() and not p.requires_grad]
    assert not [key for key in floats if key.endswith(("proj.base_layer.weight", "_proj", "c_attn.base_layer.weight"))]

    export(Trained(run), tmp_path / "merged", merge=True)
    assert {each.dtype for each in load_file(tmp_path / "merged/model.safetensors").values()} == {torch.bfloat16}
    assert json.loads((tmp_path / "merged/config.json").read_text())["dtype"] == "bfloat16"
    rounded = {key: value.bfloat16().float() for key, value in stock.merge_and_unload().state_dict().items()}
    torch.testing.assert_close(reference.load_stock(tmp_path / "merged").state_dict(), rounded, rtol=2**-7, atol=1e-6)
    assert evaluate(Trained(tmp_path / "merged"))["val_loss"] == pytest.approx(loss, abs=0.05)


def test_an_offloaded_run_resumes_bit_for_bit_and_never_without_quantising(models, tmp_path):
    def config(name, *overrides):
        return configure(tmp_path / name, models("llama"), "model.lora={}", "train.steps=4", *overrides)

    isotrain.train(unbroken := config("a", NF4))
    train_until(config("b", NF4, "memory.offload=disk"), 2)
    with pytest.raises(UserError, match=r"model\.quantize was 'nf4', and is None"):
        isotrain.train(config("b"))
    isotrain.train(resumed := config("b", NF4, "memory.offload=disk"))
    assert_same_run(resumed.output, unbroken.output)


def save_in_nf4(source, folder):
    """In the form that transformers saves with bitsandbytes."""
    weights = load_file(shutil.copytree(source, folder) / "model.safetensors")
    weights = {name: weight.clone() for name, weight in weights.items()}
    for name in [name for name in weights if name.endswith("proj.weight") and "o_proj" not in name]:
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": list(weights[name].shape)}
        codes, weights[f"{name}.absmax"] = trimmed(weights[name])
        weights[name], weights[f"{name}.quant_map"] = codes[:, None].clone(), torch.tensor(nf4.LEVELS)
        weights[f"{name}.quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode())).byte()
    save_file(weights, folder / "model.safetensors")
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = settings | {"llm_int8_skip_modules": ["lm_head", "o_proj"]}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def logits_of(config):
    engine = engine_of(task_of(config))
    with engine.inference():
        return engine.model.network(IDS).logits, len(list(quantized_weights(engine.model)))


def test_a_checkpoint_in_nf4_stays_so_under_lora_and_trains_in_full_as_floats(models, tmp_path):
    folder, stock = save_in_nf4(models("llama"), tmp_path / "base"), dequantized_stock(models("llama"))
    for layer, original in zip(stock.model.layers, reference.load_stock(models("llama")).model.layers, strict=True):
        layer.self_attn.o_proj = original.self_attn.o_proj
    for overrides, expected_count in [(["model.lora={}"], 12), ([], 0)]:
        logits, count = logits_of(configure(tmp_path, folder, *overrides))
        torch.testing.assert_close(logits, stock(IDS).logits)
        assert count == expected_count


@pytest.mark.parametrize(
    ("model", "key", "kept", "message"),
    [
        ("llama", "mlp.up_proj.weight.absmax", 0, "it lacks model.layers.1.mlp.up_proj.weight.absmax"),
        ("llama", "mlp.up_proj.weight.absmax", 3, r"up_proj.weight is no NF4 matrix of the shape \[37, 24\]"),
        ("qwen3_moe", "mlp.experts.2.up_proj.weight.absmax", 0, "it lacks model.layers.1.mlp.experts.2"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(model, key, kept, message, models, tmp_path):
    file, key = Path(save_in_nf4(models(model), tmp_path / "base"), "model.safetensors"), f"model.layers.1.{key}"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    shortened = weights.pop(key)[:kept]
    save_file(weights | ({key: shortened} if kept else {}), file)
    with pytest.raises(UserError, match=f"model.name: can't load the weights of .*{message}"):
        task_of(configure(tmp_path, str(file.parent))).build()


@pytest.mark.slow
@needs_peers
@pytest.mark.parametrize(("name", "nested"), [("llama", False), ("qwen3", True), ("gpt2", True), ("qwen3_moe", True)])
def test_a_checkpoint_that_bitsandbytes_saved_gives_its_logits(name, nested, models, tmp_path):
    peer("save_quantized", models(name), tmp_path / "base", nested)
    settings = ["model.lora={}"] if name != "qwen3_moe" else []  # we would quantise its experts too
    logits, _ = logits_of(configure(tmp_path, str(tmp_path / "base"), *settings))
    torch.testing.assert_close(logits, torch.load(tmp_path / "base/logits.pt"), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@needs_peers
def test_the_adapter_loads_in_peft_on_bitsandbytes(models, tmp_path):
    run, _ = train_adapter(tmp_path, models("qwen3"))
    peer("adapted_logits", models("qwen3"), run / "model", tmp_path / "logits.pt")
    logits, _ = logits_of(configure(tmp_path, models("qwen3"), f"model.lora.adapter={run / 'model'}", NF4))
    torch.testing.assert_close(logits, torch.load(tmp_path / "logits.pt"), atol=1e-5, rtol=1e-5)


def test_a_speech_model_and_wan_train_on_quantised_blocks(models, footage, tmp_path):
    recordings, encoder = write_recordings(tmp_path / "clips"), save_encoder("whisper", tmp_path / "encoder")
    floats = tmp_path / "floats"
    dequantized_stock(models("qwen3")).save_pretrained(shutil.copytree(models("qwen3"), floats))
    speech = [
        isotrain.train(configure_speech(tmp_path / name, recordings, model, encoder, "train.steps=2", *settings))
        for name, model, settings in [("a", models("qwen3"), [NF4]), ("b", str(floats), [])]
    ]
    assert speech[0]["loss"] == pytest.approx(speech[1]["loss"], abs=1e-5)

    wan, rounded = save_wan(tmp_path / "wan"), shutil.copytree(tmp_path / "wan", tmp_path / "rounded")
    [file] = (rounded / "transformer").glob("*.safetensors")
    weights = load_file(file)
    weights = {k: through_nf4(x) if k.startswith("blocks.") and x.ndim == 2 else x.clone() for k, x in weights.items()}
    save_file(weights, file)
    tree = {"task": "video", "data": {"train": footage[0], "buckets": [{"size": "24x8", "frames": 5}], "max_length": 9}}
    common = "model.lora={}", "train={steps: 2, batch_size: 2, precision: fp32}", "eval.samples=0"
    video = [
        isotrain.train(isotrain.load_config(tree, [f"model.name={model}", f"output={model}-run", *common, *settings]))
        for model, settings in [(wan, [NF4]), (rounded, [])]
    ]
    assert video[0]["loss"] == pytest.approx(video[1]["loss"], abs=1e-5)


def test_without_an_adapter_it_is_refused(models, tmp_path):
    config = configure(tmp_path, models("llama"), "model.freeze=[layers.0]", "train.steps=1", validation=ROWS)
    with pytest.raises(UserError, match=r"model\.quantize: .*the model has none; add model\.lora"):
        isotrain.train(config.replace(model=config.model.replace(quantize="nf4")))
    isotrain.train(config)
    with pytest.raises(UserError, match=r"model\.quantize: has no effect"):
        evaluate(Trained(Path(config.output), [NF4]))


def test_the_original_base_can_take_the_place_of_the_quantised_one(models, tmp_path):
    run, _ = train_adapter(tmp_path, models("llama"))
    stock = PeftModel.from_pretrained(reference.load_stock(models("llama")), run / "model")
    loss = reference.mean_loss(stock, reference.encode(models("llama"), ROWS)).item()
    for checkpoint in (None, "best"):
        assert evaluate(Trained(run, ["model.quantize=null"], checkpoint))["val_loss"] == pytest.approx(loss, abs=1e-5)


def test_a_router_of_linear_layers_stays_floats(models, tmp_path):
    engine = engine_of(task_of(configure(tmp_path, models("hunyuan_v1_moe"), "model.lora={}", NF4)))
    assert engine.quantized_names and not [name for name in engine.quantized_names if ".gate." in name]


def test_sharded_codes_stay_bytes_in_16_bits(models, tmp_path):
    """At the lower bound of torch, this is the test of `integer_parameters`."""
    config = configure(tmp_path, models("llama"), "model.lora={}", NF4, "train.precision=bf16", "parallel.zero=3")
    [verdict] = on_ranks(2, verify_each, [config])[0]
    assert verdict.passed, str(verdict)


@pytest.mark.slow
def test_whisper_merges_into_its_quantised_base(tmp_path):
    recordings = write_recordings(tmp_path / "clips")
    model = {"name": save_whisper(tmp_path / "whisper"), "lora": {}, "quantize": "nf4"}
    tree = {"task": "speech", "model": model, "data": {"train": recordings, "validation": recordings}}
    summary = isotrain.train(isotrain.load_config(tree, [f"output={tmp_path / 'run'}", "train.steps=1"]))
    export(Trained(tmp_path / "run"), tmp_path / "merged", merge=True)
    merged, unquantised = (
        evaluate(each) for each in (Trained(tmp_path / "merged"), Trained(tmp_path / "run", ["model.quantize=null"]))
    )
    trained = summary["best"]["val_loss"]
    assert abs(merged["val_loss"] - trained) < 0.3 * abs(unquantised["val_loss"] - trained)
