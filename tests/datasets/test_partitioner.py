"""Seeded property tests of whole protocols, on images in memory."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcausal_app import InputError
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets.records import Collection, Record
from fedcausal_app.datasets.splits.domains import DomainData
from fedcausal_app.datasets.splits.partitions import partition_by_shares
from fedcausal_app.settings import Settings


def picture(number):
    """Its one pixel spells its number."""
    return np.array([[[number // 256, number % 256, 0]]], np.uint8)


def partitioned(records, **settings):
    """The numbers of the pictures in each site's splits."""
    data, found = DomainData(Collection(records), Settings(**settings)), {}
    for site in data.sources + data.targets:
        for name, split in data.load(site, Preprocessing(1)).splits.items():
            side = "test" if site in data.targets else name
            found[site, side] = (split.inputs(slice(None))[:, :, 0, 0] @ [256, 1, 0]).tolist()
    return found


skews = st.sampled_from([{}, {"dirichlet": 1e-3}, {"dirichlet": 0.5}, {"classes_per_client": 2}])


@given(st.integers(0, 99), st.integers(1, 6), skews, st.sampled_from([0, 0.3]), st.booleans())
def test_splits_are_seeded_disjoint_and_complete_and_no_unit_straddles_one(
    seed, clients, skew, test_share, grouped
):
    rng = np.random.default_rng(seed)
    numbers = rng.integers(400, size=150).tolist()  # with repeats, within and between domains
    group = {number: str(number // 3) if grouped else "" for number in numbers}
    records = [
        Record(picture(number), str(number % 2), "ab"[index % 2], "", group[number])
        for index, number in enumerate(numbers)
    ]
    settings = {"clients_per_domain": clients, "test_share": test_share, "seed": seed, **skew}
    settings["shared_patient_numbers"] = True
    try:
        found = partitioned(records, **settings)
    except InputError as error:
        refusal = str(error)
    else:
        refusal = ""
    if refusal:  # only a site of two units can be left with nothing on one side
        assert "cannot be split" in refusal
        assert "dirichlet" in skew
        return
    assert found == partitioned(records, **settings)
    assert sorted(n for split in found.values() for n in split) == sorted(numbers)
    assert all(found.values())
    sides = {(group[n] or n, side) for (_, side), split in found.items() for n in split}
    assert len(sides) == len({unit for unit, _ in sides})


@given(st.integers(0, 99), st.integers(1, 40), st.sampled_from([1e-3, 0.1, 10]), st.integers(0, 9))
def test_any_skew_leaves_every_client_its_least(seed, clients, alpha, spare):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=2 * clients + spare)
    found = partition_by_shares(labels, rng.dirichlet([alpha] * clients, 4), 2, rng)
    assert sorted(np.concatenate(found)) == list(range(len(labels)))
    assert [len(part) >= 2 for part in found] == [True] * clients


RECORDS = [Record(picture(number), str(number % 50), "a") for number in range(5000)]


def class_counts(**settings):
    found = partitioned(RECORDS, **settings)
    sites = [
        found[site, "train"] + found[site, "validation"] for site, side in found if side == "train"
    ]
    return np.array([np.bincount(np.array(site) % 50, minlength=50) for site in sites])


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_dirichlet_shares_have_that_distributions_variance(alpha):
    shares = class_counts(clients=10, dirichlet=alpha) / 100
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.25)


def test_class_subsets():
    assert (class_counts(clients=20, classes_per_client=4) > 0).sum(axis=1).tolist() == [4] * 20


def test_the_papers_shares_and_a_sample():
    found = partitioned(RECORDS, validation_share=0.2, test_share=0.2, images_per_domain=1000)
    assert [len(split) for split in found.values()] == [600, 200, 200]


def test_domains_that_are_copies_of_each_other_keep_their_validation_share():
    found = partitioned(RECORDS[:500] + [one._replace(domain="b") for one in RECORDS[:500]])
    assert found["a", "validation"] == found["b", "validation"]
    assert len(found["a", "validation"]) == 100
