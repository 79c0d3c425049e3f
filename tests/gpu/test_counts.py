"""What a step asks of the device: waits, kernel launches, copies and memory. Only the simulated device counts these."""

import weakref
from unittest import mock

import pytest
import torch

import isotrain
from isotrain.checkpoints import saver
from isotrain.checkpoints.format import open_checkpoint
from isotrain.loop import Loop
from isotrain.parallel.shards import local_tensor
from isotrain.randomness.masks import drop, token_keys
from tests.gpu.jobs import CARDS, MODELS, SAMPLING, TASKS
from tests.parallel.test_layouts import layout
from tests.ranks import SIMULATED, on_ranks
from tests.running import configure, start
from tests.sounds import NOISY, save_encoder
from tests.tiny import DROPOUT, make_rows

if SIMULATED:
    from tests.simcuda import counting

pytestmark = pytest.mark.simulated

# With augmentation, the loading thread runs the frozen encoder, and waits for it.
WAIT_MORE = [*SAMPLING, "augmented"]


def count_second_step(config):
    """The first one fills caches."""
    config.train.steps, config.checkpoint.enabled, config.data.validation, config.eval.samples = 2, False, None, 0
    config.eval.metrics = []
    found, train = [], Loop.train

    def counted(loop, step):
        with counting() as counts:
            train(loop, step)
        found.append(counts)

    with mock.patch.object(Loop, "train", counted):
        assert isotrain.train(config).get("path", "fast") == "fast"
    return found[1]


@pytest.mark.parametrize(
    ("name", "gpu"),
    [(name, "H100") for name in TASKS + MODELS if name not in WAIT_MORE] + [(task, "T4") for task in TASKS],
)
def test_a_step_waits_for_the_device_once(name, gpu, jobs, card):
    card(gpu)
    config = jobs(name, "train.precision=auto")
    assert len(waits := count_second_step(config).waits) == 1 + (name == "kto"), waits  # it reads its baseline


def test_nor_do_more_micro_batches_offloaded_moments_or_spec_augment_add_a_wait(jobs, tmp_path):
    encoder = save_encoder("wavlm", tmp_path / "encoder", **NOISY)
    for config in [
        jobs("whisper", "train.precision=auto", "runtime.micro_batch_tokens=1"),
        jobs("llama", "train.precision=auto", "memory={offload: cpu, offload_parts: optimizer}"),
        jobs("wavlm", "train.precision=auto", f"model.encoder={encoder}"),
    ]:
        assert len(waits := count_second_step(config).waits) == 1, waits


def count_each(configs):
    return list(map(count_second_step, configs))


def test_on_two_ranks_a_step_waits_once_too(jobs):
    configs = [jobs("llama", "train.precision=auto", layout(*each)) for each in [(0,), (2,), (3, 2)]]
    for counts in on_ranks(2, count_each, configs, on_gpus=True)[1]:
        assert len(counts.waits) == 1, counts.waits


@pytest.fixture
def launches(tiny, tmp_path_factory):
    def launches(family, samples, *overrides, **changes):
        settings = f"train.batch_size={samples}", "train.precision=auto", *overrides
        config = configure(
            tmp_path_factory.mktemp("job"), tiny(family, **changes), *settings, rows=make_rows(2 * samples)
        )
        return count_second_step(config).launches

    return launches


def test_the_launches_of_a_llama(launches):
    """With its layers as transformers has them, it takes over 4,500."""
    assert launches("llama", 32, num_hidden_layers=30, head_dim=8) <= 4567 // 2


def test_the_launches_of_gpt2_with_dropout(launches):
    """These bounds hold without Triton, whose kernels take fewer still."""
    assert launches("gpt2", 32, n_layer=12, **DROPOUT["gpt2"]) <= 3 * launches("gpt2", 32, n_layer=12)


def test_the_launches_of_lora_with_dropout(launches):
    sizes = {"num_hidden_layers": 30, "head_dim": 8}
    counts = [launches("llama", 32, f"model.lora={{rank: 3, dropout: {p}}}", **sizes) for p in (0.05, 0)]
    assert counts[0] - counts[1] <= 24.5 * 7 * 30  # for each adapted layer


@pytest.mark.parametrize(("family", "gpu"), [("gemma2", "H100"), ("llama", "T4")])
def test_the_launches_of_attention_dont_grow_with_the_samples(family, gpu, launches, card):
    card(gpu)
    assert launches(family, 24) <= 1.05 * launches(family, 6)


