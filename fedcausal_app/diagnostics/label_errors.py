"""Find a site whose labels the model contradicts far more often than guessing would."""

from itertools import combinations

import numpy as np

from fedcausal_app.datasets.types import Indices
from fedcausal_app.diagnostics.errors import MOST_CLASSES
from fedcausal_app.diagnostics.sums import Floats

_LEVEL = 0.01


def find_mixed_up(logs: Floats, labels: Indices, least: int) -> list[int]:
    """The classes whose labels look swapped, or all if the whole score is far under chance.

    Only classes with `least` images are judged.
    """
    from scipy.stats import binom  # slow to import

    classes = logs.shape[1]
    if classes > MOST_CLASSES:
        return []
    confusion = np.zeros((classes, classes), np.int64)
    np.add.at(confusion, (labels, logs.argmax(axis=1)), 1)
    counts, hits = confusion.sum(axis=1), confusion.diagonal()
    judged = np.flatnonzero(counts >= max(least, 1)).tolist()

    # A model that only leans to one class gets that class right, so both must go astray.
    pairs, swapped = list(combinations(judged, 2)), set[int]()
    for a, b in pairs:
        if 2 * confusion[a, b] > counts[a] and 2 * confusion[b, a] > counts[b]:
            right, wrong = hits[a] + hits[b], confusion[a, b] + confusion[b, a]
            if 2 * right < wrong and binom.cdf(right, right + wrong, 0.5) < _LEVEL / len(pairs):
                swapped |= {a, b}
    if swapped or len(judged) < 2:
        return sorted(swapped)
    is_each_low = (hits[judged] < counts[judged] / classes / 2).all()
    is_sure = binom.cdf(hits[judged].sum(), counts[judged].sum(), 1 / classes) < _LEVEL
    return judged if is_each_low and is_sure else []
