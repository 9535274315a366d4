"""Seeded partitions and samples of labelled images. A partition is disjoint and complete."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.datasets.types import UNKNOWN, Indices, Split, has_label

HALF_WEIGHT = 3  # images. A cell of so few counts half, so that no single image counts as a site


def spread(total: int, places: int) -> list[int]:
    """Divide evenly, with the remainder at the end: 10 over 3 is 3, 3, 4."""
    return [(total + place) // places for place in range(places)]


def _shuffled_by_class(labels: Indices, rng: np.random.Generator) -> Indices:
    order = rng.permutation(len(labels))
    return order[np.argsort(labels[order], kind="stable")]


def by_owner(owner: Indices, clients: int) -> list[Indices]:
    """For each client, the positions at which `owner` holds its number."""
    order = np.argsort(owner, kind="stable")
    return np.split(order, np.searchsorted(owner[order], range(clients)))[1:]


def partition_evenly(labels: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
    """Positions for each client, equal to within one image in size and in every class."""
    order = _shuffled_by_class(labels, rng)
    return [np.sort(order[client::clients]) for client in range(clients)]


def partition_by_shares(
    labels: Indices, shares: np.ndarray, least: int, rng: np.random.Generator
) -> list[Indices]:
    """Give each client `shares[class, client]` of each class, and at least `least` images.

    A client that falls short takes from the fullest, so a small α needs no second draw.
    """
    owner = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        positions = rng.permutation(np.flatnonzero(labels == label))
        ends = np.rint(np.cumsum(shares[label])[:-1] * len(positions))
        owner[positions] = np.searchsorted(ends, np.arange(len(positions)), side="right")
    shards = [rng.permutation(shard).tolist() for shard in by_owner(owner, shares.shape[1])]
    sizes = np.array([len(shard) for shard in shards])
    for short in np.repeat(np.arange(len(shards)), (least - sizes).clip(0)):
        fullest = sizes.argmax()
        shards[short].append(shards[fullest].pop())
        sizes[fullest] -= 1
        sizes[short] += 1
    return [np.sort(np.array(shard, np.int64)) for shard in shards]


def stratified_sample(labels: Indices, count: int, rng: np.random.Generator) -> Indices:
    """A stratified sample of `count` positions. A class's only image is picked last."""
    order = _shuffled_by_class(labels, rng)
    has_classmate = np.bincount(labels)[labels[order]] > 1
    if has_classmate.sum() > count:
        order = order[has_classmate]
    evenly_spaced = (np.arange(count) + 0.5) * len(order) / max(count, 1)
    return np.sort(order[evenly_spaced.astype(np.int64)])


def share_of(total: int, share: float) -> int:
    """How many to hold out, leaving at least one on each side."""
    return min(max(round(share * total), 1), total - 1)


def hold_out(labels: Indices, share: float, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """A stratified split: the positions that are kept, and the `share` that is held out."""
    held = stratified_sample(labels, share_of(len(labels), share), rng)
    return np.delete(np.arange(len(labels)), held), held


def draw_subsets(
    classes: Sequence[int], size: int, clients: int, rng: np.random.Generator
) -> list[list[int]]:
    """Draw `size` of the `classes` for each client, covering all if there are enough."""
    unused = rng.permutation(classes).tolist()
    subsets = []
    for _ in range(clients):
        subset, unused = unused[:size], unused[size:]
        others = [label for label in classes if label not in subset]
        subsets.append(sorted(subset + rng.permutation(others).tolist()[: size - len(subset)]))
    return subsets


def partition_by_subset(
    labels: Indices, subsets: Sequence[Sequence[int]], rng: np.random.Generator
) -> list[Indices]:
    """Share the images of each class evenly among the clients whose subset has it."""
    owner = np.full(len(labels), -1)
    for label in sorted({label for subset in subsets for label in subset}):
        holders = [client for client, subset in enumerate(subsets) if label in subset]
        positions = rng.permutation(np.flatnonzero(labels == label))
        owner[positions] = np.resize(holders, len(positions))
    return by_owner(owner, len(subsets))


def cell_weights(labels: Indices) -> NDArray[np.float64]:
    """Inverse-frequency weights: those of a class sum to nearly 1, unless it has very few images.

    Where one site has most of a class, a model can learn the site in place of the class. Equal
    weights for the (site, class) cells leave it nothing to gain from that.
    """
    return np.asarray(1 / (np.bincount(labels)[labels] + HALF_WEIGHT))


def balanced_sample(split: Split, most: int, least: int = 1) -> Split:
    """About `most` images, from each class in turn.

    It takes `least` of a class or all, and leaves `least` or none. So neither a sum over the sample
    nor its difference from a sum over all describes fewer.
    """
    if len(split) <= most or (split.is_multi_label and least > 1):  # findings have no such turns
        return split
    # A fixed shuffle of the rows, so that other seeds pick mostly the same, cached, images.
    order = np.lexsort((split.rows * 2654435761 % 2**32, split.strata))
    labels = split.strata[order]
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels, labels)
    counts = np.bincount(labels)
    first = labels[np.argsort(place_in_class, kind="stable")[:most]]
    taken = np.bincount(first, minlength=len(counts))
    taken[taken > 0] = taken[taken > 0].clip(least)
    taken = np.where(counts - taken < least, counts, taken)
    return split.take(np.sort(order[place_in_class < taken[labels]]))


def first_occurrences(values: NDArray[np.generic]) -> Indices:
    """The position of each value's first occurrence, in order."""
    return np.sort(np.unique(values, return_index=True)[1])


def without_telling_examples(split: Split, least: int) -> Split:
    """A multi-label split of which no sums by finding, however combined, describe under `least`.

    Two findings that are known for nearly the same examples would show the rest as a difference. If
    some combination covers only n examples, one of those has a leverage of 1/n or more. So where
    none has over 1 / `least`, there is no such combination. A rare finding becomes unknown first.
    """
    from scipy.linalg import orth  # slow to import

    while len(split):
        sides = np.concatenate([split.labels == 0, split.labels == 1], axis=1)
        is_rare = np.isin(sides.sum(axis=0), range(1, 2 * least)).reshape(2, -1).any(axis=0)
        if is_rare.any():
            split = replace(split, labels=np.where(is_rare, UNKNOWN, split.labels))
            split = split.take(np.flatnonzero(has_label(split.labels)))
            continue
        leverage = np.square(orth(np.c_[sides, np.ones(len(split))])).sum(axis=1)
        if leverage.max() <= 1 / least + 1e-9:
            break
        split = split.take(np.flatnonzero(leverage < leverage.max() - 1e-9))
    return split