def test_the_launches_of_one_dropout():
    x, rows = torch.ones(1, 50, 30, device="cuda"), token_keys(1, 50).cuda()
    drop(x, 0.1, 5, rows)
    with counting() as counts:
        drop(x, 0.1, 5, rows)
    assert counts.launches <= 20 and not counts.events


def test_an_update_makes_no_new_views(jobs):
    with mock.patch("isotrain.engine.paging.local_tensor", wraps=local_tensor) as local:
        isotrain.train(jobs("llama", "train.steps=1"))
        once = local.call_count
        isotrain.train(jobs("llama", "train.steps=3"))
    assert local.call_count == 2 * once > 0


@pytest.mark.parametrize("size", [1, 2])
def test_offloaded_weights_move_without_blocking(size, jobs):
    config = jobs("llama", "train.precision=bf16", "memory.offload=cpu", "runtime.micro_batch_tokens=30", layout(3))
    [counts] = on_ranks(size, count_each, [config], on_gpus=True)[0]
    assert len(counts.of_kind("H2D async")) > 50 and len(counts.of_kind("D2H async")) > 40
    [reading_the_loss] = counts.of_kind("H2D blocking", "H2D pageable", "D2H blocking")
    assert reading_the_loss.bytes == 16


def test_the_plan_counts_the_pinned_memory(tiny, tmp_path):
    """Each matrix here is a little above a power of two, so torch's own allocator would nearly double it."""
    model = tiny(hidden_size=132, intermediate_size=260, num_hidden_layers=16)
    config = configure(tmp_path, model, "memory.offload=cpu", "train.steps=2", "checkpoint.enabled=false")
    facts = isotrain.plan(config)
    with counting() as counts:
        isotrain.train(config)
    unpinned_gradients = 4 * facts["trainable_parameters"]
    assert facts["offloaded_bytes"] < counts.peak_pinned_bytes + unpinned_gradients <= facts["host_bytes"]
    assert facts["host_bytes"] < 1.15 * facts["offloaded_bytes"]


def test_a_save_without_room_on_the_host_holds_little_there(tiny, tmp_path, monkeypatch):
    config = configure(tmp_path, tiny(num_hidden_layers=8), "train.steps=2", "checkpoint.every=1")
    written, held, write = [], [], torch.save

    def watched(tensor, *rest, **options):
        written.append(weakref.ref(tensor.untyped_storage()))
        held.append(sum(storage.nbytes() for reference in written if (storage := reference()) is not None))
        write(tensor, *rest, **options)

    monkeypatch.setattr(saver, "free_host_bytes", lambda _: 0)
    monkeypatch.setattr(torch, "save", watched)
    state_bytes = 12 * isotrain.train(config)["parameters"]
    assert 0 < max(held) <= state_bytes / 10
    assert open_checkpoint(tmp_path / "run/checkpoints/step-00000001").step == 1


def test_cudnn_builds_few_plans(jobs):
    def plans(name):
        with counting() as counts:
            isotrain.train(jobs(name, "train.precision=auto", "train.steps=4", "train.batch_size=1", "eval.samples=1"))
        return counts.cudnn_plans

    assert not plans("llama") and not plans("whisper") and not plans("speech")
    for name in ("stdit3", "wan"):  # captions of seven lengths; a few batch sizes for validation and sampling
        key_lengths = {key_shape[2] for _, key_shape, has_mask in plans(name) if has_mask}
        assert key_lengths <= {64, 90} and key_lengths  # the second is data.max_length


def test_auto_fills_the_card_and_comes_down_where_it_must():
    sizes = "model={type: llama, overrides: {hidden_size: 1024, intermediate_size: 4096, num_hidden_layers: 12}}"
    work = [sizes, "data.train.random_tokens=1024", "train.batch_size=64", "train.steps=1"]
    roomy, tight = (isotrain.plan(isotrain.load_config({}, [*work, f"memory.cap={cap}GiB"])) for cap in (80, 12))
    assert roomy["choice"]["micro_batch_tokens"] == 32768 and not roomy["choice"]["recompute"]
    assert tight["fits"] and tight["choice"] != roomy["choice"]


def test_experts_compute_in_16_bits(jobs):
    engine, work = start(jobs("mixtral", f"train.precision={CARDS['H100']}"))
    with mock.patch("torch.nn.functional.grouped_mm", wraps=torch.nn.functional.grouped_mm) as matmul:
        engine.backward(work, 1.0)
    assert {x.dtype for call in matmul.call_args_list for x in call.args} == {torch.bfloat16}
