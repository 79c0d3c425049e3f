"""A prefix that samples share is computed once, and the run stays the one of whole samples."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import isotrain
from isotrain.lm import prefixes
from isotrain.lm.batch import Tokens
from isotrain.lm.packing import Packing
from tests.parallel.test_layouts import layout
from tests.ranks import on_ranks
from tests.running import configure, start, verify_each
from tests.tasks.text.test_fast_path import assert_equals_stock
from tests.tiny import DROPOUT, make_rows, with_system_prompts

ROWS = with_system_prompts(make_rows(8))


def computed_tokens(work):
    return sum(len(work.examples.batch(micro.draws).computed().ids) for micro in work.micro_batches)


@pytest.mark.parametrize(("family", "tokens"), [("llama", 1000), ("mistral", 130), ("gemma2", 1000), ("gpt2", 1000)])
def test_loss_and_gradients_equal_a_plain_loop(family, tokens, tiny, tmp_path):
    engine = assert_equals_stock(tiny(family), tmp_path, f"runtime.micro_batch_tokens={tokens}", rows=ROWS)
    assert engine.facts["shares_prefixes"]


def test_the_limit_of_a_micro_batch_counts_a_prefix_once(tiny, tmp_path):
    _, work = start(configure(tmp_path, tiny(), "runtime.micro_batch_tokens=400", rows=ROWS))
    assert sum(work.sizes) > 500 and len(work.micro_batches) == 1
    assert computed_tokens(work) == sum(work.sizes) - 4 * 55 - 49 - 40


@pytest.mark.parametrize(
    ("family", "changes", "overrides"),
    [("gpt2", DROPOUT["gpt2"], []), ("llama", {}, ["model.lora.dropout=0.1"]), ("mixtral", {}, [])],
)
def test_nothing_is_shared_where_the_layout_would_show(family, changes, overrides, tiny, tmp_path):
    engine, work = start(configure(tmp_path, tiny(family, **changes), *overrides, rows=ROWS))
    assert engine.facts == {"path": "fast"} and computed_tokens(work) == sum(work.sizes)


def test_the_probe_finds_dropout_that_no_setting_shows(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(prefixes, "suits_model", lambda model: True)
    engine, _ = start(configure(tmp_path, tiny("llama", **DROPOUT["llama"]), rows=ROWS))
    assert engine.facts == {"path": "fast"} and engine.model.fast


def test_any_layout_gives_the_same_run(tiny, tmp_path):
    layouts = [layout(3), layout(2, 2), "parallel.tensor=2", "memory.recompute=true"]
    configs = [configure(tmp_path / str(n), tiny(), each, rows=ROWS) for n, each in enumerate(layouts)]
    assert all(verdict.passed for verdict in on_ranks(2, verify_each, configs)[0])


def test_the_forecast_counts_all_that_a_micro_batch_holds(tiny, tmp_path):
    """A long run is planned for its worst case. Without sharing, this limit would let in a single sample."""
    settings = "train.steps=1000", "runtime.micro_batch_tokens=150"
    shared, alone = (
        isotrain.plan(configure(tmp_path, tiny(), *settings, f"train.batch_size={size}", rows=ROWS)) for size in (8, 1)
    )
    assert shared["peak_bytes"] and shared["breakdown"]["activations"] > alone["breakdown"]["activations"]


def test_the_forecast_does_not_count_on_sharing(tiny, tmp_path, monkeypatch):
    """With many different system prompts, a step's samples may have nothing in common."""

    def activations():
        config = configure(tmp_path, tiny(), "train={steps: 1000, batch_size: 8}", rows=ROWS * 8)
        return isotrain.plan(config)["breakdown"]["activations"]

    shared = activations()
    monkeypatch.setattr(prefixes, "suits_data", lambda samples: False)
    assert shared >= activations()


def test_the_gradients_of_many_copies_are_summed_in_fp32():
    samples = [Tokens(np.full(42, 5, dtype=np.int32), np.arange(42) > 40)] * 1000
    batch = prefixes.pack_sharing_prefixes(samples, range(1000))
    keys = torch.ones(len(batch.sharing.computed), dtype=torch.bfloat16, requires_grad=True)
    Packing(batch.lengths, batch.bounds, batch.dropout_keys, sharing=batch.sharing).whole_samples(keys).sum().backward()
    assert keys.grad[0] == 1000


@given(st.lists(st.tuples(st.integers(0, 70), st.lists(st.integers(0, 2), min_size=2)), min_size=1, max_size=6))
def test_every_token_is_stood_for_by_one_with_the_same_past(shapes):
    samples = []
    for prefix, rest in shapes:
        ids = np.array([5] * prefix + rest, dtype=np.int32)
        samples.append(Tokens(ids, np.arange(len(ids)) > prefix))
    order = [position for group in prefixes.group_by_prefix(samples, 200, 4) for position in group.positions]
    assert sorted(order) == list(range(len(samples)))
    batch = prefixes.pack_sharing_prefixes([samples[position] for position in order], order)
    if batch.sharing is not None:
        pasts = [batch.ids[n - position : n + 1].tolist() for n, position in enumerate(batch.positions.tolist())]
        assert pasts == [pasts[n] for n in batch.sharing.computed[batch.sharing.rows]]
        assert (np.diff(batch.computed().host_predictors) > 0).all()
