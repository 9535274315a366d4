"""A score with its 95% interval, and Wilson's interval for a proportion."""

import math
from typing import NamedTuple

_Z = 1.959964  # the normal distribution's 97.5% quantile


class Estimate(NamedTuple):
    """A value and the bounds of its 95% interval."""

    value: float
    low: float
    high: float


def wilson_interval(accuracy: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy on `count` images.

    SciPy's `binomtest` gives the same for whole numbers, but takes no others. Here `count` may be
    an effective sample size, and `accuracy` a mean over classes or sites.
    """
    centre = accuracy + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(accuracy * (1 - accuracy) / count + _Z**2 / (4 * count**2))
    return (centre - reach) / (1 + _Z**2 / count), (centre + reach) / (1 + _Z**2 / count)
