"""The 95% interval of a share."""

import math

_Z = 1.959964


def wilson_interval(accuracy: float, count: float) -> tuple[float, float]:
    centre = accuracy + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(accuracy * (1 - accuracy) / count + _Z**2 / (4 * count**2))
    return (centre - reach) / (1 + _Z**2 / count), (centre + reach) / (1 + _Z**2 / count)
