import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from isotrain.models import DiT, STDiT3, STDiT3Config, layers
from isotrain.parallel.sequence import SequenceGroup
from tests import reference
from tests.ranks import on_ranks


def output_and_gradients(model, inputs, cotangent=None):
    """Split over all ranks, if there are any."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    model.sequence_group = SequenceGroup(dist.group.WORLD) if ranks > 1 else None
    leaves = {f"input.{name}": inputs[name].requires_grad_() for name in "xy" if torch.is_tensor(inputs[name])}
    output = torch.cat([clip.flatten() for clip in model(**inputs)])
    if cotangent is None:
        cotangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(5))
    (output @ cotangent.flatten() / ranks).backward()
    gradients = reference.gradients(model) | {name: leaf.grad for name, leaf in leaves.items()}
    for gradient in gradients.values() if ranks > 1 else []:
        dist.all_reduce(gradient)
    return output.detach(), gradients


@pytest.fixture
def golden(shared_data):
    if not (folder := shared_data.parent / "reference/stdit3_golden").is_dir():
        pytest.skip("no golden tensors")
    return folder


def golden_errors(folder):
    case = load_file(folder / "case.safetensors")
    inputs = {name.removeprefix("input."): x for name, x in case.items() if name.startswith("input.")}
    output, gradients = output_and_gradients(STDiT3.from_pretrained(folder), inputs, case["cotangent"])
    errors = {name: gradients[name.removeprefix("grad.")] - x for name, x in case.items() if name.startswith("grad.")}
    return {name: float(x.abs().max()) for name, x in (errors | {"output": output - case["output"].flatten()}).items()}


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_stdit3_matches_the_golden_output_and_gradients(ranks, golden):
    for errors in on_ranks(ranks, golden_errors, golden):
        assert len(errors) == 17 and max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize(("size", "count"), [("STDiT3-XL/2", 1_207_643_972), ("STDiT3-3B/2", 3_182_211_572)])
def test_parameter_counts(size, count):
    with torch.device("meta"):
        model = STDiT3.from_size(size)
    assert (sum(p.numel() for p in model.parameters()), len(model.state_dict())) == (count, 973)


def random_case(kind, shape=(3, 5, 9), heads=3, **changes):
    """Random weights everywhere, uneven captions and conditioning frames."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8 * heads, "num_heads": heads, "depth": 2, "caption_channels": 7, "in_channels": 3}
    inputs = {"timestep": torch.tensor([998.0, 3.5, 400]), "mask": torch.arange(20) < torch.tensor([[3], [20], [8]])}
    if kind == "stdit3":
        model = STDiT3(STDiT3Config(model_max_length=20, **sizes, **changes))
        inputs |= {"x": torch.randn(3, 3, *shape), "y": torch.randn(3, 1, 20, 7), "fps": torch.tensor([24.0])}
        inputs |= {"height": torch.full((3,), 40.0), "width": torch.full((3,), 72.0)}
        inputs["x_mask"] = torch.rand(3, -(-shape[0] // model.patch_size[0])) > 0.4
    else:
        model = DiT.from_size("DiT-S/2", **sizes)
        clips = [torch.randn(3, *each) for each in (shape, (1, 2, 2), (shape[0], shape[2], 2))]
        inputs |= {"x": clips, "y": torch.randn(3, 20, 7), "x_mask": [torch.rand(x.shape[1]) > 0.4 for x in clips]}
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval(), inputs


# Grids of 3 by 5, and one with fewer patches than ranks; fewer heads than ranks, and more.
CASES = [(kind, *rest) for kind in ("stdit3", "dit") for rest in [((3, 5, 9), 3), ((1, 2, 4), 5), ((2, 6, 2), 1)]]


def every_case():
    return [output_and_gradients(*random_case(*case)) for case in CASES]


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow), 4])
def test_a_sequence_group_gives_the_output_and_every_gradient_of_one_process(ranks):
    alone = every_case()
    for results in on_ranks(ranks, every_case):
        for (output, gradients), (expected, exact) in zip(results, alone, strict=True):
            assert (output - expected).norm() < 1e-5 * expected.norm()
            reference.assert_same_gradients(gradients, exact)


def test_a_dit_clip_is_the_same_alone_and_among_others_and_sees_all_of_itself():
    model, inputs = random_case("dit")
    together = model(**inputs)
    for number, clip in enumerate(inputs["x"]):
        own = {name: value[number : number + 1] for name, value in inputs.items()}
        own["y"] = own["y"][:, : own.pop("mask").sum()]
        assert together[number].shape == (6, *clip.shape[1:])
        torch.testing.assert_close(model(**own)[0], together[number], atol=1e-5, rtol=0)
    inputs["x"][0][:, -1, -1, -1] += 3
    assert (model(**inputs)[0] - together[0])[:, 0, 0, 0].abs().max() > 1e-4


def test_dit_positions_follow_the_geometry():
    positions = random_case("dit")[0]._positions
    small, large = (positions(*grid, "cpu").view(*grid, -1) for grid in [(2, 3, 4), (5, 4, 7)])
    assert small.equal(large[:2, :3, :4]) and len(large.flatten(0, 2).unique(dim=0)) == 5 * 4 * 7


@pytest.mark.parametrize("kind", ["stdit3", "dit"])
def test_saving_and_loading(kind, tmp_path):
    model, inputs = random_case(kind, patch_size=(2, 1, 3)) if kind == "stdit3" else random_case(kind)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config == model.config and all(map(torch.equal, loaded(**inputs), model(**inputs)))
    assert reference.gradients(loaded).keys() == reference.gradients(model).keys()
    save_file(dict(list(model.state_dict().items())[1:]), tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match="Missing key"):
        type(model).from_pretrained(tmp_path)


def test_stdit3_takes_projected_captions_and_the_null_one():
    model, inputs = random_case("stdit3")
    packed = model.y_embedder(inputs["y"][:, 0])[inputs["mask"]][None]
    skipping, _ = random_case("stdit3", skip_y_embedder=True)
    torch.testing.assert_close(skipping(**inputs | {"y": packed, "mask": [3, 20, 8]}), model(**inputs))
    dropping, _ = random_case("stdit3", class_dropout_prob=1.0)
    null = model.y_embedder.y_embedding.expand(3, 1, -1, -1)
    torch.testing.assert_close(dropping.train()(**inputs), model(**inputs | {"y": null}))


def test_more_heads_than_a_kernel_takes(monkeypatch):
    model, inputs = random_case("stdit3")
    expected = model(**inputs)
    monkeypatch.setattr(layers, "_MOST_HEADS", 7)
    torch.testing.assert_close(model(**inputs), expected)


def test_fresh_weights_and_frozen_parts():
    model = STDiT3.from_size("STDiT3-T/2", caption_channels=8, only_train_temporal=True)
    zero = {name for name, p in model.named_parameters() if name.endswith("weight") and not p.any()}
    ends = ("attn.proj", "cross_attn.proj", "mlp.fc2")
    expected = {f"temporal_blocks.{number}.{end}.weight" for number in range(3) for end in ends}
    assert zero == expected | {"fps_embedder.mlp.2.weight"}
    assert {name.partition(".")[0] for name in reference.gradients(model)} == {"temporal_blocks"}
    assert model.spatial_blocks[0].scale_shift_table.std().item() == pytest.approx(128**-0.5, rel=0.1)
    torch.testing.assert_close(model.rope.freqs.data, 10000 ** (-2 * torch.arange(16) / 32))
