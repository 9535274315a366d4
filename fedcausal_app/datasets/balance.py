"""Weights and samples in which each class of a site counts about the same.

Where one site has most of a class, a model can learn the site in place of the class. Equal weights
for the (site, class) cells leave it nothing to gain from that.
"""

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.datasets.types import Indices, Split

_HALF_WEIGHT = 3  # images. A cell of so few counts half, so that no single image counts as a site


def cell_weights(labels: Indices) -> NDArray[np.float64]:
    """Each image's weight. Those of a class sum to nearly 1, unless it has very few."""
    return np.asarray(1 / (np.bincount(labels)[labels] + _HALF_WEIGHT))


def balanced_sample(split: Split, most: int, least: int = 1) -> Split:
    """About `most` images, from each class in turn.

    It takes `least` of a class or all, and leaves `least` or none. So neither a sum over the sample
    nor its difference from a sum over all describes fewer.
    """
    if len(split) <= most:
        return split
    # A fixed shuffle of the rows, so that other seeds pick mostly the same, cached, images.
    order = np.lexsort((split.rows * 2654435761 % 2**32, split.labels))
    labels = split.labels[order]
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels, labels)
    counts = np.bincount(labels)
    first = labels[np.argsort(place_in_class, kind="stable")[:most]]
    taken = np.bincount(first, minlength=len(counts))
    taken[taken > 0] = taken[taken > 0].clip(least)
    taken = np.where(counts - taken < least, counts, taken)
    return split.take(np.sort(order[place_in_class < taken[labels]]))
