"""The computed order, the holdout's arithmetic, and the checksum of a stream."""

import math
import tracemalloc
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrain.corpus.checksum import StreamChecksum
from isotrain.data.holdout import Holdout
from isotrain.data.order import Order
from isotrain.data.permutation import permuted
from isotrain.randomness.keys import derive

KEYS = st.integers(0, 2**63 - 1)


@given(st.integers(1, 70) | st.integers(1, 100_000), KEYS)
def test_the_permutation_visits_every_index_once(count, key):
    assert np.array_equal(np.sort(permuted(np.arange(count), count, key)), np.arange(count))


@given(st.integers(10**6, 2**62), KEYS)
def test_a_huge_range_has_no_repeat_and_is_covered_evenly(count, key):
    indices = permuted(np.arange(count - 4000, count), count, key)
    assert len(set(indices.tolist())) == 4000 and indices.min() >= 0 and indices.max() < count
    assert is_uniform(np.histogram(indices / count, 20, (0, 1))[0])


def is_uniform(counts):
    """Chi-squared, within six standard deviations."""
    counts = np.ravel(counts)
    freedom, statistic = len(counts) - 1, ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    return abs(statistic - freedom) < 6 * math.sqrt(2 * freedom)


@given(st.integers(20_000, 70_000), KEYS)
def test_an_index_says_nothing_of_its_position_its_neighbours_or_another_epoch(count, key):
    positions = np.arange(count)
    indices, others = permuted(positions, count, key), permuted(positions, count, key + 1)
    side = math.isqrt(count - 1) + 1
    pairs = [(positions, indices), (indices, others), *((indices[:-lag], indices[lag:]) for lag in (1, 2, side))]
    for first, second in pairs:
        assert is_uniform(np.histogram2d(first, second, 16, [(0, count)] * 2)[0])
        assert is_uniform(np.bincount(first % 16 * 16 + second % 16))


@pytest.mark.parametrize("count", [3, 4])
def test_every_order_of_a_few_is_about_as_likely(count):
    orders = Counter(tuple(permuted(np.arange(count), count, key)) for key in range(2400))
    assert len(orders) == math.factorial(count) and is_uniform(list(orders.values()))


def epoch(order, number):
    steps = range(number * order.steps_per_epoch + 1, (number + 1) * order.steps_per_epoch + 1)
    return [draw.index for step in steps for draw in order.draws(step)]


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 5), st.booleans())
def test_a_computed_epoch_has_every_example_once_at_any_batch_size(count, batch_size, seed, shuffle):
    order, whole = (Order(count, size, seed, shuffle, is_listed=False) for size in (batch_size, count))
    assert epoch(order, 1) == epoch(whole, 1) and sorted(epoch(order, 1)) == list(range(count))
    assert (epoch(order, 0) == list(range(count))) if not shuffle else count < 9 or epoch(order, 0) != epoch(order, 1)


@given(st.lists(st.tuples(st.integers(10, 60), st.integers(1, 9)), min_size=2, max_size=6), st.integers(1, 30))
def test_a_computed_mix_keeps_its_shares_and_goes_through_each_source_in_turn(mixture, batch_size):
    count, total = (sum(each) for each in zip(*mixture, strict=True))
    order, whole = (Order(count, size, 3, True, mixture, is_listed=False) for size in (batch_size, count))
    drawn = np.array(epoch(order, 0) + epoch(order, 1) + epoch(order, 2))
    assert drawn[count : 2 * count].tolist() == epoch(whole, 1)
    for (start, stop), (size, weight) in zip(
        pairwise(np.cumsum([0, *(size for size, _ in mixture)])), mixture, strict=True
    ):
        is_own = (start <= drawn) & (drawn < stop)
        assert np.abs(is_own[:count].cumsum() - np.arange(1, count + 1) * weight / total).max() < 4
        own = drawn[is_own].tolist()
        assert all(len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size))


def test_a_step_of_a_trillion_examples_takes_no_memory():
    tracemalloc.start()
    order = Order(10**12, 512, 0, True, [(10**12 - 7, 0.999), (7, 0.001)])
    draws, (_, peak) = order.draws(10**9), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(draws) == 512 and peak < 2**20


@given(st.floats(0.003, 0.5) | st.sampled_from([0.5, 0.1, 0.07, 1 / 3]), st.integers(0, 900), st.integers(0, 3))
def test_held_out_places_are_those_of_a_walk_through_the_runs(share, items, seed):
    runs = (range(math.ceil(run / share), math.ceil((run + 1) / share)) for run in range(items))
    marks = [place == run[derive(seed, "holdout", run.start) % len(run)] for run in runs for place in run][:items]
    holdout, held = Holdout(share, seed), sum(marks)
    assert holdout.count_held(items) == held
    assert list(map(holdout.held, range(held))) == [place for place, mark in enumerate(marks) if mark]
    assert list(map(holdout.kept, range(items - held))) == [place for place, mark in enumerate(marks) if not mark]
    assert list(islice(holdout.marks(items // 3), items - items // 3)) == marks[items // 3 :]


@given(st.integers(2, 40_000), st.data())
def test_a_streams_checksum_ignores_its_cuts_and_sees_any_change(length, data):
    numbers = np.random.default_rng(length).integers(0, 3, length)
    cut, place = data.draw(st.integers(0, length)), data.draw(st.integers(0, length - 1))
    whole, empty = StreamChecksum().extended(numbers), StreamChecksum()
    assert empty.extended(numbers[:cut]).followed_by(empty.extended(numbers[cut:])) == whole
    assert empty.extended(np.roll(numbers, 1)) != whole or len(set(numbers)) == 1
    numbers[place] += 1
    assert empty.extended(numbers) != whole
