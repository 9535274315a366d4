"""Helpers that several analyses use to make their sums and to read them.

Throughout this package, `least` is the fewest images that a sum may describe. It is 1 in a
simulation, and higher at a deployed site, which hides small counts.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]


def by_class(values: Floats, labels: NDArray[Any], classes: int) -> Floats:
    """Sum the rows of `values` for each label, in float64."""
    sums = np.zeros((classes, *values.shape[1:]))
    for label in np.unique(labels):
        sums[label] = values[labels == label].sum(axis=0, dtype=np.float64)
    return sums


def histogram(values: Floats, edges: Floats, least: int) -> Floats:
    """Count the values between each two edges, and beyond the first and the last.

    Neighbouring values first take their mean in groups of `least` or more, so no bin has fewer.
    """
    if least > 1 and len(values):
        groups = np.array_split(np.sort(values), max(len(values) // least, 1))
        values = np.concatenate([np.full(len(group), group.mean()) for group in groups])
    return np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)


def in_large_class(labels: NDArray[Any], least: int) -> NDArray[np.bool_]:
    """For each image, whether its class has at least `least` images."""
    return np.asarray(np.bincount(labels, minlength=1)[labels] >= least)
