"""Server rules that a minority of wild updates cannot move far (Yin et al., ICML 2018).

Each site counts once, since a site can claim any size.
"""

from collections.abc import Sequence

import numpy as np

from fedcausal_app.common.arrays import Arrays, weighted_mean
from fedcausal_app.methods.options import TrimmedMeanOptions
from fedcausal_app.methods.rules import Mean


class Median(Mean):
    """The median of each value over the sites."""

    name = "median"

    def average(self, items: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
        return trimmed_mean(items, (len(items) - 1) // 2)


class TrimmedMean(Mean):
    """The mean of each value over the sites, without its highest and lowest."""

    name = "trimmed-mean"
    options: TrimmedMeanOptions

    def average(self, items: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
        cut = max(int(self.options.share * len(items)), 1)
        return trimmed_mean(items, min(cut, (len(items) - 1) // 2))


def trimmed_mean(items: Sequence[Arrays], cut: int) -> Arrays:
    """The mean of each value over `items`, without its `cut` lowest and `cut` highest."""
    mean: Arrays = {}
    for name in items[0]:
        middle = np.sort(np.stack([item[name] for item in items]), axis=0)[cut : len(items) - cut]
        mean |= weighted_mean([{name: row} for row in middle], [1] * len(middle))
    return mean
