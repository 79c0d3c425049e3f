"""Frozen encoders fill the cache on all ranks and, on a GPU, in batches."""

import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from isotrain import TrainingError, UserError, load_config
from isotrain.commands.data import list_data, prepare_data
from isotrain.data.examples import Draw
from isotrain.data.features import Encoding
from isotrain.hub.frozen import group_into_batches
from isotrain.parallel.world import join_world
from isotrain.tasks.speech.frozen import FrozenAudioEncoder
from isotrain.tasks.video.captions import CaptionEncoder
from isotrain.tasks.video.compressors import Autoencoder
from tests.footage import configure_video, save_autoencoder, save_text_encoder
from tests.ranks import Ranks, on_ranks
from tests.running import task_of
from tests.sounds import configure_speech, save_encoder, save_whisper, write_recordings


@pytest.fixture
def speech(tiny, tmp_path):
    def speech(family="whisper"):
        encoder = save_encoder(family, tmp_path / "encoder")
        return configure_speech(tmp_path, write_recordings(tmp_path / "clips"), tiny(tokenizer={"bos": True}), encoder)

    return speech


@pytest.fixture
def video(footage, tmp_path):
    def video(autoencoder="AutoencoderKL", text="t5"):
        inputs = footage[0], save_text_encoder(text, tmp_path / "text")
        settings = save_autoencoder(autoencoder, tmp_path / "vae"), "data.buckets=[{size: 16x16, frames: [1, 5]}]"
        return configure_video(tmp_path, inputs, *settings)

    return video


def prepared(config, cache):
    """The stored features of each encoder, and how many items this rank encoded."""
    encoded, real = [], Encoding.encode_chunk
    counting = mock.patch.object(Encoding, "encode_chunk", lambda self, x: encoded.extend(x) or real(self, x))
    with mock.patch.dict(os.environ, ISOTRAIN_CACHE=str(cache)), counting:
        world = join_world(config)
        data = list_data(task_of(config), config, world)
        prepare_data(data, world)
    encodings = data.training.frozen_features().encodings
    return [each.features.tensor(item) for each in encodings for item in range(len(data.training))], len(encoded)


def prepared_on_hosts(config, folder, shared_disk):
    if not shared_disk:
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    features, count = prepared(config, folder / str(0 if shared_disk else dist.get_rank()))
    return [(each.shape, each.numpy().tobytes()) for each in features], count


@pytest.mark.parametrize(("task", "shared_disk"), [("speech", True), ("video", False)])
def test_all_ranks_encode_and_get_the_bits_of_one_process(task, shared_disk, request, tmp_path):
    config = request.getfixturevalue(task)()
    [(expected, total)] = on_ranks(1, prepared_on_hosts, config, tmp_path / "alone", True)
    features, counts = zip(*on_ranks(3, prepared_on_hosts, config, tmp_path / "hosts", shared_disk), strict=True)
    assert all(each == expected for each in features)
    assert sum(counts) == total and min(counts) > 0


def in_small_chunks(config, cache, failing_rank=None, error=None):
    real = FrozenAudioEncoder.encode_all

    def encode_all(self, recordings):
        if dist.get_rank() == failing_rank:
            raise error
        return real(self, recordings)

    with (
        mock.patch("isotrain.data.features._CHUNK_ITEMS", 1),
        mock.patch.object(FrozenAudioEncoder, "encode_all", encode_all),
    ):
        return prepared(config, cache)[1]


@pytest.mark.parametrize(("rank", "error"), [(1, UserError("a broken file")), (0, MemoryError("no room"))])
def test_a_failure_on_one_rank_is_raised_on_all_and_leaves_no_entry(rank, error, speech, tmp_path):
    with Ranks(3, in_small_chunks, config := speech(), tmp_path / "cache", rank, error) as ranks:
        outcomes = ranks.outcomes(timeout=100)
    kind = UserError if isinstance(error, UserError) else TrainingError
    assert all(isinstance(each, kind) and str(error) in str(each) for each in outcomes)
    assert sum(on_ranks(3, in_small_chunks, config, tmp_path / "cache")) == 7


def captions_encoded_here(config, cache):
    spy = mock.patch.object(CaptionEncoder, "load", autospec=True, side_effect=CaptionEncoder.load)
    with mock.patch.object(CaptionEncoder, "fits_device", lambda _: False), spy as load:
        prepared(config, cache)
    return load.called


def test_a_text_encoder_that_has_to_run_on_the_host_is_loaded_once(video, tmp_path):
    assert on_ranks(2, captions_encoded_here, video(), tmp_path / "cache") == [True, False]


def assert_batches_change_only_rounding(config, folder, owner, method):
    alone, _ = prepared(config, folder / "alone")
    spy = mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))
    with mock.patch("isotrain.hub.frozen.encoder_batch_bytes", lambda _: 2**30), spy as calls:
        together, _ = prepared(config, folder / "together")
    assert max(len(call.args[1]) for call in calls.call_args_list) > 1
    for actual, expected in zip(together, alone, strict=True):
        assert actual.shape == expected.shape and (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("family", ["whisper", "wavlm"])
def test_padding_of_audio_is_masked_exactly(family, speech, tmp_path):
    assert_batches_change_only_rounding(speech(family), tmp_path, FrozenAudioEncoder, "_encode_batch")


def test_an_encoder_with_a_group_norm_batches_only_equal_lengths(speech):
    spec = task_of(speech("hubert")).processor.encoder_spec
    kinds = [spec.batch_kind(torch.zeros(samples)) for samples in (800, 900, 800)]
    assert group_into_batches(kinds, [8, 9, 8], budget=100) == [[1], [0, 2]]


@pytest.mark.parametrize("autoencoder", ["AutoencoderKL", "VQModel", "AutoencoderKLWan"])
def test_clips_in_batches(autoencoder, video, tmp_path):
    assert_batches_change_only_rounding(video(autoencoder), tmp_path, Autoencoder, "_encode")


@pytest.mark.parametrize("text", ["t5", "clip"])
def test_padding_of_captions_is_masked_exactly(text, video, tmp_path, monkeypatch):
    monkeypatch.setattr(CaptionEncoder, "working_bytes", lambda _: 2**30)  # a batch gets a share of that
    assert_batches_change_only_rounding(video(text=text), tmp_path, CaptionEncoder, "_encode_batch")


def test_batches_keep_to_their_budget():
    assert group_into_batches([None] * 5, [3, 30, 5, 4, 5], budget=15) == [[1], [2, 4, 3], [0]]
    assert group_into_batches([None] * 2, [0, 0], budget=0) == [[0], [1]]


def test_whispers_mels_are_the_same_from_several_threads(tmp_path, monkeypatch):
    tree = {"task": "speech", "model": {"name": save_whisper(tmp_path / "whisper")}}
    examples = task_of(load_config(tree, [f"data.train={write_recordings(tmp_path / 'clips')}"])).examples("train")
    draws = [Draw(index, 0) for index in range(len(examples))]
    expected = examples.batch(draws)[0]
    monkeypatch.setattr("isotrain.tasks.speech.whisper.examples.uses_gpu", lambda _: True)
    threads, real = set(), examples._window_of
    monkeypatch.setattr(examples, "_window_of", lambda n: threads.add(threading.current_thread()) or real(n))
    assert examples.batch(draws)[0].equal(expected) and threading.current_thread() not in threads
