import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedcausal_app.datasets.splits.partitions import (
    draw_subsets,
    hold_out,
    partition_by_subset,
    partition_evenly,
    spread,
)

labels = st.lists(st.integers(0, 4), min_size=2, max_size=200).map(np.array)
rngs = st.integers(0, 999).map(np.random.default_rng)


def assert_partition(parts, count):
    assert sorted(np.concatenate(parts)) == list(range(count))


def test_ten_clients_over_three_domains_as_in_the_paper():
    assert spread(10, 3) == [3, 3, 4]


@given(labels, st.integers(1, 12), rngs)
def test_the_partition_is_complete_and_even(labels, clients, rng):
    parts = partition_evenly(labels, clients, rng)
    assert_partition(parts, len(labels))
    counts = np.array([np.bincount(labels[part], minlength=5) for part in parts])
    assert np.ptp(counts, axis=0).max() <= 1
    assert np.ptp(counts.sum(axis=1)) <= 1


@given(labels, st.floats(0.001, 0.999), rngs)
def test_hold_out_is_complete_and_stratified(labels, share, rng):
    kept, held = hold_out(labels, share, rng)
    assert_partition([kept, held], len(labels))
    assert 1 <= len(held) < len(labels)
    assert abs(len(held) - share * len(labels)) <= 1
    expected = np.bincount(labels, minlength=5) * len(held) / len(labels)
    assert np.abs(np.bincount(labels[held], minlength=5) - expected).max() <= 1


@given(labels, st.integers(3, 12), rngs)
def test_subsets_cover_every_kind_and_assign_every_image(kinds, clients, rng):
    subsets = draw_subsets(range(5), 2, clients, rng)
    assert all(len(set(subset)) == 2 for subset in subsets)
    parts = partition_by_subset(kinds, subsets, rng)
    assert_partition(parts, len(kinds))
    assert all(set(kinds[part]) <= set(subset) for part, subset in zip(parts, subsets, strict=True))
