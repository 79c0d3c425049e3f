from hypothesis import given
from hypothesis import strategies as st

from isotrain.data.feed import Cutter
from isotrain.data.order import Order


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 5))
def test_every_sample_once_an_epoch_in_any_order_of_asking(count, batch_size, seed):
    order = Order(count, batch_size, seed, shuffle=True)
    steps = range(1, 2 * order.steps_per_epoch + 1)
    drawn = [order.draws(step) for step in steps]
    for epoch in (drawn[: order.steps_per_epoch], drawn[order.steps_per_epoch :]):
        assert sorted(draw.index for batch in epoch for draw in batch) == list(range(count))
        assert all(len(batch) == batch_size for batch in epoch[:-1])
    assert len({draw.key for batch in drawn for draw in batch}) == 2 * count
    assert [Order(count, batch_size, seed, True).draws(step) for step in reversed(steps)] == drawn[::-1]


def test_epochs_and_seeds_shuffle_differently():
    orders = [[draw.index for draw in Order(30, 30, seed, True).draws(step)] for seed in (0, 1) for step in (1, 2)]
    assert len({tuple(order) for order in [*orders, range(30)]}) == 5


@given(st.lists(st.integers(1, 100), min_size=1, max_size=40), st.integers(1, 300), st.none() | st.integers(1, 5))
def test_a_cut_keeps_every_sample_and_its_limits(sizes, max_tokens, max_samples):
    groups = Cutter(max_tokens, max_samples).cut(sizes)
    totals = [sum(sizes[position] for position in group) for group in groups]
    assert sorted(position for group in groups for position in group) == list(range(len(sizes)))
    assert all(len(group) == 1 or total <= max_tokens for group, total in zip(groups, totals, strict=True))
    assert all(0 < len(group) <= (max_samples or len(sizes)) for group in groups)
    assert totals == sorted(totals, reverse=True)
